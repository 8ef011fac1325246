"""How much of `fit` is spent on the host: python -m benchmarks.loop

Compares its time per step with that of the same steps in one `lax.scan` with the data on the
device and the rows drawn beforehand. Compilation is left out of both.
"""

import dataclasses
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import entrenar_jax as ej

SIZE, SCANNED, SECONDS, ROUNDS = 50_000, 500, 4, 3
# The layers' widths, and the batch size.
MODELS = (((20, 2), 64), ((100, 32, 2), 256), ((784, 128, 10), 256))


def loss(layers, example):
    x, label = example
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return optax.softmax_cross_entropy_with_integer_labels(x @ layers[-1][0] + layers[-1][1], label)


def device_timer(params, data, batch_size, dp):
    key = ej.secure_key()
    init, step = ej.make_train_step(loss, optax.adam(1e-3), privacy=dp, num_examples=SIZE)
    if dp:
        drawn = ej.poisson_batches(np.arange(SIZE), dp, key, steps=SCANNED)
        batches = jax.tree.map(lambda *leaves: np.stack(leaves), *drawn)
    else:
        batches = np.random.default_rng(0).integers(SIZE, size=(SCANNED, batch_size))
    arguments = jax.device_put((init(params), data, batches, key))

    @jax.jit
    def scan(state, data, batches, key):
        def one(state, batch):
            rows = jax.tree.map(lambda x: x[batch.data if dp else batch], data)
            return step(state, dataclasses.replace(batch, data=rows) if dp else rows, key)

        return jax.lax.scan(one, state, batches)

    def seconds_per_step():
        jax.block_until_ready(scan(*arguments))
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < SECONDS / 3:
            jax.block_until_ready(scan(*arguments))
            calls += 1
        return (time.perf_counter() - start) / (calls * SCANNED)

    return seconds_per_step


def fit_seconds_per_step(params, data, batch_size, dp, steps):
    marks = []
    ej.fit(
        loss,
        params,
        optax.adam(1e-3),
        data,
        privacy=dp,
        steps=steps,
        batch_size=None if dp else batch_size,
        callbacks=[lambda result: marks.append((time.perf_counter(), result.history[-1]["step"]))],
        progress=False,
    )
    (start, first), (end, last) = marks[0], marks[-1]
    return (end - start) / (last - first)


def main():
    print("| Layers | Batch | Private | Device, µs a step | fit, µs a step | Host's share |")
    print("|---|--:|---|--:|--:|--:|")
    random = np.random.default_rng(0)
    for widths, batch_size in MODELS:
        data = random.normal(size=(SIZE, widths[0])).astype("f"), random.integers(2, size=SIZE)
        shapes = itertools.pairwise(widths)
        params = [(random.normal(0, 0.1, s).astype("f"), np.zeros(s[1], "f")) for s in shapes]
        budget = ej.PrivacyBudget(100.0, 1e-6)
        for dp in (ej.DpSgdConfig(sample_rate=batch_size / SIZE, budget=budget), None):
            timer, device, whole = device_timer(params, data, batch_size, dp), [], []
            for index in range(ROUNDS):
                device.append(timer())
                # Another length in each round, or the accountant's cache would hide its cost.
                steps = int(SECONDS / device[0]) + 50 * index
                whole.append(fit_seconds_per_step(params, data, batch_size, dp, steps))
            device, whole = min(device), min(whole)
            print(
                f"| {'–'.join(map(str, widths))} | {batch_size} | {'yes' if dp else 'no'} | "
                f"{device * 1e6:.0f} | {whole * 1e6:.0f} | {1 - device / whole:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
