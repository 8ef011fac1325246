"""The workloads in PyTorch, from layers that Opacus supports, holding the JAX models' weights."""

import jax
import numpy as np
import torch
from opacus.layers import DPLSTM
from torch import nn
from torch.nn import functional

from benchmarks.workloads import EPSILON, GROUPS, HEAD_SIZE


class Twin:
    """A workload's model, and the way back from its parameters to the JAX model's tree."""

    def __init__(self, workload, params):
        self._loaded = {}
        self._stacked = workload == "scanned_gpt"
        if self._stacked:
            blocks = params["blocks"]
            depth = len(blocks["qkv"]["w"])
            unstacked = [jax.tree.map(lambda x, i=i: x[i], blocks) for i in range(depth)]
            params = params | {"blocks": unstacked}
        self._params = params
        self.model = _MODELS[workload](self, params)

    def as_tree(self, read):
        """`read(parameter)` for every parameter, laid out as the JAX weights are."""

        def convert(weight):
            parameter, axes = self._loaded[id(weight)]
            return read(parameter).cpu().numpy().transpose(np.argsort(axes))

        tree = jax.tree.map(convert, self._params)
        if self._stacked:
            tree["blocks"] = jax.tree.map(lambda *xs: np.stack(xs), *tree["blocks"])
        return tree

    def load(self, module, weight, bias=None, axes=(0,)):
        for name, array, order in (("weight", weight, axes), ("bias", bias, (0,))):
            if array is not None:
                parameter = getattr(module, name)
                parameter.data.copy_(torch.tensor(array.transpose(order)))
                self._loaded[id(array)] = parameter, order
        return module

    def linear(self, p):
        return self.load(nn.Linear(*p["w"].shape), p["w"], p["b"], (1, 0))

    def conv(self, p, stride, padding):
        side, _, inputs, outputs = p["w"].shape
        module = nn.Conv2d(inputs, outputs, side, stride, padding, bias="b" in p)
        return self.load(module, p["w"], p.get("b"), (3, 2, 0, 1))

    def table(self, rows):
        return self.load(nn.Embedding(*rows.shape), rows, axes=(0, 1))

    def layer_norm(self, p):
        return self.load(nn.LayerNorm(len(p["scale"]), EPSILON), p["scale"], p["shift"])

    def group_norm(self, p):
        return self.load(nn.GroupNorm(GROUPS, len(p["scale"]), EPSILON), p["scale"], p["shift"])


def inputs_and_labels(batch, device):
    x, y = batch if isinstance(batch, tuple) else (batch[:, :-1], batch[:, 1:])
    x = torch.tensor(x.transpose(0, 3, 1, 2) if x.ndim == 4 else x)
    x = x if x.is_floating_point() else x.long()
    # contiguous() would leave one channel with channels-last strides, which Opacus misreads.
    x = x.clone(memory_format=torch.contiguous_format)
    return x.to(device), torch.tensor(y).long().contiguous().to(device)


class _Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class _Positions(nn.Module):
    def __init__(self, twin, rows):
        super().__init__()
        self.table = twin.table(rows)

    def forward(self, x):
        # Opacus needs a batch axis on every layer's input, so each example looks its positions up.
        ids = torch.arange(x.shape[1], device=x.device).repeat(len(x), 1)
        return x + self.table(ids)


class _Block(nn.Module):
    def __init__(self, twin, p, causal):
        super().__init__()
        self.causal = causal
        self.qkv = nn.Sequential(twin.layer_norm(p["norm1"]), twin.linear(p["qkv"]))
        self.proj = twin.linear(p["proj"])
        self.mlp = nn.Sequential(
            twin.layer_norm(p["norm2"]),
            twin.linear(p["up"]),
            nn.GELU("tanh"),
            twin.linear(p["down"]),
        )

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=self.causal)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Residual(nn.Module):
    def __init__(self, twin, p):
        super().__init__()
        self.skip = twin.conv(p["skip"], 2, 0) if "skip" in p else nn.Identity()
        self.body = nn.Sequential(
            twin.conv(p["conv1"], 2 if "skip" in p else 1, 1),
            twin.group_norm(p["norm1"]),
            nn.ReLU(),
            twin.conv(p["conv2"], 1, 1),
            twin.group_norm(p["norm2"]),
        )

    def forward(self, x):
        return functional.relu(self.body(x) + self.skip(x))


def _mlp(twin, p):
    first, second, out = map(twin.linear, p)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), out)


def _cnn(twin, p):
    return nn.Sequential(
        *(twin.conv(p["conv1"], 2, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(twin.conv(p["conv2"], 2, 0), nn.Tanh(), nn.MaxPool2d(2, 1)),
        _Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1)),
        *(twin.linear(p["hidden"]), nn.Tanh(), twin.linear(p["out"])),
    )


def _gpt(twin, p):
    tokens = twin.table(p["tokens"])
    output = nn.Linear(tokens.embedding_dim, tokens.num_embeddings, bias=False)
    if "output" in p:
        twin.load(output, p["output"], axes=(0, 1))
    else:
        output.weight = tokens.weight
    blocks = [_Block(twin, block, causal=True) for block in p["blocks"]]
    positions, norm = _Positions(twin, p["positions"]), twin.layer_norm(p["norm"])
    return nn.Sequential(tokens, positions, *blocks, norm, output)


def _embedding(twin, p):
    return nn.Sequential(
        twin.table(p["table"]),
        _Apply(lambda x: x.mean(1)),
        *(twin.linear(p["hidden"]), nn.ReLU(), twin.linear(p["out"])),
    )


def _resnet(twin, p):
    return nn.Sequential(
        *(twin.conv(p["stem"], 1, 1), twin.group_norm(p["norm"]), nn.ReLU()),
        *(_Residual(twin, block) for block in p["blocks"]),
        _Apply(lambda x: x.mean((2, 3))),
        twin.linear(p["out"]),
    )


def _vit(twin, p):
    return nn.Sequential(
        twin.conv(p["patches"], 4, 0),
        _Apply(lambda x: x.flatten(2).transpose(1, 2)),
        _Positions(twin, p["positions"]),
        *(_Block(twin, block, causal=False) for block in p["blocks"]),
        twin.layer_norm(p["norm"]),
        _Apply(lambda x: x.mean(1)),
        twin.linear(p["out"]),
    )


def _lstm(twin, p):
    inputs, state = p["cell"]["input"], p["cell"]["state"]
    lstm = DPLSTM(len(inputs["w"]), len(state["w"]), batch_first=True)
    twin.load(lstm.l0.ih, inputs["w"], inputs["b"], (1, 0))
    twin.load(lstm.l0.hh, state["w"], state["b"], (1, 0))
    last_hidden = _Apply(lambda result: result[1][0][0])
    return nn.Sequential(twin.table(p["table"]), lstm, last_hidden, twin.linear(p["out"]))


_MODELS = {
    "mlp": _mlp,
    "cnn": _cnn,
    "transformer": _gpt,
    "embedding": _embedding,
    "resnet": _resnet,
    "vit": _vit,
    "lstm": _lstm,
    "scanned_gpt": _gpt,
    "gpt2": _gpt,
}
