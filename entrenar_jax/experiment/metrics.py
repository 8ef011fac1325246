"""How well a classifier does on labelled examples."""

import numpy as np


def classification_metrics(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """`accuracy` and, where there are two classes and both occur, `auc`."""
    metrics = {"accuracy": float(np.mean(logits.argmax(axis=-1) == labels))}
    if logits.shape[-1] == 2 and 0 < labels.sum() < len(labels):
        metrics["auc"] = _auc(logits[:, 1].astype(np.float64) - logits[:, 0], labels == 1)
    return metrics


def _auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive example outscores a negative one. A tie counts half."""
    negatives = np.sort(scores[~positive])
    below = np.searchsorted(negatives, scores[positive], side="left")
    not_above = np.searchsorted(negatives, scores[positive], side="right")
    return float(np.mean(below + not_above) / (2 * len(negatives)))
