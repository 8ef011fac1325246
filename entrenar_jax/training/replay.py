"""What must be unchanged for a step to give the same bits again."""

import contextlib
import hashlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import jax
import numpy as np

from entrenar_jax import trees
from entrenar_jax.per_example.programs import constants
from entrenar_jax.sources import Source
from entrenar_jax.training.checkpoints import digest

_PACKAGES = ("entrenar-jax", "jax", "jaxlib", "numpy", "scipy")
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT", "NPROC", "PJRT_", "ONEDNN_", "DNNL_", "NVIDIA_TF32")
_COMPILER_OPTIONS = re.compile("optimiz|effort|fitting")
_CPU_FACTS = ("model name", "flags", "cache size", "Features", "CPU part")
_READ_BYTES = 16 << 20


def data_digest(source: Source) -> str:
    """Of every example, in order. It is as secret as the key: it tells two neighbours apart."""
    leaves = trees.named_leaves(source.example)
    hashes = [hashlib.sha256(f"{name} {x.dtype.name} {x.shape}".encode()) for name, x in leaves]
    step = min(max(1, _READ_BYTES // source.example_bytes), 1 << 16)
    for start in range(0, source.size, step):
        taken = source.take(np.arange(start, min(start + step, source.size)))
        for own, x in zip(hashes, jax.tree.leaves(taken), strict=True):
            own.update(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
    return hashlib.sha256(b"".join(own.digest() for own in hashes)).hexdigest()


def program_digest(program: jax.stages.Traced) -> str | None:
    """Of the step and all that compiles and runs it, or None where it may not repeat exactly."""
    text, backend = program.lower().as_text(), jax.default_backend()
    is_ordered = "--xla_gpu_deterministic_ops=true" in os.environ.get("XLA_FLAGS", "").split()
    if not (backend in ("cpu", "tpu") or is_ordered) or "_callback" in text:
        return None
    # Newer versions of JAX leave the arrays that a loss closes over out of the text.
    closed_over = list(constants(program.jaxpr))
    if any(isinstance(x, jax.Ref) for x in closed_over):
        return None
    digests = {key: digest(x) for key, x in {id(x): x for x in closed_over}.items()}
    facts = (
        [digests[id(x)] for x in closed_over],
        [_version(name) for name in _PACKAGES],
        sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES)),
        sorted(
            str(item) for item in jax.config.values.items() if _COMPILER_OPTIONS.search(item[0])
        ),
        [(device.device_kind, device.client.platform_version) for device in jax.devices()],
        _processor(),
    )
    return hashlib.sha256(f"{facts}\n{text}".encode()).hexdigest()


def _version(package: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _processor() -> list[object]:
    """Vector width, caches and the number of threads each change the order of a sum."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return [cores, platform.node(), platform.processor()]
    return [cores, *sorted({line for line in lines if line.startswith(_CPU_FACTS)})]
