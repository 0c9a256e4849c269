"""Whether prediction stays right when threads share a model, and after Ctrl-C.

python -m benchmarks.reliability threads_and_interrupts --calls 1000 --interrupts 100
"""

from __future__ import annotations

import argparse
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import keras_vit as kv


def right_from_threads(model: Any, images: np.ndarray, calls: int, threads: int) -> int:
    """How many calls of `classify`, `embed` and `report`, the model's first among them, equal a lone call."""
    data = kv.data.from_arrays(images, [0] * len(images), class_names=range(model.output_shape[1]))
    uses = (
        lambda: [score for result in kv.classify(model, images) for _, _, score in result.top],
        lambda: kv.embed(model, images),
        lambda: kv.evaluation.report(model, data).recall,
    )
    with ThreadPoolExecutor(threads) as pool:
        found = list(pool.map(lambda call: uses[call % 3](), range(calls)))
    alone = [use() for use in uses]
    return sum(np.array_equal(values, alone[call % 3], equal_nan=True) for call, values in enumerate(found))


def usable_after_interrupts(model: Any, images: np.ndarray, interrupts: int) -> int:
    """After how many SIGINTs, at random moments of `classify`, the weights and the scores are as before."""
    weights, scores, rng, usable = (
        model.get_weights(),
        kv.classify(model, images),
        np.random.default_rng(0),
        0,
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    for _ in range(interrupts):
        timer = threading.Timer(rng.uniform(0.001, 0.05), signal.raise_signal, [signal.SIGINT])
        try:
            timer.start()
            while timer.is_alive():
                kv.classify(model, images)
            time.sleep(1)  # Python drops an interrupt that arrives in a finaliser.
        except KeyboardInterrupt:
            timer.join()
        same = all(map(np.array_equal, model.get_weights(), weights))
        usable += same and kv.classify(model, images) == scores
    signal.signal(signal.SIGINT, previous)
    return usable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--interrupts", type=int, default=100)
    args = parser.parse_args()
    config = kv.ViTConfig(
        image_size=(32, 32), patch_size=8, width=32, depth=2, heads=2, mlp_width=64, classes=3
    )
    model, rng = kv.VisionTransformer(config), np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.3, weight.shape) for weight in model.weights])
    images = rng.integers(0, 256, (4, 32, 32, 3), "uint8")
    results = {
        "right_calls": right_from_threads(model, images, args.calls, args.threads),
        "usable_after_interrupts": usable_after_interrupts(model, images, args.interrupts),
    }
    print(json.dumps(vars(args) | results))


if __name__ == "__main__":
    main()
