"""The models, in plain JAX. A maker gives `(loss, params, batch)`; the loss is of one example."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

HEAD_SIZE = 64
GROUPS = 4
EPSILON = 1e-5


class _Draw:
    """Seeded weights and data, drawn on the host so that every process and device has the same."""

    def __init__(self):
        self._random = np.random.default_rng(0)

    def normal(self, *shape, std=1.0):
        return jnp.asarray(std * self._random.standard_normal(shape, np.float32))

    def integers(self, *shape, below):
        return jnp.asarray(self._random.integers(below, size=shape, dtype=np.int32))

    def layer(self, *shape, bias=True):
        """A dense or convolutional layer, whose last axis is its outputs."""
        weight = {"w": self.normal(*shape, std=1 / math.sqrt(math.prod(shape[:-1])))}
        return weight | {"b": jnp.zeros(shape[-1])} if bias else weight

    def block(self, width):
        return {
            "norm1": _affine(width),
            "qkv": self.layer(width, 3 * width),
            "proj": self.layer(width, width),
            "norm2": _affine(width),
            "up": self.layer(width, 4 * width),
            "down": self.layer(4 * width, width),
        }

    def images(self, batch, side, channels):
        return self.normal(batch, side, side, channels), self.integers(batch, below=10)


def _affine(width):
    return {"scale": jnp.ones(width), "shift": jnp.zeros(width)}


def _dense(layer, x):
    return x @ layer["w"] + layer["b"]


def _conv(layer, x, stride, padding):
    y = jax.lax.conv_general_dilated(
        x,
        layer["w"],
        window_strides=(stride, stride),
        padding=((padding, padding), (padding, padding)),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return y + layer["b"] if "b" in layer else y


def _layer_norm(norm, x):
    return jax.nn.standardize(x, epsilon=EPSILON) * norm["scale"] + norm["shift"]


def _group_norm(norm, x):
    groups = jax.nn.standardize(x.reshape(*x.shape[:-1], GROUPS, -1), (1, 2, 4), epsilon=EPSILON)
    return groups.reshape(x.shape) * norm["scale"] + norm["shift"]


def _block(block, x, causal):
    heads = _dense(block["qkv"], _layer_norm(block["norm1"], x)).reshape(len(x), 3, -1, HEAD_SIZE)
    attended = jax.nn.dot_product_attention(*(heads[:, i] for i in range(3)), is_causal=causal)
    x += _dense(block["proj"], attended.reshape(x.shape))
    hidden = jax.nn.gelu(_dense(block["up"], _layer_norm(block["norm2"], x)))
    return x + _dense(block["down"], hidden)


def _mean_nll(logits, labels):
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def mlp(batch=256):
    """Two hidden layers of 1,024 on 784 features."""
    draw = _Draw()
    params = [draw.layer(*shape) for shape in ((784, 1024), (1024, 1024), (1024, 10))]

    def loss(params, example):
        (first, second, out), (x, label) = params, example
        hidden = jax.nn.relu(_dense(second, jax.nn.relu(_dense(first, x))))
        return _mean_nll(_dense(out, hidden), label)

    return loss, params, (draw.normal(batch, 784), draw.integers(batch, below=10))


def cnn(batch=256):
    """Two tanh convolutions with max pooling, on 28×28 grey images."""
    draw = _Draw()
    params = {
        "conv1": draw.layer(8, 8, 1, 16),
        "conv2": draw.layer(4, 4, 16, 32),
        "hidden": draw.layer(512, 32),
        "out": draw.layer(32, 10),
    }

    def loss(params, example):
        image, label = example
        x = image[None]
        for name, padding in (("conv1", 2), ("conv2", 0)):
            x = jnp.tanh(_conv(params[name], x, 2, padding))
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")
        hidden = jnp.tanh(_dense(params["hidden"], x.ravel()))
        return _mean_nll(_dense(params["out"], hidden), label)

    return loss, params, draw.images(batch, 28, 1)


def _gpt(batch, *, length=64, context=64, vocab=8192, width=256, depth=4, scan=False):
    draw = _Draw()
    blocks = [draw.block(width) for _ in range(depth)]
    params = {
        "tokens": draw.normal(vocab, width, std=0.02),
        "positions": draw.normal(context, width, std=0.02),
        "blocks": jax.tree.map(lambda *xs: jnp.stack(xs), *blocks) if scan else blocks,
        "norm": _affine(width),
    }

    def loss(params, ids):
        x = params["tokens"][ids[:-1]] + params["positions"][:length]
        if scan:
            x, _ = jax.lax.scan(lambda x, b: (_block(b, x, True), None), x, params["blocks"])
        else:
            for block in params["blocks"]:
                x = _block(block, x, True)
        output = params.get("output", params["tokens"])
        return _mean_nll(_layer_norm(params["norm"], x) @ output.T, ids[1:])

    return loss, params, draw.integers(batch, length + 1, below=vocab)


def is_tied(params):
    """Whether these are a language model's weights, with one table for input and output."""
    return "tokens" in params and "output" not in params


def untie(params):
    """The same language model, with its own copy of the table for the output layer."""
    return params | {"output": jnp.copy(params["tokens"])}


def transformer(batch=32):
    """A causal language model of width 256 and depth 4 on 64 tokens, with a tied embedding."""
    return _gpt(batch)


def scanned_gpt(batch=32):
    """`transformer`, with its layers stacked under `lax.scan`."""
    return _gpt(batch, scan=True)


def gpt2(batch=16):
    """GPT-2 small on 128 tokens."""
    return _gpt(batch, length=128, context=1024, vocab=50_257, width=768, depth=12)


def embedding(batch=256):
    """The mean of 64 rows of a 50,000×64 table, then a small classifier."""
    draw = _Draw()
    params = {
        "table": draw.normal(50_000, 64, std=0.1),
        "hidden": draw.layer(64, 64),
        "out": draw.layer(64, 2),
    }

    def loss(params, example):
        ids, label = example
        bag = jnp.mean(params["table"][ids], axis=0)
        return _mean_nll(_dense(params["out"], jax.nn.relu(_dense(params["hidden"], bag))), label)

    return loss, params, (draw.integers(batch, 64, below=50_000), draw.integers(batch, below=2))


def resnet(batch=64):
    """ResNet-20 with group norm and projection shortcuts, on 32×32 colour images."""
    draw = _Draw()

    def residual(inputs, outputs):
        shortcut = {"skip": draw.layer(1, 1, inputs, outputs, bias=False)}
        return (shortcut if inputs != outputs else {}) | {
            "conv1": draw.layer(3, 3, inputs, outputs, bias=False),
            "norm1": _affine(outputs),
            "conv2": draw.layer(3, 3, outputs, outputs, bias=False),
            "norm2": _affine(outputs),
        }

    widths = [16] * 4 + [32] * 3 + [64] * 3
    params = {
        "stem": draw.layer(3, 3, 3, 16, bias=False),
        "norm": _affine(16),
        "blocks": list(map(residual, widths, widths[1:])),
        "out": draw.layer(64, 10),
    }

    def loss(params, example):
        image, label = example
        x = jax.nn.relu(_group_norm(params["norm"], _conv(params["stem"], image[None], 1, 1)))
        for block in params["blocks"]:
            narrows = "skip" in block
            y = _group_norm(block["norm1"], _conv(block["conv1"], x, 2 if narrows else 1, 1))
            y = _group_norm(block["norm2"], _conv(block["conv2"], jax.nn.relu(y), 1, 1))
            x = jax.nn.relu(y + (_conv(block["skip"], x, 2, 0) if narrows else x))
        return _mean_nll(_dense(params["out"], x.mean(axis=(0, 1, 2))), label)

    return loss, params, draw.images(batch, 32, 3)


def vit(batch=32):
    """A vision transformer of width 192 and depth 4, on the 4×4 patches of 32×32 colour images."""
    draw = _Draw()
    params = {
        "patches": draw.layer(4, 4, 3, 192),
        "positions": draw.normal(64, 192, std=0.02),
        "blocks": [draw.block(192) for _ in range(4)],
        "norm": _affine(192),
        "out": draw.layer(192, 10),
    }

    def loss(params, example):
        image, label = example
        x = _conv(params["patches"], image[None], 4, 0).reshape(64, -1) + params["positions"]
        for block in params["blocks"]:
            x = _block(block, x, False)
        return _mean_nll(_dense(params["out"], _layer_norm(params["norm"], x).mean(axis=0)), label)

    return loss, params, draw.images(batch, 32, 3)


def lstm(batch=64):
    """An 8,192×128 embedding, an LSTM of 256 units scanned over 64 tokens, and a classifier."""
    draw = _Draw()
    params = {
        "table": draw.normal(8192, 128),
        "cell": {"input": draw.layer(128, 1024), "state": draw.layer(256, 1024)},
        "out": draw.layer(256, 2),
    }

    def loss(params, example):
        (ids, label), cell = example, params["cell"]

        def advance(carry, x):
            hidden, memory = carry
            i, f, g, o = jnp.split(_dense(cell["input"], x) + _dense(cell["state"], hidden), 4)
            memory = jax.nn.sigmoid(f) * memory + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(memory), memory), None

        (hidden, _), _ = jax.lax.scan(advance, (jnp.zeros(256),) * 2, params["table"][ids])
        return _mean_nll(_dense(params["out"], hidden), label)

    return loss, params, (draw.integers(batch, 64, below=8192), draw.integers(batch, below=2))


WORKLOADS: dict[str, Callable] = {
    maker.__name__: maker
    for maker in (mlp, cnn, transformer, embedding, resnet, vit, lstm, scanned_gpt, gpt2)
}
