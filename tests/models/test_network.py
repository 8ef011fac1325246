import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from entrenar_jax.models.network import linen_network, nnx_network

BATCH = np.ones((1, 200), np.float32)


class LinenTrain(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        scale = self.param("value", nn.initializers.ones, (200,))
        shift = self.variable("constants", "shift", jnp.zeros, 200).value
        return nn.Dropout(0.5, deterministic=not train)(x * scale) + shift


class LinenDeterministic(nn.Module):
    @nn.compact
    def __call__(self, x, *, deterministic=False):
        return nn.Dropout(0.5)(x * self.param("value", nn.initializers.ones, (200,)), deterministic)


class NnxOwnStream(nnx.Module):
    def __init__(self, rngs):
        self.value = nnx.Param(jnp.ones(200))
        self.shift = nnx.Variable(jnp.zeros(200))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(x * self.value[...]) + self.shift[...]


class NnxGivenStream(NnxOwnStream):
    def __call__(self, x, rngs):
        return self.dropout(x * self.value[...], rngs=rngs)


NETWORKS = {
    "linen, train": lambda: linen_network(LinenTrain(), (200,), jax.random.key(0)),
    "linen, deterministic": lambda: linen_network(LinenDeterministic(), (200,), jax.random.key(0)),
    "nnx, own stream": lambda: nnx_network(NnxOwnStream(nnx.Rngs(0))),
    "nnx, given stream": lambda: nnx_network(NnxGivenStream(None)),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_dropout_follows_the_key_in_training_and_is_off_in_inference(kind):
    network = NETWORKS[kind]()
    weights = network.init() | {"value": 3 * BATCH[0]}
    np.testing.assert_array_equal(network.apply(weights, BATCH, None), 3 * BATCH)
    a, again, b = (network.apply(weights, BATCH, jax.random.key(seed)) for seed in (1, 1, 2))
    assert set(np.unique(a)) == {0, 6}
    assert (a == again).all()
    assert 0.3 < (a != b).mean() < 0.7


@pytest.mark.parametrize(
    ("kind", "name"), [("linen, train", "constants.shift"), ("nnx, own stream", "shift")]
)
def test_a_constant_is_a_frozen_weight_and_random_state_is_none(kind, name):
    network = NETWORKS[kind]()
    assert network.frozen == {"value": False, name: True}
    assert network.shapes.keys() == network.init().keys() == {"value", name}
    shifted = network.apply(network.init() | {name: BATCH[0]}, BATCH, None)
    np.testing.assert_array_equal(shifted, 2 * BATCH)
