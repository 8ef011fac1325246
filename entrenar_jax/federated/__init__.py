"""Federated transfer learning between a guest, who has labels, and a host."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from entrenar_jax.federated.party import Party
    from entrenar_jax.federated.settings import Settings
    from entrenar_jax.federated.simulation import Simulation, simulate

__all__ = ["Party", "Settings", "Simulation", "simulate"]

_HOMES = {
    "Party": "party",
    "Settings": "settings",
    "Simulation": "simulation",
    "simulate": "simulation",
}


# Lazily, so that making a certificate or checking a config does not load JAX.
def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
