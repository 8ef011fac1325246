"""Private set intersection by Diffie-Hellman on Curve25519 (Meadows, 1986).

Each side hashes its IDs to the curve and multiplies them by a secret. The peer multiplies them by
its own. The order of the two does not matter, so equal IDs, and only those, end as equal points.
"""

import hashlib
import secrets
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from entrenar_jax.federated.channel import Channel
from entrenar_jax.federated.extra import gmpy2, sodium
from entrenar_jax.federated.messages import Array, malformed

_CHUNK = 1000
_PRIME = gmpy2.mpz(2**255 - 19)
_A = 486662
_SIZE = 32
_DOMAIN = b"entrenar-jax intersection 1\0"


def intersect(
    channel: Channel,
    ids: Sequence[str],
    *,
    is_guest: bool,
    progress: Callable[[int, int], None] | None = None,
) -> np.ndarray:
    """The places in `ids`, which are distinct, of those that the peer has too, ordered by ID.

    Each side learns these and how many IDs the other has. `progress` gets the points done and due.
    """
    channel.send("intersect", is_guest=is_guest, count=len(ids))
    peer = channel.receive("intersect", is_guest=bool, count=int)
    if peer["is_guest"] == is_guest:
        channel.fail("Both sides have the same role. One must be the guest and one the host.")
    if peer["count"] < 0:
        raise malformed("its count of IDs is negative")
    report, total = progress or (lambda done, total: None), len(ids) + peer["count"]
    secret = secrets.token_bytes(_SIZE)
    # In the file's order, a match's place would tell the peer about the rows around it.
    order = list(range(len(ids)))
    secrets.SystemRandom().shuffle(order)

    for start in range(0, len(ids), _CHUNK):
        points = [_hash_to_curve(ids[place]) for place in order[start : start + _CHUNK]]
        _send(channel, "blinded", [_multiply(secret, point) for point in points])
        report(start + len(points), total)
    theirs, done = set(), len(ids)
    for points in _receive(channel, "blinded", peer["count"]):
        twice = [_multiply(secret, point) for point in points]
        _send(channel, "blinded_twice", twice)
        theirs.update(twice)
        report(done := done + len(points), total)
    ours = [point for points in _receive(channel, "blinded_twice", len(ids)) for point in points]
    shared = [place for place, point in zip(order, ours, strict=True) if point in theirs]
    return np.array(sorted(shared, key=ids.__getitem__), np.int64)


def _hash_to_curve(text: str) -> bytes:
    """A point of the prime-order subgroup whose logarithm nobody knows, in X25519's form."""
    digest = hashlib.sha512(_DOMAIN + text.encode(errors="surrogatepass")).digest()
    # Elligator reaches only half of the points. The sum of two is as good as uniform.
    point = sodium.crypto_core_ed25519_add(
        sodium.crypto_core_ed25519_from_uniform(digest[:_SIZE]),
        sodium.crypto_core_ed25519_from_uniform(digest[_SIZE:]),
    )
    # libsodium's own conversion checks the subgroup again, at the cost of a multiplication.
    y = int.from_bytes(point, "little") % 2**255
    return int(gmpy2.divm(1 + y, 1 - y, _PRIME)).to_bytes(_SIZE, "little")


def _multiply(secret: bytes, point: bytes) -> bytes:
    # X25519 makes the secret a multiple of 8, so a part in a small subgroup shows none of it.
    try:
        return sodium.crypto_scalarmult(secret, point)
    except RuntimeError:
        raise malformed("a point has small order") from None


def _send(channel: Channel, kind: str, points: list[bytes]) -> None:
    channel.check()
    channel.send(kind, points=np.frombuffer(b"".join(points), np.uint8).reshape(-1, _SIZE))


def _receive(channel: Channel, kind: str, count: int) -> Iterator[list[bytes]]:
    for start in range(0, count, _CHUNK):
        rows = channel.receive(kind, points=Array(np.uint8, (min(_CHUNK, count - start), _SIZE)))
        points = [row.tobytes() for row in rows["points"]]
        if not all(map(_on_curve, points)):
            raise malformed("a point is not on the curve")
        yield points


def _on_curve(point: bytes) -> bool:
    """X25519 itself also accepts the twist, and two spellings of some points."""
    u = int.from_bytes(point, "little")
    return u < _PRIME and gmpy2.jacobi(u * (u * (u + _A) + 1), _PRIME) == 1
