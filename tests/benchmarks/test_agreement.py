import numpy as np
import pytest

from benchmarks import agreement

# The gradient of this loss is the example, so the norms are 1, 2, 4 and 8.
BATCH = np.array([[1, 0], [0, 2], [4, 0], [0, 8]], np.float32)
SUM = {"w": np.array([4.0, 5.0]), "small": np.array([1e-6])}


def test_the_reference_clips_half_the_examples():
    norm, total = agreement.clip_at_median(lambda w, x: w @ x, np.zeros(2, np.float32), BATCH)
    assert norm == 3
    np.testing.assert_allclose(total, [1 + 3, 2 + 3], rtol=1e-6)


def test_rounding_is_accepted_and_reported():
    found = SUM | {"w": SUM["w"] * (1 + 1e-5)}
    assert agreement.check("vit", "peer", found, SUM) == pytest.approx(1e-5)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("w", BATCH.sum(0)), ("w", SUM["w"] * np.nan), ("small", np.zeros(1))],
)
def test_a_wrong_sum_is_rejected_with_its_method_and_weight(name, wrong):
    with pytest.raises(agreement.DisagreementError, match=rf"peer: .*'{name}'"):
        agreement.check("mlp", "peer", SUM | {name: wrong}, SUM)


@pytest.mark.parametrize(("workload", "scale"), [("vit", 1.002), ("resnet", 1.01)])
def test_a_slightly_wrong_scale_is_rejected(workload, scale):
    with pytest.raises(agreement.DisagreementError, match="all weights"):
        agreement.check(workload, "peer", {name: x * scale for name, x in SUM.items()}, SUM)
