"""Upper bounds on per-example norms that hold in floating point.

Every row of every factor is first scaled by a power of two to a largest entry near 1, and its
exponent is kept as an integer. Such scaling is exact, and afterwards no square overflows and none
that matters underflows. The sum is built from the same scaled rows, so the two cannot disagree.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from entrenar_jax.per_example.blocks import Block, Dense, Factors
from entrenar_jax.trees import is_float

# Exponents that stand for a row of zeros and for a row with a NaN or an infinity. Their sum is
# still large, so one side's zeros do not hide the other side's NaN.
ZERO, NOT_FINITE = -(2**16), 2**20

# Rounding margins, in units of the float's epsilon. docs/engine.md gives the reasoning.
_PRODUCT_MARGIN = 64.0
_ENTRY_MARGIN = 4.0
_SUM_MARGIN = 0.25


class Scaled(NamedTuple):
    """A part of a block, equal to `leftᵀ · 2^exponent · right`. Dense entries have no `left`."""

    left: jax.Array | None
    right: jax.Array
    exponent: jax.Array


def power_of_two(exponent: jax.Array, dtype: Any) -> jax.Array:
    """Exactly 2^exponent; zero or infinity outside the type's range."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent + (info.maxexp - 1), 0, 2 * info.maxexp - 1)
    return lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, dtype)


def _scale_rows(x: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    x, info = x.astype(dtype), jnp.finfo(dtype)
    # Magnitudes order as their bits do, with NaN on top. A float maximum may drop a NaN.
    bits = lax.bitcast_convert_type(x, f"int{info.bits}")
    biased = (jnp.max(bits & jnp.iinfo(bits.dtype).max, axis=-1) >> info.nmant).astype(jnp.int32)
    finite = biased < 2 * info.maxexp - 1
    exponent = jnp.minimum(biased - (info.maxexp - 1), info.maxexp - 2)
    inverse = jnp.where(finite & (biased > 0), power_of_two(-exponent, dtype), 0)[..., None]
    # where, not multiply: 0 * NaN is NaN
    scaled = jnp.where(inverse > 0, x * inverse, 0)
    return scaled, jnp.where(finite, jnp.where(biased > 0, exponent, ZERO), NOT_FINITE)


def scale_block(block: Block, dtype: Any) -> list[Scaled]:
    if isinstance(block, Dense):
        entries, exponent = _scale_rows(block.entries.reshape(len(block.entries), 1, 1, -1), dtype)
        return [Scaled(None, entries, exponent)]
    return [_scale_factors(part, dtype) for part in block.parts]


def _scale_factors(part: Factors, dtype: Any) -> Scaled:
    right, exponent = _scale_rows(part.right, dtype)
    if not is_float(part.left.dtype):
        return Scaled(part.left, right, exponent)
    left, left_exponent = _scale_rows(part.left, dtype)
    return Scaled(left, right, exponent + left_exponent)


def squared_norm(parts: Sequence[Scaled]) -> tuple[jax.Array, jax.Array]:
    """Per example, `s` and `e` such that the block's squared norm is at most about s · 4^e."""
    top = functools.reduce(jnp.maximum, (part.exponent.max(axis=(1, 2)) for part in parts))
    dtype = parts[0].right.dtype
    weights = [power_of_two(part.exponent - top[:, None, None], dtype) for part in parts]
    if len(parts) == 1 and weights[0].shape[2] == 1:
        # One row has nothing to cancel against: its norm is the product of its factors' norms.
        left, right = _squared_lengths(parts[0].left), _squared_lengths(parts[0].right)
        return jnp.sum(weights[0] ** 2 * left * right, axis=(1, 2)), top
    return _gram_sum(parts, weights), top


def _squared_lengths(rows: jax.Array | None) -> jax.Array | float:
    return jnp.sum(rows * rows, axis=-1) if rows is not None and is_float(rows.dtype) else 1.0


def _gram(a: Any, b: Any) -> jax.Array:
    """All inner products of a's rows with b's. Only `b` may be a lookup alone."""
    if not is_float(a.dtype):
        return a[..., :, None] == b[..., None, :]
    if not is_float(b.dtype):
        return jnp.take_along_axis(a, b[..., None, :], axis=-1, mode="promise_in_bounds")
    return jnp.einsum("bgsk,bgtk->bgst", a, b, precision="highest")


def _gram_sum(parts: Sequence[Scaled], weights: Sequence[jax.Array]) -> jax.Array:
    """Σ over pairs of rows of ⟨left, left'⟩⟨right, right'⟩, plus what rounding may have taken.

    Large terms can cancel in this sum and leave only their rounding errors, so each pair adds a
    margin in proportion to its own size. A gradient with little cancellation barely notices.
    """
    dtype = weights[0].dtype
    eps = float(jnp.finfo(dtype).eps)
    ones = [jnp.ones_like(weight) for weight in weights]
    lefts = [jnp.sqrt(_squared_lengths(p.left)) * one for p, one in zip(parts, ones, strict=True)]
    rights = [jnp.sqrt(_squared_lengths(p.right)) * one for p, one in zip(parts, ones, strict=True)]
    total = jnp.zeros(len(weights[0]), dtype)
    for i, j in itertools.combinations_with_replacement(range(len(parts)), 2):
        a, b = parts[i], parts[j]
        left, right = _gram(a.left, b.left).astype(dtype), _gram(a.right, b.right)
        left_size, right_size, weight = (
            x[i][..., :, None] * x[j][..., None, :] for x in (lefts, rights, weights)
        )
        margin = _PRODUCT_MARGIN * abs(left * right) + _ENTRY_MARGIN * abs(left) * right_size
        if b.left is not None and is_float(b.left.dtype):
            margin += left_size * (_ENTRY_MARGIN * abs(right) + _SUM_MARGIN * right_size)
        pairs = weight * (left * right + eps * margin)
        total += (1 if i == j else 2) * pairs.sum(axis=(1, 2, 3))
    return total
