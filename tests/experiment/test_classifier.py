import jax
import numpy as np
import pytest

import entrenar_jax as ej
from entrenar_jax.experiment.classifier import build_classifier
from entrenar_jax.experiment.examples import Examples, load_examples


@pytest.fixture
def classifier(adult_config):
    return build_classifier(adult_config().model, 2)


def test_adults_hidden_kernel_is_clipped_on_the_factored_path(classifier, adult_config):
    config = adult_config()
    train, _ = load_examples(config.data)
    batch = jax.tree.map(lambda column: column[: config.training.batch_size], train)
    params = classifier.init(jax.random.key(0), train.features.shape[1])
    leaves = ej.explain(classifier.loss, params, batch).leaves
    (kernel,) = (leaf for leaf in leaves if "hidden_0" in leaf.path and "kernel" in leaf.path)
    assert kernel.method == "factored"


def test_the_loss_is_cross_entropy_and_an_unlisted_label_has_no_gradient(classifier):
    params = classifier.init(jax.random.key(0), 3)
    features = np.array([1, -2, 3], np.float32)
    odds = np.exp(classifier.logits(params, features))
    loss = classifier.loss(params, Examples(features, np.array(1)))
    assert loss == pytest.approx(-np.log(odds[1] / odds.sum()), rel=1e-5)
    gradient = jax.grad(classifier.loss)(params, Examples(features, np.array(2)))
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient))


def test_a_diverged_model_gets_an_error_and_no_accuracy(classifier):
    params = jax.tree.map(lambda leaf: leaf * np.nan, classifier.init(jax.random.key(0), 3))
    with pytest.raises(ej.EntrenarError, match="diverged"):
        classifier.evaluate(params, Examples(np.ones((2, 3)), np.array([0, 1])))
