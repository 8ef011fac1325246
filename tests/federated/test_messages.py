import json
import random

import numpy as np
import pytest

from entrenar_jax import EntrenarError
from entrenar_jax.federated import messages
from entrenar_jax.federated.messages import Array, PeerError, decode, encode

TYPES = {
    "flag": bool,
    "count": int,
    "loss": float,
    "name": str,
    "raw": bytes,
    "settings": dict,
    "rows": Array(np.float64, (None, 2)),
    "mask": Array(bool, (3,)),
}
FIELDS = {
    "flag": np.True_,
    "count": np.int64(-3),
    "loss": 0.1,
    "name": "añ\0o",
    "raw": b"\0\xff",
    "settings": {"a": [1, None, {"b": 2.5}]},
    "rows": np.arange(6.0).reshape(2, 3).T.astype(">f8"),
    "mask": np.array([True, False, True]),
}


def test_every_type_comes_back_as_it_was_sent():
    found = decode(encode("all", FIELDS), "all", TYPES)
    np.testing.assert_equal(found, FIELDS)
    assert all(type(found[name]) is kind for name, kind in TYPES.items() if type(kind) is type)
    assert found["rows"].flags.writeable


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (True, int),
        (1, bool),
        (True, float),
        (1.0, int),
        (10**400, float),
        ("1", int),
        (None, str),
        ([1], dict),
        (b"a", str),
        ("a", bytes),
        (np.zeros(1, np.uint8), bytes),
        ([0.0], Array(np.float64, (1,))),
        (np.zeros(2, np.int64), Array(np.float64, (2,))),
        (np.zeros(3), Array(np.float64, (2,))),
        (np.zeros((2, 1)), Array(np.float64, (None,))),
        (np.array([np.nan]), Array(np.float64, (1,))),
        (np.array([-np.inf]), Array(np.float64, (1,))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_field_of_another_type_is_refused(value, wanted):
    with pytest.raises(PeerError, match="malformed message: x "):
        decode(encode("m", {"x": value}), "m", {"x": wanted})


@pytest.mark.parametrize("fields", [{}, {"y": 1}, {"x": 1, "y": 1}])
def test_missing_and_extra_fields_are_refused(fields):
    with pytest.raises(PeerError, match="exactly the fields"):
        decode(encode("m", fields), "m", {"x": int})


@pytest.mark.parametrize("value", ["NaN", "1e999", "[" * 100_000, "9" * 5000], ids=len)
def test_only_strict_json_is_read(value):
    head = f'{{"kind": "m", "binary": {{}}, "values": {{"x": {{"y": {value}}}}}}}'.encode()
    with pytest.raises(PeerError, match="strict JSON"):
        decode(len(head).to_bytes(4) + head, "m", {"x": dict})


@pytest.mark.parametrize("shape", [[2**30] * 3, [0, 2**30, 2**30], [-1, 1, 1], [1.0, 1, 1], 7])
def test_a_declared_shape_allocates_nothing(shape):
    binary = {"x": {"dtype": "float64", "shape": shape}}
    head = json.dumps({"kind": "m", "values": {}, "binary": binary}).encode()
    with pytest.raises(PeerError):
        decode(len(head).to_bytes(4) + head + bytes(8), "m", {"x": Array(float, (None,) * 3)})


def test_a_damaged_message_raises_nothing_but_peer_error():
    body, rng, refused = encode("all", FIELDS), random.Random(0), 0
    for cut in [*(body[:end] for end in range(len(body))), body + b"\0"]:
        with pytest.raises(PeerError):
            decode(cut, "all", TYPES)
    for _ in range(2000):
        damaged = bytearray(body)
        damaged[rng.randrange(len(body))] = rng.choice(b'\0\xff"[{}]-.,:019e ')
        try:
            assert decode(bytes(damaged), "all", TYPES).keys() == TYPES.keys()
        except PeerError:
            refused += 1
    assert refused > 1000


def test_the_peers_words_are_short_plain_text():
    with pytest.raises(PeerError) as caught:
        decode(encode("\x1b[2J\n\u202e" + "x" * 9999, {}), "m", {})
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 250


def test_what_cannot_be_sent_is_this_sides_error(monkeypatch):
    monkeypatch.setattr(messages, "MAX_BYTES", 100)
    for fields, words in [({"x": bytes(100)}, "limit is 100"), ({"x": np.nan}, "not finite")]:
        with pytest.raises(EntrenarError, match=words) as caught:
            encode("m", fields)
        assert not isinstance(caught.value, PeerError)
