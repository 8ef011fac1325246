"""Differentially private training for any JAX model.

The names in `__all__` are the whole public API. Each is imported on first use, so that the command
line and the accountant start without loading JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from entrenar_jax.errors import EntrenarError, PrivacyWarning
    from entrenar_jax.models.nnx import from_nnx
    from entrenar_jax.per_example.explain import explain
    from entrenar_jax.per_example.gradients import clipped_grad, per_example_grad
    from entrenar_jax.privacy.accounting import epsilon
    from entrenar_jax.privacy.config import DpSgdConfig, PrivacyBudget
    from entrenar_jax.privacy.record import PrivacyRecord
    from entrenar_jax.privacy.sampling import Batch, poisson_batches
    from entrenar_jax.random.keys import secure_key
    from entrenar_jax.training.loop import FitResult, fit
    from entrenar_jax.training.state import TrainState, privacy_spent
    from entrenar_jax.training.step import make_train_step
    from entrenar_jax.transforms.clipping import clip_per_example
    from entrenar_jax.transforms.noise import add_noise

__all__ = [
    "Batch",
    "DpSgdConfig",
    "EntrenarError",
    "FitResult",
    "PrivacyBudget",
    "PrivacyRecord",
    "PrivacyWarning",
    "TrainState",
    "add_noise",
    "clip_per_example",
    "clipped_grad",
    "epsilon",
    "explain",
    "fit",
    "from_nnx",
    "make_train_step",
    "per_example_grad",
    "poisson_batches",
    "privacy_spent",
    "secure_key",
]

_MODULES = {
    "errors": ("EntrenarError", "PrivacyWarning"),
    "models.nnx": ("from_nnx",),
    "per_example.explain": ("explain",),
    "per_example.gradients": ("clipped_grad", "per_example_grad"),
    "privacy.accounting": ("epsilon",),
    "privacy.config": ("DpSgdConfig", "PrivacyBudget"),
    "privacy.record": ("PrivacyRecord",),
    "privacy.sampling": ("Batch", "poisson_batches"),
    "random.keys": ("secure_key",),
    "training.loop": ("FitResult", "fit"),
    "training.state": ("TrainState", "privacy_spent"),
    "training.step": ("make_train_step",),
    "transforms.clipping": ("clip_per_example",),
    "transforms.noise": ("add_noise",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
