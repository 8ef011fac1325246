"""What keeps a private step's sampling, noise and accounting from disagreeing."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp

from entrenar_jax.errors import EntrenarError, PrivacyWarning
from entrenar_jax.privacy.charges import batch_capacity
from entrenar_jax.privacy.config import DpSgdConfig, require_accountable, warn_if_delta_is_large
from entrenar_jax.privacy.sampling import Batch
from entrenar_jax.random import keys
from entrenar_jax.training.state import Flag


class Guard:
    def __init__(self, privacy: DpSgdConfig, num_examples: int) -> None:
        require_accountable(privacy, 1)
        warn_if_delta_is_large(privacy.budget.delta, num_examples)
        rate = float(privacy.sample_rate)
        self._sampling = (
            rate,
            num_examples,
            batch_capacity(num_examples, rate, privacy.budget.delta),
        )
        self._limit = privacy.steps_allowed() if privacy.strict_budget else jnp.iinfo(jnp.int32).max
        if self._limit == 0:
            warnings.warn(no_step_allowed(privacy), PrivacyWarning, stacklevel=3)

    def check_batch(self, batch: Any) -> None:
        """Refuses, while the step is traced, a batch that was not drawn as the accounting assumes."""
        if not isinstance(batch, Batch):
            raise EntrenarError(
                f"A private step needs a batch from ej.poisson_batches, got {type(batch).__name__}. "
                "Its epsilon holds only for Poisson sampling, not for shuffled or fixed batches."
            )
        drawn = (batch.sample_rate, batch.num_examples, *batch.mask.shape)
        if drawn != self._sampling or batch.mask.dtype != bool or batch.step.shape != ():
            raise EntrenarError(
                f"The batch was drawn with (sample_rate, num_examples, capacity) = {drawn}, but the "
                f"step accounts for {self._sampling}. Give poisson_batches the step's config and "
                "all of the data, and pass its batches on one at a time."
            )

    def review(self, step: jax.Array, batch: Batch, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whether the step may be applied, and the flags that it leaves on the state."""
        spent = step >= self._limit
        # After the budget ends the step stands still, so later batches are ahead of it by right.
        out_of_order = (batch.step < step) | ((batch.step > step) & ~spent)
        applied = ~(spent | out_of_order)
        weak = not (batch.secure and keys.is_secure(key))
        flags = (
            spent * int(Flag.BUDGET_SPENT)
            + out_of_order * int(Flag.BATCH_OUT_OF_ORDER)
            + (applied & weak) * int(Flag.WEAK_KEY)
        )
        return applied, flags.astype(jnp.int32)


def no_step_allowed(privacy: DpSgdConfig) -> str:
    return (
        f"The budget allows no step: one costs epsilon = {privacy.epsilon_spent(1):.4g} at "
        f"noise_multiplier = {privacy.noise_multiplier:g}, and the budget is "
        f"{privacy.budget.epsilon:g}. Raise either, or set strict_budget=False."
    )
