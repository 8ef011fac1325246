"""Checks that a transform is given the kind of gradient that it expects."""

from typing import Any

import jax
import numpy as np

from entrenar_jax import trees
from entrenar_jax.per_example.blocks import PerExample
from entrenar_jax.trees import PyTree


def is_per_example(node: Any) -> bool:
    return isinstance(node, PerExample)


def record_shapes(params: PyTree) -> trees.Static:
    """The parameters' shapes by path, for a transform's state: `update` may get no parameters."""
    leaves = jax.tree.leaves_with_path(params)
    return trees.Static(tuple((jax.tree_util.keystr(path), np.shape(x)) for path, x in leaves))


def with_shapes(updates: PyTree, shapes: trees.Static) -> list[tuple[str, Any, Any]]:
    """Each leaf's name, the leaf, and its parameter's shape, or None where that is unknown."""
    known = dict(shapes.value)
    return [
        (trees.path_name(path), leaf, known.get(jax.tree_util.keystr(path)))
        for path, leaf in jax.tree.leaves_with_path(updates, is_per_example)
    ]
