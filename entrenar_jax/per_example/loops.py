"""Code that is to run inside a compiled loop, where XLA's CPU convolutions can turn scalar."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from entrenar_jax.per_example import compat, cpu, graph
from entrenar_jax.per_example.evaluate import evaluate


def is_slow_in_a_loop(function: Callable[..., Any], *args: Any) -> bool:
    return _has_cpu_convolution(compat.open_jaxpr(jax.make_jaxpr(function)(*args))[0])


def call_in_a_loop(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with convolutions in forms that stay fast. Not to be differentiated."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    leaves = jax.tree.leaves(args)
    program = graph.from_jaxpr(jaxpr, [True] * len(leaves))
    rewrites = cpu.REWRITES if jax.default_backend() == "cpu" else {}
    inputs = dict(zip(program.inputs, leaves, strict=True))
    results = evaluate(program, inputs, program.outputs, rewrites)
    return jax.tree.structure(shapes).unflatten(map(jnp.asarray, results))


def _has_cpu_convolution(jaxpr: Any) -> bool:
    return jax.default_backend() == "cpu" and (
        any(eqn.primitive.name == "conv_general_dilated" for eqn in jaxpr.eqns)
        or any(map(_has_cpu_convolution, core.subjaxprs(jaxpr)))
    )
