"""A multilayer perceptron."""

from collections.abc import Callable

import flax.linen as nn
import jax


class Mlp(nn.Module):
    """Dense layers `hidden_0`, `hidden_1`, ... each followed by `activation`, then `output`."""

    hidden_sizes: tuple[int, ...]
    num_outputs: int
    activation: Callable[[jax.Array], jax.Array]

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        for index, size in enumerate(self.hidden_sizes):
            features = self.activation(nn.Dense(size, name=f"hidden_{index}")(features))
        return nn.Dense(self.num_outputs, name="output")(features)
