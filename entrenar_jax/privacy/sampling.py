"""Poisson sampling with static shapes."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, final

import jax
import numpy as np

from entrenar_jax import checks, trees
from entrenar_jax.errors import EntrenarError
from entrenar_jax.privacy.charges import batch_capacity
from entrenar_jax.privacy.config import DpSgdConfig
from entrenar_jax.random import keys
from entrenar_jax.random.host import HostRandom
from entrenar_jax.trees import PyTree


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Batch:
    """A Poisson batch, with what a private step needs to check that it may use it.

    Only `poisson_batches` makes one. Its contents and its true size are private.

    Attributes:
        data: The sampled examples, then rows of zeros up to a fixed capacity.
        mask: Which rows are examples.
        step: The step that the batch was drawn for.
        sample_rate, num_examples: How it was drawn, and from how many examples.
        secure: Whether it was drawn with a secure key.
    """

    data: PyTree
    mask: Any
    step: Any
    sample_rate: float = dataclasses.field(metadata={"static": True})
    num_examples: int = dataclasses.field(metadata={"static": True})
    secure: bool = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return (
            f"Batch(step={self.step}, sample_rate={self.sample_rate}, shape={np.shape(self.mask)})"
        )


def require_config(privacy: Any) -> None:
    if not isinstance(privacy, DpSgdConfig):
        raise EntrenarError(
            f"privacy must be a DpSgdConfig, got {privacy!r}. To get one for a budget, call "
            "ej.DpSgdConfig.calibrate(budget, sample_rate=..., steps=...)."
        )
    privacy.validate()


def poisson_batches(
    data: PyTree, privacy: DpSgdConfig, key: jax.Array, *, steps: int, start_step: int = 0
) -> Iterator[Batch]:
    """Batches that hold each example independently with probability `privacy.sample_rate`.

    A batch depends only on the key and its step, and costs time in proportion to its own size.

    Args:
        data: An array or a pytree of arrays, with one row per example.
        privacy: The config that the step uses.
        key: From `secure_key`. Amplification by sampling needs the batches to stay secret.
        steps: How many batches to give.
        start_step: The step of the first, to go on from a state that has taken that many.
    """
    require_config(privacy)
    steps = checks.count("steps", steps)
    start = checks.count("start_step", start_step)
    if start + steps > np.iinfo(np.int32).max:
        raise EntrenarError(f"start_step + steps must be below 2**31, got {start + steps}.")
    arrays, size = trees.host_arrays(data)
    rate, secure = float(privacy.sample_rate), keys.is_secure(key)
    capacity = batch_capacity(size, rate, privacy.budget.delta)
    random = HostRandom(key, "poisson")

    def draw(step: int) -> Batch:
        rows = _sample_rows(random.uniform(step, capacity), rate, size)
        padded = jax.tree.map(lambda x: _padded(x, rows, capacity), arrays)
        return Batch(padded, np.arange(capacity) < len(rows), np.int32(step), rate, size, secure)

    return map(draw, range(start, start + steps))


def _sample_rows(uniform: np.ndarray, rate: float, size: int) -> np.ndarray:
    """The gaps between the successes of independent trials are geometric, so draw the gaps.

    There are as many draws as a batch has room for. What overflows is charged to delta.
    """
    if rate == 1:
        return np.arange(size)
    skipped = np.floor(np.minimum(np.log(uniform) / math.log1p(-rate), size)).astype(np.int64)
    rows = np.cumsum(skipped + 1) - 1
    return rows[rows < size]


def _padded(array: np.ndarray, rows: np.ndarray, capacity: int) -> np.ndarray:
    batch = np.zeros((capacity, *array.shape[1:]), array.dtype)
    batch[: len(rows)] = array[rows]
    return batch
