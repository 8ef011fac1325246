"""The CIFAR ResNet of He et al. (2016), with group norm: batch norm would mix examples."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax

from entrenar_jax.models.layers import convolution, dense
from entrenar_jax.models.mlp import Activation

_GROUPS = 4


class ResNet(nn.Module):
    """A stem, then `blocks` blocks for each of `channels`. Each later stage halves the image."""

    channels: Sequence[int]
    blocks: int
    num_outputs: int
    activation: Activation

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.activation(_normalised_convolution(x, self.channels[0], 1, "stem"))
        for stage, width in enumerate(self.channels):
            for block in range(self.blocks):
                name, stride = f"block_{stage}_{block}", 2 if stage and not block else 1
                y = self.activation(_normalised_convolution(x, width, stride, f"{name}_first"))
                y = _normalised_convolution(y, width, 1, f"{name}_second")
                if stride > 1:
                    skip = f"{name}_skip"
                    x = convolution(x, width, skip, side=1, stride=stride, padding=0, bias=False)
                x = self.activation(x + y)
        return dense(x.mean(axis=(1, 2)), self.num_outputs, "output")


def _normalised_convolution(x: jax.Array, width: int, stride: int, name: str) -> jax.Array:
    x = convolution(x, width, name, side=3, stride=stride, padding=1, bias=False)
    return nn.GroupNorm(math.gcd(_GROUPS, width), epsilon=1e-5, name=f"{name}_norm")(x)
