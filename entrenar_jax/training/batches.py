"""The loop's supply of batches: shuffled epochs, data kept on the device, and drawing ahead."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from entrenar_jax.privacy.sampling import Batch
from entrenar_jax.random.host import HostRandom
from entrenar_jax.sources import Source
from entrenar_jax.trees import PyTree

Sampler: TypeAlias = Callable[[Sequence[int], int], PyTree]
"""`draw(steps, room)`: those steps' batches, stacked, and then filler up to `room`."""

_AHEAD = 2
_RESIDENT_BYTES = 256 << 20


def placed(source: Source) -> tuple[Source, PyTree]:
    """What to sample from, and the table for `looked_up`.

    A small data set goes to the device once, and the host then samples only row numbers.
    """
    if source.arrays is None or source.size * source.example_bytes > _RESIDENT_BYTES:
        return source, None
    numbers = Source(source.size, np.int32(0), lambda rows: rows.astype(np.int32))
    return numbers, jax.device_put(source.arrays)


def looked_up(table: PyTree, batch: PyTree) -> PyTree:
    """A batch with examples in place of its row numbers."""
    if table is None:
        return batch
    if not isinstance(batch, Batch):
        return jax.tree.map(lambda x: x.at[batch].get(mode="promise_in_bounds"), table)
    rows = jnp.where(batch.mask, batch.data, batch.num_examples)
    data = jax.tree.map(lambda x: x.at[rows].get(mode="fill", fill_value=0), table)
    return dataclasses.replace(batch, data=data)


def shuffled_sampler(source: Source, batch_size: int, key: jax.Array) -> Sampler:
    """Each epoch holds every example once. What is left of one starts the next one's batch."""
    random = HostRandom(key, "shuffle")

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        seed = random.uniform([epoch], 4).view(np.uint64).ravel()
        return np.random.default_rng(seed).permutation(source.size)

    def draw(steps: Sequence[int], room: int) -> PyTree:
        places = np.add.outer(np.asarray(steps, np.int64) * batch_size, np.arange(batch_size))
        epochs, rows = np.divmod(places.ravel(), source.size)
        distinct, starts = np.unique(epochs, return_index=True)
        parts = zip(distinct.tolist(), np.split(rows, starts[1:]), strict=True)
        taken = source.take(np.concatenate([order(epoch)[part] for epoch, part in parts]))
        return jax.tree.map(
            lambda x: _filled(x.reshape(len(steps), batch_size, *x.shape[1:]), room), taken
        )

    return draw


def _filled(x: np.ndarray, room: int) -> np.ndarray:
    if len(x) == room:
        return x
    whole = np.zeros((room, *x.shape[1:]), x.dtype)
    whole[: len(x)] = x
    return whole


@contextlib.contextmanager
def prefetched(make: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Iterator[Any]]:
    """`(item, make(item))` for each item, made a little ahead on another thread."""
    pool = ThreadPoolExecutor(1, "entrenar-jax-prefetch")

    def results() -> Iterator[Any]:
        pending: collections.deque[Any] = collections.deque()
        for item in items:
            pending.append(pool.submit(lambda item=item: (item, make(item))))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
