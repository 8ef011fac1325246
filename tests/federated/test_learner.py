import flax.linen as nn
import jax
import numpy as np
import pytest

from entrenar_jax import EntrenarError
from entrenar_jax.federated.learner import Encoder
from tests.federated.parties import HOST_NET, HOST_X


def test_each_chunks_gradient_sees_the_dropout_that_its_embeddings_did():
    class Dropping(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            scale = self.param("scale", nn.initializers.ones, (3,))
            return scale * nn.Dropout(0.5, deterministic=not train)(x)

    key, rows, slope = jax.random.key(0), np.ones((20, 3), np.float32), HOST_X[:20]
    encoder = Encoder(Dropping(), (3,), 10, key)
    weights = {"scale": np.ones(3, np.float32)}
    b = encoder.embed(weights, rows, key)
    assert set(b.flat) == {0, 2} and (b[:10] != b[10:]).any()
    gradient = encoder.gradient(weights, rows, key, slope)
    np.testing.assert_allclose(gradient["scale"], (b * slope).sum(axis=0), rtol=1e-5)


def test_divergence_is_named():
    encoder = Encoder(HOST_NET, (3,), -1, jax.random.key(0))
    weights = {name: np.full(x.shape, np.nan, x.dtype) for name, x in HOST_NET.shapes.items()}
    with pytest.raises(EntrenarError, match="no longer finite"):
        encoder.embed(weights, HOST_X[:60])
