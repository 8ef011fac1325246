"""Flax NNX models as a pure loss and a tree of parameters."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from entrenar_jax.errors import EntrenarError


def from_nnx(
    model: nnx.Module, loss: Callable[[Any, Any], Any], *, wrt: Any = nnx.Param
) -> tuple[Callable[..., Any], nnx.State]:
    """Turns `loss(model, example)` into `loss(params, example, key=None)`, and gives the params.

    Shared variables stay tied. With a key, the model's random streams are reseeded from it, so
    dropout differs between examples and steps. Changes to other variables are discarded. After
    training, `nnx.update(model, result.params)` puts the result into the model.

    Args:
        model: The model, in the mode to train it in.
        loss: A scalar for one example.
        wrt: An NNX filter for the variables to train, such as `nnx.LoRAParam`.
    """
    if not isinstance(model, nnx.Module):
        raise EntrenarError(f"from_nnx takes an nnx.Module first, got {type(model).__name__}.")
    graphdef, params, streams, rest = nnx.split(model, wrt, nnx.RngKey, ...)

    def pure_loss(params: nnx.State, example: Any, key: jax.Array | None = None) -> Any:
        leaves, treedef = jax.tree.flatten(streams)
        if key is not None:
            leaves = [
                jax.random.split(jax.random.fold_in(key, index), old.shape)
                for index, old in enumerate(leaves)
            ]
        return loss(
            nnx.merge(graphdef, params, treedef.unflatten(leaves), rest, copy=True), example
        )

    return pure_loss, params
