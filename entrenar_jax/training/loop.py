"""The one training loop."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
import optax

from entrenar_jax import checks, trees
from entrenar_jax.errors import EntrenarError, PrivacyWarning
from entrenar_jax.privacy.config import DpSgdConfig, require_accountable
from entrenar_jax.privacy.record import CAVEATS, PrivacyRecord
from entrenar_jax.privacy.sampling import poisson_batches, require_config
from entrenar_jax.random import keys
from entrenar_jax.random.host import HostRandom
from entrenar_jax.training.guard import no_step_allowed
from entrenar_jax.training.progress import show_progress
from entrenar_jax.training.state import Flag, TrainState, privacy_spent, with_flags
from entrenar_jax.training.step import make_train_step
from entrenar_jax.trees import Frozen, PyTree


@final
@dataclasses.dataclass(frozen=True)
class FitResult:
    """The last state, its guarantee, and what `evaluate` made of its parameters."""

    state: TrainState
    privacy: PrivacyRecord
    metrics: Mapping[str, Any]

    @property
    def params(self) -> PyTree:
        return self.state.params


def fit(
    loss: Callable[..., Any],
    params: PyTree,
    optimizer: optax.GradientTransformation,
    data: PyTree,
    *,
    privacy: DpSgdConfig | None,
    steps: int,
    key: jax.Array | None = None,
    batch_size: int | None = None,
    evaluate: Callable[[PyTree], Mapping[str, Any]] | None = None,
    progress: bool = True,
    has_aux: bool = False,
    has_key: bool | None = None,
    frozen: Frozen = None,
    chunk_size: int | None = None,
) -> FitResult:
    """Trains for `steps` steps, or until a strict budget ends.

    Args:
        loss, optimizer, privacy, has_aux, has_key, frozen, chunk_size: See `make_train_step`.
        params: The parameters to start from, which are left as they are.
        data: An array or a pytree of arrays, with one row per example.
        steps: The number of updates.
        key: By default a fresh secure key. `jax.random.key(seed)` gives a repeatable run that is
            not secure.
        batch_size: For ordinary training, which shuffles each epoch. By default 256.
        evaluate: Called on the final parameters. The data that it reads is not covered.
        progress: Show the step and the privacy spent on standard error.
    """
    steps = checks.count("steps", steps)
    data, size = trees.host_arrays(data)
    key = keys.secure_key() if key is None else keys.as_key(key)
    if privacy is None:
        batch_size = 256 if batch_size is None else checks.count("batch_size", batch_size, least=1)
        batches, allowed = _shuffled_batches(data, size, min(batch_size, size), key), steps
    else:
        allowed = _review(privacy, steps, key, batch_size)
        batches = poisson_batches(data, privacy, key, steps=steps)
    init, train_step = make_train_step(
        loss,
        optimizer,
        privacy=privacy,
        num_examples=size,
        has_aux=has_aux,
        has_key=has_key,
        frozen=frozen,
        chunk_size=chunk_size,
    )
    # The step reuses its state's memory, so the state must not share any with the caller's arrays.
    state = jax.tree.map(jnp.copy, init(params))
    train_step = jax.jit(train_step, donate_argnums=0)
    with show_progress(allowed, privacy) if progress else contextlib.nullcontext() as advance:
        for step, batch in enumerate(itertools.islice(batches, allowed), start=1):
            state, _ = train_step(state, batch, key)
            if advance:
                advance(step)
    if allowed < steps:
        state = with_flags(state, int(Flag.BUDGET_SPENT))
    if evaluate and privacy:
        state = with_flags(state, int(Flag.EVALUATION_NOT_COVERED))
    return FitResult(state, privacy_spent(state), evaluate(state.params) if evaluate else {})


def _review(privacy: DpSgdConfig, steps: int, key: jax.Array, batch_size: int | None) -> int:
    """Says before the first step what will qualify the result. Gives the steps to take."""
    require_config(privacy)
    if batch_size is not None:
        raise EntrenarError(
            "batch_size is for ordinary training. A private batch is sampled: set the config's "
            "sample_rate to batch_size / num_examples."
        )
    within = min(steps, privacy.steps_allowed())
    allowed = within if privacy.strict_budget else steps
    require_accountable(privacy, max(allowed, 1))
    if allowed == 0 < steps:
        raise EntrenarError(no_step_allowed(privacy))
    if within < steps:
        outcome = "stops there" if privacy.strict_budget else "goes on, as strict_budget is off"
        warnings.warn(
            f"The budget of epsilon = {privacy.budget.epsilon:g} allows {within} of the {steps} "
            f"steps. Training {outcome}.",
            PrivacyWarning,
            stacklevel=3,
        )
    if not keys.is_secure(key):
        warnings.warn(CAVEATS["weak_key"], PrivacyWarning, stacklevel=3)
    return allowed


def _shuffled_batches(data: PyTree, size: int, batch_size: int, key: jax.Array) -> Iterator[PyTree]:
    """Each epoch holds every example once. What is left of one starts the next one's batch."""
    random, rows = HostRandom(key, "shuffle"), np.zeros(0, np.int64)
    for epoch in itertools.count():
        rows = np.concatenate([rows, np.argsort(random.uniform(epoch, size))])
        while len(rows) >= batch_size:
            chosen, rows = rows[:batch_size], rows[batch_size:]
            yield jax.tree.map(lambda x, chosen=chosen: x[chosen], data)
