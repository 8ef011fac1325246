import json
import sys
import threading

import chex
import jax
import numpy as np
import optax
import pytest

import entrenar_jax as ej
from tests.training.problem import DATA, PARAMS, PRIVATE, SIZE, caveats, flat, loss

QUICK = PRIVATE.with_accountant("rdp")


def fit(privacy, steps, data=DATA, **options):
    options = {"progress": False, "log_every": steps} | options
    return ej.fit(loss, PARAMS, optax.sgd(0.3), data, privacy=privacy, steps=steps, **options)


def descent(steps):
    """Full-batch gradient descent in NumPy: the weights after each step, and the loss before it."""
    design, theta = np.column_stack([np.ones(SIZE), DATA["x"]]), flat(PARAMS)
    weights, losses = [], []
    for _ in range(steps):
        error = design @ theta - DATA["y"]
        theta = theta - 0.3 * design.T @ error / SIZE
        weights.append(theta)
        losses.append(np.mean(error**2) / 2)
    return np.array(weights), np.array(losses)


def test_rows_hold_the_mean_loss_since_the_last_and_the_evaluations():
    def evaluate(params):
        return {"b": params["b"], "all": params["w"], "broken": np.nan}

    result = fit(None, 7, log_every=2, eval_every=3, evaluate=evaluate)
    weights, losses = descent(7)
    assert [row["step"] for row in result.history] == [2, 3, 4, 6, 7]
    means = [part.mean() for part in np.split(losses, [2, 3, 4, 6])]
    np.testing.assert_allclose([row["train_loss"] for row in result.history], means, rtol=1e-4)
    evaluated = [row for row in result.history if "b" in row]
    np.testing.assert_allclose([row["b"] for row in evaluated], weights[[2, 5, 6], 0], rtol=1e-5)
    assert evaluated[0].keys() == {"step", "train_loss", "b", "broken"}
    assert evaluated[0]["broken"] is None
    chex.assert_trees_all_equal(result.metrics["all"], result.params["w"])


def test_a_private_history_holds_epsilon_at_each_tenth_and_nothing_of_the_data():
    history = fit(QUICK, 20, log_every=1).history
    assert history == tuple(
        {"step": step} | ({} if step % 2 else {"epsilon": QUICK.epsilon_spent(step)})
        for step in range(1, 21)
    )


def test_how_often_a_run_reports_changes_no_bit_of_it():
    key = ej.secure_key()
    rarely, often = (fit(QUICK, 9, key=key, log_every=every) for every in (9, 2))
    chex.assert_trees_all_equal(rarely.state, often.state)


def test_the_average_weights_each_step_by_a_power_of_the_decay():
    result = fit(None, 5, average_decay=0.8, evaluate=lambda params: {"b": params["b"]})
    weights, _ = descent(5)
    expected = np.average(weights, axis=0, weights=0.8 ** np.arange(5)[::-1])
    np.testing.assert_allclose(flat(result.params), expected, rtol=1e-5)
    np.testing.assert_allclose(flat(result.state.params), weights[-1], rtol=1e-5)
    assert result.metrics["b"] == result.params["b"]


@pytest.mark.parametrize(
    ("scores", "rule", "best", "last"),
    [
        ([3, 1, 2, 1, 0], {"mode": "min", "patience": 2}, 2, 4),
        ([1, 2, np.nan, 3, 0, 0, 9], {"mode": "max", "patience": 2}, 4, 6),
        ([1, 1.4, 1.45, 9], {"mode": "max", "patience": 2, "min_delta": 0.5}, 1, 3),
    ],
)
def test_early_stopping_returns_the_best_weights(scores, rule, best, last):
    weights, _ = descent(8)

    def evaluate(params):
        return {"score": scores[np.abs(weights - flat(params)).sum(axis=1).argmin()]}

    rule = ej.EarlyStopping("score", **rule)
    result = fit(None, 8, evaluate=evaluate, eval_every=1, early_stopping=rule)
    assert (result.best_step, int(result.state.step), result.stopped_early) == (best, last, True)
    np.testing.assert_allclose(flat(result.params), weights[best - 1], rtol=1e-5)
    assert result.metrics == {"score": scores[best - 1]}


@pytest.mark.parametrize(
    "options",
    [
        {"callbacks": [lambda result: result.history[-1]["step"] == 4]},
        {"early_stopping": ej.EarlyStopping("same", mode="min", patience=1)},
    ],
)
def test_a_private_run_that_stops_on_what_it_saw_is_charged_for_all_of_its_steps(options, tmp_path):
    callbacks = [*options.pop("callbacks", []), ej.log_jsonl(tmp_path / "log")]
    result = fit(
        QUICK, 10, evaluate=lambda _: {"same": 1}, eval_every=2, callbacks=callbacks, **options
    )
    assert (result.privacy.steps, result.privacy.events[0]["steps"]) == (4, 10)
    assert result.privacy.epsilon == result.history[-1]["epsilon"] == QUICK.epsilon_spent(10)
    assert caveats(result.state) == {"stopped_early", "evaluation_not_covered"}
    logged = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert logged == list(result.history)
    assert [row["step"] for row in logged] == [2, 4]


def test_callbacks_and_evaluate_may_keep_what_they_are_given():
    results, evaluated = [], []
    options = {"evaluate": lambda p: evaluated.append(p) or {}, "eval_every": 1}
    fit(None, 3, callbacks=[results.append, lambda _: "not True"], **options)
    for kept in ([r.params for r in results], [r.state.params for r in results], evaluated):
        np.testing.assert_allclose(list(map(flat, kept)), descent(3)[0], rtol=1e-5)
    fit(None, 2, frozen={"b": True, "w": False}, **options)
    assert evaluated[-2]["b"] == PARAMS["b"]


def test_tensorboard_reads_each_step_once_after_a_second_start(tmp_path):
    pytest.importorskip("tensorboardX")
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    fit(None, 5, log_every=1, callbacks=[ej.log_tensorboard(tmp_path)])
    fit(None, 3, log_every=1, callbacks=[ej.log_tensorboard(tmp_path)])
    events = reader.EventAccumulator(str(tmp_path)).Reload().Scalars("train_loss")
    assert [event.step for event in events] == [1, 2, 3]
    np.testing.assert_allclose([event.value for event in events], descent(3)[1], rtol=1e-5)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX.proto", None)
    with pytest.raises(ej.EntrenarError, match=r"pip install 'entrenar-jax\[tensorboard\]'"):
        ej.log_tensorboard("logs")


class Indexed:
    def __init__(self, broken=None):
        self.threads, self.broken = set(), broken

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.threads.add(threading.current_thread())
        if self.broken and threading.current_thread() is not threading.main_thread():
            raise self.broken
        return jax.tree.map(lambda x: x[index], DATA)


@pytest.mark.parametrize("privacy", [QUICK, None])
def test_an_indexed_source_is_read_ahead_and_trains_as_arrays_do(privacy):
    key, source = ej.secure_key(), Indexed()
    expected = fit(privacy, 4, key=key)
    chex.assert_trees_all_equal(fit(privacy, 4, source, key=key).state, expected.state)
    (worker,) = source.threads - {threading.current_thread()}
    assert not worker.is_alive()


def test_an_error_in_the_source_reaches_the_caller():
    with pytest.raises(KeyError, match="gone"):
        fit(None, 4, Indexed(KeyError("gone")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_every": 2}, "eval_every needs evaluate"),
        ({"early_stopping": ej.EarlyStopping("a", mode="min")}, "needs eval_every"),
        ({"resume": True}, "resume needs checkpoints"),
        ({"log_every": 0}, "log_every must"),
        ({"average_decay": 1}, r"average_decay must be in \(0, 1\)"),
        ({"callbacks": print}, "list of functions"),
        ({"evaluate": lambda _: 0.5}, "must return a dict"),
        ({"evaluate": lambda _: {"step": 1}}, "its own 'step'"),
        (
            {
                "evaluate": lambda _: {"loss": 1},
                "eval_every": 1,
                "early_stopping": ej.EarlyStopping("los", mode="min"),
            },
            "watches 'los', but evaluate gives these numbers: loss",
        ),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ej.EntrenarError, match=message):
        fit(None, 2, **options)


def test_progress_says_which_step_an_evaluation_is_of(capsys):
    fit(None, 4, log_every=1, eval_every=2, evaluate=lambda _: {"score": 7}, progress=True)
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition("score")[2] for line in lines] == [
        "",
        " 7",
        " 7  (evaluated at step 2)",
        " 7",
    ]
