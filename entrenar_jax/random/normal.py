"""Standard normal noise whose tails reach 11.5 standard deviations."""

import math

import jax
import jax.numpy as jnp

from entrenar_jax.random import chacha


def normal(key: jax.Array, nonce: jax.Array, size: int) -> jax.Array:
    words = chacha.blocks(key, nonce, -(-size // 8)).reshape(4, 4, -1).astype(jnp.float32)
    uniform = ((words[2] + 0.5) * 2.0**-32 + words[1]) * 2.0**-64 + words[0] * 2.0**-32
    radius = jnp.sqrt(-2 * jnp.log(uniform))
    angle = words[3] * (2 * math.pi * 2.0**-32)
    return jnp.stack([radius * jnp.cos(angle), radius * jnp.sin(angle)]).reshape(-1)[:size]
