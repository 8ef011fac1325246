"""The `data` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    model_serializer,
    model_validator,
)

from entrenar_jax.experiment.schema.section import Increasing, Names, Section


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
