"""ChaCha20 from the cryptography library, and Box-Muller in float64."""

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms


def random_words(seed, *shape):
    return np.random.default_rng(seed).integers(2**32, size=shape, dtype=np.uint32)


def stream(key, nonce, count):
    """The first blocks, as (count, 16) words."""
    key, start = (np.asarray(x, "<u4").tobytes() for x in (key, [0, *nonce]))
    encryptor = Cipher(algorithms.ChaCha20(key, start), mode=None).encryptor()
    return np.frombuffer(encryptor.update(bytes(64 * count)), "<u4").reshape(count, 16)


def box_muller(words):
    """A pair of normals for each four words on the first axis."""
    high, middle, low = words[:3].astype(np.float64)
    radius = np.sqrt(-2 * np.log(high * 2.0**-32 + middle * 2.0**-64 + (low + 0.5) * 2.0**-96))
    angle = (words[3] | 3).astype(np.int32) * (np.pi * 2.0**-33)
    along = np.where(words[3] & 1, -1, 1) * radius * np.cos(angle)
    across = radius * np.sin(angle)
    return np.where(words[3] & 2, [across, along], [along, across])
