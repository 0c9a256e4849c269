"""Each library's model behind one interface, used as its own documentation advises."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.case import OURS, Case

LEARNING_RATE = 1e-3
# Low enough that no library skips the first update in float16.
LOSS_SCALE = 2.0**8


@dataclass(frozen=True)
class Subject:
    """`convert` makes the library's input of 0..255 images, untimed. The others wait for the device."""

    convert: Callable[[np.ndarray], np.ndarray]
    predict: Callable[[np.ndarray], np.ndarray]
    train: Callable[[np.ndarray, np.ndarray], float] | None = None


def _centred(images: np.ndarray) -> np.ndarray:
    return images / 127.5 - 1


def _channels_first(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(_centred(images).transpose(0, 3, 1, 2))


def open_subject(case: Case) -> Subject:
    if case.backend == "torch":
        import torch

        if torch.cuda.is_available():  # TF32, as JAX and TensorFlow use unasked.
            torch.set_float32_matmul_precision("high")
    return _on_torch(case) if case.library in ("transformers", "timm") else _on_keras(case)


def _on_torch(case: Case) -> Subject:
    import torch

    if case.library == "timm":
        import timm

        model = timm.create_model(f"local-dir:{case.folder}/timm", pretrained=True)
    else:
        from transformers import AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained(f"{case.folder}/transformers")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = model.to(device).train(case.work == "train")
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    scaler = torch.amp.GradScaler(device, init_scale=LOSS_SCALE, enabled=case.precision == "mixed_float16")
    half = {"mixed_float16": torch.float16, "mixed_bfloat16": torch.bfloat16}.get(case.precision)
    model = torch.compile(model) if case.torch_compile else model

    def logits(x: np.ndarray) -> Any:
        with torch.autocast(device, half, enabled=half is not None):
            output = model(torch.from_numpy(x).to(device))
        return getattr(output, "logits", output).float()

    def batches(x: np.ndarray) -> list[np.ndarray]:
        return np.split(x, max(len(x) // case.batch_size, 1))

    def train(x: np.ndarray, y: np.ndarray) -> float:
        for images, labels in zip(batches(x), batches(y), strict=True):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(logits(images), torch.from_numpy(labels).to(device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return loss.item()

    def predict(x: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return torch.cat([logits(images) for images in batches(x)]).cpu().numpy()

    return Subject(_channels_first, predict, train)


def _on_keras(case: Case) -> Subject:
    import keras

    keras.config.set_dtype_policy(case.precision)
    model = {OURS: _ours, "keras_hub": _keras_hub, "kimm": _kimm}[case.library](case)
    jit = True if case.torch_compile and case.backend == "torch" else "auto"
    if case.work == "train":
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        optimizer = keras.optimizers.SGD(LEARNING_RATE)
        if case.precision == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=LOSS_SCALE)
        model.compile(optimizer=optimizer, loss=loss, metrics=[], jit_compile=jit)
    elif jit is True or (case.backend == "tensorflow" and case.library != OURS):
        # Our models choose this by themselves.
        model.jit_compile = True

    def given(x: np.ndarray, y: np.ndarray | None = None) -> dict[str, Any]:
        if case.backend != "tensorflow":
            return {"x": x, "batch_size": case.batch_size} | ({} if y is None else {"y": y})
        import tensorflow as tf

        # Given arrays, a call can wait for tf.data's tuner, whose sleeps double: 2.56 s, 5.12 s and so on.
        options = tf.data.Options()
        options.autotune.enabled = False
        rows = tf.data.Dataset.from_tensor_slices(x if y is None else (x, y))
        return {"x": rows.batch(case.batch_size).with_options(options)}

    return Subject(
        np.asarray if case.library == OURS else _centred,
        lambda x: model.predict(**given(x), verbose=0),
        lambda x, y: model.fit(**given(x, y), shuffle=False, verbose=0).history["loss"][0],
    )


def _ours(case: Case) -> Any:
    import keras_vit as kv

    source = next(path for name in ("transformers", "timm") if (path := Path(case.folder, name)).exists())
    return kv.load_pretrained(source, classifier_activation=None)


def _keras_hub(case: Case) -> Any:
    from keras_hub.models import ViTImageClassifier

    return ViTImageClassifier.from_preset(f"{case.folder}/transformers", preprocessor=None)


def _kimm(case: Case) -> Any:
    """kimm reads no other library's files, but names its layers after timm's."""
    from kimm.models import VisionTransformerBase16
    from safetensors.numpy import load_file

    config = json.loads(Path(case.folder, "transformers", "config.json").read_text())
    any_size = next(cls for cls in VisionTransformerBase16.__mro__ if cls.__name__ == "VisionTransformer")
    model = any_size(
        *(config[key] for key in ("patch_size", "hidden_size", "num_hidden_layers", "num_attention_heads")),
        mlp_ratio=config["intermediate_size"] / config["hidden_size"],
        input_shape=(case.size, case.size, 3),
        include_preprocessing=False,
        classifier_activation=None,
    )
    stored = load_file(Path(case.folder, "timm", "model.safetensors"))
    arrays = {name.replace(".", "_").replace("embed_proj", "embed_conv"): x for name, x in stored.items()}
    for variable in model.weights:
        layer, name = variable.path.split("/")[-2:]
        kind = "bias" if name in ("bias", "beta") else "weight"
        array = arrays[name if name in arrays else f"{layer}_{kind}"]
        variable.assign(array.transpose(*range(2, array.ndim), 1, 0) if name == "kernel" else array)
    return model
