"""The gradient that a step hands to its optimizer: a noisy clipped mean, or a plain mean."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from entrenar_jax import trees
from entrenar_jax.per_example.batch_statistics import checked_trace
from entrenar_jax.per_example.gradients import sum_in_chunks
from entrenar_jax.per_example.plan import Plan, split_loss
from entrenar_jax.privacy.config import DpSgdConfig
from entrenar_jax.privacy.sampling import Batch
from entrenar_jax.transforms.noise import noisy
from entrenar_jax.trees import PyTree


def private_gradient(
    plan: Plan,
    examples: tuple[PyTree, ...],
    batch: Batch,
    privacy: DpSgdConfig,
    key: jax.Array,
    chunk_size: int | None,
) -> tuple[list[jax.Array], PyTree]:
    """For each trained weight, the noisy sum over the expected batch size; and the loss's aux."""
    expected = batch.sample_rate * batch.num_examples
    # Chunks suit the batch's likely sizes, not its capacity, and never depend on its true size.
    spread = math.sqrt(expected * (1 - batch.sample_rate))
    likely = [max(1, round(expected + z * spread)) for z in statistics.NormalDist().quantiles(50)]
    chunk = chunk_size or plan.chunk_size(*likely)
    sums, aux = sum_in_chunks(plan, examples, batch.mask, float(privacy.max_grad_norm), chunk)
    sums = noisy(trees.select(sums, plan.trainable), privacy.noise_std(), key, batch.step)
    # The true size of the batch is private, so the expected one stands in for it.
    return [x / expected for x in sums], aux


def plain_gradient(
    loss: Callable[..., Any],
    held: PyTree,
    trainable: list[bool],
    examples: tuple[PyTree, ...],
    mask: jax.Array | None,
) -> tuple[list[jax.Array], PyTree]:
    """For each trained weight, the gradient of the mean loss; and the loss's aux."""
    leaves, treedef = jax.tree.flatten(held)
    if mask is not None:
        # Padding could give a NaN, which no weight of zero removes. A real example takes its place.
        rows = jnp.where(mask, jnp.arange(len(mask)), jnp.argmax(mask))
        examples = jax.tree.map(lambda x: x[rows], examples)

    def mean_loss(chosen: list[jax.Array]) -> tuple[jax.Array, PyTree]:
        params = trees.release_static(treedef.unflatten(trees.fill(leaves, trainable, chosen)))
        values, aux = jax.vmap(lambda *args: split_loss(loss(params, *args), True))(*examples)
        return masked_mean(values, mask), aux

    # Under vmap a BatchNorm would normalise each example alone, and say nothing.
    checked_trace(mean_loss, trees.select(leaves, trainable))
    grads, aux = jax.grad(mean_loss, has_aux=True)(trees.select(leaves, trainable))
    if mask is not None:
        grads = [jnp.where(mask.any(), x, 0) for x in grads]
    return [x.astype(trees.at_least_float32(x.dtype)) for x in grads], aux


def masked_mean(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """The mean over the examples; zero where there are none."""
    values = values.astype(trees.at_least_float32(values.dtype))
    if mask is None:
        return values.mean(axis=0)
    real = mask.reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(real, values, 0).sum(axis=0) / jnp.maximum(mask.sum(), 1)
