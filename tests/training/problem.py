"""A small regression, whose gradient is known in closed form."""

import jax
import numpy as np

import entrenar_jax as ej

SIZE = 40
_RNG = np.random.default_rng(0)
_X = _RNG.normal(size=(SIZE, 3)).astype(np.float32)
DATA = {"x": _X, "y": _X @ np.float32([1, -2, 0.5]) + 1}
PARAMS = {"b": np.float32(0.5), "w": np.float32([0.1, 0.2, -0.3])}

PRIVATE = ej.DpSgdConfig(max_grad_norm=2.0, noise_multiplier=2.0, sample_rate=0.25)
NO_NOISE = PRIVATE.with_noise_multiplier(0.0).with_strict_budget(False)


def three_steps():
    """A strict budget that ends between the third step and the fourth."""
    between = (PRIVATE.epsilon_spent(3) + PRIVATE.epsilon_spent(4)) / 2
    return PRIVATE.with_budget(ej.PrivacyBudget(between, 1e-5))


def loss(params, example):
    return (example["x"] @ params["w"] + params["b"] - example["y"]) ** 2 / 2


def flat(params):
    return np.append(params["b"], params["w"])


def gradients(theta, data):
    """One row for each example, ordered as `flat` is."""
    design = np.column_stack([np.ones(len(data["x"])), data["x"]])
    return (design @ theta - data["y"])[:, None] * design


def examples(batch):
    return jax.tree.map(lambda x: x[batch.mask], batch.data)


def draw(privacy, steps, key=None, data=DATA):
    key = jax.random.key(0) if key is None else key
    return list(ej.poisson_batches(data, privacy, key, steps=steps))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def caveats(state):
    return {caveat["code"] for caveat in ej.privacy_spent(state).caveats}
