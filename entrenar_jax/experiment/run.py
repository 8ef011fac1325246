"""A planned run, trained and evaluated."""

import secrets
from functools import partial

import jax

from entrenar_jax.experiment.classifier import build_classifier
from entrenar_jax.experiment.examples import Examples
from entrenar_jax.experiment.optimizers import build_optimizer
from entrenar_jax.experiment.plan import Plan
from entrenar_jax.experiment.schema.config import Config
from entrenar_jax.random.keys import secure_key
from entrenar_jax.training.loop import FitResult, fit


def run(config: Config, plan: Plan, train: Examples, test: Examples, seed: int | None) -> FitResult:
    """Train on `train` and evaluate on `test`. Only with no seed is the randomness secure."""
    init_key, train_key = _keys(seed)
    classifier = build_classifier(config.model, len(config.data.label.classes))
    return fit(
        classifier.loss,
        classifier.init(init_key, train.features.shape[1]),
        build_optimizer(config.optimizer),
        train,
        privacy=plan.privacy,
        steps=plan.steps,
        key=train_key,
        batch_size=plan.batch_size if plan.privacy is None else None,
        evaluate=partial(classifier.evaluate, examples=test),
    )


def _keys(seed: int | None) -> tuple[jax.Array, jax.Array]:
    if seed is None:
        # Initial weights show through in the export, so their key is unrelated to the noise's.
        return jax.random.key(secrets.randbits(32)), secure_key()
    init_key, train_key = jax.random.split(jax.random.key(seed))
    return init_key, train_key
