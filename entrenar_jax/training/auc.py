"""The area under the ROC curve."""

import numpy as np


def auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The chance that a positive example outscores a negative one. A tie counts half."""
    positives, negatives = np.sort(positives), np.sort(negatives)
    below = np.searchsorted(negatives, positives, side="left")
    not_above = np.searchsorted(negatives, positives, side="right")
    return float(np.mean(below + not_above) / (2 * len(negatives)))
