"""Random numbers on the host, so that choosing a batch never waits for an accelerator."""

from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from entrenar_jax.random import keys


class HostRandom:
    """ChaCha20 streams of one key, one for each index."""

    def __init__(self, key: Any, purpose: str) -> None:
        self._key = np.asarray(keys.key_words(key), "<u4").tobytes()
        self._purpose = keys.purpose_words(purpose)

    def uniform(self, index: int, count: int) -> np.ndarray:
        """Floats in (0, 1], from 128 bits each so that small ones keep their precision."""
        counter_and_nonce = np.array([0, *self._purpose, index], "<u4").tobytes()
        cipher = Cipher(algorithms.ChaCha20(self._key, counter_and_nonce), mode=None)
        stream = cipher.encryptor().update(bytes(16 * count))
        high, low = np.frombuffer(stream, "<u8").reshape(count, 2).T
        return (high + (low + 0.5) * 2.0**-64) * 2.0**-64
