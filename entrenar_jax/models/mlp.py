"""A multilayer perceptron."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax

from entrenar_jax.models.layers import dense

Activation = Callable[[jax.Array], jax.Array]


class Mlp(nn.Module):
    """Dense layers `hidden_0`, `hidden_1`, ... each followed by `activation`, then `output`."""

    hidden_sizes: Sequence[int]
    num_outputs: int
    activation: Activation

    @nn.compact
    def __call__(self, batch: jax.Array) -> jax.Array:
        return perceptron(batch, self.hidden_sizes, self.num_outputs, self.activation)


def perceptron(
    batch: jax.Array, hidden_sizes: Sequence[int], num_outputs: int, activation: Activation
) -> jax.Array:
    """The layers of `Mlp`, within the module being called. Each example is flattened."""
    x = batch.reshape(len(batch), -1)
    for index, size in enumerate(hidden_sizes):
        x = activation(dense(x, size, f"hidden_{index}"))
    return dense(x, num_outputs, "output")
