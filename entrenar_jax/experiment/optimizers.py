"""A config's optimizer section turned into an optax transformation."""

from collections.abc import Callable

import optax

from entrenar_jax.experiment.schema.optimizer import Optimizer

_BUILDERS: dict[str, Callable[[Optimizer], optax.GradientTransformation]] = {
    "sgd": lambda c: optax.sgd(c.learning_rate, momentum=c.momentum or None, nesterov=c.nesterov),
    "adam": lambda c: optax.adam(c.learning_rate, b1=c.beta1, b2=c.beta2, eps=c.eps),
}


def build_optimizer(config: Optimizer) -> optax.GradientTransformation:
    """The optimizer that `config` names."""
    return _BUILDERS[config.name](config)
