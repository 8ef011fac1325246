import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import entrenar_jax as ej
from tests.per_example.reference import (
    assert_is_clipped_sum,
    by_path,
    loop_gradients,
    median_norm,
    normal,
    run_quickly,
)

X = normal(0, 6, 4)


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = (nnx.Linear(4, 4, use_bias=False, rngs=rngs) for _ in range(2))
        self.second.kernel = self.first.kernel

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))


def squared(model, x):
    return jnp.sum(model(x) ** 2)


def with_dropout(rngs):
    return nnx.Sequential(nnx.Linear(4, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=rngs))


def kept(model, x, **options):
    y = model(x, **options)
    return y.sum(), y != 0


def masks(loss, params, **options):
    grads = ej.per_example_grad(loss, has_aux=True)
    return np.asarray(run_quickly(lambda p: grads(p, np.ones_like(X), **options)[1], params))


def test_a_shared_variable_is_one_parameter_with_the_gradient_of_both_uses():
    model = Tied()
    loss, params = ej.from_nnx(model, squared)
    by_hand = loop_gradients(
        lambda w, x: jnp.sum((jnp.tanh(x @ w) @ w) ** 2), model.first.kernel[...], X
    )
    limit = median_norm(by_hand)
    (summed,) = jax.tree.leaves(run_quickly(ej.clipped_grad(loss, limit), params, X))
    assert_is_clipped_sum(summed, by_hand, limit)


def test_dropout_differs_between_examples_and_keys_and_leaves_the_model_alone():
    model = with_dropout(nnx.Rngs(1))
    loss, params = ej.from_nnx(model, kept)
    first, again, other = (masks(loss, params, key=jax.random.key(seed)) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique(np.concatenate([first, other]), axis=0)) == 2 * len(X)
    assert model.layers[1].rngs.count[...] == 0


def test_two_dropout_layers_get_different_masks():
    model = with_dropout(nnx.Rngs(1))
    model.layers.append(nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    assert 0.15 < masks(*ej.from_nnx(model, kept), key=ej.secure_key()).mean() < 0.4


def test_a_model_that_takes_rngs_when_called_gets_them_through_a_key():
    loss, params = ej.from_nnx(with_dropout(None), lambda m, x, key: kept(m, x, rngs=nnx.Rngs(key)))
    assert len(np.unique(masks(loss, params, key=jax.random.key(0)), axis=0)) == len(X)
    with pytest.raises(ej.EntrenarError, match="Pass key="):
        masks(loss, params)


def test_wrt_trains_the_chosen_variables_alone():
    model = nnx.LoRALinear(4, 3, lora_rank=2, rngs=nnx.Rngs(0))
    loss, params = ej.from_nnx(model, squared, wrt=nnx.LoRAParam)
    assert set(by_path(params)) == {"lora/lora_a/value", "lora/lora_b/value"}
    np.testing.assert_allclose(loss(params, X[0]), squared(model, X[0]), rtol=1e-6)


def test_a_training_step_gives_dropout_a_new_key_each_time():
    loss, params = ej.from_nnx(with_dropout(nnx.Rngs(1)), kept)
    init, train_step = ej.make_train_step(loss, optax.sgd(0.0), privacy=None, has_aux=True)
    state, first = train_step(init(params), X[:1], jax.random.key(0))
    _, second = train_step(state, X[:1], jax.random.key(0))
    assert not np.array_equal(first["aux"], second["aux"])


def test_a_private_fit_learns_and_its_result_goes_back_into_the_model():
    model, data = Tied(), normal(1, 2000, 4)
    loss, params = ej.from_nnx(model, squared)
    start, before = by_path(params), squared(model, data)
    privacy = ej.DpSgdConfig(sample_rate=0.05, noise_multiplier=1.0)
    result = ej.fit(loss, params, optax.sgd(0.1), data, privacy=privacy, steps=40, progress=False)
    assert squared(model, data) == before
    nnx.update(model, result.params)
    assert squared(model, data) < before / 4
    assert model.first.kernel is model.second.kernel
    np.testing.assert_equal(by_path(params), start)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ej.from_nnx(squared, Tied()), "nnx.Module first"),
        (lambda: ej.from_nnx(Tied(), X), r"loss\(model, example\) second"),
        (lambda: ej.from_nnx(Tied(), squared, wrt=nnx.LoRAParam), "matches none"),
        (lambda: ej.clipped_grad(squared, 1.0)(with_dropout(nnx.Rngs(0)), X), "ej.from_nnx"),
    ],
)
def test_misuse_is_refused_with_the_way_out(call, message):
    with pytest.raises(ej.EntrenarError, match=message):
        call()


def test_a_module_with_a_shared_variable_is_refused_as_params():
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    summed = ej.clipped_grad(lambda model, x: model(x).sum(), 1.0)
    with pytest.raises(ej.EntrenarError, match=r"shared variable.*from_nnx"):
        summed(nnx.Sequential(layer, layer), np.ones((3, 2), np.float32))
