"""The calls behind the committed folders of `auto`, Noisy Student and a run on files.

`python -m tests.compatibility.stored_workflows FOLDER`, on JAX, adds them to a folder that `stored` wrote.
The calls run inside that folder, so that no file names the machine.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
from PIL import Image

import keras_vit as kv
from tests.compatibility.stored import IMAGES, VIT
from tests.tiny import run

_STILL = dict(crop=False, flip=False, batch_size=8, verbose=0)


def photos(validation=None):
    """The class is whether red and green agree, which fine-tuning learns and a linear head hardly can."""
    for index in range(48):
        red, green = index % 2, index // 2 % 2
        pixels = (np.arange(index * 768, (index + 1) * 768) ** 3 % 8191 % 60).reshape(16, 16, 3)
        path = Path("photos", "same" if red == green else "other", f"{index}.bmp")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels + np.array([190 * red, 190 * green, 0])).astype("uint8")).save(path)
    return kv.data.from_folder("photos", validation=validation)


def start(name="vit.keras"):
    return kv.with_head(kv.load_pretrained(name), ["other", "same"])


def auto(run_dir="auto", **options):
    return kv.training.fine_tune(
        start(), photos(), recipe="auto", run_dir=run_dir, verbose=0, **options
    ).model


def auto_tuned(run_dir="auto_tuned", **options):
    model, options = start("one_patch.keras"), _STILL | dict(epochs=20, learning_rate=0.05) | options
    return kv.training.fine_tune(model, photos(), recipe="auto", run_dir=run_dir, **options).model


def students(run_dir="students", rounds=1, **options):
    train, val = photos(0.25)
    noise = dict(randaugment=None, dropout_rate=1e-9, drop_path_rate=0.0)
    options = _STILL | noise | dict(rounds=rounds, steps=2, run_dir=run_dir) | options
    return kv.training.noisy_student(start(), train, IMAGES, val, **options).model


def on_files(run_dir="stopped_on_files", **options):
    model, options = start(), _STILL | dict(epochs=3, learning_rate=0.05, keep_best=True) | options
    kv.training.fine_tune(model, *photos(0.25), run_dir=run_dir, **options)
    return model


def outputs(model):
    return run(model, IMAGES[:2].astype("float32")).tolist()


def stopping_at(step):
    steps = iter(range(1, 10**6))
    stop = lambda batch, logs: next(steps) == step and signal.raise_signal(signal.SIGTERM)  # noqa: E731
    return [keras.callbacks.LambdaCallback(on_train_batch_end=stop)]


def write():
    keras.utils.set_random_seed(1)  # With this start, the fine-tuning is kept.
    kv.VisionTransformer(dataclasses.replace(VIT, patch_size=16)).save("one_patch.keras")
    expected = {each.__name__: outputs(each()) for each in (auto, auto_tuned, students)}
    expected["on_files"] = outputs(on_files(None))
    with contextlib.suppress(SystemExit):
        on_files(callbacks=stopping_at(7))
    Path("workflows.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree("photos")
    for lock in Path().rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    with contextlib.chdir(sys.argv[1]), tempfile.TemporaryDirectory() as cache:
        os.environ["KERAS_VIT_CACHE"] = cache
        write()
