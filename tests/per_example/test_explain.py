import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import entrenar_jax as ej
from tests.per_example.patterns import X, score
from tests.per_example.reference import normal


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def loss(p, ids):
    h = p["embed"][ids] + p["position"]
    return score(jax.nn.relu(h @ p["wide"] + p["bias"]) @ p["head"])


PARAMS = {
    "embed": shaped(50_000, 512),
    "position": shaped(4, 512),
    "wide": shaped(512, 2048),
    "bias": shaped(2048),
    "head": shaped(2048, 10),
    "spare": shaped(3),
}


@pytest.fixture(scope="module")
def report():
    return ej.explain(loss, PARAMS, shaped(64, 4, dtype=np.int32), frozen=lambda p: p == "head")


def test_every_weight_gets_a_method_from_shapes_alone(report):
    assert {leaf.path: leaf.method for leaf in report.leaves} == {
        "embed": "factored",
        "position": "dense",
        "wide": "factored",
        "bias": "dense",
        "head": "frozen",
        "spare": "unused",
    }
    assert all(leaf.shape == PARAMS[leaf.path].shape for leaf in report.leaves)


def test_memory_is_that_of_the_factors_or_of_the_entries(report):
    held = {leaf.path: leaf.bytes_per_example for leaf in report.leaves}
    assert held["wide"] == 4 * 4 * (512 + 2048)
    assert held["embed"] == 4 * 4 * (1 + 512)
    assert (held["bias"], held["head"], held["spare"]) == (4 * 2048, 0, 0)
    assert report.bytes_per_example >= sum(held.values())
    assert 1 <= report.chunk_size <= 64


def test_the_printed_table_has_a_row_for_each_weight_and_names_the_largest(report):
    lines = str(report).splitlines()
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in lines[1 : 1 + len(PARAMS)]}
    assert rows.keys() == PARAMS.keys()
    assert rows["wide"] == "512x2048 factored 41 kB matmul of 4 rows"
    assert "The largest gradient is wide (factored, 41 kB)" in lines[-1]


def test_a_sequence_too_long_to_factor_says_so():
    (leaf,) = ej.explain(lambda w, x: score(x @ w), shaped(16, 16), shaped(2, 4096, 16)).leaves
    assert (leaf.method, leaf.bytes_per_example) == ("dense", 4 * 16 * 16)
    assert "4096 rows" in leaf.reason
    assert "cheaper" in leaf.reason


def attend(w, x):
    q = x.reshape(3, 2, 2) + w
    return jnp.einsum("thd,shd->hts", q, jnp.cos(x).reshape(3, 2, 2))


def depthwise(w, x):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x[None], w, (1,), "SAME", None, None, numbers, 4)


@pytest.mark.parametrize(
    ("shape", "use", "words"),
    [
        ((4,), lambda w, x: jax.nn.relu(x[0] + w), "a vector"),
        ((4,), lambda w, x: (x[0] + w) @ normal(0, 4, 2), "a vector"),
        ((4, 1), lambda w, x: x @ w, "a vector"),
        ((2, 4), lambda w, x: lax.scan(lambda h, b: (jax.nn.relu(h + b), h), x, w)[0], "a vector"),
        ((3, 4), lambda w, x: jax.nn.relu(x + w), "entry by entry"),
        ((3, 4), lambda w, x: (x + w) @ normal(0, 4, 4), "entry by entry"),
        ((2, 2), attend, "entry by entry"),
        ((4, 4), lambda w, x: x @ w + jnp.sum(w * w), "a penalty"),
        ((4, 4), lambda w, x: x @ jnp.where(np.tri(4) > 0, w, 0), "a mask"),
        ((4, 4), lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x), "lax.cond"),
        ((4, 4), lambda w, x: x @ jnp.cumsum(w, 0), "`cumsum`"),
        ((2, 1, 4), depthwise, "depthwise"),
    ],
)
def test_a_dense_weight_is_explained_in_a_users_words(shape, use, words, factored):
    (leaf,) = ej.explain(lambda w, x: score(use(w, x)), shaped(*shape), X).leaves
    assert leaf.method == "dense"
    assert words in leaf.reason


def test_a_weight_whose_slices_go_different_ways_counts_them(factored):
    (leaf,) = ej.explain(lambda w, x: score(x @ w[:4] + w[4]), shaped(5, 6), X).leaves
    assert leaf.method == "factored"
    assert "1 of its 2 slices" in leaf.reason


def test_a_loss_with_a_key_and_aux_is_explained(factored):
    def noisy(w, x, key):
        return score(jax.random.normal(key, x.shape) @ w), x

    report = ej.explain(noisy, shaped(4, 5), X, has_aux=True, key=jax.random.key(0))
    assert report.leaves[0].method == "factored"


def test_a_loss_that_is_not_a_scalar_is_refused():
    with pytest.raises(ej.EntrenarError, match=r"scalar, got shape \(3, 5\)"):
        ej.explain(lambda w, x: x @ w, shaped(4, 5), X)
