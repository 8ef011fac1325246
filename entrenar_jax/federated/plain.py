"""The exchange with nothing hidden from the peer."""

import numpy as np

from entrenar_jax.federated.channel import Channel
from entrenar_jax.federated.messages import Array
from entrenar_jax.federated.terms import Terms, finite, weighted_sum


class Guest:
    _b: np.ndarray

    def __init__(self, channel: Channel, terms: Terms) -> None:
        self._channel, self._terms = channel, terms

    def share(self, phi: np.ndarray, a: np.ndarray, y: np.ndarray) -> None:
        self._channel.send("guest_values", phi=finite(phi), h=self._terms.offsets(phi, a, y))
        rows = Array(np.float64, (self._terms.num_shared, self._terms.dim))
        self._b = self._channel.receive("host_values", b=rows)["b"]

    def gradient(self, phi: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return weighted_sum(phi, y, self._b), self._b.copy()

    def score(self, phi: np.ndarray) -> np.ndarray:
        self._channel.send("phi", phi=finite(phi))
        return self._channel.receive("scores", scores=Array(np.float64, (None,)))["scores"]


class Host:
    _phi: np.ndarray
    _h: np.ndarray

    def __init__(self, channel: Channel, terms: Terms) -> None:
        self._channel, self._terms = channel, terms
        self._vector = Array(np.float64, (terms.dim,))

    def share(self, b: np.ndarray) -> None:
        self._channel.send("host_values", b=finite(b))
        rows = Array(np.float64, (self._terms.num_shared, self._terms.dim))
        values = self._channel.receive("guest_values", phi=self._vector, h=rows)
        self._phi, self._h = values["phi"], values["h"]

    def gradient(self, b: np.ndarray) -> np.ndarray:
        return self._terms.alpha / 4 * np.outer(finite(b) @ self._phi, self._phi) + self._h

    def score(self, b: np.ndarray) -> None:
        phi = self._channel.receive("phi", phi=self._vector)["phi"]
        self._channel.send("scores", scores=finite(b) @ phi)
