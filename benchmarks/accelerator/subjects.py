"""One library's B/16 in bfloat16, predicting or training on a batch that is already on the device.

python -m benchmarks.accelerator.subjects LIBRARY WORK BATCH STEPS SMALL compiles, prints the device, and then
times that many steps for each line that it reads.
"""

from __future__ import annotations

import itertools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.speed.devices import device_and_peak

# Runs that many steps, and waits for the last.
Steps = Callable[[int], object]
RATE, DECAY, CLASSES = 1e-5, 0.1, 1000


def _ours(images: np.ndarray, labels: np.ndarray, work: str, sizes: dict[str, int], small: bool) -> Steps:
    import keras_vit as kv

    # isort: split
    import keras

    config = kv.ViTConfig(image_size=images.shape[1:3], gelu="exact", **sizes)  # type: ignore[arg-type]
    model = kv.VisionTransformer(config, classifier_activation=None, dtype="mixed_bfloat16")
    head = model.get_layer("head").dense.kernel
    head.assign(np.random.default_rng(0).normal(0, 0.02, head.shape))  # Zeros would run faster.
    batch = [keras.ops.convert_to_tensor(x) for x in (images, np.eye(CLASSES, dtype="float32")[labels])]
    compiled = not small or keras.backend.backend() == "jax"
    if work == "predict":
        model.jit_compile = compiled
        return lambda steps: model.predict(((batch[0],) for _ in range(steps)), steps=steps, verbose=0)
    optimizer = kv.training.AdamW(RATE, weight_decay=DECAY, clip_norm=1.0)
    model.compile(optimizer, kv.training.SoftmaxCrossEntropy(), jit_compile=compiled)
    return lambda steps: model.fit(
        (each for each in itertools.repeat(tuple(batch))), steps_per_epoch=steps, shuffle=False, verbose=0
    )


def _peer_model(library: str, side: int, sizes: dict[str, int]) -> Any:
    width, depth, heads, mlp_width = sizes.values()
    if library == "timm":
        from timm.models import VisionTransformer

        return VisionTransformer(side, embed_dim=width, depth=depth, num_heads=heads)
    from transformers import ViTConfig, ViTForImageClassification

    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    settings = dict(zip(names, (width, depth, heads, mlp_width), strict=True))
    return ViTForImageClassification(ViTConfig(image_size=side, num_labels=CLASSES, **settings))


def _peer(model: Any, images: np.ndarray, labels: np.ndarray, work: str, small: bool) -> Steps:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high")
    model = model.to(device, memory_format=torch.channels_last).train(work == "train")
    x, y = (
        torch.tensor(images / 127.5 - 1).float().permute(0, 3, 1, 2).to(device),
        torch.tensor(labels).to(device),
    )
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)
    compiled = model if small else torch.compile(model)

    def logits() -> Any:
        with torch.autocast(device, torch.bfloat16):
            output = compiled(x)
        return getattr(output, "logits", output).float()

    def predict(steps: int) -> object:
        with torch.no_grad():
            return torch.cat([logits() for _ in range(steps)]).cpu()

    def train(steps: int) -> object:
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(logits(), y)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return loss.item(), model.parameters().__next__().sum().item()

    return train if work == "train" else predict


def open_subject(library: str, work: str, batch_size: int, small: bool) -> Steps:
    side, width, depth, heads = (32, 32, 2, 2) if small else (224, 768, 12, 12)
    sizes = {"width": width, "depth": depth, "heads": heads, "mlp_width": 4 * width}
    rng = np.random.default_rng(0)
    images, labels = (
        rng.integers(0, 256, (batch_size, side, side, 3), "uint8"),
        rng.integers(CLASSES, size=batch_size),
    )
    if library in ("jax", "torch"):
        return _ours(images, labels, work, sizes, small)
    return _peer(_peer_model(library, side, sizes), images, labels, work, small)


def main(library: str, work: str, batch_size: int, steps: int, small: int) -> None:
    began = time.perf_counter()
    run = open_subject(library, work, batch_size, bool(small))
    run(3)
    device, peak = device_and_peak("jax" if library == "jax" else "torch")
    print(json.dumps({"device": device, "peak": peak, "start": time.perf_counter() - began}), flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        run(steps)
        print(json.dumps(batch_size * steps / (time.perf_counter() - began)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
