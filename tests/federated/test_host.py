import numpy as np
import pytest

from entrenar_jax.federated.channel import Channel
from entrenar_jax.federated.messages import PeerError
from tests.federated.parties import HOST_X, train


def train_with(monkeypatch, changes, **settings):
    """Both outcomes of a run whose messages have these fields replaced, and what was sent."""
    send, sent = Channel.send, {}

    def altered(channel, kind, **fields):
        sent[kind] = fields | changes.get(kind, {})
        send(channel, kind, **sent[kind])

    monkeypatch.setattr(Channel, "send", altered)
    return *train(epochs=1, **settings), sent


@pytest.mark.parametrize("settings", [{}, {"validation_freqs": 2}, {"holdout": 0}], ids=str)
def test_held_out_rows_are_scored_no_more_often_than_was_agreed(monkeypatch, settings):
    _, host, sent = train_with(monkeypatch, {"validation": {"wanted": True}}, **settings)
    assert "a validation that the settings do not allow" in str(host)
    assert "scores" not in sent


@pytest.mark.parametrize(
    ("kind", "name", "shape", "reader"),
    [("host_values", "b", (60, 4), 0), ("scores", "scores", 20, 0), ("phi", "phi", 4, 1)],
)
def test_numbers_that_would_overflow_are_refused(monkeypatch, kind, name, shape, reader):
    error = train_with(monkeypatch, {kind: {name: np.full(shape, -1e308)}})[reader]
    assert isinstance(error, PeerError)
    assert f"{name} holds a number" in str(error)


def test_a_few_known_rows_give_the_guest_the_columns_behind_one_wide_layer(monkeypatch):
    *_, sent = train_with(monkeypatch, {}, holdout=0)
    columns = HOST_X[20:100]
    before_tanh = np.arctanh(sent["host_values"]["b"])
    inverse = np.linalg.lstsq(before_tanh[:4], columns[:4], rcond=1e-5)[0]
    np.testing.assert_allclose(before_tanh @ inverse, columns, atol=1e-3)
