"""A convolution as a product of a patch matrix and a kernel matrix."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def shifted_views(
    x: jax.Array,
    offsets: Sequence[int],
    offset_steps: Sequence[int],
    counts: Sequence[int],
    strides: Sequence[int],
) -> list[jax.Array]:
    """For each offset within a window, that entry of every window. Acts on the leading axes."""
    rest = x.shape[len(offsets) :]
    views = []
    for offset in itertools.product(*map(range, offsets)):
        start = [o * step for o, step in zip(offset, offset_steps, strict=True)]
        stop = [a + (n - 1) * s + 1 for a, n, s in zip(start, counts, strides, strict=True)]
        zeros, ones = [0] * len(rest), [1] * len(rest)
        views.append(lax.slice(x, [*start, *zeros], [*stop, *rest], [*strides, *ones]))
    return views


class Convolution:
    """One `conv_general_dilated` equation.

    In the equation for a weight's gradient the roles turn round: the "kernel" is the gradient of
    the layer's output, the "batch" is its input channels, and the result has the weight's shape.
    """

    def __init__(self, lhs: Sequence[int], rhs: Sequence[int], params: Mapping[str, Any]) -> None:
        self.lhs_spec, self.rhs_spec, out_spec = params["dimension_numbers"]
        self.output_order = [*out_spec[2:], *out_spec[:2]]
        self.batch_groups = params["batch_group_count"]
        self.feature_groups = params["feature_group_count"]
        self.strides, self.dilation = params["window_strides"], params["rhs_dilation"]
        self.padding = [
            (int(low), int(high), int(spacing) - 1)
            for (low, high), spacing in zip(params["padding"], params["lhs_dilation"], strict=True)
        ]
        self.window = [rhs[d] for d in self.rhs_spec[2:]]
        self.padded = [
            low + high + lhs[d] + (lhs[d] - 1) * gaps
            for d, (low, high, gaps) in zip(self.lhs_spec[2:], self.padding, strict=True)
        ]
        self.positions = [
            (size - (window - 1) * dilation - 1) // stride + 1
            for size, window, dilation, stride in zip(
                self.padded, self.window, self.dilation, self.strides, strict=True
            )
        ]

    def patch_rows(self, lhs: jax.Array) -> jax.Array:
        """A weight gradient's left factor: (groups, rows, kernel positions × input channels)."""
        batch, feature, *spatial = self.lhs_spec
        x = lhs.transpose(*spatial, feature, batch)
        x = lax.pad(x, x.dtype.type(0), [*self.padding, (0, 0, 0), (0, 0, 0)])
        views = shifted_views(x, self.positions, self.strides, self.window, self.dilation)
        rows = math.prod(views[0].shape[:-1])
        patches = jnp.concatenate(views, axis=-1).reshape(rows, len(views), self.batch_groups, -1)
        return patches.transpose(2, 0, 1, 3).reshape(self.batch_groups, rows, -1)

    def kernel_rows(self, rhs: jax.Array) -> jax.Array:
        """A weight gradient's right factor: (groups, rows, output channels)."""
        output, feature, *spatial = self.rhs_spec
        x = rhs.transpose(*spatial, feature, output)
        return x.reshape(math.prod(x.shape[:-1]), self.batch_groups, -1).swapaxes(0, 1)
