"""A config's model section turned into a network, its loss and its evaluation."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from entrenar_jax.errors import EntrenarError
from entrenar_jax.experiment.examples import Examples
from entrenar_jax.experiment.metrics import classification_metrics
from entrenar_jax.experiment.schema.config import Model
from entrenar_jax.models.mlp import Mlp

_ACTIVATIONS = {
    "tanh": jax.nn.tanh,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
}


@dataclass(frozen=True)
class Classifier:
    """A network with one output a class."""

    network: Mlp

    def init(self, key: jax.Array, num_features: int) -> Any:
        """Fresh parameters."""
        return jax.jit(self.network.init)(key, np.zeros(num_features, np.float32))["params"]

    def logits(self, params: Any, features: Any) -> Any:
        """Each class's score."""
        return self.network.apply({"params": params}, features)

    def loss(self, params: Any, example: Examples) -> jax.Array:
        """One example's cross-entropy. An unlisted label has no hot entry, and so no gradient."""
        target = jax.nn.one_hot(example.label, self.network.num_outputs)
        return -(target * jax.nn.log_softmax(self.logits(params, example.features))).sum()

    def evaluate(self, params: Any, examples: Examples) -> dict[str, float]:
        """Metrics on `examples`."""
        logits = np.asarray(jax.jit(self.logits)(params, examples.features))
        if not np.isfinite(logits).all():
            raise EntrenarError(
                "Training diverged: the model's outputs are not finite. "
                "Lower optimizer.learning_rate."
            )
        return classification_metrics(logits, examples.label)


def build_classifier(config: Model, num_classes: int) -> Classifier:
    """The classifier that `config` describes."""
    return Classifier(Mlp(tuple(config.hidden_sizes), num_classes, _ACTIVATIONS[config.activation]))
