"""The gradient that a private step hands to its optimizer."""

import math
import statistics
import warnings

import jax

from entrenar_jax import trees
from entrenar_jax.per_example.gradients import sum_in_chunks
from entrenar_jax.per_example.plan import Plan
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
    if not any(plan.blocks):
        warnings.warn(
            "The loss does not use its params, so the steps are noise alone.", stacklevel=1
        )
    expected = batch.sample_rate * batch.num_examples
    # Chunks suit the batch's likely sizes, not its capacity, and never depend on its true size.
    spread = math.sqrt(expected * (1 - batch.sample_rate))
    likely = [max(1, round(expected + z * spread)) for z in statistics.NormalDist().quantiles(50)]
    chunk = chunk_size or plan.chunk_size(*likely)
    sums, aux = sum_in_chunks(plan, examples, batch.mask, float(privacy.max_grad_norm), chunk)
    sums = noisy(trees.select(sums, plan.trainable), privacy.noise_std(), key, batch.step)
    # The true size of the batch is private, so the expected one stands in for it.
    return [x / expected for x in sums], aux
