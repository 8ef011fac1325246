"""The methods that run in JAX: plain training, ours, and jax_privacy."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import entrenar_jax as ej
from benchmarks.workloads import WORKLOADS

LEARNING_RATE = 1e-3
NOISE_MULTIPLIER = 1.0


def _size(batch):
    return len(jax.tree.leaves(batch)[0])


def _repeated(batch, times):
    return jax.tree.map(lambda x: np.concatenate([x] * times), batch)


class Program:
    """A jitted function of `(state, batch, *rest)`. Only a step replaces its state."""

    def __init__(self, function, state, batch, *rest, is_step, clipped_sum=None):
        self._function = jax.jit(function, donate_argnums=(0,) if is_step else ())
        # A copy owns its memory. One that shared NumPy's could not be donated.
        self._state = jax.tree.map(jnp.copy, jax.device_put(state))
        self._batch, self._rest = jax.device_put((batch, rest))
        self._is_step, self._clipped_sum = is_step, clipped_sum

    def compile(self):
        start = time.perf_counter()
        self._compiled = self._function.lower(self._state, self._batch, *self._rest).compile()
        seconds = time.perf_counter() - start
        memory = self._compiled.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        return {
            "compile_seconds": seconds,
            "compiled_bytes": held + memory.temp_size_in_bytes - memory.alias_size_in_bytes,
            "temporary_bytes": memory.temp_size_in_bytes,
        }

    def run(self):
        """The seconds that each of the program's batches takes."""
        seconds, result = self._timed(self._batch)
        if self._is_step:
            self._state = result
        return [seconds]

    def clipped_sum(self):
        return jax.device_get(self._clipped_sum() if self._is_step else self._timed(self._batch)[1])

    def _timed(self, batch):
        jax.block_until_ready(batch)
        start = time.perf_counter()
        result = jax.block_until_ready(self._compiled(self._state, batch, *self._rest))
        return time.perf_counter() - start, result

    def allocator_peak(self):
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]


class _PrivateStep(Program):
    """`train_step`, on the same few batches again and again."""

    def __init__(self, train_step, state, batches, key):
        super().__init__(train_step, state, batches[0], key, is_step=True)
        self._batches = jax.device_put(batches)

    def run(self):
        times = []
        for batch in self._batches:
            # Renumbering a batch would void a real run's guarantee. Here it lets one run twice.
            batch = dataclasses.replace(batch, step=jnp.copy(self._state.step))
            seconds, (self._state, metrics) = self._timed(batch)
            if not metrics["applied"]:
                raise RuntimeError("The step refused its batch.")
            times.append(seconds)
        return times


def _mean_gradient(loss):
    return jax.grad(lambda params, batch: jax.vmap(loss, (None, 0))(params, batch).mean())


def plain_gradient(loss, params, batch, norm):
    return Program(_mean_gradient(loss), params, batch, is_step=False)


def plain(loss, params, batch, norm):
    optimizer = optax.sgd(LEARNING_RATE)

    def step(state, batch):
        updates, opt_state = optimizer.update(_mean_gradient(loss)(state[0], batch), state[1])
        return optax.apply_updates(state[0], updates), opt_state

    return Program(step, (params, optimizer.init(params)), batch, is_step=True)


def ours_gradient(loss, params, batch, norm):
    return Program(ej.clipped_grad(loss, norm), params, batch, is_step=False)


def _ours(loss, params, data, norm, sample_rate, quantiles):
    privacy = ej.DpSgdConfig(norm, NOISE_MULTIPLIER, sample_rate=sample_rate, strict_budget=False)
    init, train_step = ej.make_train_step(
        loss, optax.sgd(LEARNING_RATE), privacy=privacy, num_examples=_size(data)
    )
    sample_key, key = jax.random.split(ej.secure_key())
    draw = functools.partial(ej.poisson_batches, data, privacy, sample_key)
    by_size = np.argsort([batch.mask.sum() for batch in draw(steps=1 if sample_rate == 1 else 200)])
    steps = [int(by_size[int(quantile * len(by_size))]) for quantile in quantiles]
    batches = [next(draw(steps=1, start_step=step)) for step in steps]
    return _PrivateStep(train_step, init(params), batches, key)


def ours(loss, params, batch, norm):
    """At a sample rate of 1 every batch holds just the examples that the other methods get."""
    return _ours(loss, params, batch, norm, 1.0, [0.5])


def ours_poisson(loss, params, batch, norm):
    """The fastest of many sampled batches would be the smallest, so time one from each quarter."""
    return _ours(loss, params, _repeated(batch, 100), norm, 0.01, [1 / 8, 3 / 8, 5 / 8, 7 / 8])


def jax_privacy(loss, params, batch, norm, microbatch_size):
    from jax_privacy import clipped_grad, noise_addition

    size = _size(batch)
    clipped = clipped_grad(
        loss,
        l2_clip_norm=norm,
        normalize_by=size,
        keep_batch_dim=False,
        microbatch_size=microbatch_size if microbatch_size < size else None,
    )
    privatizer = noise_addition.gaussian_privatizer(stddev=NOISE_MULTIPLIER * clipped.sensitivity())
    optimizer = optax.chain(privatizer, optax.sgd(LEARNING_RATE))

    def step(state, batch):
        updates, opt_state = optimizer.update(clipped(state[0], batch), state[1])
        return optax.apply_updates(state[0], updates), opt_state

    def clipped_sum():
        return jax.jit(lambda *args: optax.tree.scale(size, clipped(*args)))(params, batch)

    state = params, optimizer.init(params)
    return Program(step, state, batch, is_step=True, clipped_sum=clipped_sum)


_METHODS = {
    method.__name__: method
    for method in (plain_gradient, plain, ours_gradient, ours, ours_poisson, jax_privacy)
}


def build(method, case, *, batch_times=1, **setting):
    make = functools.partial(_METHODS[method], **setting)
    # A tiny model pays for the imports and the compiler's start, which are no model's cost.
    tiny = make(lambda w, x: jnp.tanh(x @ w).sum(), np.ones((4, 4), "f"), np.ones((8, 4), "f"), 1.0)
    tiny.compile()
    tiny.run()
    loss = WORKLOADS[case.workload](batch=1)[0]
    return make(loss, case.params, _repeated(case.batch, batch_times), case.max_grad_norm)
