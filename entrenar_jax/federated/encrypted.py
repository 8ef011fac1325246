"""The exchange under packed Paillier, with a key on each side. Both are taken to be semi-honest.

A side gets a result by sending it masked under the peer's key. The peer decrypts what is to it a
uniform number, adds its own term, and sends that back. A term that is only added is thus never
encrypted by itself.
"""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from entrenar_jax import checks
from entrenar_jax.errors import EntrenarError
from entrenar_jax.federated import paillier
from entrenar_jax.federated.channel import Channel
from entrenar_jax.federated.extra import gmpy2
from entrenar_jax.federated.messages import Array, malformed
from entrenar_jax.federated.packing import Fixed, Product, Slots
from entrenar_jax.federated.paillier import Integer, Powers, PrivateKey, PublicKey
from entrenar_jax.federated.terms import Terms, finite, weighted_sum

_PRECISION = 22
# Numbers in a message. Small enough that one side decrypts while the other still encrypts.
_CHUNK = 64


class _Party:
    """The formats and keys that both sides agree on, and the moves that both make."""

    def __init__(self, channel: Channel, terms: Terms, key_length: int) -> None:
        key_length = paillier.checked_length(key_length)
        alpha, dim = abs(Fraction(checks.finite("alpha", terms.alpha))), terms.dim
        bound = Fraction(checks.positive("In encrypted mode the bound", terms.bound))
        labels = Fraction(checks.positive("label_bound", terms.label_bound))
        phi = bound * labels
        offset = alpha * labels * phi / 2 + bound / dim
        self._gradient = Product.of(dim, alpha * phi**2 / 4, bound, offset, _PRECISION)
        self._score = Product.of(dim, phi, bound, Fraction(0), _PRECISION)
        # c sums the rounding of b over all rows, and b has room to be as fine as float64.
        self._embedding = Fixed.of(bound, 52)
        self._gradient_slots = Slots(self._gradient.result, key_length)
        self._score_slots = Slots(self._score.result, key_length)
        self._embedding_slots = Slots(self._embedding, key_length)
        self._channel, self._terms = channel, terms
        self._secret = PrivateKey.generate(key_length)
        self._own = own = self._secret.public
        channel.send(
            "key", n=int(own.n).to_bytes(own.size), base=int(own.base).to_bytes(2 * own.size)
        )
        found = channel.receive("key", n=bytes, base=bytes)
        self._peer = PublicKey.received(found["n"], found["base"], key_length)

    def _send(self, kind: str, values: Iterable[Integer], size: int) -> None:
        chunk = []
        for value in values:
            self._channel.check()
            chunk.append(value)
            if len(chunk) == _CHUNK:
                self._channel.send(kind, numbers=paillier.to_rows(chunk, size))
                chunk = []
        if chunk:
            self._channel.send(kind, numbers=paillier.to_rows(chunk, size))

    def _receive(self, kind: str, count: int, size: int) -> Iterator[np.ndarray]:
        for start in range(0, count, _CHUNK):
            rows = Array(np.uint8, (min(_CHUNK, count - start), size))
            yield self._channel.receive(kind, numbers=rows)["numbers"]

    def _decrypted(self, kind: str, count: int) -> Iterator[Integer]:
        for rows in self._receive(kind, count, 2 * self._own.size):
            yield from self._secret.decrypt(self._own.read_ciphertexts(rows))

    def _ask(self, ciphertexts: Iterable[Integer]) -> list[int]:
        """Sends ciphertexts of the peer's key, each under a fresh mask, and returns the masks."""
        masks, key = [], self._peer

        def masked(ciphertext: Integer) -> Integer:
            masks.append(key.mask())
            return key.add(ciphertext, key.encrypt(masks[-1]))

        self._send("masked", map(masked, ciphertexts), 2 * key.size)
        return masks

    def _answer(self, terms: Sequence[int]) -> None:
        pairs = zip(self._decrypted("masked", len(terms)), terms, strict=True)
        self._send("opened", ((x + term) % self._own.n for x, term in pairs), self._own.size)

    def _unmask(self, masks: Sequence[int], slots: Slots) -> np.ndarray:
        key, dim = self._peer, self._terms.dim
        chunks = self._receive("opened", len(masks), key.size)
        opened = [value for rows in chunks for value in key.read_plaintexts(rows)]
        values = [key.signed(value - mask) for value, mask in zip(opened, masks, strict=True)]
        each = slots.needed(dim)
        rows = [slots.unpack(values[i : i + each], dim) for i in range(0, len(values), each)]
        return np.array(rows, np.float64).reshape(-1, dim)


class Guest(_Party):
    _offsets: list[list[int]]
    _b: np.ndarray | None

    def share(self, phi: np.ndarray, a: np.ndarray, y: np.ndarray) -> None:
        terms, slots = self._terms, self._gradient_slots
        self._embedding.encode(a, "An embedding")
        self._encode_phi(phi)
        if np.abs(finite(y)).max(initial=0) > terms.label_bound * (1 + 2**-20):
            raise EntrenarError(f"A label is past label_bound, which is {terms.label_bound:g}.")
        phi = finite(phi)
        rows = self._gradient.left.encode(terms.alpha / 4 * np.outer(phi, phi), "αΦΦᵀ/4")
        self._offsets = self._gradient.offset.encode(terms.offsets(phi, a, y), "A gradient")
        self._b = None
        self._encrypt("matrix", [plaintext for row in rows for plaintext in slots.pack(row)])

    def gradient(self, phi: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms, masks = self._terms, []
        if self._b is None:
            # 1 is a ciphertext of 0, to which the host will add b.
            masks = self._ask([1] * terms.num_shared * self._embedding_slots.needed(terms.dim))
        dither, pack = self._gradient.dither, self._gradient_slots.pack
        self._answer([x for row in self._offsets for x in pack([h + dither() for h in row])])
        if self._b is None:
            self._b = self._unmask(masks, self._embedding_slots)
        return weighted_sum(phi, y, self._b), self._b.copy()

    def score(self, phi: np.ndarray) -> np.ndarray:
        self._encrypt("phi", self._encode_phi(phi))
        count, slots = self._channel.receive("rows", count=int)["count"], self._score_slots
        if count < 0:
            raise malformed("its count of rows is negative")
        packed = [self._own.signed(x) for x in self._decrypted("scores", slots.needed(count))]
        return np.array(slots.unpack(packed, count), np.float64)

    def _encode_phi(self, phi: np.ndarray) -> list[int]:
        return self._score.left.encode(np.reshape(phi, (1, -1)), "The mean embedding Φ")[0]

    def _encrypt(self, kind: str, plaintexts: Sequence[int]) -> None:
        self._send(kind, map(self._own.encrypt, plaintexts), 2 * self._own.size)


class Host(_Party):
    _unsent: list[int]
    _columns: list["_Dot"]

    def share(self, b: np.ndarray) -> None:
        rows = self._embedding.encode(b, "An embedding")
        self._unsent = [plaintext for row in rows for plaintext in self._embedding_slots.pack(row)]
        each = self._gradient_slots.needed(self._terms.dim)
        matrix = self._ciphertexts("matrix", self._terms.dim * each)
        right = self._gradient.right
        self._columns = [_Dot(self._peer, matrix[i::each], right, len(b)) for i in range(each)]

    def gradient(self, b: np.ndarray) -> np.ndarray:
        rows = self._gradient.right.encode(b, "An embedding")
        masks = self._ask(dot(row) for row in rows for dot in self._columns)
        self._answer(self._unsent)
        self._unsent = []
        return self._unmask(masks, self._gradient_slots)

    def score(self, b: np.ndarray) -> None:
        key, slots, right = self._peer, self._score_slots, self._score.right
        dot = _Dot(key, self._ciphertexts("phi", self._terms.dim), right, len(b))
        self._channel.send("rows", count=len(b))

        def packed(start: int) -> Integer:
            rows, total = right.encode(b[start : start + slots.count], "An embedding"), 1
            for row in reversed(rows):
                total = key.add(gmpy2.powmod(total, 1 << slots.width, key.square), dot(row))
            (dither,) = slots.pack([self._score.dither() for _ in rows])
            return key.add(total, key.encrypt(dither))

        self._send("scores", map(packed, range(0, len(b), slots.count)), 2 * key.size)

    def _ciphertexts(self, kind: str, count: int) -> list[Integer]:
        chunks = self._receive(kind, count, 2 * self._peer.size)
        return [value for rows in chunks for value in self._peer.read_ciphertexts(rows)]


class _Dot:
    """Dot products of one encrypted vector with about `uses` signed ones in the clear."""

    def __init__(self, key: PublicKey, vector: Sequence[Integer], fixed: Fixed, uses: int) -> None:
        self._key, self._shift = key, fixed.limit
        self._powers = Powers(vector, (2 * fixed.limit).bit_length(), key.square, uses)
        # Exponents are shifted to be positive, and this takes the shift back out.
        self._unshift = gmpy2.invert(self._powers([self._shift] * len(vector)), key.square)

    def __call__(self, row: Sequence[int]) -> Integer:
        return self._key.add(self._powers([value + self._shift for value in row]), self._unshift)
