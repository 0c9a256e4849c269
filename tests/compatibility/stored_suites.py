"""The suites behind the committed files, which are tied to a model's fingerprint.

`python -m tests.compatibility.stored_suites FOLDER`, on JAX, adds them to a folder that `stored` wrote.
"""

import sys
from pathlib import Path
from unittest import mock

import numpy as np

import keras_vit as kv
from tests.compatibility.stored import IMAGES, NAMES

MODELS = ("vit", "hybrid", "bit", "deit")
_SHORT = dict(runs=1, steps=1, warmup_steps=0, batch_size=4, image_size=16, verbose=0, workers=0)


def images():
    return kv.data.from_arrays(IMAGES, np.arange(12) % 3, class_names=NAMES)


def vtab(folder, name):
    model = kv.load_pretrained(folder / f"{name}.keras")
    return kv.training.vtab(model, ["dtd"], run_dir=folder / "suites" / f"vtab_{name}", **_SHORT)


def table2(folder):
    model = kv.load_pretrained(folder / "vit.keras")
    return kv.training.table2(model, ["pets"], run_dir=folder / "suites/table2", learning_rate=0.1, **_SHORT)


if __name__ == "__main__":
    place, both = Path(sys.argv[1]), mock.Mock(return_value=(images(), images()))
    with (
        mock.patch.object(sys.modules[kv.training.vtab.__module__], "from_vtab", both),
        mock.patch.object(kv.data, "from_tfds", both),
    ):
        for each in MODELS:
            vtab(place, each)
        table2(place)
    for lock in place.rglob(".lock"):
        lock.unlink()
