"""Lowers the real train step of each family in each layout, and prints what it holds as JSON."""

import dataclasses
import inspect
import json
import re
import types
from unittest import mock

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import keras_vit as kv
from keras_vit.layers import backend_ops
from keras_vit.training import feeding
from tests.training.jobs import EVERY_OPTION
from tests.training.toys import NAMES, SHALLOW, colours

VIT = dataclasses.replace(SHALLOW["vit"], dropout_rate=0.1, drop_path_rate=0.1)
FAMILIES = {
    "vit": (VIT, dict(remat=True, accumulate=2, polyak=0.9, precision="mixed_bfloat16")),
    "hybrid": (SHALLOW["hybrid"], {}),
    "bit": (SHALLOW["bit"], {}),
    "distilled": (dataclasses.replace(SHALLOW["vit"], distillation_token=True), {}),
    "masked_patches": (SHALLOW["vit"], dict(objective="masked_patches")),
    "mae": (EVERY_OPTION, dict(objective="mae", decoder_width=64, decoder_depth=1, remat=True)),
}


class Lowered(Exception):
    pass


def lower_in_place_of_running(guard, name, _):
    step = inspect.getclosurevars(guard.model.train_function).nonlocals["step_function"]

    def lower(state, batches):
        traced = step.trace(state, next(batches))
        for variable, value in zip(variables, jax.tree.leaves(state), strict=True):
            variable.assign(value)
        texts = {name: traced.lower(lowering_platforms=(name,)).as_text() for name in ("tpu", "cuda")}
        raise Lowered({name: summary(text, len(variables)) for name, text in texts.items()})

    model = guard.model
    variables = [*model.trainable_variables, *model.non_trainable_variables, *model.optimizer.variables]
    variables += model.metrics_variables
    model.train_function = lower


def summary(text, buffers):
    signature = next(line for line in text.splitlines() if "@main(" in line)
    return {
        "float64": bool(re.search(r"[<x]f64>", text)),
        "calls": sorted(set(re.findall(r"custom_call @([\w$.]+)|stablehlo\.(?:send|recv|outfeed)", text))),
        "kept": buffers - len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor", signature)),
        "uint8": "x16x16x3xui8>" in signature,
        "partitions": int(re.search(r"num_partitions = (\d+)", text)[1]),
    }


def classifier(config):
    build = kv.VisionTransformer if isinstance(config, kv.ViTConfig) else kv.BiT
    return build(dataclasses.replace(config, classes=3), class_names=NAMES)


def cudnn_attention():
    """Under data parallelism: the shapes that cuDNN gets, and the error with a stand-in for its kernel."""
    kv.training.distribute("data", verbose=False)
    q, k, v = np.random.default_rng(0).normal(size=(3, 8, 5, 2, 8)).astype(jax.numpy.bfloat16)
    plain = jax.nn.dot_product_attention
    with mock.patch.object(backend_ops, "_has_cudnn_attention", lambda: True):
        assert backend_ops.has_fused_attention(q) and not backend_ops.has_fused_attention(q[:6])
    with (
        mock.patch.object(cudnn, "check_cudnn_version", lambda: 91200),
        mock.patch.object(jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability="9.0")]),
    ):
        gradient = jax.jit(jax.grad(lambda q: backend_ops.fused_attention(q, k, v, None).max()))
        text = gradient.trace(q).lower(lowering_platforms=("cuda",)).as_text()
    with mock.patch.object(jax.nn, "dot_product_attention", lambda *a, implementation, **b: plain(*a, **b)):
        error = abs(jax.jit(backend_ops.fused_attention)(q, k, v, None) - plain(q, k, v)).max()
    return re.findall(r"@\"?__cudnn\$(\w+).* : \(tensor<(\w+)>", text), float(error)


def main():
    feeding.KeepWeights._guard = lower_in_place_of_running
    seen = {"cudnn": cudnn_attention()}
    for layout in ("data", "sharded", "tensor"):
        kv.training.distribute(layout, verbose=False)
        for family, (config, options) in FAMILIES.items():
            teacher = classifier(SHALLOW["vit"]) if family == "distilled" else None
            recipe = kv.training.Recipe(steps=1, batch_size=8, clip_norm=1, weight_decay=0.1, **options)
            try:
                kv.training.train(classifier(config), colours(8), None, recipe, teacher=teacher, verbose=0)
            except (Lowered, ValueError) as error:
                seen[f"{family} {layout}"] = error.args[0]
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
