"""The files that a run leaves: its weights and its summary."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from entrenar_jax.experiment.folder import SUMMARY, WEIGHTS, write_whole
from entrenar_jax.experiment.plan import Plan
from entrenar_jax.experiment.schema.config import Config
from entrenar_jax.training.loop import FitResult

SUMMARY_VERSION = 1
WEIGHTS_VERSION = 1


def write_outputs(folder: Path, config: Config, plan: Plan, result: FitResult) -> None:
    """The summary comes last, so that it marks a finished run."""
    write_whole(folder / WEIGHTS, _weights(config, result))
    summary = json.dumps(_summary(config, plan, result), indent=2, allow_nan=False)
    write_whole(folder / SUMMARY, f"{summary}\n".encode())


def _weights(config: Config, result: FitResult) -> bytes:
    leaves: Any = flatten_dict(result.params, sep=".")
    about = {
        "version": WEIGHTS_VERSION,
        "model": config.model.model_dump(),
        "label": config.data.label.model_dump(),
        # A list, because the order is the features' and JSON objects have none.
        "columns": [{"name": name, **c.model_dump()} for name, c in config.data.columns.items()],
        "privacy": result.privacy.to_dict(),
    }
    # One entry: safetensors may write several in any order, and seeded runs repeat byte for byte.
    metadata = {"entrenar_jax": json.dumps(about, allow_nan=False)}
    tensors = {name: np.ascontiguousarray(leaf) for name, leaf in leaves.items()}
    return safetensors.numpy.save(tensors, metadata)


def _summary(config: Config, plan: Plan, result: FitResult) -> dict[str, Any]:
    record = result.privacy.to_dict()
    return {
        "version": SUMMARY_VERSION,
        "epsilon": record["epsilon"],
        "delta": record["delta"],
        "steps": result.privacy.steps,
        "sample_rate": plan.privacy.sample_rate if plan.privacy else None,
        "noise_multiplier": plan.privacy.noise_multiplier if plan.privacy else None,
        "devices": len(jax.tree.leaves(result.params)[0].devices()),
        "metrics": result.metrics,
        "privacy": record,
        "config": config.model_dump(),
    }
