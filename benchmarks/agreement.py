"""The clipped sum by a loop over examples, and the check of every private method against it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import workloads

TOLERANCE = 1e-3


class DisagreementError(Exception):
    """A method does not compute the clipped sum, so its time would mean nothing."""


@dataclasses.dataclass(frozen=True)
class Case:
    """What a method is given. The arrays are NumPy's, so that any process can take them."""

    workload: str
    params: Any
    batch: Any
    max_grad_norm: float


def reference(workload, untied=False):
    """The case, with a norm that clips half of its examples, and its clipped sum."""
    loss, params, batch = workloads.WORKLOADS[workload]()
    params = workloads.untie(params) if untied else params
    norm, total = clip_at_median(loss, params, batch)
    return Case(workload, *jax.device_get((params, batch)), norm), total


def clip_at_median(loss, params, batch):
    """The median norm of the examples' gradients, and their sum when clipped to it."""

    def add(total, params, example, bound):
        grad = jax.grad(loss)(params, example)
        norm = optax.tree.norm(grad)
        return optax.tree.add_scale(total, jnp.minimum(1, bound / norm), grad), norm

    add, batch = jax.jit(add, donate_argnums=0), jax.device_get(batch)

    def loop(bound):
        total, norms = optax.tree.zeros_like(params), []
        for i in range(len(jax.tree.leaves(batch)[0])):
            total, norm = add(total, params, jax.tree.map(lambda x, i=i: x[i], batch), bound)
            norms.append(float(norm))
        return total, norms

    median = float(np.median(loop(np.inf)[1]))
    return median, jax.device_get(loop(median)[0])


def check(label, found, expected):
    """The largest relative error of any one weight's sum. Raises where it is too large."""
    errors = jax.tree.map(
        lambda x, y: float(np.linalg.norm(x - y) / np.linalg.norm(y)), found, expected
    )
    for path, error in jax.tree.leaves_with_path(errors):
        if not error <= TOLERANCE:  # NaN fails too.
            raise DisagreementError(
                f"{label}: the clipped sum of {jax.tree_util.keystr(path)} differs from a loop "
                f"over examples by {error:.2g} of its norm, and {TOLERANCE:g} is allowed. Fix the "
                "method, or leave it out with --methods."
            )
    return max(jax.tree.leaves(errors))
