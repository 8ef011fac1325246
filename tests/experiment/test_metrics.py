import numpy as np
import pytest

from entrenar_jax.experiment.metrics import classification_metrics


def test_auc_equals_a_count_over_pairs_with_ties_as_half():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=60)
    logits = rng.integers(4, size=(60, 2)) + np.eye(2)[labels]
    scores = logits[:, 1] - logits[:, 0]
    pairs = [(p > n) + (p == n) / 2 for p in scores[labels == 1] for n in scores[labels == 0]]
    assert classification_metrics(logits, labels)["auc"] == pytest.approx(np.mean(pairs))


def test_auc_is_left_out_where_it_is_undefined():
    assert classification_metrics(np.eye(3), np.array([0, 1, 0])) == {"accuracy": 2 / 3}
    assert classification_metrics(np.eye(2), np.array([1, 1])) == {"accuracy": 0.5}
