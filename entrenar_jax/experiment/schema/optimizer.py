"""The `optimizer` section."""

from typing import Any, Literal, Self

from pydantic import (
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from entrenar_jax.experiment.schema.section import Decay, Positive, Section

_OPTIMIZER_OPTIONS = {"sgd": ("momentum", "nesterov"), "adam": ("beta1", "beta2", "eps")}


class Optimizer(Section):
    """The update rule. Options have PyTorch's meanings and defaults."""

    name: Literal["sgd", "adam"]
    learning_rate: Positive
    momentum: Decay = 0.0
    nesterov: bool = False
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Positive = 1e-8

    @field_validator("momentum", "nesterov", "beta1", "beta2", "eps")
    @classmethod
    def _belongs_to_this_optimizer(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.data.get("name")
        if name is not None and info.field_name not in (options := _OPTIMIZER_OPTIONS[name]):
            raise ValueError(f"is not an option of {name}, which takes {', '.join(options)}")
        return value

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("needs a momentum above 0 for nesterov")
        return self

    @model_serializer
    def _keys_of_its_kind(self) -> dict[str, Any]:
        keys = ("name", "learning_rate", *_OPTIMIZER_OPTIONS[self.name])
        return {key: getattr(self, key) for key in keys}
