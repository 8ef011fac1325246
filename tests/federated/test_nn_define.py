import json

import jax
import numpy as np
import pytest

from entrenar_jax import EntrenarError
from entrenar_jax.federated.dense import DenseStack
from entrenar_jax.federated.nn_define import read_nn_define


def dense(**config):
    usual = {"name": "dense", "trainable": True, "dtype": None, "kernel_regularizer": None}
    return {"class_name": "Dense", "config": usual | {"units": 2} | config}


def sequential(*layers):
    return {"class_name": "Sequential", "config": {"name": "sequential", "layers": list(layers)}}


def test_dense_layers_compute_what_keras_would():
    half = {"class_name": "Constant", "config": {"value": 0.5, "dtype": "float32"}}
    definition = sequential(
        {"class_name": "InputLayer", "config": {"batch_shape": [None, 2]}},
        dense(units=3, activation="relu", kernel_initializer="ones", bias_initializer=half),
        dense(units=1, use_bias=False, kernel_initializer=half),
    )
    module = DenseStack(read_nn_define(json.dumps(definition)))
    x = np.array([[1.0, 2], [-4, 1]])
    outputs, _ = jax.jit(module.init_with_output)(jax.random.key(0), x)
    assert outputs.tolist() == [[3 * 3.5 * 0.5], [0]]


@pytest.mark.parametrize(
    ("name", "config", "mean", "std"),
    [
        ("RandomNormal", {"mean": 2.0, "stddev": 1.0, "seed": None}, 2, 1),
        ("RandomUniform", {"minval": 1, "maxval": 3}, 2, 3**-0.5),
        ("GlorotUniform", {"seed": 1}, 0, (2 / 250) ** 0.5),
        ("VarianceScaling", {"scale": 2.0, "mode": "fan_in", "distribution": "normal"}, 0, 0.2),
    ],
)
def test_initializers_have_keras_moments(name, config, mean, std):
    start = {"class_name": name, "config": config}
    (layer,) = read_nn_define(sequential(dense(kernel_initializer=start)))
    kernel = np.asarray(layer.kernel_init(jax.random.key(0), (50, 200), np.float32))
    assert (kernel.mean(), kernel.std()) == pytest.approx((mean, std), abs=0.04 * std)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (sequential(dense(), {"class_name": "Conv2D", "config": {}}), "a Conv2D layer"),
        (sequential(dense(kernel_regularizer={"class_name": "L2"})), "sets kernel_regularizer"),
        (sequential(dense(trainable=False)), "sets trainable"),
        (sequential(dense(activation="mish")), "'mish' is none of"),
        (sequential(dense(kernel_initializer="Identity")), "initializer Identity"),
        (sequential(dense(bias_initializer="he_normal")), "he_normal cannot be used there"),
        (sequential(dense(units=0)), "units must be"),
        (sequential(), "no Dense layer"),
        ({"class_name": "Functional"}, "a Functional model"),
        ("{", "model.to_json"),
        ([1], "model.to_json"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(definition, message):
    with pytest.raises(EntrenarError, match=message):
        read_nn_define(definition)
