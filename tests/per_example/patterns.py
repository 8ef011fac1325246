"""Shorthand for tests of one way to use one weight."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.per_example.reference import assert_matches_loop, normal

X = normal(1, 6, 3, 4)


def score(y):
    """A scalar to which every entry matters in its own way, so that a mix-up of entries shows."""
    y = y.astype(jnp.promote_types(y.dtype, jnp.float32))
    return jnp.sum(jnp.sin(y + np.linspace(0, 2, y.size, dtype=y.dtype).reshape(y.shape)))


def method_of(use, shape, batch=X, **options):
    """Checks `use(w, x)` against the loop, and gives the method for `w`."""
    weight = 0.5 * normal(0, *shape)
    return assert_matches_loop(lambda w, x: score(use(w, x)), weight, batch, **options)["<root>"]


def cases(**named):
    return pytest.mark.parametrize(("shape", "use"), named.values(), ids=named.keys())
