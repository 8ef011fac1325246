"""A config's data section turned into training and test examples."""

from typing import NamedTuple

import numpy as np

from entrenar_jax.data.adult import load_adult
from entrenar_jax.data.encoding import (
    Table,
    category_indices,
    encode_categories,
    encode_numbers,
    parse_numbers,
)
from entrenar_jax.errors import EntrenarError
from entrenar_jax.experiment.config import nearest
from entrenar_jax.experiment.schema.data import Data

_DATA_SETS = {"adult": load_adult}


class Examples(NamedTuple):
    """Encoded rows. A label equal to the number of classes stands for an unlisted one."""

    features: np.ndarray
    label: np.ndarray


def load_examples(data: Data) -> tuple[Examples, Examples]:
    """The training and the test examples."""
    train, test = _DATA_SETS[data.name]()
    # Only test rows are checked: an error about a training row would disclose it.
    _check_against(test, data)
    return encode(train, data), encode(test, data)


def encode(table: Table, data: Data) -> Examples:
    """Each row's features, column by column in the config's order, and its class."""
    blocks = []
    for name, column in data.columns.items():
        if column.bounds is not None:
            log = column.scale == "log"
            block = encode_numbers(table[name], column.bounds, log=log, edges=column.bin_edges)
        else:
            block = encode_categories(table[name], column.categories or ())
        blocks.append(block)
    labels = category_indices(table[data.label.column], data.label.classes)
    return Examples(np.concatenate(blocks, axis=1), labels)


def _check_against(test: Table, data: Data) -> None:
    for name in (data.label.column, *data.columns):
        if name not in test:
            raise EntrenarError(f"{data.name} has no column {name!r}. {nearest(name, test)}")
    if unlisted := set(test[data.label.column]) - set(data.label.classes):
        raise EntrenarError(
            f"A test row has the label {min(unlisted)!r}. Add it to data.label.classes."
        )
    for name, column in data.columns.items():
        if column.categories is None:
            if np.isnan(parse_numbers(test[name])).all():
                raise EntrenarError(
                    f"data.columns.{name} has bounds, but no test row holds a number there. "
                    "Give it categories."
                )
        elif set(column.categories).isdisjoint(test[name]):
            raise EntrenarError(
                f"No test row holds one of data.columns.{name}.categories. "
                f"The first holds {test[name][0]!r}; check the spelling."
            )
