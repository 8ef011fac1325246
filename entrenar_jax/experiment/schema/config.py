"""A whole config, and its smaller sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from entrenar_jax.experiment.schema.data import Data
from entrenar_jax.experiment.schema.model import Model
from entrenar_jax.experiment.schema.optimizer import Optimizer
from entrenar_jax.experiment.schema.section import Count, Positive, Section

CONFIG_VERSION = 1


class EarlyStopping(Section):
    """When to give up on a held-out metric's improving."""

    metric: Literal["loss", "accuracy", "auc", "rmse", "mae", "r2"] = "loss"
    patience: Count = 3
    min_delta: Annotated[float, Field(ge=0)] = 0.0


class Training(Section):
    """How long to train, on how many examples a step, and what to do along the way."""

    batch_size: Count
    steps: Count | None = None
    epochs: Annotated[float, Field(gt=0, lt=2**31)] | None = None
    chunk_size: Count | None = None
    average_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    eval_every: Count | None = None
    early_stopping: EarlyStopping | None = None
    log_every: Count | None = None
    checkpoint_every: Count | None = None
    tensorboard: bool = False

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("needs exactly one of steps and epochs. Omit the other or set it null")
        return self


class Privacy(Section):
    """The budget and the mechanism. With no `noise_multiplier`, it is calibrated to the budget."""

    epsilon: Positive
    delta: Annotated[float, Field(gt=0, lt=1)]
    max_grad_norm: Positive
    noise_multiplier: Annotated[float, Field(ge=0)] | None = None
    strict_budget: bool = True
    accountant: Literal["pld", "rdp"] = "pld"


class Config(Section):
    """A whole run. `privacy` has no default, so that nobody forgets it."""

    version: int
    data: Data
    model: Model
    optimizer: Optimizer
    training: Training
    privacy: Privacy | None

    def to_dict(self) -> dict[str, Any]:
        """In JSON's types, with defaults filled in. Keys that are null by default are left out."""
        values = self.model_dump(mode="json", exclude_none=True)
        return values | {"privacy": values.get("privacy")}

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version != CONFIG_VERSION:
            raise ValueError(
                f"must be {CONFIG_VERSION}, got {version}. A later one needs a newer entrenar-jax"
            )
        return version
