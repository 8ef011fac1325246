"""A convolution as a product of a patch matrix and a kernel matrix."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from entrenar_jax.per_example.windows import Slide, padded, patches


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
        self.padding = [
            (int(low), int(high), int(spacing) - 1)
            for (low, high), spacing in zip(params["padding"], params["lhs_dilation"], strict=True)
        ]
        self.slides = []
        for axis, (low, high, gaps) in enumerate(self.padding):
            size, taps = lhs[self.lhs_spec[2 + axis]], rhs[self.rhs_spec[2 + axis]]
            stride, dilation = params["window_strides"][axis], params["rhs_dilation"][axis]
            room = low + high + (size - 1) * (gaps + 1) - (taps - 1) * dilation
            self.slides.append(Slide(room // stride + 1, stride, taps, dilation))

    def patch_rows(self, lhs: jax.Array) -> jax.Array:
        """A weight gradient's left factor: (groups, rows, kernel positions × input channels)."""
        batch, feature, *spatial = self.lhs_spec
        turned = tuple(Slide(s.taps, s.dilation, s.count, s.stride) for s in self.slides)
        x = padded(
            lhs.transpose(feature, *spatial, batch), 0, [(0, 0, 0), *self.padding, (0, 0, 0)]
        )
        rows = patches(x, turned)
        rows = rows.reshape(len(rows), -1, self.batch_groups, lhs.shape[batch] // self.batch_groups)
        return rows.transpose(2, 0, 1, 3).reshape(self.batch_groups, len(rows), -1)

    def kernel_rows(self, rhs: jax.Array) -> jax.Array:
        """A weight gradient's right factor: (groups, rows, output channels)."""
        output, feature, *spatial = self.rhs_spec
        x = rhs.transpose(feature, *spatial, output)
        return x.reshape(math.prod(x.shape[:-1]), self.batch_groups, -1).swapaxes(0, 1)
