"""Models saved on each backend, loaded on each. Run as a script, this file is the process on one backend."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.models.graph.lookup import find_layers
from tests.tiny import LATER, T2T, TINY_BIT, TINY_HYBRID, TINY_VIT, pixels, randomize, randomized, run

X = pixels((32, 32))
BACKENDS = ("jax", "tensorflow", "torch")


def flat():
    rule = kv.Preprocessing(
        mean=(0.4, 0.5, 0.6), keep_aspect=True, crop_fraction=0.9, interpolation="bicubic"
    )
    config = dataclasses.replace(TINY_HYBRID, pre_logits=True, classes=32, multi_label=True, dropout_rate=0.1)
    model = randomized(
        config, preprocessing=rule, class_names=["größe", "=1+1", "config", *map(str, range(29))]
    )
    for name in ("root", "stage_0_unit_0", "stage_1_unit_0", "block_0"):
        model.get_layer(name).trainable = False
    model.get_layer("block_1").attention.trainable = False
    return model


def nested():
    config = dataclasses.replace(TINY_VIT, image_size=32, patch_size=16, depth=1)
    frozen, trained = (randomized(config, seed, include_top=False, pooling="token") for seed in (1, 2))
    resnet = randomized(dataclasses.replace(TINY_BIT, units=(1,)), include_top=False, pooling="avg")
    frozen.trainable = resnet.trainable = False
    images = keras.Input((32, 32, 3))
    features = keras.layers.Concatenate()([frozen(images), trained(images), resnet(images)])
    head = keras.layers.Dense(32, "sigmoid", kernel_initializer="zeros")
    model = keras.Model(images, head(features))
    randomize(head)
    return model


def later_families():
    configs = [
        dataclasses.replace(config, image_size=32, patch_size=14, drop_edge=True, depth=1, classes=0)
        for config in LATER.values()
    ]
    configs += [dataclasses.replace(T2T["performer"], image_size=32, patch_size=16, depth=1, classes=0)]
    towers = [randomized(config, seed) for seed, config in enumerate(configs)]
    towers[0].get_layer("block_0").mlp.gate.trainable = False
    images, head = keras.Input((32, 32, 3)), keras.layers.Dense(32, "sigmoid")
    return keras.Model(images, head(keras.layers.Concatenate()([tower(images) for tower in towers])))


def state_of(model):
    return {
        "outputs": run(model, X).tolist(),
        "layers": [layer.name for layer in model.layers],
        "metadata": [layer.metadata.to_dict() for layer in find_layers(model, kv.layers.Preprocessor)],
        "trainable": [variable.trainable for variable in model.weights],
        "optimizer": [variable.numpy().tolist() for variable in model.optimizer.variables],
    }


def save_then_load_the_others(folder):
    backend = keras.backend.backend()
    for make in (flat, nested, later_families):
        model = make()
        model.compile("adam", "binary_crossentropy")
        model.train_on_batch(X, np.eye(2, 32, dtype="float32"))
        model.save(folder / f"{backend}_{make.__name__}.keras")
        (folder / f"{backend}_{make.__name__}.json").write_text(json.dumps(state_of(model)))
    (folder / f"{backend}.saved").touch()
    for other in set(BACKENDS) - {backend}:
        deadline = time.monotonic() + 600
        while not (folder / f"{other}.saved").exists():
            assert time.monotonic() < deadline, f"{other} saved nothing"
            time.sleep(0.2)
        for path in folder.glob(f"{other}_*.keras"):
            (folder / f"{path.stem}_on_{backend}.json").write_text(
                json.dumps(state_of(keras.saving.load_model(path)))
            )


@pytest.mark.one_backend
def test_a_model_saved_on_one_backend_loads_whole_on_the_others(tmp_path):
    if missing := [backend for backend in BACKENDS if not importlib.util.find_spec(backend)]:
        pytest.skip(f"needs {missing}")
    command = [sys.executable, "-m", "tests.test_saving", str(tmp_path)]
    root = Path(__file__).parents[1]
    # Keras stores jit_compile with a model, and torch would spend minutes on what JAX compiles in seconds.
    # TensorFlow's own XLA would abort on the flag that conftest.py gives JAX.
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1", "XLA_FLAGS": ""}
    processes = [
        subprocess.Popen(command, cwd=root, env=environment | {"KERAS_BACKEND": b}) for b in BACKENDS
    ]
    try:
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()
    assert statuses == [0, 0, 0]

    loaded = list(tmp_path.glob("*_on_*.json"))
    assert len(loaded) == 18
    for path in loaded:
        found = json.loads(path.read_text())
        saved = json.loads((tmp_path / f"{path.stem.partition('_on_')[0]}.json").read_text())
        np.testing.assert_allclose(found.pop("outputs"), saved.pop("outputs"), atol=1e-5, err_msg=path.name)
        assert found == saved, path.name
        assert saved["optimizer"][0] == 1 and np.any(saved["optimizer"][-1]) and not all(saved["trainable"])


if __name__ == "__main__":
    save_then_load_the_others(Path(sys.argv[1]))
