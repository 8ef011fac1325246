"""Two small parties. They share their networks between tests, so that each compiles once."""

import dataclasses

import jax
import numpy as np
import optax

from entrenar_jax.federated import Party, Settings
from entrenar_jax.federated.dense import DenseStack, Layer
from entrenar_jax.federated.guest import Guest
from entrenar_jax.federated.host import Host
from entrenar_jax.federated.journal import Journal
from entrenar_jax.federated.simulation import side_by_side, silent
from entrenar_jax.models.network import linen_network

_rng = np.random.default_rng(0)
IDS = np.array([f"p{i:03}" for i in range(120)])
Y = _rng.choice([-1, 1], 120)
GUEST_X, HOST_X = (Y[:, None] * 0.8 + _rng.normal(size=(2, 120, 3))).astype(np.float32)
MODULE = DenseStack((Layer(4, "tanh"),))
GUEST_NET, HOST_NET = (linen_network(MODULE, (3,), jax.random.key(i)) for i in (1, 2))
ADAM = optax.adam(0.05)

# They share rows 20 to 99.
GUEST = Party(IDS[:100], GUEST_X[:100], GUEST_NET, ADAM, labels=Y[:100], classes=[-1, 1])
HOST = Party(IDS[20:], HOST_X[20:], HOST_NET, ADAM)
changed = dataclasses.replace


def outcomes(guest_job, host_job):
    """What each side returned or raised."""
    found = {}

    def recorded(role, job):
        def run(channel):
            try:
                with channel:
                    found[role] = job(channel)
            except Exception as error:
                found[role] = error

        return run

    side_by_side(recorded("guest", guest_job), recorded("host", host_job))
    return found["guest"], found["host"]


def train(guest=GUEST, host=HOST, *, journals=None, at_host=None, notify=silent, **settings):
    ours, theirs = journals or (Journal(None, {}, None), Journal(None, {}, None))
    leader = Guest(guest, Settings(**settings), ours)
    follower = Host(host, Settings(**settings | (at_host or {})), theirs)
    return outcomes(lambda c: leader.train(c, notify), lambda c: follower.train(c, silent))


def assert_same(one, other):
    jax.tree.map(np.testing.assert_array_equal, dict(one), dict(other))
