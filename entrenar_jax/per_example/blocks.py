"""Per-example gradients as arrays. A weight's gradient is a few blocks that do not overlap.

Every array here has a leading axis of examples, except in a plan, where values stand in for them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import define_prng_impl

from entrenar_jax.per_example.layout import Place
from entrenar_jax.trees import at_least_float32


class Factors(NamedTuple):
    """(groups, rows, m) and (groups, rows, n); or (1, rows) row numbers in place of the first."""

    left: Any
    right: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factored:
    """The sum of `leftᵀ · right` over the parts: one of matmuls, one of lookups, or both.

    With `ids`, there is one row, and `left` holds only those columns; no two non-zero ones repeat.
    """

    parts: tuple[Factors, ...]
    ids: Any
    place: Place = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """The entries themselves. With `ids`, only those rows, of which no two non-zero ones repeat."""

    entries: Any
    ids: Any
    place: Place = dataclasses.field(metadata={"static": True})


Block: TypeAlias = Factored | Dense


def _no_randomness(*_: Any) -> Any:
    raise TypeError("The seal of a per-example gradient is not a random key.")


# A transform ahead of the clipping would act on both factors: scale(0.1) would scale by 0.01. So
# each gradient holds an array that refuses arithmetic. JAX's error quotes the name of its type.
_SEAL = define_prng_impl(
    key_shape=(1,),
    seed=_no_randomness,
    split=_no_randomness,
    random_bits=_no_randomness,
    fold_in=_no_randomness,
    name="per_example_seal",
    tag="per-example gradient: put ej.clip_per_example first in the chain, outside any wrapper",
)


def make_seal(num_examples: int) -> jax.Array:
    return jax.random.wrap_key_data(jnp.zeros((num_examples, 1), jnp.uint32), impl=_SEAL)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PerExample:
    """One weight's gradient for every example of a batch. Only `clip_per_example` reads it."""

    seal: jax.Array
    blocks: tuple[Block, ...]
    weight: jax.ShapeDtypeStruct = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.seal.shape, *self.weight.shape)


def assemble(weight: Any, places: Sequence[Place], products: Sequence[jax.Array]) -> jax.Array:
    """A weight's whole gradient from its blocks' sums; zero where it has no block."""
    dtype = at_least_float32(weight.dtype)
    pieces = [place.arrange(x).astype(dtype) for place, x in zip(places, products, strict=True)]
    if len(pieces) == 1 and pieces[0].size == math.prod(weight.shape):
        return pieces[0]
    gradient = jnp.zeros(weight.shape, dtype)
    for place, piece in zip(places, pieces, strict=True):
        gradient = lax.dynamic_update_slice(gradient, piece, place.start)
    return gradient
