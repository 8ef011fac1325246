"""The guest's labels as ±1, and randomised response on them."""

import contextlib
from collections.abc import Sequence

import jax
import numpy as np
from scipy.special import expit

from entrenar_jax.data.cells import is_missing
from entrenar_jax.data.encoding import category_indices
from entrenar_jax.data.table import Categories
from entrenar_jax.random.host import HostRandom


def classes_in(labels: Sequence[str]) -> list[str]:
    """The values that occur, in the order of numbers if all are numbers."""
    found = sorted(label for label in set(labels) if not is_missing(label))
    with contextlib.suppress(ValueError):
        return sorted(found, key=float)
    return found


def as_signs(labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """−1 for the first class, +1 for the second, and 0 for anything else."""
    names, codes = np.unique(labels, return_inverse=True)
    return np.array([-1, 1, 0], np.int8)[
        category_indices(Categories(names.tolist(), codes), classes)
    ]


def randomised(signs: np.ndarray, epsilon: float, key: jax.Array) -> np.ndarray:
    """Flips each sign with probability 1/(1 + e^ε). A 0 becomes a fair coin, which ε covers too."""
    (draws,) = HostRandom(key, "labels").uniform([0], len(signs))
    # The small chance is the one compared, as draws near 0 are the exact ones.
    flipped = draws <= np.where(signs == 0, 0.5, expit(-epsilon))
    return (np.where(signs == 0, 1, signs) * np.where(flipped, -1, 1)).astype(np.int8)
