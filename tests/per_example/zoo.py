"""Real architectures at a tiny size, written as each library's users write them.

Each function gives a loss that takes a key, its parameters and a batch.
"""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import entrenar_jax as ej
from tests.per_example.reference import normal

EXAMPLES, TOKENS, VOCABULARY, WIDTH, CLASSES, EXPERTS = 4, 5, 11, 8, 3, 3
IMAGES = (normal(0, EXAMPLES, 4, 4, 3), np.arange(EXAMPLES, dtype=np.int32) % CLASSES)
TEXTS = np.random.default_rng(0).integers(VOCABULARY, size=(EXAMPLES, TOKENS + 1), dtype=np.int32)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def randomised(shapes):
    """Weights drawn on the host: quicker than an initialiser, and no bias starts at zero."""
    seeds = iter(range(1000))

    def draw(x):
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.key(next(seeds)), x.shape)
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return jnp.asarray(0.4 * is_float * normal(next(seeds), *x.shape).astype(x.dtype), x.dtype)

    return jax.tree.map(draw, shapes)


def linen(model, batch):
    def split(example):
        return example if batch is IMAGES else (example[:-1], example[1:])

    def loss(params, example, key):
        x, y = split(example)
        return cross_entropy(model.apply(params, x[None], rngs={"dropout": key})[0], y)

    x = split(jax.tree.map(lambda x: x[0], batch))[0][None]
    return loss, randomised(jax.eval_shape(model.init, jax.random.key(0), x)), batch


def flax_nnx(build):
    graphdef, shapes = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    model = nnx.merge(graphdef, randomised(shapes))
    return *ej.from_nnx(model, lambda m, t: cross_entropy(m(t[None, :-1])[0], t[1:])), TEXTS


def equinox(build, batch):
    def loss(model, example, key):
        x, y = example if batch is IMAGES else (example[:-1], example[1:])
        return cross_entropy(model(x, key), y)

    return loss, randomised(eqx.filter_eval_shape(build, jax.random.key(0))), batch


class LinenResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.GroupNorm(2)(nn.Conv(4, (3, 3), use_bias=False)(x)))
        x = nn.max_pool(x, (2, 2), padding="SAME")
        y = nn.relu(nn.GroupNorm(2)(nn.Conv(WIDTH, (3, 3), strides=2, use_bias=False)(x)))
        y = nn.Conv(WIDTH, (2, 2), padding="CIRCULAR", feature_group_count=2)(y)
        x = nn.relu(y + nn.Conv(WIDTH, (1, 1), strides=2)(x))
        return nn.Dense(CLASSES)(x.mean(axis=(1, 2)))


class LinenBlock(nn.Module):
    causal: bool

    @nn.compact
    def __call__(self, x, _=None):
        mask = nn.make_causal_mask(x[..., 0]) if self.causal else None
        attention = nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)
        x = x + attention(nn.LayerNorm()(x), mask=mask)
        y = nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.RMSNorm()(x))))
        return x + nn.Dropout(0.2, deterministic=False)(y), None


class LinenVit(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(WIDTH, (2, 2), strides=2, padding="VALID")(x).reshape(len(x), -1, WIDTH)
        token = self.param("class_token", nn.initializers.zeros, (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x = x + self.param("position", nn.initializers.normal(), (1, *x.shape[1:]))
        return nn.Dense(CLASSES)(LinenBlock(causal=False)(x)[0][:, 0])


class LinenScannedGpt(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, WIDTH)
        x = embed(tokens) + nn.Embed(2 * TOKENS, WIDTH)(jnp.arange(TOKENS))
        streams = {"params": True, "dropout": True}
        layers = nn.scan(
            nn.remat(LinenBlock), variable_axes={"params": 0}, split_rngs=streams, length=2
        )
        return embed.attend(layers(causal=True)(x, None)[0])


class LinenLstm(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.RNN(nn.OptimizedLSTMCell(6))(nn.Embed(VOCABULARY, WIDTH)(tokens))
        return nn.Dense(VOCABULARY)(x)


class LinenDispatchedExperts(nn.Module):
    """Every expert sees every token, and the router's top two gates pick among their outputs."""

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        scores, chosen = jax.lax.top_k(nn.Dense(EXPERTS)(x), 2)
        gates = jnp.einsum("btk,btke->bte", nn.softmax(scores), nn.one_hot(chosen, EXPERTS))
        experts = nn.vmap(
            nn.Dense,
            in_axes=None,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            axis_size=EXPERTS,
        )
        down = self.param("down", nn.initializers.normal(), (EXPERTS, 6, VOCABULARY))
        return jnp.einsum("bte,ebth,ehv->btv", gates, nn.relu(experts(6)(x)), down)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, use_bias=False, rngs=rngs)
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.dropout(nnx.gelu(self.linear(x)))


class NnxGpt(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.List([NnxBlock(rngs)])

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(x)


class NnxScannedGpt(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.split_rngs(splits=2)(nnx.vmap(NnxBlock))(rngs)

    def __call__(self, tokens):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def layers(x, block):
            return block(x)

        return self.embed.attend(layers(self.embed(tokens), self.blocks))


class NnxLstm(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(WIDTH, 6, rngs=rngs))
        self.head = nnx.Linear(6, VOCABULARY, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.rnn(self.embed(tokens)))


class NnxGatheredExperts(nnx.Module):
    """Each token fetches the weights of its top two experts."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.router = nnx.Linear(WIDTH, EXPERTS, rngs=rngs)
        self.up = nnx.Param(rngs.normal((EXPERTS, WIDTH, 2 * WIDTH)))
        self.down = nnx.Param(rngs.normal((EXPERTS, 2 * WIDTH, WIDTH)))

    def __call__(self, tokens):
        x = self.embed(tokens)
        scores, chosen = jax.lax.top_k(self.router(x), 2)
        hidden = nnx.silu(jnp.einsum("btd,btkdh->btkh", x, self.up[chosen]))
        outputs = jnp.einsum("btkh,btkhd->btkd", hidden, self.down[chosen])
        return self.embed.attend(x + jnp.einsum("btk,btkd->btd", nnx.softmax(scores), outputs))


class EquinoxResNet(eqx.Module):
    stem: eqx.nn.Conv2d
    block: eqx.nn.Sequential
    head: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.stem = eqx.nn.Conv2d(3, 4, 3, padding=1, key=keys[0])
        self.block = eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(4, 6, 2, stride=2, key=keys[1]),
                eqx.nn.GroupNorm(2, 6),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.ConvTranspose2d(6, 4, 2, stride=2, key=keys[2]),
            ]
        )
        self.head = eqx.nn.MLP(4, CLASSES, WIDTH, depth=1, key=keys[3])

    def __call__(self, image, key):
        x = self.stem(image.transpose(2, 0, 1))
        return self.head(eqx.nn.AvgPool2d(2, 2)(x + self.block(x)).mean(axis=(1, 2)))


class EquinoxGpt(eqx.Module):
    embed: eqx.nn.Embedding
    norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention

    def __init__(self, key):
        keys = jax.random.split(key)
        self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(2, WIDTH, dropout_p=0.1, key=keys[1])

    def __call__(self, tokens, key):
        x = jax.vmap(self.embed)(tokens)
        y = jax.vmap(self.norm)(x)
        x = x + self.attention(y, y, y, mask=jnp.tri(TOKENS, dtype=bool), key=key)
        return x @ self.embed.weight.T


class EquinoxLstm(eqx.Module):
    embed: eqx.nn.Embedding
    cell: eqx.nn.LSTMCell
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.cell = eqx.nn.LSTMCell(WIDTH, 6, key=keys[1])
        self.head = eqx.nn.Linear(6, VOCABULARY, key=keys[2])

    def __call__(self, tokens, key):
        def step(state, token):
            state = self.cell(self.embed(token), state)
            return state, self.head(state[0])

        return jax.lax.scan(step, (jnp.zeros(6), jnp.zeros(6)), tokens)[1]


MODELS = {
    "linen_resnet": lambda: linen(LinenResNet(), IMAGES),
    "linen_vit": lambda: linen(LinenVit(), IMAGES),
    "linen_scanned_gpt": lambda: linen(LinenScannedGpt(), TEXTS),
    "linen_lstm": lambda: linen(LinenLstm(), TEXTS),
    "linen_dispatched_experts": lambda: linen(LinenDispatchedExperts(), TEXTS),
    "nnx_gpt": lambda: flax_nnx(NnxGpt),
    "nnx_scanned_gpt": lambda: flax_nnx(NnxScannedGpt),
    "nnx_lstm": lambda: flax_nnx(NnxLstm),
    "nnx_gathered_experts": lambda: flax_nnx(NnxGatheredExperts),
    "equinox_resnet": lambda: equinox(EquinoxResNet, IMAGES),
    "equinox_gpt": lambda: equinox(EquinoxGpt, TEXTS),
    "equinox_lstm": lambda: equinox(EquinoxLstm, TEXTS),
}
