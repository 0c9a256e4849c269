"""The call behind `released_run/`, which the first release (b0ed6b3) wrote on JAX with `write`."""

import signal
from pathlib import Path

import keras
import numpy as np

import keras_vit as kv

FOLDER = Path(__file__).with_name("released_run")


def model():
    config = kv.ViTConfig(image_size=8, patch_size=4, width=8, depth=1, heads=2, mlp_width=8, classes=3)
    built, rng = kv.VisionTransformer(config), np.random.default_rng(0)
    built.set_weights([rng.normal(0, 0.3, weight.shape) for weight in built.weights])
    return built


def train(run_dir, recipe="finetune_pets", **options):
    images = np.random.default_rng(1).integers(0, 256, (12, 20, 28, 3), "uint8")
    trained, data = model(), kv.data.from_arrays(images, np.arange(12) % 3)
    settings = dict(steps=6, warmup_steps=1, batch_size=4, learning_rate=0.3, image_size=8, verbose=0)
    kv.training.train(trained, data, data, recipe, run_dir=run_dir, **settings | options)
    return np.concatenate([weight.ravel() for weight in trained.get_weights()])


def write():
    FOLDER.mkdir()
    np.save(FOLDER / "weights.npy", train(None))
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch == 1 and signal.raise_signal(signal.SIGTERM)
    )
    train(FOLDER / "run", callbacks=[stop])
