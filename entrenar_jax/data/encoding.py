"""Columns of text as arrays.

Each output row is a function of one cell and of public settings. No cell raises or warns, because
a message would reveal that the cell exists.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

Table = Mapping[str, Sequence[str]]


def parse_numbers(cells: Sequence[str]) -> np.ndarray:
    """Each cell's value, or NaN where it is not a number."""
    return np.fromiter(map(_number, cells), np.float64, len(cells))


def category_indices(cells: Sequence[str], categories: Sequence[str]) -> np.ndarray:
    """Each cell's place in `categories`, or `len(categories)` where it is missing or unlisted."""
    places = {category: place for place, category in enumerate(categories)}
    return np.fromiter((places.get(cell, len(categories)) for cell in cells), np.int32, len(cells))


def encode_categories(cells: Sequence[str], categories: Sequence[str]) -> np.ndarray:
    """One-hot rows, with a last feature for missing and unlisted cells."""
    return _one_hot(category_indices(cells, categories), len(categories) + 1)


def encode_numbers(
    cells: Sequence[str], bounds: Sequence[float], *, log: bool = False, edges: Sequence[float] = ()
) -> np.ndarray:
    """Rows of the value clamped and mapped onto [-1, 1], a missing flag, then the one-hot bin.

    With `log`, the map is linear in log(1 + value - low). An edge belongs to the bin above it, and
    no edges give no bins. A missing cell is zero in all but its flag.
    """
    low, high = bounds
    values = parse_numbers(cells)
    missing = np.isnan(values)
    values = np.clip(np.where(missing, low, values), low, high)
    offset, span = values - low, high - low
    share = np.log1p(offset) / np.log1p(span) if log else offset / span
    features = [np.where(missing, 0, 2 * share - 1), missing]
    if edges:
        bins = np.where(missing, -1, np.searchsorted(edges, values, side="right"))
        features.append(_one_hot(bins, len(edges) + 1))
    return np.column_stack(features).astype(np.float32)


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _one_hot(indices: np.ndarray, width: int) -> np.ndarray:
    return (indices[:, None] == np.arange(width)).astype(np.float32)
