"""Refuses batch normalisation, which mixes examples and so has no per-example gradient."""

from typing import Any, NoReturn

from jax.extend import core

from entrenar_jax.errors import EntrenarError


def refuse() -> NoReturn:
    raise EntrenarError(
        "The model computes batch statistics, as BatchNorm does in training mode. They mix "
        "examples, and their running averages would be released without noise. Use GroupNorm or "
        "LayerNorm; for a pretrained model, set use_running_average=True and freeze the statistics."
    )


def check_error(error: Exception) -> None:
    """Refuses a model whose trace failed because it wants statistics across the batch."""
    if "batch_stats" in str(error) or "unbound axis name" in str(error).lower():
        refuse()


def check_jaxpr(jaxpr: Any) -> None:
    """Refuses a Flax BatchNorm that was allowed to run.

    It would see one example at a time and quietly turn into another layer. Its equations are those
    of any normalisation, so the code that made them is the only way to tell.
    """
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "reduce_sum" and eqn.source_info.traceback is not None:
            callers = {frame.function_name for frame in eqn.source_info.traceback.frames}
            if {"_compute_stats", "BatchNorm.__call__"} <= callers:
                refuse()
    for inner in core.subjaxprs(jaxpr):
        check_jaxpr(inner)


def check_parameter(path: str) -> None:
    if "batch_stats" in path.split("/"):
        raise EntrenarError(
            f"Parameter '{path}' is a running statistic, which gradients should not train. Pass "
            "frozen=lambda path: 'batch_stats' in path, or use GroupNorm or LayerNorm."
        )
