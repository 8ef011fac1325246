"""The gradient of a table that is read by rows, as row numbers and the rows added there."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from entrenar_jax.per_example.graph import Node, Value, derive
from entrenar_jax.per_example.layout import Axis, NotFactored, Place, Side
from entrenar_jax.per_example.terms import Product

_NOT_ROWS = "it is indexed by something other than whole rows"


def _lookup(ids: Value, rows: Value, dimension: int, table: Value) -> Product:
    """Every id must lie within the table: the norm and the sum have to agree on where rows go."""
    sides = [Side.LEFT if d == dimension else Side.RIGHT for d in range(len(table.shape))]
    place = Place.whole(table.shape, map(Axis, sides, table.shape))
    return Product(ids, rows, place, "lookup")


def from_scatter(node: Node, table: Value) -> Product:
    """The transpose of `table[ids]`, `jnp.take` and `nn.Embed`."""
    _, indices, updates = node.inputs
    numbers, mode = node.params["dimension_numbers"], node.params["mode"]
    indexed, window = tuple(numbers.scatter_dims_to_operand_dims), numbers.update_window_dims
    if len(indexed) != 1 or numbers.operand_batching_dims or updates.size == 0:
        raise NotFactored(_NOT_ROWS)
    dimension, length = indexed[0], table.shape[indexed[0]]
    row_shape = [size for d, size in enumerate(table.shape) if d != dimension]
    if tuple(numbers.inserted_window_dims) != indexed or row_shape != [
        updates.shape[d] for d in window
    ]:
        raise NotFactored(_NOT_ROWS)
    order = [*(d for d in range(len(updates.shape)) if d not in window), *window]

    def as_ids(ids: jax.Array) -> jax.Array:
        last = min(length - 1, jnp.iinfo(ids.dtype).max)
        return jnp.clip(ids, 0, last).astype(jnp.int32).reshape(1, -1)

    def as_rows(rows: jax.Array, ids: jax.Array) -> jax.Array:
        rows = rows.transpose(order).reshape(1, -1, math.prod(row_shape))
        if mode == lax.GatherScatterMode.CLIP:
            return rows
        inside = as_ids(ids).astype(ids.dtype) == ids.reshape(1, -1)
        return jnp.where(inside[..., None], rows, 0)

    return _lookup(derive(as_ids, indices), derive(as_rows, updates, indices), dimension, table)


def from_update_slice(update: Value, start: Value, dimension: int, table: Value) -> Product:
    """The transpose of `table[i]` for one traced `i`, and of `dynamic_slice`."""
    count, length = update.shape[dimension], table.shape[dimension]
    if update.size * length != table.size * count:
        raise NotFactored(_NOT_ROWS)

    def as_ids(first: jax.Array) -> jax.Array:
        last = min(length - count, jnp.iinfo(first.dtype).max)
        return jnp.clip(first, 0, last).astype(jnp.int32) + jnp.arange(count, dtype=jnp.int32)[None]

    rows = derive(lambda x: jnp.moveaxis(x, dimension, 0).reshape(1, count, -1), update)
    return _lookup(derive(as_ids, start), rows, dimension, table)
