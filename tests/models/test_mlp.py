import jax
import numpy as np
import pytest

from entrenar_jax.models.mlp import Mlp


@pytest.mark.parametrize("hidden_sizes", [(), (4,), (4, 6)])
def test_output_equals_the_layers_applied_by_hand(hidden_sizes):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(5, 3)).astype(np.float32)
    network = Mlp(hidden_sizes, 2, jax.nn.tanh)
    shapes = jax.eval_shape(network.init, jax.random.key(0), features)["params"]
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)

    expected = features
    for index, size in enumerate(hidden_sizes):
        layer = params[f"hidden_{index}"]
        expected = np.tanh(expected @ layer["kernel"] + layer["bias"])
        assert expected.shape == (5, size)
    expected = expected @ params["output"]["kernel"] + params["output"]["bias"]

    np.testing.assert_allclose(network.apply({"params": params}, features), expected, atol=1e-5)
