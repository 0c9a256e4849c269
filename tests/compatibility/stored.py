"""The models and the run behind the committed files.

`python -m tests.compatibility.stored FOLDER`, on JAX, writes them in today's formats. Do that into a new
folder when a format's version rises; the old folders stay as they are.
"""

import dataclasses
import json
import sys
from pathlib import Path

import keras
import numpy as np

import keras_vit as kv
from keras_vit.models.graph.lookup import named_weights
from keras_vit.training.workflows.results import Ledger
from tests.tiny import TINY_BIT, TINY_HYBRID, TINY_VIT, randomized, run

# No random generator, whose stream a later NumPy might change.
IMAGES = (np.arange(12 * 16 * 16 * 3).reshape(12, 16, 16, 3) ** 2 % 251).astype("uint8")
NAMES = ("bolt", "nut", "größe")
_SMALL = dict(image_size=16, width=8, heads=2, mlp_width=16, classes=3)
VIT = dataclasses.replace(TINY_VIT, depth=1, **_SMALL)


def models():
    rule = kv.Preprocessing(mean=(0.4, 0.5, 0.6), keep_aspect=True, crop_fraction=0.9)
    stem = dataclasses.replace(TINY_HYBRID.stem, units=(1,))
    # That rate stores dropout's seeds and drops nothing, so no backend's random numbers are frozen here.
    configs = {
        "vit": dataclasses.replace(VIT, depth=2, pre_logits=True, gelu="exact", dropout_rate=1e-9),
        "hybrid": dataclasses.replace(
            TINY_HYBRID, depth=1, stem=stem, pooling="map", multi_label=True, **_SMALL
        ),
        "bit": dataclasses.replace(TINY_BIT, image_size=16, units=(1,), classes=3),
        "deit": dataclasses.replace(VIT, depth=2, distillation_token=True, patch_dropout_rate=0.5),
    }
    made = {
        name: randomized(config, preprocessing=rule, class_names=NAMES) for name, config in configs.items()
    }
    made["vit"].get_layer("block_0").attention.trainable = False
    made["deit"] = kv.with_token_merging(kv.with_lora(made["deit"], 2), 3)
    return made


def facts(model):
    return {
        "metadata": kv.metadata_of(model).to_dict(),
        "trainable": {name: variable.trainable for name, variable in named_weights(model).items()},
        "outputs": run(model, IMAGES[:2].astype("float32")).tolist(),
    }


def train(start, run_dir, **options):
    model, images = (
        kv.load_pretrained(start),
        kv.data.from_arrays(IMAGES, np.arange(12) % 3, class_names=NAMES),
    )
    settings = dict(steps=4, batch_size=4, learning_rate=0.1, polyak=0.5, crop=False, flip=False)
    kv.training.train(
        model, images, None, "quick", run_dir=run_dir, checkpoint_every=2, verbose=0, **settings, **options
    )
    return model


def ledger(folder):
    return Ledger.at(folder, "example", {"runs": 1})


def write(folder):
    folder.mkdir()
    expected = {}
    for name, model in models().items():
        model.save(folder / f"{name}.keras")
        expected[name] = facts(model)
    kv.checkpoints.save(
        plain := randomized(VIT, preprocessing=kv.Preprocessing(antialias=False)), folder / "vit.npz", "npz"
    )
    expected["npz"] = facts(plain)["outputs"]
    kv.export_model(kv.load_pretrained(folder / "vit.keras"), folder / "vit.onnx")
    with ledger(folder / "study") as results:
        results.result("seed_0", lambda _: 0.5)

    def stop(batch, logs):
        if batch == 2:
            raise KeyboardInterrupt

    expected["run"] = facts(train(folder / "vit.keras", folder / "finished_run"))
    try:
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
        train(folder / "vit.keras", folder / "stopped_run", callbacks=[callback])
    except KeyboardInterrupt:
        (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for lock in folder.glob("*/.lock"):
        lock.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
