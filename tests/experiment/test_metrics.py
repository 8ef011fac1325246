import math

import numpy as np
import pytest

from entrenar_jax.experiment.metrics import classification_metrics, regression_metrics


def test_auc_equals_a_count_over_pairs_with_ties_as_half():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=60)
    logits = rng.integers(4, size=(60, 2)) + np.eye(2)[labels]
    scores = logits[:, 1] - logits[:, 0]
    pairs = [(p > n) + (p == n) / 2 for p in scores[labels == 1] for n in scores[labels == 0]]
    chunks = zip(np.split(logits, [7, 7]), np.split(labels, [7, 7]), strict=True)
    assert classification_metrics(chunks)["auc"] == pytest.approx(np.mean(pairs))


def test_auc_is_left_out_where_it_is_undefined():
    three = classification_metrics([(np.eye(3), np.array([0, 1, 0]))])
    assert three == {"accuracy": 2 / 3, "loss": pytest.approx(math.log(math.e + 2) - 2 / 3)}
    assert classification_metrics([(np.eye(2), np.array([1, 1]))]).keys() == {"accuracy", "loss"}


def test_regression_metrics_equal_those_worked_by_hand():
    metrics = regression_metrics(np.array([3.0, 6.0]), np.array([0.0, 10.0]))
    assert metrics == pytest.approx({"rmse": 12.5**0.5, "mae": 3.5, "r2": 0.5})


def test_r2_is_left_out_where_the_labels_are_all_alike():
    assert regression_metrics(np.zeros(3), np.full(3, 0.1)).keys() == {"rmse", "mae"}
