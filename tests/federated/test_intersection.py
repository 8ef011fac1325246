import hashlib
import random

import numpy as np
import pytest
from nacl import bindings as sodium

from entrenar_jax.federated import intersection
from entrenar_jax.federated.intersection import intersect
from entrenar_jax.federated.messages import PeerError
from tests.federated.two_sides import outcomes, results, tap

P = 2**255 - 19
IDS = [str(i) for i in range(30)]


def side(ids, is_guest, **options):
    return lambda channel: intersect(channel, ids, is_guest=is_guest, **options)


@pytest.mark.parametrize("sizes", [(0, 0), (0, 5), (1, 40), (14, 21), (30, 9), (45, 45)])
def test_the_places_are_those_of_the_shared_ids_in_order(sizes, monkeypatch):
    monkeypatch.setattr(intersection, "_CHUNK", 7)
    pool = [*map(str, range(37)), "007", "", " 1", "é", "e\u0301", "1\0", "\udcff", "x" * 9999]
    rng = random.Random(sum(sizes))
    ours, theirs = (rng.sample(pool, size) for size in sizes)
    found = results(side(ours, True), side(theirs, False))
    for ids, places in zip((ours, theirs), found, strict=True):
        assert places.dtype == np.int64
        assert [ids[place] for place in places] == sorted(set(ours) & set(theirs))


def test_progress_rises_to_its_total(monkeypatch):
    monkeypatch.setattr(intersection, "_CHUNK", 20)
    calls = []
    results(side(IDS, True, progress=lambda *call: calls.append(call)), side(IDS[:25], False))
    assert calls == [(20, 55), (30, 55), (50, 55), (55, 55)]


def test_the_hash_is_libsodiums_point_in_the_prime_order_subgroup():
    for text in IDS:
        digest = hashlib.sha512(b"entrenar-jax intersection 1\0" + text.encode()).digest()
        halves = map(sodium.crypto_core_ed25519_from_uniform, (digest[:32], digest[32:]))
        # This conversion refuses any point outside the subgroup.
        expected = sodium.crypto_sign_ed25519_pk_to_curve25519(
            sodium.crypto_core_ed25519_add(*halves)
        )
        assert intersection._hash_to_curve(text) == expected


def sent_points():
    def guest(channel):
        sent = tap(channel)
        intersect(channel, IDS, is_guest=True)
        return [row.tobytes() for row in dict(sent)["blinded"]["points"]]

    return results(guest, side(["1"], False))[0]


def test_what_is_sent_matches_no_guess_and_no_other_run():
    guesses = map(intersection._hash_to_curve, IDS)
    assert len({*sent_points(), *sent_points(), *guesses}) == 3 * len(IDS)


def test_points_are_not_sent_in_the_order_of_the_rows(monkeypatch):
    monkeypatch.setattr(intersection.secrets, "token_bytes", lambda size: b"\1" * size)
    first, second = sent_points(), sent_points()
    assert first != second
    assert sorted(first) == sorted(second)


@pytest.mark.parametrize("kind", ["blinded", "blinded_twice"])
@pytest.mark.parametrize(
    "u", [0, 2, P - 1, P + 9, 2**255 + 9], ids=["zero", "twist", "small", "unreduced", "top bit"]
)
def test_a_point_off_the_curve_is_refused(kind, u):
    assert "not on the curve" in str(refusal(kind, u))


def test_a_point_of_small_order_is_refused():
    assert "small order" in str(refusal("blinded", 1))


def refusal(kind, u):
    def host(channel):
        points = np.frombuffer(u.to_bytes(32, "little"), np.uint8)[None]
        tap(channel, lambda sent, fields: {"points": points} if sent == kind else fields)
        intersect(channel, ["1"], is_guest=False)

    error = outcomes(side(["1"], True), host)[0].exception()
    assert isinstance(error, PeerError)
    return error


def test_two_guests_are_told_so():
    for outcome in outcomes(side(IDS, True), side(IDS, True)):
        assert "same role" in str(outcome.exception())
