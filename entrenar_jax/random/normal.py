"""Standard normal noise whose tails reach 11.5 standard deviations.

Four words of ChaCha20 make a pair of values by the Box-Muller transform: 96 bits choose the radius
and 32 the direction. Every backend and every size computes the same function of those words.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from entrenar_jax.random import chacha
from entrenar_jax.random.kernel import in_one_loop

_PER_BLOCK = 8
# Up to here a draw takes about a millisecond, which does not repay compiling the unrolled cipher.
_SMALL = 1 << 16
# Blocks at a time, so that only the result passes through main memory.
_TILE = 1 << 15


@jax.jit
def normal_pair(words: Sequence[jax.Array]) -> list[jax.Array]:
    """Two independent float32 normals from four uniform words."""
    high, middle, low = (word.astype(np.float32) for word in words[:3])
    half, unit = np.float32(0.5), np.float32(2.0**-32)
    uniform = (((low + half) * unit + middle) * unit + high) * unit
    radius = jnp.sqrt(-2 * jnp.log(uniform))
    # XLA's sine does not vectorise on CPUs. Within an eighth of a turn of an axis, five terms of
    # the series are exact in float32, and two more bits choose the axis.
    angle = (words[3] | 3).astype(np.int32).astype(np.float32) * np.float32(math.pi * 2.0**-33)
    square = angle * angle
    cosine, sine = (
        functools.reduce(
            lambda rest, k: 1 - square * np.float32(1 / (k * (k - 1))) * rest,
            range(8 + odd, 1, -2),
            np.float32(1),
        )
        for odd in (0, 1)
    )
    along, across = radius * cosine, radius * sine * angle
    along = lax.select(words[3] & 1 == 1, -along, along)
    swap = words[3] & 2 == 2
    return [lax.select(swap, across, along), lax.select(swap, along, across)]


def _block_of_normals(*inputs: jax.Array) -> list[jax.Array]:
    words = chacha.unrolled_block(*inputs)
    values = [x for i in range(0, 16, 4) for x in normal_pair(words[i : i + 4])]
    return [lax.bitcast_convert_type(x, np.uint32) for x in values]


def normal(key: jax.Array, nonce: jax.Array, size: int) -> jax.Array:
    """`size` values from 8 words of key and 3 of nonce. Each block of the stream is used once."""
    count = -(-size // _PER_BLOCK)
    if size <= _SMALL:
        words = chacha.blocks(key, nonce, count).reshape(4, 4, count).swapaxes(0, 1)
        return jnp.stack(normal_pair(list(words)), axis=1).reshape(-1)[:size]
    tiles = -(-count // _TILE)
    tile = 64 * -(-count // (64 * tiles))

    def draw(first: jax.Array) -> jax.Array:
        planes = lax.platform_dependent(
            *key,
            first + lax.iota(np.uint32, tile),
            *nonce,
            cpu=functools.partial(in_one_loop, _block_of_normals),
            default=_block_of_normals,
        )
        return jnp.stack(planes)

    bits = lax.map(draw, lax.iota(np.uint32, tiles) * np.uint32(tile))
    return lax.bitcast_convert_type(bits, np.float32).reshape(-1)[:size]
