"""What holds without PyTorch at hand. test_against_torch.py has the update rules."""

import dataclasses
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import entrenar_jax as ej
from entrenar_jax.transforms.optimizers import adam, adamw, rmsprop, set_learning_rate, sgd

PARAMS = {"w": np.float32([1, -2, 3]), "frozen": None}
GRADS = {"w": np.float32([0.5, 0.25, -1]), "frozen": None}
OPTIMIZERS = {
    "sgd": sgd(0.1, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "adam": adam(optax.linear_schedule(0.1, 0.0, 10), amsgrad=True),
    "adamw": adamw(0.1),
    "rmsprop": rmsprop(0.1, momentum=0.9, centered=True),
}
each_optimizer = pytest.mark.parametrize("tx", OPTIMIZERS.values(), ids=OPTIMIZERS)


def first_update(tx, grads, params):
    return jax.jit(lambda g, p: tx.update(g, tx.init(p), p)[0])(grads, params)


def rate_of(tx, state):
    """The learning rate that plain SGD takes its next step at, and the state after that."""
    updates, state = tx.update(GRADS, state, PARAMS)
    return pytest.approx(float(updates["w"][2])), state


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    "tx", [adam(0.1), adam(0.1, amsgrad=True), adamw(0.1), rmsprop(0.1), OPTIMIZERS["rmsprop"]]
)
def test_zero_half_precision_gradients_give_a_zero_update(tx, dtype):
    zeros = np.zeros(3, dtype)
    np.testing.assert_array_equal(first_update(tx, zeros, zeros), zeros, strict=True)


def test_float16_gradients_whose_squares_are_out_of_range_give_adams_step():
    grads = np.float16([1e-4, -6e4])
    np.testing.assert_allclose(first_update(adam(0.5), grads, grads), [-0.5, 0.5], rtol=1e-3)


def test_float32_parameters_get_a_float32_update_from_float16_gradients():
    update = first_update(sgd(1e-6), np.float16([2**-10]), np.float32([0]))
    np.testing.assert_allclose(update, [-1e-6 / 2**10], rtol=1e-6)


@each_optimizer
@pytest.mark.parametrize(("param", "grad"), [("float16", "float32"), ("float32", "float64")])
def test_the_state_is_plain_arrays_whose_types_never_change(tx, param, grad):
    def types(state):
        return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), state)

    with jax.enable_x64():
        params, grads = {"w": np.ones(3, param), "b": 1.0}, {"w": np.ones(3, grad), "b": 1.0}
        state = jax.eval_shape(tx.init, params)
        after = jax.eval_shape(
            lambda s: tx.update(grads, set_learning_rate(s, 1), params)[1], state
        )
    assert types(after) == types(state)
    assert {x.dtype.name for x in jax.tree.leaves(state)} <= {"bool", "int32", "float32", "float64"}


@each_optimizer
def test_none_and_settings_among_the_parameters_are_passed_over(tx):
    updates, _ = tx.update(GRADS, tx.init(PARAMS), PARAMS | {"frozen": jax.nn.relu})
    assert updates["frozen"] is None
    np.testing.assert_allclose(updates["w"], first_update(tx, GRADS["w"], PARAMS["w"]), rtol=1e-6)


@each_optimizer
def test_the_state_can_be_donated(tx):
    state = jax.jit(tx.update, donate_argnums=1)(GRADS, tx.init(PARAMS), PARAMS)[1]
    assert state[-1].count == 1


def test_half_precision_works_inside_apply_if_finite():
    grads = np.float16([1, -1])
    assert first_update(optax.apply_if_finite(adam(0.5), 1), grads, grads).tolist() == [-0.5, 0.5]


def test_vmap_sweeps_the_options():
    def second_update(rate, momentum):
        tx = sgd(rate, momentum=momentum, dampening=0.5)
        return tx.update(1.0, tx.update(1.0, tx.init(1.0))[1])[0]

    updates = jax.jit(jax.vmap(second_update))(np.float32([1, 2]), np.float32([0, 0.25]))
    assert updates.tolist() == [-1, -2 * (0.25 + 0.5)]


def loss(params, x):
    return (x @ params) ** 2


@each_optimizer
def test_it_follows_clipping_and_noise_in_a_chain_that_passes_a_key(tx):
    private = optax.chain(
        ej.clip_per_example(1.0), ej.add_noise(noise_multiplier=1, max_grad_norm=1)
    )
    params, chain, key = PARAMS["w"], optax.chain(private, tx), jax.random.key(0)
    grads = ej.per_example_grad(loss)(params, np.eye(3, dtype=np.float32))
    noisy, _ = private.update(grads, private.init(params), key=key)
    updates, _ = chain.update(grads, chain.init(params), params, key=key)
    np.testing.assert_allclose(updates, first_update(tx, noisy, params), rtol=1e-6)


@each_optimizer
@pytest.mark.parametrize("grad", [ej.per_example_grad(loss), jax.vmap(jax.grad(loss), (None, 0))])
def test_ahead_of_the_clipping_it_is_refused(tx, grad):
    params, chain = PARAMS["w"], optax.chain(tx, ej.clip_per_example(1.0))
    with pytest.raises(ej.EntrenarError, match="clip_per_example first"):
        chain.update(grad(params, np.eye(3, dtype=np.float32)), chain.init(params), params)


@pytest.mark.parametrize(
    ("tx", "grads", "message"),
    [
        (adamw(0.1), GRADS, "needs the parameters"),
        (adam(0.1), GRADS | {"w": np.ones((2, 3))}, "unlike the parameters"),
        (adam(0.1), GRADS | {"w": None}, "None for the same leaves"),
        (adam(0.1), GRADS | {"w": np.ones(3) * 1j}, "Complex"),
    ],
)
def test_gradients_that_do_not_fit_are_refused(tx, grads, message):
    with pytest.raises(ej.EntrenarError, match=message):
        tx.update(grads, tx.init(PARAMS))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (sgd, {"learning_rate": -1}, "learning_rate must be zero or positive, got -1"),
        (sgd, {"learning_rate": "1e-3"}, "learning_rate must be a number"),
        (sgd, {"learning_rate": np.ones(2)}, "learning_rate must be one number"),
        (sgd, {"momentum": -0.1}, "momentum must be zero or positive"),
        (sgd, {"dampening": 1.5}, "dampening must be in [0, 1], got 1.5"),
        (sgd, {"nesterov": True}, "nesterov needs a momentum"),
        (sgd, {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "and no dampening"),
        (adam, {"beta1": 1}, "beta1 must be in [0, 1), got 1"),
        (adam, {"beta1": (0.9, 0.999)}, "beta1 must be a number"),
        (adam, {"amsgrad": "false"}, "amsgrad must be True or False"),
        (adamw, {"beta2": np.nan}, "beta2 must be finite"),
        (adamw, {"weight_decay": -1}, "weight_decay must be zero or positive"),
        (rmsprop, {"alpha": 2}, "alpha must be in [0, 1]"),
        (rmsprop, {"eps": -1}, "eps must be zero or positive"),
    ],
)
def test_a_bad_option_is_refused(make, options, message):
    with pytest.raises(ej.EntrenarError, match=re.escape(message)):
        make(**{"learning_rate": 0.1} | options)


@pytest.mark.parametrize(
    "tx",
    [
        sgd(1),
        sgd(lambda step: 1.0 + step),
        optax.chain(optax.identity(), optax.apply_if_finite(sgd(1), 1)),
        optax.MultiSteps(sgd(1), 1),
        optax.partition({"a": sgd(1)}, {"w": "a", "frozen": None}),
        optax.named_chain(("descend", optax.inject_hyperparams(optax.sgd)(1.0))),
        optax.inject_hyperparams(sgd)(1.0),
        optax.inject_hyperparams(lambda size: optax.chain(optax.scale(size), sgd(1)))(1.0),
    ],
)
def test_a_set_rate_holds_from_then_on_and_leaves_the_old_state_alone(tx):
    old = tx.init(PARAMS)
    state = set_learning_rate(old, 0.25)
    for _ in range(2):
        rate, state = rate_of(tx, state)
        assert rate == 0.25
    assert rate_of(tx, set_learning_rate(state, 0))[0] == 0
    assert rate_of(tx, old)[0] == 1


def test_every_optimizer_of_a_partition_is_set():
    tx = optax.partition({"a": sgd(1), "b": sgd(2)}, ["a", "b"])
    updates, _ = tx.update([1.0, 1.0], set_learning_rate(tx.init([0.0, 0.0]), 0.5))
    assert updates == [-0.5, -0.5]


@pytest.mark.parametrize("tx", [sgd(1), optax.inject_hyperparams(optax.sgd)(1.0)])
def test_setting_a_train_states_rate_does_not_compile_the_step_again(tx):
    init, step = ej.make_train_step(lambda w, x: w * x, tx, privacy=None)
    chex.clear_trace_counter()
    once = jax.jit(chex.assert_max_traces(lambda s: step(s, np.ones(2), jax.random.key(0)), n=1))
    state, _ = once(init(jnp.zeros(())))
    for rate in (2, 0.5, np.float64(0.25), jnp.float16(4)):
        opt_state = set_learning_rate(state.opt_state, rate)
        state, _ = once(dataclasses.replace(state, opt_state=opt_state))
    assert state.params == -(1 + 2 + 0.5 + 0.25 + 4)


def test_a_stack_of_states_takes_one_rate_or_under_vmap_one_each():
    tx, ones = sgd(1), jnp.ones(2)
    states = jax.vmap(tx.init)(ones)
    assert jax.vmap(tx.update)(ones, set_learning_rate(states, 3))[0].tolist() == [-3, -3]
    states = jax.vmap(set_learning_rate)(states, jnp.array([2, 4]))
    assert jax.vmap(tx.update)(ones, states)[0].tolist() == [-2, -4]


@pytest.mark.parametrize(
    ("tx", "value", "message"),
    [
        (optax.adam(0.1), 0.1, "holds no learning rate"),
        (optax.inject_hyperparams(optax.scale)(0.1), 0.1, "holds no learning rate"),
        (optax.inject_hyperparams(optax.sgd)(lambda step: 0.1), 0.1, "holds a schedule"),
        (optax.inject_hyperparams(optax.sgd)(1), 0.1, "as an integer"),
        (sgd(0.1), -0.1, "zero or positive"),
        (sgd(0.1), np.nan, "finite"),
        (sgd(0.1), np.ones(2), "one number"),
        (sgd(0.1), optax.constant_schedule(1), "must be a number"),
    ],
)
def test_a_rate_that_would_not_take_effect_is_refused(tx, value, message):
    with pytest.raises(ej.EntrenarError, match=message):
        set_learning_rate(tx.init(PARAMS), value)
