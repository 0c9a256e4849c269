import csv
import json
import tracemalloc
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.evaluation import FewShotCallback, few_shot, few_shot_transfer
from keras_vit.models.graph.fingerprint import fingerprint
from keras_vit_cli.main import build_parser, execute
from tests.systems import slashed
from tests.tiny import TINY_VIT, pixels, randomized


def images(count, seed):
    labels = np.arange(count) % 3
    tinted = pixels((16, 16), count, seed=seed) * 0.9 + 12 * np.eye(3)[labels][:, None, None]
    return kv.data.from_arrays(tinted.astype("uint8"), labels, class_names=["=1+1", "$x$", "c"])


@pytest.fixture(scope="module")
def model():
    return randomized(TINY_VIT)


TRAIN, TEST = images(30, 0), images(60, 1)


@pytest.mark.one_backend
def test_it_equals_the_probe_on_all_features_and_matches_classes_by_name(model):
    expected = few_shot(kv.embed(model, TRAIN), TRAIN.labels, kv.embed(model, TEST), TEST.labels, (1, 3))
    assert len({*expected[1], *expected[3]}) > 2
    assert few_shot_transfer(model, TRAIN, TEST.with_classes(["c", "$x$", "=1+1"]), (1, 3)) == expected
    with pytest.raises(ValueError, match="train has no image"):
        few_shot_transfer(model, TRAIN.subset(TRAIN.labels < 2), TEST)
    with pytest.raises(ValueError, match="one label for each image"):
        few_shot_transfer(model, TRAIN, kv.data.unlabelled(TEST))


@pytest.mark.one_backend
@pytest.mark.parametrize("cached", [False, True])
def test_memory_does_not_grow_with_the_test_images(cached, tmp_path):
    wide = keras.Sequential(
        [
            keras.Input((2, 2, 3)),
            keras.layers.Flatten(),
            keras.layers.RepeatVector(100),
            keras.layers.Flatten(),
        ]
    )
    train = kv.data.from_arrays(pixels((2, 2), 6), np.arange(6) % 2)

    def peak(count):
        test = kv.data.from_arrays(pixels((2, 2), count).astype("uint8"), np.arange(count) % 2)
        tracemalloc.start()
        few_shot_transfer(wide, train, test, [3], 1, batch_size=64, cache_dir=tmp_path if cached else None)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(64)
    # The features of the extra images would take 4,800 bytes each.
    assert (peak(3200) - peak(640)) / 2560 < 480


@pytest.mark.parametrize("objective", ["labels", "masked_patches"])
def test_the_callback_scores_the_weights_of_the_moment_and_changes_nothing(objective, tmp_path):
    def train(**options):
        model = (
            randomized(TINY_VIT, include_top=False)
            if objective != "labels"
            else kv.with_head(randomized(TINY_VIT), 3)
        )
        settings = dict(
            objective=objective, epochs=2, batch_size=10, learning_rate=0.02, verbose=0, workers=0
        )
        return model, kv.training.train(
            model, TRAIN, None, kv.training.Recipe(epochs=1), **settings, **options
        ).history

    model, history = train(callbacks=[FewShotCallback(TRAIN, TEST, [3], 2, batch_size=30)], run_dir=tmp_path)
    assert history["few_shot_3"][-1] == np.mean(
        few_shot_transfer(model, TRAIN, TEST, [3], 2, batch_size=30)[3]
    )
    with open(tmp_path / "log.csv") as file:
        logged = [float(row["few_shot_3"]) for row in csv.DictReader(file)]
    assert logged == pytest.approx(history["few_shot_3"]) and len(logged) == 2
    if objective == "labels":
        np.testing.assert_array_equal(model.get_weights()[0], train()[0].get_weights()[0])


@pytest.mark.one_backend
def test_the_command_and_names_that_look_like_formulas(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("tiny.keras")
    for index, label in enumerate(TRAIN.labels):
        (folder := tmp_path / "=data" / TRAIN.class_names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(TRAIN.image(index)).save(folder / f"{index};=2.png")
    line = "fewshot =data --model tiny.keras --shots 2,8 --json"
    assert execute(build_parser().parse_args(line.split())) == 0
    train, val = kv.data.from_folder("=data", validation=0.2)
    shots = json.loads(capsys.readouterr().out)["shots"]
    assert {int(k): v["accuracies"] for k, v in shots.items()} == few_shot_transfer(model, train, val, (2, 8))

    stored = {}
    kv.training.engine.manifest.store_split(SimpleNamespace(store=stored.__setitem__), {"train": train})
    lines = stored["split.csv"].decode().splitlines()
    assert all(slashed(line).startswith('"./=data/') for line in lines[1:])
    assert all((tmp_path / row[0]).is_file() for row in csv.reader(lines[1:]))


@pytest.mark.one_backend
def test_the_command_scores_on_a_folders_own_test_images(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("keras_vit_cli.model_flags.open_model", lambda _: model)
    for part, dataset in (("train", TRAIN), ("test", TEST)):
        for index in range(9):
            (folder := tmp_path / part / str(dataset.labels[index])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(dataset.image(index)).save(folder / f"{index}.png")
    assert execute(build_parser().parse_args(["fewshot", str(tmp_path), "--shots=2", "--json"])) == 0
    assert json.loads(capsys.readouterr().out)["test_images"] == 9


@pytest.mark.one_backend
def test_a_fingerprint_tells_precision_and_constants_apart(model):
    def scaled(divisor):
        images = keras.Input((16, 16, 3))
        return fingerprint(keras.Model(images, model(images / divisor)))

    assert scaled(2) == scaled(2) != scaled(3)
    assert fingerprint(kv.with_config(model, dtype="mixed_bfloat16")) != fingerprint(model)
