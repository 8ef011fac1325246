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

from entrenar_jax.errors import EntrenarError
from entrenar_jax.fence import stored
from entrenar_jax.random import chacha
from entrenar_jax.random.kernel import in_one_loop
from entrenar_jax.trees import at_least_float32, fill, select

_PER_BLOCK = 8
# Up to here a draw takes about a millisecond, which does not repay compiling the unrolled cipher.
_SMALL_DRAW = 1 << 16
# Smaller arrays are joined into one.
_LARGE_ARRAY = 1 << 17
# Values drawn at a time. On a CPU they stay in the cache.
_CPU_TILE, _ACCELERATOR_TILE = 1 << 18, 1 << 26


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


@jax.jit
def _block_of_normals(*inputs: jax.Array) -> list[jax.Array]:
    words = chacha.unrolled_block(*inputs)
    values = [x for i in range(0, 16, 4) for x in normal_pair(words[i : i + 4])]
    return [lax.bitcast_convert_type(x, np.uint32) for x in values]


def add_normal(
    arrays: Sequence[jax.Array], std: jax.Array, key: jax.Array, nonce: jax.Array
) -> list[jax.Array]:
    """Adds independent noise to every entry, from 8 words of key and 3 of nonce."""
    is_large = [x.size >= _LARGE_ARRAY for x in arrays]
    is_small = [not flag for flag in is_large]
    small = select(list(arrays), is_small)
    pool = [jnp.concatenate([x.ravel() for x in small])] if small else []
    flat = [x.ravel() for x in select(list(arrays), is_large)] + pool
    flat = [x.astype(at_least_float32(x.dtype)) for x in flat]
    if any(x.size >= 2**31 for x in flat):
        raise EntrenarError("Noise takes arrays of under 2**31 entries. Split the parameter.")
    if sum(x.size for x in flat) <= _SMALL_DRAW:
        noisy = [_add(x, std, _small_draw(key, nonce, x.size)) for x in flat]
    else:
        noisy = _add_by_tiles(flat, std, key, nonce)
    parts = jnp.split(noisy[-1], np.cumsum([x.size for x in small])[:-1]) if small else []
    noisy = fill(fill(is_large, is_large, noisy), is_small, parts)
    return [y.reshape(x.shape).astype(x.dtype) for x, y in zip(arrays, noisy, strict=True)]


def _add(x: jax.Array, std: jax.Array, noise: jax.Array) -> jax.Array:
    noisy = x + jnp.asarray(std, x.dtype) * noise
    if x.dtype == np.float32:
        return noisy
    # Digits below the noise's last would be those of x alone.
    return jnp.where(std == 0, x, lax.reduce_precision(noisy, exponent_bits=11, mantissa_bits=23))


def _small_draw(key: jax.Array, nonce: jax.Array, size: int) -> jax.Array:
    words = chacha.blocks(key, nonce, -(-size // _PER_BLOCK)).reshape(4, 4, -1).swapaxes(0, 1)
    return jnp.stack(normal_pair(list(words)), axis=1).reshape(-1)[:size]


def _add_by_tiles(
    flat: list[jax.Array], std: jax.Array, key: jax.Array, nonce: jax.Array
) -> list[jax.Array]:
    """Each tile of noise is shared out among the arrays and added in place, so none is stored."""
    most = _CPU_TILE if jax.default_backend() == "cpu" else _ACCELERATOR_TILE
    tiles = -(-sum(x.size for x in flat) // most)
    shares = [-(-x.size // tiles) for x in flat]
    blocks = 64 * -(-sum(shares) // (64 * _PER_BLOCK))  # Whole vectors leave no scalar remainder.

    def add_tile(tile: jax.Array, flat: list[jax.Array]) -> list[jax.Array]:
        # The tile's number goes in the nonce: a large model would wrap the counter round.
        counters = lax.iota(np.uint32, blocks)
        bits = in_one_loop(_block_of_normals, *key, counters, nonce[0], nonce[1] + tile, nonce[2])
        noise = lax.bitcast_convert_type(stored(jnp.stack(bits)), np.float32).ravel()
        results = []
        for x, own in zip(flat, jnp.split(noise, np.cumsum(shares)), strict=False):
            # An array's last share is moved back to fit, and leaves alone what it overlaps.
            first = tile * np.uint32(own.size)
            start = jnp.minimum(first, np.uint32(x.size - own.size))
            old = lax.dynamic_slice_in_dim(x, start, own.size)
            new = jnp.where(
                lax.iota(np.uint32, own.size) >= first - start, _add(old, std, own), old
            )
            results.append(lax.dynamic_update_slice_in_dim(x, new, start, 0))
        return results

    return lax.fori_loop(np.uint32(0), np.uint32(tiles), add_tile, flat)
