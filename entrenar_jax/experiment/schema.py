"""The keys of a config, and the values that each may take."""

import math
from collections import Counter
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

CONFIG_VERSION = 1

_OPTIMIZER_OPTIONS = {"sgd": ("momentum", "nesterov"), "adam": ("beta1", "beta2", "eps")}


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _distinct(values: list[str]) -> list[str]:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"lists {value!r} more than once. Keep one")
    return values


def _increasing(values: list[float]) -> list[float]:
    for low, high in pairwise(values):
        if not 0 < high - low < math.inf:
            raise ValueError(f"must increase by finite amounts, got {low:g} then {high:g}")
    return values


# Steps and sizes are held in 32-bit integers.
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[list[str], AfterValidator(_distinct)]
Increasing = Annotated[list[float], AfterValidator(_increasing)]


class Section(BaseModel):
    """A mapping with fixed keys. Strict, or `true` would pass for the number 1."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Column(Section):
    """Public facts about one input column: `bounds` for numbers, or `categories`."""

    bounds: Annotated[Increasing, Field(min_length=2, max_length=2)] | None = None
    scale: Literal["linear", "log"] = "linear"
    bin_edges: Increasing = Field(default_factory=list)
    categories: Annotated[Names, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.bounds is None) == (self.categories is None):
            raise ValueError("needs exactly one of bounds and categories")
        if self.bounds is None:
            if self.scale != "linear" or self.bin_edges:
                raise ValueError("has categories, so it takes neither scale nor bin_edges")
            return self
        low, high = self.bounds
        for edge in self.bin_edges:
            if not low < edge <= high:
                raise ValueError(f"needs bin_edges in ({low:g}, {high:g}], got {edge:g}")
        return self

    @model_serializer
    def _keys_of_its_kind(self) -> dict[str, Any]:
        keys = ("categories",) if self.bounds is None else ("bounds", "scale", "bin_edges")
        return {key: getattr(self, key) for key in keys}


class Label(Section):
    """The column to predict. Of two classes, the second is the positive one."""

    column: str
    classes: Annotated[Names, Field(min_length=2)]


class Data(Section):
    """Where the rows come from, and how each becomes an example."""

    name: Literal["adult"]
    label: Label
    columns: Annotated[dict[str, Column], Field(min_length=1)]

    @model_validator(mode="after")
    def _label_is_not_an_input(self) -> Self:
        if self.label.column in self.columns:
            raise ValueError(f"has {self.label.column!r} as its label. Remove it from columns")
        return self


class Model(Section):
    """The network."""

    name: Literal["mlp"]
    hidden_sizes: list[Count]
    activation: Literal["tanh", "relu", "gelu", "silu"] = "tanh"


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


class Training(Section):
    """How long to train, and on how many examples a step."""

    batch_size: Count
    steps: Count | None = None
    epochs: Annotated[float, Field(gt=0, lt=2**31)] | None = None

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

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version != CONFIG_VERSION:
            raise ValueError(
                f"must be {CONFIG_VERSION}, got {version}. A later one needs a newer entrenar-jax"
            )
        return version
