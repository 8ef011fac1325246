import threading

import jax
import numpy as np
import pytest

from entrenar_jax import EntrenarError, PrivacyWarning
from entrenar_jax.federated import Settings, labels, messages, paillier, simulate
from entrenar_jax.federated.channel import Channel
from entrenar_jax.federated.journal import Journal
from entrenar_jax.federated.side import Side
from tests.federated.parties import GUEST, HOST, Y, changed, train


@pytest.mark.parametrize("epsilon", [0.1, 1, 3])
def test_labels_flip_at_the_rate_that_epsilon_allows(epsilon):
    signs = np.repeat([-1, 1, 0], 50_000)
    means = labels.randomised(signs, epsilon, jax.random.key(0)).reshape(3, -1).mean(axis=1)
    kept = np.exp(epsilon) / (1 + np.exp(epsilon))
    np.testing.assert_allclose(means, [1 - 2 * kept, 2 * kept - 1, 0], atol=0.015)


def flips(seed=None):
    journal = Journal(None, {}, seed)
    train(journals=(journal, Journal(None, {}, None)), epochs=1, label_epsilon=1)
    return journal.drawn["signs"].tolist()


def test_flips_are_fresh_unless_seeded_which_warns():
    assert flips() != flips()
    with pytest.warns(PrivacyWarning, match="protects nothing"):
        assert flips(7) == flips(7)


def test_flips_are_stored_before_anything_that_depends_on_them_is_sent(tmp_path, monkeypatch):
    before, send = set(), Channel.send

    def watching(channel, kind, **fields):
        if not (tmp_path / "run.json").exists():
            before.add(kind)
        send(channel, kind, **fields)

    monkeypatch.setattr(Channel, "send", watching)
    train(
        journals=(Journal(tmp_path, {}, None), Journal(None, {}, None)), epochs=1, label_epsilon=1
    )
    assert before - {"intersect"} == {"handshake", "resume", "resumable"}


def test_label_epsilon_needs_declared_classes():
    with pytest.raises(EntrenarError, match="needs the guest's classes declared"):
        simulate(changed(GUEST, classes=None), HOST, Settings(label_epsilon=1))


def received_by_the_host(truth, signs, monkeypatch):
    """Every message of a run with these true and these randomised labels, and how it ended."""
    seen, decode = [], messages.decode
    journals = Journal(None, {}, None), Journal(None, {}, None)
    journals[0].token = "0"
    monkeypatch.setattr(labels, "randomised", lambda *_: signs)

    def recording(body, kind, types):
        # Blinded IDs are fresh each time, and the intersection is given no label.
        if "ThreadPool" in threading.current_thread().name and not kind.startswith("blinded"):
            seen.append((kind, body))
        return decode(body, kind, types)

    with monkeypatch.context() as patch:
        patch.setattr(messages, "decode", recording)
        _, host = train(
            changed(GUEST, labels=truth),
            journals=journals,
            label_epsilon=1,
            early_stopping_rounds=2,
            n_iter_no_change=1,
            communication_efficient=True,
        )
    return seen, str(host) if isinstance(host, Exception) else (host.epochs, host.best_epoch)


def test_the_host_gets_the_same_messages_whatever_the_true_labels(monkeypatch):
    signs = labels.randomised(Y[:100], 1, jax.random.key(0))
    wanted = received_by_the_host(Y[:100], signs, monkeypatch)
    assert {"split", "guest_values", "phi", "verdict"} <= {kind for kind, _ in wanted[0]}
    assert wanted[1][0] < Settings().epochs
    for truth in (-Y[:100], np.ones(100)):
        assert received_by_the_host(truth, signs, monkeypatch) == wanted
    with pytest.warns(PrivacyWarning, match="50 labels are neither"):
        assert received_by_the_host([1, 7] * 50, signs, monkeypatch) == wanted
    assert received_by_the_host(Y[:100], -signs, monkeypatch) != wanted
    assert "must have two values" in received_by_the_host(Y[:100], signs**2, monkeypatch)[1]


@pytest.mark.parametrize(
    "settings", [{}, {"mode": "encrypted", "key_length": 512}, {"label_epsilon": 1}], ids=str
)
def test_the_hosts_first_gradient_gives_away_the_labels_trained_on(settings, monkeypatch):
    monkeypatch.setattr(paillier, "MIN_KEY_LENGTH", 512)
    slopes = {}
    monkeypatch.setattr(Side, "learn", lambda _, rows, step, g, scale: slopes.update({len(g): g}))
    journals = Journal(None, {}, None), Journal(None, {}, None)
    # With a large alpha, so that four dimensions leave the alignment as small a part as 32 do.
    train(journals=journals, epochs=1, holdout=0, alpha=50, **settings)

    centred = slopes[80] - slopes[80].mean(axis=0)
    along = centred @ np.linalg.svd(centred)[2][0]
    guess = np.sign(along - (along.min() + along.max()) / 2)
    trained_on = journals[0].drawn.get("signs", Y[:100])[20:]
    assert abs(guess @ trained_on) == 80
    assert (abs(guess @ Y[20:100]) == 80) == ("label_epsilon" not in settings)
