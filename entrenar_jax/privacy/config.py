"""The one config that the sampler, the noise and the accounting are all derived from."""

import dataclasses
import functools
import json
import math
import warnings
from typing import Self, final

from entrenar_jax import checks
from entrenar_jax.errors import EntrenarError, PrivacyWarning
from entrenar_jax.privacy import accounting, charges, search, strict_json

_VERSION = 1


@final
@dataclasses.dataclass(frozen=True)
class PrivacyBudget:
    """The (epsilon, delta) that a run may spend."""

    epsilon: float
    delta: float

    def validate(self) -> None:
        """Raise `EntrenarError` unless epsilon is positive and finite, and delta is in (0, 1)."""
        checks.positive("budget.epsilon", self.epsilon)
        checks.delta(self.delta, "budget.delta")


@final
@dataclasses.dataclass(frozen=True)
class DpSgdConfig:
    """The settings of DP-SGD (Abadi et al., 2016) with Poisson sampling.

    The constructor checks nothing. `validate` does, and every method that computes calls it.

    Attributes:
        max_grad_norm: The L2 norm that each example's gradient is clipped to.
        noise_multiplier: The noise's standard deviation, in units of `max_grad_norm`.
        budget: The epsilon that may be spent, and the delta at which epsilon is reported.
        sample_rate: The chance that an example is in a batch.
        strict_budget: Whether a step that would exceed the budget is refused.
        accountant: "pld" (privacy loss distributions, tight) or "rdp" (Rényi DP).
    """

    max_grad_norm: float = 1.0
    noise_multiplier: float = 1.1
    budget: PrivacyBudget = PrivacyBudget(8.0, 1e-5)
    sample_rate: float = 0.01
    strict_budget: bool = True
    accountant: str = "pld"

    @classmethod
    def calibrate(
        cls,
        budget: PrivacyBudget,
        *,
        sample_rate: float,
        steps: int,
        max_grad_norm: float = 1.0,
        strict_budget: bool = True,
        accountant: str = "pld",
    ) -> Self:
        """The config with the least noise, to five digits, whose budget allows `steps` steps."""
        config = cls(max_grad_norm, 1.0, budget, sample_rate, strict_budget, accountant)
        config = config._plain()
        steps = checks.count("steps", steps, least=1)
        if steps > search.MAX_STEPS:
            raise EntrenarError(f"steps must be at most {search.MAX_STEPS}, got {steps}.")
        require_accountable(config.with_noise_multiplier(accounting.MAX_NOISE), steps)
        noise = search.least_noise(
            lambda noise: _epsilon(config.with_noise_multiplier(noise), steps),
            config.budget.epsilon,
        )
        # The bound's grid varies with the steps, so it is not quite monotone in them, and the
        # search for the last step can stop short of one that fits.
        raise_by = 1e-5
        while config.with_noise_multiplier(noise).steps_allowed() < steps:
            noise = search.round_up(noise * (1 + raise_by))
            raise_by *= 4
        return config.with_noise_multiplier(noise)

    def with_max_grad_norm(self, max_grad_norm: float) -> Self:
        """A copy with another clip norm."""
        return dataclasses.replace(self, max_grad_norm=max_grad_norm)

    def with_noise_multiplier(self, noise_multiplier: float) -> Self:
        """A copy with another noise multiplier. A negative one becomes 0, with a warning."""
        clamped = _clamp("noise_multiplier", noise_multiplier, math.inf)
        return dataclasses.replace(self, noise_multiplier=clamped)

    def with_budget(self, budget: PrivacyBudget) -> Self:
        """A copy with another budget."""
        return dataclasses.replace(self, budget=budget)

    def with_sample_rate(self, sample_rate: float) -> Self:
        """A copy with another sample rate. One outside [0, 1] is clamped, with a warning."""
        return dataclasses.replace(self, sample_rate=_clamp("sample_rate", sample_rate, 1.0))

    def with_strict_budget(self, strict_budget: bool) -> Self:
        """A copy that does, or does not, refuse steps beyond the budget."""
        return dataclasses.replace(self, strict_budget=strict_budget)

    def with_accountant(self, accountant: str) -> Self:
        """A copy with another accountant."""
        return dataclasses.replace(self, accountant=accountant)

    def validate(self) -> None:
        """Raise `EntrenarError`, naming the field, unless every field is valid."""
        norm = checks.positive("max_grad_norm", self.max_grad_norm)
        noise = checks.non_negative("noise_multiplier", self.noise_multiplier)
        checks.finite("noise_multiplier * max_grad_norm", noise * norm)
        if not isinstance(self.budget, PrivacyBudget):
            raise EntrenarError(
                f"budget must be a PrivacyBudget(epsilon, delta), got {self.budget!r}."
            )
        self.budget.validate()
        checks.sample_rate(self.sample_rate)
        if not isinstance(self.strict_budget, bool):
            raise EntrenarError(f"strict_budget must be true or false, got {self.strict_budget!r}.")
        checks.accountant(self.accountant)

    def noise_std(self) -> float:
        """The standard deviation of the noise on the sum of clipped gradients."""
        config = self._plain()
        return config.noise_multiplier * config.max_grad_norm

    def epsilon_spent(self, steps: int) -> float:
        """An upper bound on epsilon, at the budget's delta, after `steps` steps of training.

        Unlike `entrenar_jax.epsilon`, it pays for the batches' fixed capacity and the noise's
        finite range out of delta. It is infinite where they leave nothing, and at zero noise.
        """
        config = self._plain()
        steps = checks.count("steps", steps)
        spent = _epsilon(config, steps)
        # True epsilon grows with the steps, so the last allowed step's bound holds before it.
        if config.budget.epsilon < spent < math.inf and steps <= config.steps_allowed():
            return config.budget.epsilon
        return spent

    def epsilon_remaining(self, steps: int) -> float:
        """The budget's epsilon less `epsilon_spent(steps)`, and never below 0."""
        spent = self.epsilon_spent(steps)
        return max(0.0, float(self.budget.epsilon) - spent)

    def steps_allowed(self) -> int:
        """The most steps that the budget allows, up to 2**31 - 1."""
        # Reset what accounting ignores, so that such configs share an entry of the cache.
        return _steps_allowed(self._plain().with_max_grad_norm(1.0).with_strict_budget(True))

    def to_json(self) -> str:
        """The config as strict JSON, with a version."""
        return json.dumps({"version": _VERSION, **dataclasses.asdict(self._plain())}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read and validate what `to_json` wrote. Only `version` and `accountant` may be absent."""
        fields = strict_json.fields(
            strict_json.load(text, "The DP-SGD config", _VERSION),
            "The DP-SGD config",
            required=(
                "max_grad_norm",
                "noise_multiplier",
                "budget",
                "sample_rate",
                "strict_budget",
            ),
            optional=("version", "accountant"),
        )
        del fields["version"]
        budget = strict_json.fields(fields.pop("budget"), "budget", ("epsilon", "delta"))
        return cls(budget=PrivacyBudget(**budget), **fields)._plain()

    def _plain(self) -> Self:
        """A validated copy in Python floats: a NumPy float32 would round the sums it enters."""
        self.validate()
        return dataclasses.replace(
            self,
            max_grad_norm=float(self.max_grad_norm),
            noise_multiplier=float(self.noise_multiplier),
            budget=PrivacyBudget(float(self.budget.epsilon), float(self.budget.delta)),
            sample_rate=float(self.sample_rate),
        )


def require_accountable(config: DpSgdConfig, steps: int) -> None:
    """Raise where there is noise, but the charges for `steps` steps leave nothing of delta."""
    config.validate()
    steps = checks.count("steps", steps)
    noise, delta = float(config.noise_multiplier), float(config.budget.delta)
    if noise == 0 or charges.delta_left(steps, noise, delta) > 0:
        return
    charged = delta - charges.delta_left(steps, noise, delta)
    noise_helps = charges.delta_left(steps, accounting.MAX_NOISE, delta) > 0
    raise EntrenarError(
        f"Training for {steps} step{'s' * (steps != 1)} cannot be accounted for: the noise is cut "
        f"at {charges.NOISE_RADIUS} standard deviations and batches have a fixed capacity, which "
        f"costs a delta of {charged:.2g}, and the budget's delta is {delta:g}. "
        + (f"Raise noise_multiplier from {noise:g}, raise" if noise_helps else "Raise")
        + " delta, or take fewer steps."
    )


def warn_if_delta_is_large(delta: float, num_examples: int) -> None:
    """Warn where delta exceeds 1 / num_examples."""
    if delta_is_large(delta, num_examples):
        warnings.warn(
            f"delta={delta:g} exceeds 1/N = {1 / num_examples:.3g} for {num_examples} examples. "
            "Publishing a random example in full would meet such a guarantee. "
            "Choose a delta well below 1/N.",
            PrivacyWarning,
            stacklevel=3,
        )


def delta_is_large(delta: float, num_examples: int) -> bool:
    return checks.delta(delta) > 1 / checks.count("num_examples", num_examples, least=1)


def _clamp(name: str, value: float, most: float) -> float:
    # NaN and wrong types pass through, for `validate` to name.
    if not checks.is_number(value) or not (value < 0 or value > most):
        return value
    clamped = 0.0 if value < 0 else most
    warnings.warn(
        f"{name}={value} is out of range, and was clamped to {clamped:g}.",
        PrivacyWarning,
        stacklevel=3,
    )
    return clamped


def _epsilon(config: DpSgdConfig, steps: int) -> float:
    delta = charges.delta_left(steps, config.noise_multiplier, config.budget.delta)
    if delta <= 0:
        return math.inf
    return accounting.epsilon(
        sample_rate=config.sample_rate,
        noise_multiplier=config.noise_multiplier,
        steps=steps,
        delta=delta,
        accountant=config.accountant,
    )


@functools.lru_cache(maxsize=256)
def _steps_allowed(config: DpSgdConfig) -> int:
    return search.most_steps(functools.partial(_epsilon, config), config.budget.epsilon)
