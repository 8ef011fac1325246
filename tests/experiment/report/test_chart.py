import numpy as np
import pytest

from entrenar_jax.experiment.report.chart import line_chart


def corners(figure):
    return np.array([p.split(",") for p in figure.find(".//polyline").get("points").split()], float)


def test_points_lie_where_the_axes_labels_say():
    points = [(10, 0.61), (40, 0.93), (100, 0.8)]
    figure = line_chart("Accuracy", points, last_step=100, percent=True)
    labels = {text.text: text for text in figure.iter("text")}
    steps = np.polyfit([float(labels[s].get("x")) for s in ("0", "100")], [0, 100], 1)
    # A label's baseline is 4 below its level.
    values = np.polyfit([float(labels[v].get("y")) - 4 for v in ("60%", "90%")], [0.6, 0.9], 1)
    x, y = corners(figure).T
    read = np.stack([np.polyval(steps, x), np.polyval(values, y)], axis=1)
    np.testing.assert_allclose(read, points, rtol=2e-3)


@pytest.mark.parametrize(
    "values",
    [[0], [1], [5, 5], [-3, -3], [0.85, 0.85 + 1e-12], [1e-30, 2e-30], [-1e38, 1e38], range(5001)],
)
def test_any_curve_stays_in_the_frame_with_distinct_labels_and_keeps_its_end(values):
    figure = line_chart("Loss", list(enumerate(values, start=1)), last_step=len(values))
    drawn = corners(figure)
    assert ((drawn >= 0) & (drawn <= (360, 220))).all()
    assert len(drawn) <= 1000
    assert figure.findall(".//title")[-1].text.startswith(f"Step {len(values):,}:")
    levels = [text.text for text in figure.iter("text") if text.get("text-anchor") == "end"]
    assert 2 <= len(set(levels)) == len(levels) <= 8
