"""The packages of the `federated` extra, or the command that installs them."""

from entrenar_jax.errors import EntrenarError

try:
    import gmpy2
    from nacl import bindings as sodium
except ImportError:
    raise EntrenarError(
        "Federated learning needs an extra. Run: pip install 'entrenar-jax[federated]'"
    ) from None

__all__ = ["gmpy2", "sodium"]
