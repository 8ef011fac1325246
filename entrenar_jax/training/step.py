"""The one training step, private or not."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from entrenar_jax import checks, trees
from entrenar_jax.errors import EntrenarError
from entrenar_jax.per_example.gradients import loss_arguments
from entrenar_jax.per_example.plan import Plan, split_loss
from entrenar_jax.privacy.config import DpSgdConfig
from entrenar_jax.privacy.sampling import Batch, require_config
from entrenar_jax.random import keys
from entrenar_jax.training import ordinary
from entrenar_jax.training.guard import Guard
from entrenar_jax.training.private import private_gradient
from entrenar_jax.training.state import Flag, Mechanism, TrainState, strongly_typed, with_flags
from entrenar_jax.transforms.clipping import ClipState
from entrenar_jax.transforms.noise import NoiseState
from entrenar_jax.trees import Frozen, PyTree


def make_train_step(
    loss: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    *,
    privacy: DpSgdConfig | None,
    num_examples: int | None = None,
    has_aux: bool = False,
    has_key: bool | None = None,
    frozen: Frozen = None,
    chunk_size: int | None = None,
    unprotected_metrics: bool = False,
) -> tuple[Callable[..., TrainState], Callable[..., tuple[TrainState, dict[str, Any]]]]:
    """`init(params)` and a jitted, stateless `train_step(state, batch, key)`.

    A private step takes the batches of `poisson_batches`, in order. It clips, adds noise, divides
    by the expected batch size and calls the optimizer. Given a batch out of order, or past a strict
    budget, it changes nothing and leaves a status for `privacy_spent`. One key serves a whole run.

    The step returns the new state and a dict with `step` and `applied`. An ordinary step adds the
    batch's mean `loss` and `aux`, and `batch_size`.

    Ordinary training can keep state in the model: after `init(params, model_state)` the loss is
    `loss(params, batch, model_state[, key])` on a whole batch, and returns its mean loss, the new
    model state, and with `has_aux` a third item.

    Args:
        loss: `loss(params, example)` or `loss(params, example, key)`, a scalar for one example.
        optimizer: Any optax optimizer. It must not clip per example or add noise itself.
        privacy: The config, or None for ordinary training on any batches.
        num_examples: The size of the data set, which is treated as public. Needed with `privacy`.
        has_aux: The loss returns `(loss, aux)`.
        has_key: The loss takes a key. By default, whether it has a third positional parameter that
            is required or is named `key` or `rng`.
        frozen: Parameters that get no gradient, noise or optimizer state; see `per_example_grad`.
        chunk_size: How many examples to work on at a time. Gradients accumulate over the chunks.
        unprotected_metrics: Report `loss`, `aux` and `batch_size` from a private step too. They
            carry no noise, and the record says that they are outside the guarantee.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise EntrenarError(
            f"optimizer must be like optax.adam(1e-3), got {checks.shown(optimizer)}."
        )
    guard = None
    if privacy is not None:
        require_config(privacy)
        num_examples = checks.count("num_examples", num_examples, least=1)
        guard = Guard(privacy, num_examples)
    if chunk_size is not None:
        checks.count("chunk_size", chunk_size, least=1)
    mechanism = Mechanism(privacy, None if privacy is None else num_examples)
    reports = privacy is None or unprotected_metrics

    def reporting_loss(*args: Any) -> tuple[jax.Array, dict[str, Any]]:
        value, aux = split_loss(loss(*args), has_aux)
        report = {"loss": value, "aux": aux} if has_aux else {"loss": value}
        return value, report if reports else {}

    def init(params: PyTree, model_state: PyTree = None) -> TrainState:
        held = strongly_typed(trees.hold_static(params))
        trained = _trained_part(held, trees.trainable_flags(held, frozen))
        if guard:
            guard.check_model(trained, model_state)
        opt_state, model_state = strongly_typed((optimizer.init(trained), model_state))
        _check_optimizer(opt_state)
        step, flags, extra_steps = (jnp.int32(0) for _ in range(3))
        stamp = jnp.array(mechanism.stamp())
        return TrainState(step, opt_state, model_state, held, flags, extra_steps, stamp, mechanism)

    @jax.jit
    def train_step(state: TrainState, batch: Any, key: jax.Array) -> tuple[TrainState, Any]:
        _check_state(state, mechanism)
        key, held, stateful = keys.as_key(key), state._params, state.model_state is not None
        if guard:
            guard.check_batch(batch)
        data, mask = (batch.data, batch.mask) if isinstance(batch, Batch) else (batch, None)
        takes_key = _takes_key(loss, 2 + stateful) if has_key is None else has_key
        examples = loss_arguments(data, jax.random.fold_in(key, state.step) if takes_key else None)
        trainable = trees.trainable_flags(held, frozen)
        if privacy is None or guard is None:
            of_batch = (
                ordinary.stateful(loss, has_aux) if stateful else ordinary.mean_of(reporting_loss)
            )
            grads, model_state, report = ordinary.gradient(
                of_batch, held, trainable, state.model_state, examples, mask, chunk_size
            )
            new, applied = _apply(optimizer, state, trainable, grads), jnp.bool(True)
            new = dataclasses.replace(new, model_state=model_state)
        else:
            plan = Plan(reporting_loss, held, examples, has_aux=True, frozen=frozen)
            grads, report = private_gradient(plan, examples, batch, privacy, key, chunk_size)
            report = jax.tree.map(lambda x: ordinary.masked_mean(x, mask), report)
            applied, flags = guard.review(state, batch, key)
            new = _apply(optimizer, state, trainable, grads)
            new = jax.tree.map(lambda a, b: b if a is b else jnp.where(applied, a, b), new, state)
            new = with_flags(new, flags | int(Flag.UNPROTECTED_METRICS) * unprotected_metrics)
        metrics = {"step": new.step, "applied": applied} | report
        if reports:
            size = trees.count_examples(data, "batch")
            metrics["batch_size"] = jnp.int32(size if mask is None else mask.sum())
        return new, metrics

    return init, train_step


def _trained_part(held: PyTree, trainable: list[bool], leaves: list[Any] | None = None) -> PyTree:
    """The tree that the optimizer sees: None where nothing is trained, and no half precision."""
    own, treedef = jax.tree.flatten(held)
    leaves = trees.select(own, trainable) if leaves is None else leaves
    wide = [x.astype(trees.at_least_float32(x.dtype)) for x in leaves]
    return trees.drop_static(treedef.unflatten(trees.fill([None] * len(own), trainable, wide)))


def _apply(
    optimizer: optax.GradientTransformation,
    state: TrainState,
    trainable: list[bool],
    grads: list[jax.Array],
) -> TrainState:
    leaves, treedef = jax.tree.flatten(state._params)
    updates, opt_state = optimizer.update(
        _trained_part(state._params, trainable, grads),
        state.opt_state,
        _trained_part(state._params, trainable),
    )
    trained = optax.apply_updates(trees.select(leaves, trainable), jax.tree.leaves(updates))
    params = treedef.unflatten(trees.fill(leaves, trainable, jax.tree.leaves(trained)))
    return dataclasses.replace(state, step=state.step + 1, opt_state=opt_state, _params=params)


def _check_optimizer(opt_state: PyTree) -> None:
    def is_ours(node: Any) -> bool:
        return isinstance(node, ClipState | NoiseState)

    if any(map(is_ours, jax.tree.leaves(opt_state, is_ours))):
        raise EntrenarError(
            "The step clips and adds noise itself, as its privacy config says. Take "
            "clip_per_example and add_noise out of the optimizer."
        )


def _check_state(state: Any, mechanism: Mechanism) -> None:
    if not isinstance(state, TrainState):
        raise EntrenarError(
            f"train_step takes the state that init(params) gives, got {type(state).__name__}."
        )
    if state._mechanism != mechanism:
        raise EntrenarError(
            f"This state was trained with {state._mechanism}, but the step has {mechanism}. The "
            "accounting holds only for settings fixed in advance. To start a separate run, whose "
            "privacy adds to this one's, call init(state.params) and use a fresh key."
        )


def _takes_key(loss: Callable[..., Any], place: int) -> bool:
    try:
        parameters = inspect.signature(loss).parameters.values()
    except (TypeError, ValueError):
        return False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(p.default is p.empty or p.name in ("key", "rng") for p in positional[place:][:1])
