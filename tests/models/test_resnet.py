import jax
import numpy as np
import optax

from benchmarks import workloads
from entrenar_jax.models.resnet import ResNet


def test_it_equals_resnet_20_written_in_plain_jax():
    loss, params, (images, labels) = workloads.resnet(batch=2)
    images = images[:, :9, :9]

    def normalised(name, convolution, norm):
        affine = {"scale": norm["scale"], "bias": norm["shift"]}
        return {name: {"kernel": convolution["w"]}, f"{name}_norm": affine}

    ours = normalised("stem", params["stem"], params["norm"])
    ours["output"] = {"kernel": params["out"]["w"], "bias": params["out"]["b"]}
    for index, block in enumerate(params["blocks"]):
        name = f"block_{index // 3}_{index % 3}"
        ours |= normalised(f"{name}_first", block["conv1"], block["norm1"])
        ours |= normalised(f"{name}_second", block["conv2"], block["norm2"])
        if "skip" in block:
            ours[f"{name}_skip"] = {"kernel": block["skip"]["w"]}

    logits = jax.jit(ResNet((16, 32, 64), 3, 10, jax.nn.relu).apply)({"params": ours}, images)
    np.testing.assert_allclose(
        optax.softmax_cross_entropy_with_integer_labels(logits, labels),
        jax.jit(jax.vmap(loss, (None, 0)))(params, (images, labels)),
        rtol=1e-4,
    )
