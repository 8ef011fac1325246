"""Upper bounds on per-example norms that hold in floating point.

Every row of every factor is first scaled by a power of two to a length near 1, and its exponent is
kept as an integer. Such scaling is exact, and afterwards no square overflows and none that matters
underflows. The sum is built from the same scaled rows, so the two cannot disagree.

Arrays here are (groups, examples, rows, ...): a scan stacks its layers in that order.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from entrenar_jax.trees import is_float

# Rounding margins, in units of the float's epsilon. docs/engine.md gives the reasoning.
_PRODUCT_MARGIN = 64.0
_ENTRY_MARGIN = 4.0
_SUM_MARGIN = 0.25

# Scaled entries are at most 4. This takes the place of a NaN or an infinity: it shows in its row's
# length, and unlike them it vanishes when its example gets a weight of zero.
_NOT_FINITE = 2.0**40
_LONGEST_SQUARED = 2.0**60
_NO_EXPONENT = -(2**16)


class Scaled(NamedTuple):
    """A part of a block, equal to `leftᵀ · 2^exponent · right`. Dense entries have no `left`."""

    left: jax.Array | None
    right: jax.Array
    exponent: jax.Array


class _Grams(NamedTuple):
    """The inner products of a block's rows on either side, and the rows' exponents."""

    left: jax.Array
    right: jax.Array
    exponent: jax.Array


def power_of_two(exponent: jax.Array, dtype: Any) -> jax.Array:
    """Exactly 2^exponent; zero or infinity outside the type's range."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent + (info.maxexp - 1), 0, 2 * info.maxexp - 1)
    return lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, dtype)


@jax.jit
def _scale_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    info = jnp.finfo(x.dtype)
    # A sum, because a maximum may drop a NaN. One that overflows gets the largest exponent.
    bits = lax.bitcast_convert_type(abs(x).sum(axis=-1), f"uint{info.bits}")
    exponent = jnp.minimum((bits >> info.nmant).astype(jnp.int32), 2 * info.maxexp - 3)
    exponent -= info.maxexp - 1
    scaled = x * power_of_two(-exponent, x.dtype)[..., None]
    return jnp.where(abs(scaled) <= 4, scaled, _NOT_FINITE), exponent


def scale(left: jax.Array | None, right: jax.Array, dtype: Any) -> Scaled:
    """From factors that have their examples first."""
    right, exponent = _scale_rows(right.swapaxes(0, 1).astype(dtype))
    left = None if left is None else left.swapaxes(0, 1)
    if left is None or not is_float(left.dtype):
        return Scaled(left, right, exponent)
    left, left_exponent = _scale_rows(left.astype(dtype))
    return Scaled(left, right, exponent + left_exponent)


def squared_norms(blocks: Sequence[Sequence[Scaled]]) -> tuple[jax.Array, jax.Array]:
    """Per example, `s` and `e` such that the squared norm of all the blocks is at most s · 4^e.

    `s` is zero for an example with a NaN or an infinity.
    """
    # Blocks with as many rows go through the rest together, so that it is compiled only once.
    by_rows = collections.defaultdict(list)
    for grams in map(_grams, blocks):
        by_rows[grams.exponent.shape[-1]].append(grams)
    joined = [_Grams(*map(jnp.concatenate, zip(*alike, strict=True))) for alike in by_rows.values()]
    squares, tops, finite = map(jnp.stack, zip(*map(_gram_sum, joined), strict=True))
    top = tops.max(axis=0)
    total = jnp.sum(squares * power_of_two(2 * (tops - top), squares.dtype), axis=0)
    return jnp.where(finite.all(axis=0), total, 0), top


@jax.jit
def _grams(parts: Sequence[Scaled]) -> _Grams:
    right = jnp.concatenate([part.right for part in parts], axis=2)
    exponent = jnp.concatenate([part.exponent for part in parts], axis=2)
    right_gram = _gram(right, right)
    if parts[0].left is None:
        return _Grams(jnp.ones_like(right_gram), right_gram, exponent)
    left = jnp.block([[_gram(a.left, b.left).astype(right.dtype) for b in parts] for a in parts])
    return _Grams(left, right_gram, exponent)


def _gram(a: Any, b: Any) -> jax.Array:
    """All inner products of a's rows with b's. Integers stand for one-hot rows."""
    if not is_float(a.dtype):
        return _gram(b, a).mT if is_float(b.dtype) else a[..., :, None] == b[..., None, :]
    if not is_float(b.dtype):
        return jnp.take_along_axis(a, b[..., None, :], axis=-1, mode="promise_in_bounds")
    if a.shape[2] == b.shape[2] == 1:
        return jnp.sum(a * b, axis=-1, keepdims=True)
    return jnp.einsum("gbsk,gbtk->gbst", a, b, precision="highest")


def _gram_sum(grams: _Grams) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Σ over pairs of rows of ⟨left, left'⟩⟨right, right'⟩, plus what rounding may have taken.

    Large terms can cancel in this sum and leave only their rounding errors, so each pair adds a
    margin in proportion to its own size. A gradient with little cancellation barely notices.
    """
    left, right, exponent = grams
    lefts, rights = (jnp.diagonal(gram, axis1=2, axis2=3) for gram in (left, right))
    finite = jnp.all(jnp.maximum(lefts, rights) < _LONGEST_SQUARED, axis=(0, 2))
    exponent = jnp.where(jnp.minimum(lefts, rights) > 0, exponent, _NO_EXPONENT)
    top = exponent.max(axis=(0, 2))
    weights = power_of_two(exponent - top[:, None], left.dtype)
    pairs = left * right
    if exponent.shape[-1] > 1:  # One row has nothing to cancel against.
        left_size, right_size = _outer(jnp.sqrt(lefts)), _outer(jnp.sqrt(rights))
        pairs += float(jnp.finfo(left.dtype).eps) * (
            _PRODUCT_MARGIN * abs(pairs)
            + _ENTRY_MARGIN * (abs(left) * right_size + abs(right) * left_size)
            + _SUM_MARGIN * left_size * right_size
        )
    return jnp.sum(_outer(weights) * pairs, axis=(0, 2, 3)), top, finite


def _outer(x: jax.Array) -> jax.Array:
    return x[..., :, None] * x[..., None, :]
