"""Random losses: views of shared weights, used in random ways, inside random control flow."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.per_example.patterns import score

ROWS, WIDTH, EXAMPLES = 3, 4, 6


class Program:
    """A view is a function from the parameters to an array, and a layer maps (params, h, ids) to h.

    Views are built from the outside in: asked for a shape, each picks an operation that gives that
    shape and asks for the operation's operands in turn, until it settles on a parameter.
    """

    def __init__(self, seed):
        self._random = np.random.default_rng(seed)
        self.params = {}
        self._layers = [self._layer(depth=2) for _ in range(2)]
        self.batch = (
            self._normal(EXAMPLES, ROWS, WIDTH),
            self._random.integers(-2, 6, (EXAMPLES, ROWS), np.int32),
        )

    def loss(self, params, example):
        h, ids = example
        for layer in self._layers:
            h = layer(params, h, ids)
        return score(h)

    def _normal(self, *shape):
        return self._random.normal(size=shape).astype(np.float32)

    def _pick(self, *options):
        return options[self._random.integers(len(options))]

    def _parameter(self, shape):
        """Often one that is already in use, whole or in part."""
        fits = [
            name
            for name, x in self.params.items()
            if x.shape == shape or (x.size >= math.prod(shape) and self._random.random() < 0.3)
        ]
        if not fits or self._random.random() < 0.3:
            name = f"w{len(self.params)}"
            self.params[name] = 0.5 * self._normal(*shape)
            return lambda p: p[name]
        name = self._pick(*fits)
        old = self.params[name].shape
        if len(old) == len(shape) and all(np.greater_equal(old, shape)):
            start = self._random.integers(np.subtract(old, shape) + 1).tolist()
            return lambda p: lax.slice(p[name], start, np.add(start, shape).tolist())
        return lambda p: p[name].ravel()[: math.prod(shape)].reshape(shape)

    def _view(self, *shape, depth=None):
        depth = self._pick(0, 1, 2, 3) if depth is None else depth
        if depth == 0:
            return self._parameter(shape)
        shapes, operation = self._operation(shape)
        operands = [self._view(*own, depth=depth - 1) for own in shapes]
        return lambda p: operation(*(operand(p) for operand in operands))

    def _operation(self, shape):
        """The shapes of some operands, and a function of them that gives `shape`."""
        axis = int(self._random.integers(len(shape)))
        size, order = shape[axis], self._random.permutation(len(shape)).tolist()
        vector = self._normal(*(size if d == axis else 1 for d in range(len(shape))))
        matrix, start = self._normal(2, shape[-1]), self._pick(0, 1, 2)
        first = self._pick(*(n for n in (1, 2, 3, 4) if math.prod(shape) % n == 0))

        def sized(*sizes):
            return (*shape[:axis], *sizes, *shape[axis + 1 :])

        options = [
            ([tuple(shape[d] for d in order)], lambda w: w.transpose(np.argsort(order))),
            ([(first, math.prod(shape) // first)], lambda w: w.reshape(shape)),
            ([sized(size + 2)], lambda w: lax.slice_in_dim(w, start, start + size, axis=axis)),
            ([sized(2 * size)], lambda w: jnp.split(w, 2, axis)[start % 2]),
            ([sized(3, size)], lambda w: jnp.unstack(w, axis=axis)[start]),
            ([shape], lambda w: jnp.flip(w, axis)),
            ([shape], lambda w: w * vector),
            ([shape], lambda w: -w / 1.5),
            ([shape, shape], jnp.subtract),
            ([(*shape[:-1], 2)], lambda w: w @ matrix / 2),
            ([sized(1)], lambda w: jnp.broadcast_to(w, shape)),
            ([shape], jnp.sin),
        ]
        if size > 1:
            widths = [(0, 0)] * axis + [(start % 2, 1 - start % 2)]
            widths += [(0, 0)] * (len(shape) - axis - 1)
            options += [
                ([sized(1), sized(size - 1)], lambda *parts: jnp.concatenate(parts, axis)),
                ([sized(size - 1)], lambda w: jnp.pad(w, widths)),
            ]
        return self._pick(*options)

    def _use(self):
        """The shape of a weight, and a function of (weight, h, ids) that gives the shape of h."""
        dilation = self._pick(1, 2)

        def convolve(w, h, _):
            options = {"feature_group_count": WIDTH // w.shape[1], "rhs_dilation": (dilation,)}
            numbers = ("NWC", "WIO", "NWC")
            return lax.conv_general_dilated(
                h[None], w, (1,), "SAME", dimension_numbers=numbers, **options
            )[0]

        return self._pick(
            ((WIDTH, WIDTH), lambda w, h, _: h @ w),
            ((WIDTH, WIDTH), lambda w, h, _: jax.vmap(lambda row: w @ row)(h)),
            ((ROWS, ROWS), lambda w, h, _: w @ h),
            ((2, WIDTH, 2), lambda w, h, _: jnp.einsum("td,adb->tab", h, w).reshape(h.shape)),
            ((WIDTH, ROWS, WIDTH), lambda w, h, _: jnp.einsum("td,dte->te", h, w)),
            ((2, WIDTH, WIDTH), lambda w, h, ids: jnp.einsum("td,tde->te", h, w[ids % 2])),
            ((WIDTH, WIDTH), lambda w, h, ids: h * w[ids]),
            ((WIDTH, WIDTH), lambda w, h, ids: h + w[:, ids[0]]),
            ((2, self._pick(2, WIDTH), WIDTH), convolve),
            ((WIDTH,), lambda w, h, _: h + w),
        )

    def _layer(self, depth):
        kinds = ("plain", "stacked", "recurrent", "remat", "jit", "pair", "cond")
        chances = (0.3, 0.2, 0.2, 0.1, 0.03, 0.14, 0.03)
        kind = self._random.choice(kinds, p=chances) if depth else "plain"
        reverse = self._pick(False, True)
        if kind in ("plain", "stacked"):
            shape, use = self._use()

            def apply(w, h, ids):
                return 0.5 * h + jnp.tanh(use(w, h, ids))

            if kind == "plain":
                view = self._view(*shape)
                return lambda p, h, ids: apply(view(p), h, ids)
            view, step = self._view(2, *shape), self._pick(apply, jax.checkpoint(apply))
            return lambda p, h, ids: lax.scan(
                lambda h, w: (step(w, h, ids), None), h, view(p), reverse=reverse
            )[0]
        inner = self._layer(depth - 1)
        if kind == "recurrent":
            return lambda p, h, ids: lax.scan(
                lambda h, shift: (inner(p, h, ids + shift), None), h, ids[:2], reverse=reverse
            )[0]
        if kind == "pair":
            other = self._layer(depth - 1)
            return lambda p, h, ids: other(p, inner(p, h, ids), ids)
        if kind == "cond":
            return lambda p, h, ids: lax.cond(ids[0] < 4, inner, lambda p, h, _: h, p, h, ids)
        return jax.checkpoint(inner) if kind == "remat" else jax.jit(inner)
