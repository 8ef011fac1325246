"""A run's folder: claimed before training, so that no run is lost or overwritten after it."""

import itertools
import time
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from entrenar_jax.errors import EntrenarError

SUMMARY = "summary.json"
WEIGHTS = "model.safetensors"
_CLAIM = "run.lock"


@contextmanager
def claim_folder(out: Path | None, name: str) -> Generator[Path]:
    """Hold `out`, or a fresh `runs/NAME-TIME`. A folder made here and left empty is removed."""
    with ExitStack() as cleanup:
        try:
            folder, made = (_fresh(name), True) if out is None else (out, not out.exists())
            folder.mkdir(parents=True, exist_ok=True)
            if made:
                cleanup.callback(_remove_if_empty, folder)
            _lock(folder)
        except OSError as error:
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise EntrenarError(
                f"Cannot write to {out or 'runs'}: {reason}. Choose another --out."
            ) from None
        cleanup.callback((folder / _CLAIM).unlink, missing_ok=True)
        # After locking, or another run could finish between the look and the lock.
        for file in (SUMMARY, WEIGHTS):
            if (folder / file).exists():
                raise EntrenarError(f"{folder} already holds a run ({file}). Choose another --out.")
        yield folder


def write_whole(path: Path, content: bytes) -> None:
    """Write a file that is either complete or absent."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _fresh(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    folder = Path("runs", stem)
    for attempt in itertools.count(2):
        with suppress(FileExistsError):
            folder.mkdir()
            break
        folder = Path("runs", f"{stem}-{attempt}")
    return folder


def _lock(folder: Path) -> None:
    try:
        (folder / _CLAIM).touch(exist_ok=False)
    except FileExistsError:
        raise EntrenarError(
            f"Another run is using {folder}. Choose another --out or, if that run was killed, "
            f"delete {folder / _CLAIM}."
        ) from None


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
