"""The gradient of a batch's mean loss, for training without privacy."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from entrenar_jax import trees
from entrenar_jax.errors import EntrenarError
from entrenar_jax.per_example.batch_statistics import checked_trace
from entrenar_jax.per_example.plan import split_loss
from entrenar_jax.per_example.programs import call_in_a_loop
from entrenar_jax.trees import PyTree

BatchLoss: TypeAlias = Callable[..., tuple[jax.Array, tuple[PyTree, PyTree]]]
"""From (params, model state, examples, mask) to (mean loss, (model state, report))."""


def mean_of(loss: Callable[..., Any]) -> BatchLoss:
    """From a loss of one example that returns its value and a report."""

    def of_batch(params: PyTree, model_state: None, examples: Any, mask: Any) -> Any:
        each = jax.vmap(functools.partial(loss, params))
        # Under vmap a BatchNorm would normalise each example alone, and say nothing.
        checked_trace(each, *examples)
        value, report = jax.tree.map(lambda x: masked_mean(x, mask), each(*examples))
        return value, (model_state, report)

    return of_batch


def stateful(loss: Callable[..., Any], has_aux: bool) -> BatchLoss:
    """From a loss of a whole batch that takes and returns the model's state."""

    def of_batch(params: PyTree, model_state: PyTree, examples: Any, mask: Any) -> Any:
        if mask is not None:
            raise EntrenarError("Padding would enter the model's state. Pass plain arrays.")
        result = loss(params, examples[0], model_state, *(keys[0] for keys in examples[1:]))
        if not isinstance(result, tuple) or len(result) != 2 + has_aux:
            wanted = "(loss, model_state, aux)" if has_aux else "(loss, model_state)"
            raise EntrenarError(f"With a model_state, the loss must return {wanted}.")
        if jax.tree.structure(result[1]) != jax.tree.structure(model_state):
            raise EntrenarError(
                f"The loss must return a model state with the tree of the one that it got, "
                f"{jax.tree.structure(model_state)}, not {jax.tree.structure(result[1])}."
            )
        value, _ = split_loss(result[0], False)
        new = jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), result[1], model_state)
        return value, (new, {"loss": value, "aux": result[2]} if has_aux else {"loss": value})

    return of_batch


def gradient(
    of_batch: BatchLoss,
    held: PyTree,
    trainable: list[bool],
    model_state: PyTree,
    examples: tuple[PyTree, ...],
    mask: jax.Array | None,
    chunk_size: int | None,
) -> tuple[list[jax.Array], PyTree, PyTree]:
    """Each trained weight's gradient, the new model state, and the loss's mean report."""
    leaves, treedef = jax.tree.flatten(held)
    chosen = trees.select(leaves, trainable)

    def value(chosen: list[jax.Array], *rest: Any) -> Any:
        params = treedef.unflatten(trees.fill(leaves, trainable, chosen))
        return of_batch(trees.release_static(params), *rest)

    def of_chunk(model_state: PyTree, examples: Any, mask: jax.Array | None) -> Any:
        if mask is not None:
            # Padding could give a NaN, which no weight of 0 removes. A real example stands in.
            rows = jnp.where(mask, jnp.arange(len(mask)), jnp.argmax(mask))
            examples = jax.tree.map(lambda x: x[rows], examples)
        grads, (new, report) = jax.grad(value, has_aux=True)(chosen, model_state, examples, mask)
        if mask is not None:
            grads = [jnp.where(mask.any(), x, 0) for x in grads]
        return new, jax.tree.map(_widened, (grads, report))

    if chunk_size is None or chunk_size >= trees.count_examples(examples, "batch"):
        model_state, (grads, report) = of_chunk(model_state, examples, mask)
    else:
        model_state, (grads, report) = _accumulate(
            of_chunk, model_state, examples, mask, chunk_size
        )
    return grads, model_state, report


def _accumulate(
    of_chunk: Callable[..., Any], model_state: PyTree, examples: Any, mask: Any, chunk: int
) -> tuple[PyTree, PyTree]:
    """The chunks' means, weighted by their examples. The model's state passes through in order."""
    size = trees.count_examples(examples, "batch")
    if size % chunk and model_state is not None:
        raise EntrenarError(
            f"With a model_state, chunk_size must divide the batch size, got {chunk} and {size}."
        )
    rows = jnp.arange(size + -size % chunk).reshape(-1, chunk)
    total = size if mask is None else jnp.maximum(mask.sum(), 1)
    if size % chunk:
        mask = jnp.pad(jnp.ones(size, bool) if mask is None else mask, (0, -size % chunk))

    def take(rows: jax.Array) -> Any:
        own = None if mask is None else mask[rows]
        return jax.tree.map(lambda x: x[jnp.minimum(rows, size - 1)], examples), own

    def add_chunk(carry: Any, rows: jax.Array) -> Any:
        own_examples, own_mask = take(rows)
        model_state, means = call_in_a_loop(of_chunk, carry[0], own_examples, own_mask)
        share = (chunk if own_mask is None else own_mask.sum()) / total
        return (model_state, jax.tree.map(lambda a, b: a + share * b, carry[1], means)), None

    _, shapes = jax.eval_shape(of_chunk, model_state, *take(rows[0]))
    return jax.lax.scan(add_chunk, (model_state, jax.tree.map(jnp.zeros_like, shapes)), rows)[0]


def masked_mean(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The mean over the examples; zero where there are none."""
    values = _widened(values)
    if mask is None:
        return values.mean(axis=0)
    real = mask.reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(real, values, 0).sum(axis=0) / jnp.maximum(mask.sum(), 1)


def _widened(x: Any) -> jax.Array:
    return jnp.asarray(x, trees.at_least_float32(jnp.result_type(x)))
