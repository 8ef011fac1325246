import flax.linen as nn
import numpy as np
import optax
import pytest
from flax import nnx

from entrenar_jax import EntrenarError, federated
from entrenar_jax.federated import Party, Settings, simulate
from tests.federated.parties import (
    ADAM,
    GUEST,
    GUEST_X,
    HOST,
    HOST_X,
    IDS,
    Y,
    assert_same,
    changed,
)

SHORT = Settings(epochs=10)


def test_the_public_names_are_these():
    assert federated.__all__ == ["Party", "Settings", "Simulation", "simulate"]
    assert all(getattr(federated, name).__doc__ for name in federated.__all__)


def test_rows_that_only_the_host_has_are_scored():
    result = simulate(GUEST, changed(HOST, ids=IDS[20:100], features=HOST_X[20:100]), SHORT)
    assert np.mean((result.predict(HOST_X[100:]) > 0.5) == (Y[100:] > 0)) >= 0.8
    with pytest.raises(EntrenarError, match=r"shape \(3,\), got \(2,\)"):
        result.predict(HOST_X[:, :2])


def test_metrics_are_those_of_the_held_out_rows_predictions():
    result = simulate(GUEST, HOST, SHORT)
    held = np.isin(IDS, result.held_out)
    chances, y = result.predict(HOST_X[held]), Y[held] > 0
    assert held.sum() == held[20:100].sum() == 20
    assert result.metrics == pytest.approx(
        {
            "accuracy": np.mean((chances > 0.5) == y),
            "auc": np.mean(chances[y][:, None] > chances[~y]),
            "loss": -np.mean(np.log(np.where(y, chances, 1 - chances))),
        }
    )


def test_held_out_rows_teach_nothing():
    first = simulate(GUEST, HOST, SHORT)
    flips = np.where(np.isin(IDS, first.held_out), -1, 1)
    guest = changed(GUEST, labels=(Y * flips)[:100], features=(GUEST_X * flips[:, None])[:100])
    second = simulate(guest, changed(HOST, features=(HOST_X * flips[:, None])[20:]), SHORT)
    assert second.held_out == first.held_out != simulate(GUEST, HOST, SHORT, seed=1).held_out
    assert_same(first.guest_weights, second.guest_weights)
    assert_same(first.host_weights, second.host_weights)


def test_every_row_may_be_shared_and_in_any_order():
    def run(ours, theirs):
        guest = changed(GUEST, ids=IDS[ours], features=GUEST_X[ours], labels=Y[ours])
        return simulate(guest, changed(HOST, ids=IDS[theirs], features=HOST_X[theirs]), SHORT)

    rng, rows = np.random.default_rng(1), np.arange(80)
    plain, shuffled = run(rows, rows), run(rng.permutation(rows), rng.permutation(rows))
    assert plain.metrics["auc"] > 0.85
    assert_same(plain.host_weights, shuffled.host_weights)


@pytest.mark.parametrize("values", [(9, 10), ("no", "yes"), (False, True), (-2.5, -1.0)])
def test_the_larger_of_any_two_labels_is_positive(values):
    guest = changed(GUEST, labels=[values[int(y > 0)] for y in Y[:100]], classes=None)
    wanted = simulate(GUEST, HOST, Settings(epochs=1))
    assert_same(simulate(guest, HOST, Settings(epochs=1)).host_weights, wanted.host_weights)


def test_the_second_declared_class_is_positive():
    chances = simulate(changed(GUEST, classes=[1, -1]), HOST, SHORT).predict(HOST_X[100:])
    assert np.mean((chances > 0.5) == (Y[100:] < 0)) >= 0.8


def test_linen_with_dropout_and_nnx_train_with_their_own_optimizers():
    class Dropping(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.tanh(nn.Dense(4)(nn.Dropout(0.1, deterministic=not train)(x)))

    guest = changed(GUEST, model=nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.tanh))
    host = changed(HOST, model=Dropping(), optimizer=optax.sgd(0.005, momentum=0.5))
    assert simulate(guest, host, SHORT, seed=0).metrics["auc"] > 0.85


class Normalising(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=False)(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Party([1, 2, "1.0"], np.ones((3, 1)), None, ADAM), "ID '1' has 2 rows"),
        (lambda: Party([1, None], np.ones((2, 1)), None, ADAM), r"ids\[1\] is empty"),
        (lambda: changed(HOST, ids=IDS), "120 ids but 100 features"),
        (lambda: changed(HOST, features=np.full((100, 1), np.nan)), r"features\[0\] is not finite"),
        (lambda: changed(HOST, optimizer=optax.adam), "such as optax.adam"),
        (lambda: changed(GUEST, classes=[1, 1.0]), "two different values"),
        (lambda: simulate(HOST, GUEST), "The guest has no labels"),
        (lambda: simulate(GUEST, GUEST), "The host has labels"),
        (lambda: simulate(GUEST, HOST, {"epochs": 1}), "settings must be a Settings"),
        (lambda: simulate(GUEST, changed(HOST, model=nn.Dense)), "an instance of a Flax"),
        (lambda: simulate(GUEST, changed(HOST, model=Normalising())), "Use LayerNorm"),
        (lambda: Settings(batch_size=0), "-1 for all rows"),
        (lambda: Settings(holdout=0, early_stopping_rounds=1), "Set holdout above 0"),
        (lambda: Settings(label_epsilon=0), "label_epsilon must be positive"),
        (lambda: Settings(validation_freqs=[0]), "validation_freqs must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(EntrenarError, match=message):
        call()


def test_a_failure_of_the_hosts_is_raised_as_its_own():
    def update(*_):
        raise ZeroDivisionError("the host's own")

    with pytest.raises(ZeroDivisionError, match="the host's own"):
        simulate(GUEST, changed(HOST, optimizer=optax.GradientTransformation(ADAM.init, update)))


def test_weights_that_diverge_in_the_last_step_are_not_given_as_a_model():
    with pytest.raises(EntrenarError, match="no longer finite"):
        simulate(GUEST, changed(HOST, optimizer=optax.sgd(np.inf)), Settings(epochs=1, holdout=0))
