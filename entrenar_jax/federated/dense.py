"""A stack of dense layers, as a config or a Keras definition describes it."""

import dataclasses
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "tanh": jax.nn.tanh,
    "relu": jax.nn.relu,
    "linear": lambda x: x,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "softmax": jax.nn.softmax,
}
_WITHIN_ROOT_OF_FAN_IN = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


@dataclasses.dataclass(frozen=True)
class Layer:
    units: int
    activation: str
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = _WITHIN_ROOT_OF_FAN_IN
    bias_init: nn.initializers.Initializer = nn.initializers.zeros


class DenseStack(nn.Module):
    """Its layers are named `Dense_0`, `Dense_1` and so on."""

    layers: tuple[Layer, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            dense = nn.Dense(
                layer.units,
                use_bias=layer.use_bias,
                kernel_init=layer.kernel_init,
                bias_init=layer.bias_init,
            )
            x = ACTIVATIONS[layer.activation](dense(x))
        return x
