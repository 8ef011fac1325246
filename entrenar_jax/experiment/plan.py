"""A config's steps and privacy settings, worked out from the number of examples alone."""

import math
from dataclasses import dataclass
from fractions import Fraction

from entrenar_jax.errors import EntrenarError
from entrenar_jax.experiment.schema.config import Config, Privacy, Training
from entrenar_jax.privacy.config import DpSgdConfig, PrivacyBudget


@dataclass(frozen=True)
class Plan:
    """What a run will do. Under privacy, `batch_size` is the expected size."""

    num_examples: int
    batch_size: int
    steps: int
    privacy: DpSgdConfig | None


def make_plan(config: Config, num_examples: int) -> Plan:
    """Refuses a run that could not finish within a strict budget."""
    batch_size = config.training.batch_size
    if batch_size > num_examples:
        raise EntrenarError(
            f"training.batch_size must be at most the {num_examples} training examples, "
            f"got {batch_size}."
        )
    steps = _steps(config.training, num_examples)
    if config.privacy is None:
        return Plan(num_examples, batch_size, steps, None)
    privacy = _mechanism(config.privacy, batch_size / num_examples, steps)
    return Plan(num_examples, batch_size, steps, privacy)


def _steps(training: Training, num_examples: int) -> int:
    if training.steps is not None:
        return training.steps
    # Exact, or 1.1 epochs of 100 steps would round up to 111.
    return math.ceil(Fraction(str(training.epochs)) * num_examples / training.batch_size)


def _mechanism(privacy: Privacy, sample_rate: float, steps: int) -> DpSgdConfig:
    budget = PrivacyBudget(privacy.epsilon, privacy.delta)
    if privacy.noise_multiplier is None:
        return DpSgdConfig.calibrate(
            budget,
            sample_rate=sample_rate,
            steps=steps,
            max_grad_norm=privacy.max_grad_norm,
            strict_budget=privacy.strict_budget,
            accountant=privacy.accountant,
        )
    mechanism = DpSgdConfig(
        max_grad_norm=privacy.max_grad_norm,
        noise_multiplier=privacy.noise_multiplier,
        budget=budget,
        sample_rate=sample_rate,
        strict_budget=privacy.strict_budget,
        accountant=privacy.accountant,
    )
    if privacy.strict_budget and steps > (allowed := mechanism.steps_allowed()):
        raise EntrenarError(
            f"At noise_multiplier {privacy.noise_multiplier:g}, the budget (ε = "
            f"{privacy.epsilon:g}, δ = {privacy.delta:g}) allows {allowed} steps, and the config "
            f"asks for {steps}. Train for fewer, raise privacy.epsilon, or omit "
            "privacy.noise_multiplier to have it calibrated."
        )
    return mechanism
