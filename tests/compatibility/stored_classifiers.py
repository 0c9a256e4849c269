"""What format 2 added: a joined classifier, one that says "unknown", a regression, and their exports.

`python -m tests.compatibility.stored_classifiers FOLDER`, on JAX, adds them to a folder that `stored` wrote.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import keras_vit as kv
from keras_vit.models.novelty import with_unknown
from keras_vit.models.surgery import with_taps
from tests.compatibility.stored import IMAGES, NAMES
from tests.tiny import run

LABELS = np.arange(12) % 3
_NOISE = (np.arange(IMAGES.size) ** 3 % 8191 % 60).reshape(IMAGES.shape)
TINTED = (_NOISE + 190 * np.eye(3)[LABELS][:, None, None]).astype("uint8")
SHOWN = np.stack([TINTED[0], 255 * (np.indices((16, 16, 3))[0] // 4 % 2)]).astype("float32")
CLASSIFIERS = ("joined", "unknown", "regression")


def images(name):
    if name == "regression":
        return kv.data.from_arrays(TINTED, 100.0 * LABELS + 0.5, regression=True, class_names=["mass"])
    return kv.data.from_arrays(TINTED, LABELS, class_names=NAMES)


def outputs(model):
    found = run(with_unknown(model), SHOWN)
    return np.column_stack(found if isinstance(found, list) else [found]).tolist()


def write():
    first, second = (kv.with_head(kv.load_pretrained(name), NAMES) for name in ("vit.keras", "vit.npz"))
    joined = with_taps(first, ["block_0/max", "pre_logits"], (second, ["block_0/avg"]))
    expected = {}
    for name, start in zip(CLASSIFIERS, (joined, first, second), strict=True):
        model = kv.training.fine_tune(start, images(name), recipe="auto", run_dir=name, verbose=0).model
        kv.export_model(model, f"{name}.onnx")
        expected[name] = {"metadata": kv.metadata_of(model).to_dict(), "outputs": outputs(model)}
    Path("classifiers.json").write_text(json.dumps(expected, indent=1) + "\n")
    for lock in Path().rglob(".lock"):
        lock.unlink()


if __name__ == "__main__":
    with contextlib.chdir(sys.argv[1]), tempfile.TemporaryDirectory() as cache:
        os.environ["KERAS_VIT_CACHE"] = cache
        write()
