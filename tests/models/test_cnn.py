import jax
import numpy as np
import optax
import pytest

from benchmarks import workloads
from entrenar_jax.models.cnn import MIN_SIDE, Cnn

CNN = Cnn((16, 32), (32,), 10, jax.nn.tanh)
START = jax.jit(CNN.init)


def test_it_equals_the_network_written_in_plain_jax():
    loss, params, (images, labels) = workloads.cnn(batch=3)
    params = jax.tree.map(lambda x: x + 0.01, params)
    names = {"conv_0": "conv1", "conv_1": "conv2", "hidden_0": "hidden", "output": "out"}
    ours = {new: {"kernel": params[n]["w"], "bias": params[n]["b"]} for new, n in names.items()}
    logits = jax.jit(CNN.apply)({"params": ours}, images)
    np.testing.assert_allclose(
        optax.softmax_cross_entropy_with_integer_labels(logits, labels),
        jax.jit(jax.vmap(loss, (None, 0)))(params, (images, labels)),
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("name", "fan_in"), [("conv_0", 64), ("conv_1", 256), ("hidden_0", 512), ("output", 32)]
)
def test_layers_start_uniform_within_one_over_the_root_of_their_inputs(name, fan_in):
    layer = START(jax.random.key(0), np.zeros((1, 28, 28, 1)))["params"][name]
    kernel, bias = (np.asarray(layer[part]) * fan_in**0.5 for part in ("kernel", "bias"))
    assert 0.98 < abs(kernel).max() <= 1
    assert kernel.std() == pytest.approx(3**-0.5, rel=0.1)
    assert 0.5 < abs(bias).max() <= 1


def test_the_smallest_image_leaves_one_pixel():
    shapes = jax.eval_shape(CNN.init, jax.random.key(0), np.zeros((1, MIN_SIDE, MIN_SIDE, 3)))
    assert shapes["params"]["hidden_0"]["kernel"].shape == (32, 32)
