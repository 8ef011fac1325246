import numpy as np
import pytest

from entrenar_jax.federated import Settings, paillier
from entrenar_jax.federated.prediction import answer, ask
from entrenar_jax.federated.simulation import silent
from tests.federated.parties import outcomes

PHI, B, IDS = np.array([0.5, -0.25]), np.array([[1, 1], [0, 1], [-1, 0.5]]), ["c", "a", "b"]


def predict(ids, *, all_rows, run="r", mode="plain"):
    settings = Settings(mode=mode, key_length=512)
    return outcomes(
        lambda channel: ask(channel, "r", settings, PHI, ids, silent),
        lambda channel: answer(channel, run, settings, B, IDS, silent, all_rows=all_rows),
    )


@pytest.mark.parametrize("mode", ["plain", "encrypted"])
@pytest.mark.parametrize(
    ("ids", "wanted"),
    [(None, {"c": 0.25, "a": -0.25, "b": -0.625}), (["c", "z", "b"], {"c": 0.25, "b": -0.625})],
)
def test_the_guest_gets_all_rows_or_those_it_names(mode, ids, wanted, monkeypatch):
    monkeypatch.setattr(paillier, "MIN_KEY_LENGTH", 512)
    (named, logits), count = predict(ids, all_rows=ids is None, mode=mode)
    assert (named, count) == (list(wanted), len(wanted))
    np.testing.assert_allclose(logits, list(wanted.values()), atol=1e-5)


def test_the_host_must_consent_to_disclose_every_row():
    for error in predict(None, all_rows=False):
        assert "--all-rows is true at the guest and false at the host" in str(error)


def test_parts_of_two_runs_are_refused():
    assert all("the trained run is" in str(e) for e in predict(None, all_rows=True, run="other"))
