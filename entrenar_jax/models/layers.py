"""Linen layers that start as PyTorch's do, since learning rates are tuned to an initialisation."""

import math

import flax.linen as nn
import jax


def dense(x: jax.Array, size: int, name: str) -> jax.Array:
    """A dense layer of the module being called."""
    start = _uniform(x.shape[-1])
    return nn.Dense(size, kernel_init=start, bias_init=start, name=name)(x)


def convolution(
    x: jax.Array, channels: int, name: str, *, side: int, stride: int, padding: int, bias: bool
) -> jax.Array:
    """A square convolution of the module being called, on images with channels last."""
    start = _uniform(side * side * x.shape[-1])
    return nn.Conv(
        channels,
        (side, side),
        stride,
        padding,
        use_bias=bias,
        kernel_init=start,
        bias_init=start,
        name=name,
    )(x)


def _uniform(fan_in: int) -> nn.initializers.Initializer:
    bound = 1 / math.sqrt(fan_in)
    return lambda key, shape, dtype=None, *_: jax.random.uniform(key, shape, dtype, -bound, bound)
