import socket

import flax.linen as nn
import numpy as np
import pytest

from entrenar_jax import EntrenarError
from entrenar_jax.federated import Settings
from entrenar_jax.federated.channel import Channel
from entrenar_jax.federated.host import Host
from entrenar_jax.federated.journal import Journal
from entrenar_jax.federated.meeting import shake_hands
from entrenar_jax.federated.messages import PeerError
from entrenar_jax.federated.simulation import silent
from tests.federated.parties import GUEST, HOST, IDS, Y, changed, outcomes, train


def messages(errors):
    assert all(isinstance(error, EntrenarError) for error in errors), errors
    return [str(error) for error in errors]


def test_the_handshake_names_every_disagreement_on_both_sides():
    theirs = {"alpha": 2, "mode": "encrypted", "label_epsilon": 1, "batch_size": 7}
    guest, host = messages(train(host=changed(HOST, model=nn.Dense(5)), at_host=theirs))
    assert guest == host
    assert guest == (
        'The sides disagree: mode is "plain" at the guest and "encrypted" at the host; alpha is '
        "1.0 at the guest and 2.0 at the host; label_epsilon is null at the guest and 1.0 at the "
        "host; the embedding size is 4 at the guest and 5 at the host. Make them alike."
    )


@pytest.mark.parametrize(
    ("role", "job", "message"),
    [("guest", "training", "not a host"), ("host", "prediction", 'the job is "training" at')],
)
def test_the_peer_must_have_the_other_role_in_the_same_job(role, job, message):
    errors = outcomes(
        lambda channel: shake_hands(channel, "guest", "training", {}),
        lambda channel: shake_hands(channel, role, job, {}),
    )
    assert all(message in text for text in messages(errors))


def test_no_shared_row_shows_each_side_its_own_spellings_only():
    guest, host = messages(train(host=changed(HOST, ids=np.char.upper(IDS[20:]))))
    assert "share no ID" in guest and "'p000'" in guest and "P020" not in guest
    assert "share no ID" in host and "'P020'" in host and "p000" not in host


@pytest.mark.parametrize(
    ("labels", "classes", "detail"),
    [
        (["yes"] * 100, None, "They have 1: 'yes'"),
        (["yes"] * 100, ["no", "yes"], "They have 1: 'yes'"),
        ([*Y[:99], "yes"], None, "They have 3: '-1', '1', 'yes'"),
        ([*Y[:99], "yes"], [-1, 1], "The ID 'p099' has 'yes'"),
        ([*Y[:99], None], None, "The ID 'p099' has ''"),
        ([None] * 100, None, "all are empty"),
    ],
)
def test_labels_of_other_than_two_classes_stop_both_sides(labels, classes, detail):
    guest, host = messages(train(changed(GUEST, labels=labels, classes=classes)))
    assert "must have two values" in guest and detail in guest
    assert "must have two values" in host and "yes" not in host and "p099" not in host


def test_one_shared_row_cannot_be_held_out():
    errors = train(host=changed(HOST, ids=IDS[99:], features=HOST.features[79:]))
    assert all("Set holdout to 0" in text for text in messages(errors))


@pytest.mark.parametrize(("dies", "message"), [(False, "silent for 0.2 s"), (True, "was lost")])
def test_a_peer_that_stalls_or_dies_ends_the_run(dies, message):
    host = Host(HOST, Settings(), Journal(None, {}, None))
    ours, theirs = socket.socketpair()
    if dies:
        theirs.close()
    with theirs, pytest.raises(PeerError, match=message), Channel(ours, 0.2) as channel:
        host.train(channel, silent)


def test_a_guest_that_fails_in_training_ends_the_host_without_saying_why():
    def notify(message):
        if message.startswith("epoch 2"):
            raise OSError("a secret")

    assert str(train(notify=notify)[1]) == "The peer failed. Its output says why."
