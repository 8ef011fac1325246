"""The entry points, with every kind of parameter tree, option and surrounding transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import entrenar_jax as ej
from tests.per_example.patterns import X, score
from tests.per_example.reference import (
    assert_is_clipped_sum,
    assert_matches_loop,
    loop_gradients,
    median_norm,
    normal,
    run_quickly,
)

pytestmark = pytest.mark.usefixtures("factored")

PARAMS = {"w": normal(0, 4, 5), "b": normal(1, 5)}
MASK = np.array([1, 0, 1, 1, 0, 1], bool)


def loss(params, x):
    return score(x @ params["w"] + params["b"])


def noisy_loss(params, x, key):
    return loss(params, x * jax.random.bernoulli(key, 0.7, x.shape))


def test_unused_frozen_and_empty_leaves_get_zeros_and_do_not_count_towards_the_norm():
    params = PARAMS | {"spare": normal(2, 2, 2), "empty": normal(3, 0, 3), "gain": np.float32(2)}

    def scaled(p, x):
        return p["gain"] * loss(p, x) + p["empty"].sum()

    found = assert_matches_loop(scaled, params, X, frozen=lambda path: path == "b")
    assert (found["w"], found["b"], found["spare"]) == ("factored", "frozen", "unused")


def test_integer_leaves_are_read_and_get_no_gradient():
    params = PARAMS | {"order": np.array([2, 0, 1, 3], np.int32), "on": np.array(True)}

    def reordered(p, x):
        return loss(p, x[:, p["order"]] * p["on"])

    gradients = loop_gradients(reordered, params, X)
    limit = median_norm(gradients)
    summed = run_quickly(ej.clipped_grad(reordered, limit), params, X)
    assert summed["order"] is None
    assert summed["on"] is None
    assert_is_clipped_sum(summed, gradients, limit)


@pytest.mark.parametrize("chunk_size", [1, 4, 100])
def test_keys_and_masks_follow_their_examples_into_chunks(chunk_size):
    batch = np.where(MASK[:, None, None], X, np.nan)
    options = {"key": jax.random.key(0), "mask": MASK, "chunk_size": chunk_size}
    assert_matches_loop(noisy_loss, PARAMS, batch, **options)


def test_a_last_chunk_that_is_not_full_counts_each_example_once():
    assert_matches_loop(loss, PARAMS, X, chunk_size=4)


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_aux_has_a_row_for_each_example_and_zeros_where_masked(chunk_size):
    def with_aux(params, x):
        return loss(params, x), {"y": x @ params["w"], "top": x.argmax(), "fixed": jnp.float32(7)}

    clipped = ej.clipped_grad(with_aux, 1.0, has_aux=True, chunk_size=chunk_size)
    summed, aux = run_quickly(lambda p, x: clipped(p, x, mask=MASK), PARAMS, X)
    assert_is_clipped_sum(summed, loop_gradients(loss, PARAMS, X[MASK]), 1.0)
    np.testing.assert_allclose(aux["y"], X @ PARAMS["w"] * MASK[:, None, None], atol=1e-5)
    np.testing.assert_array_equal(aux["top"], X.reshape(6, -1).argmax(axis=1) * MASK)
    np.testing.assert_array_equal(aux["fixed"], 7 * MASK)


def test_per_example_grad_followed_by_clipping_matches_the_loop():
    key = jax.random.key(0)
    gradients = loop_gradients(noisy_loss, PARAMS, X, key=key)
    gradients = [g for g, real in zip(gradients, MASK, strict=True) if real]
    clip = ej.clip_per_example(median_norm(gradients))
    grads = ej.per_example_grad(noisy_loss)(PARAMS, X, mask=MASK, key=key)
    summed, _ = clip.update(grads, clip.init(PARAMS))
    assert_is_clipped_sum(summed, gradients, median_norm(gradients))


def test_float64_is_exact_to_its_own_precision():
    def tied(params, example):
        x, ids = example
        return loss(params, x) + score(0.3 * params["w"][ids])

    with jax.enable_x64():
        params = jax.tree.map(np.float64, PARAMS)
        batch = (np.float64(X), np.arange(12).reshape(6, 2) % 4)
        assert assert_matches_loop(tied, params, batch, tolerance=1e-11)["w"] == "factored"


def test_float32_weights_work_while_float64_is_on():
    with jax.enable_x64():
        assert_matches_loop(lambda p, x: loss(p, np.float64(0.5) * x), PARAMS, X, chunk_size=4)


@pytest.mark.parametrize(
    "repeat", [jax.vmap, lambda f: lambda xs: jax.lax.map(f, xs)], ids=["vmap", "scan"]
)
def test_a_loss_may_close_over_the_tracers_of_an_outer_transformation(repeat):
    def tempered(t):
        return lambda p, x: loss({"w": p["w"] * t, "b": p["b"]}, x + t)

    def clipped(t):
        params = {"w": PARAMS["w"] + t, "b": PARAMS["b"]}
        return ej.clipped_grad(tempered(t), 8 * t, chunk_size=4)(params, X, mask=X[:, 0, 0] < t)

    temperatures = np.array([0.5, 1.5], np.float32)
    summed = run_quickly(repeat(clipped), temperatures)
    for i, t in enumerate(temperatures):
        params = {"w": PARAMS["w"] + t, "b": PARAMS["b"]}
        gradients = loop_gradients(tempered(t), params, X[X[:, 0, 0] < t])
        assert_is_clipped_sum({name: x[i] for name, x in summed.items()}, gradients, 8 * t)
