"""Forms of a few primitives that XLA runs faster on CPUs."""

from entrenar_jax.per_example.evaluate import Rewrites

REWRITES: Rewrites = {}
