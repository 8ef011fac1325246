"""The expected values follow the algorithms in PyTorch's documentation."""

import numpy as np
import pytest

from entrenar_jax.experiment.optimizers import build_optimizer
from entrenar_jax.experiment.schema.optimizer import Optimizer

GRADIENTS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


def updates(**options):
    optimizer = build_optimizer(Optimizer(learning_rate=0.1, **options))
    state = optimizer.init(np.zeros(3, np.float32))
    for gradient in GRADIENTS:
        update, state = optimizer.update(gradient, state)
        yield gradient, update


@pytest.mark.parametrize(("momentum", "nesterov"), [(0.0, False), (0.8, False), (0.8, True)])
def test_sgd_follows_pytorchs_rule(momentum, nesterov):
    buffer = 0
    for gradient, update in updates(name="sgd", momentum=momentum, nesterov=nesterov):
        buffer = momentum * buffer + gradient
        direction = gradient + momentum * buffer if nesterov else buffer
        np.testing.assert_allclose(update, -0.1 * direction, atol=1e-6)


def test_adam_follows_pytorchs_rule():
    mean = square = 0
    for t, (gradient, update) in enumerate(updates(name="adam", beta1=0.7, beta2=0.9, eps=0.1), 1):
        mean = 0.7 * mean + 0.3 * gradient
        square = 0.9 * square + 0.1 * gradient**2
        direction = mean / (1 - 0.7**t) / (np.sqrt(square / (1 - 0.9**t)) + 0.1)
        np.testing.assert_allclose(update, -0.1 * direction, atol=1e-6)
