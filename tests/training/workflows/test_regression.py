import csv
import dataclasses
import json

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit_cli.main import build_parser, execute
from tests.tiny import TINY_VIT, randomized

NAMES, SCALE, OFFSET = ("price", "tiny"), np.array([2e5, 1e-4]), np.array([1e6, 0])


def pictures(count, seed=0):
    """Noise whose red and blue are the labels, from 0 to 1."""
    rng = np.random.default_rng(seed)
    labels, images = rng.random((count, 2)), rng.integers(0, 50, (count, 16, 16, 3))
    images[..., ::2] += (200 * labels).astype(int)[:, None, None]
    return images.astype("uint8"), labels


def dataset(count=48, seed=0, scale=SCALE, offset=OFFSET):
    images, labels = pictures(count, seed)
    return kv.data.from_arrays(images, labels * scale + offset, regression=True, class_names=NAMES)


def vit():
    return kv.with_head(randomized(dataclasses.replace(TINY_VIT, depth=1)), NAMES, regression=True)


def tune(*arguments, **options):
    return kv.training.fine_tune(*arguments, verbose=0, **options)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_VIT_CACHE", str(tmp_path / "cache"))


def test_auto_gives_a_model_in_the_labels_units_and_an_honest_score(tmp_path):
    result, test = tune(randomized(TINY_VIT), dataset(), run_dir=tmp_path / "run"), dataset(seed=1)
    saved = keras.models.load_model(tmp_path / "run/model.keras")
    outputs = saved.predict_on_batch(pictures(48, 1)[0].astype("float32"))
    assert (abs(outputs - test.values).mean(axis=0) < 0.1 * SCALE).all()
    scored = kv.evaluation.report(saved, test.with_classes(NAMES[::-1]))
    np.testing.assert_allclose(scored.predictions, outputs, rtol=1e-4, atol=1e-8)
    assert scored.mae / 2 < result.report.mae < 2 * scored.mae and result.report.allowance.variance > 1
    assert json.loads((tmp_path / "run/report.json").read_text())["r2"] == result.report.r2 > 0.9


@pytest.mark.one_backend
def test_auto_does_not_learn_a_group_s_number_from_its_other_photos():
    rng = np.random.default_rng(0)
    groups, blocks = np.arange(60) // 3, rng.integers(0, 200, (20, 1, 1, 3))
    images = (blocks[groups] + rng.integers(0, 50, (60, 16, 16, 3))).astype("uint8")
    data = kv.data.from_arrays(images, rng.normal(size=20)[groups], regression=True, groups=groups)
    report = tune(randomized(TINY_VIT), data).report
    assert report.r2 < 0.2 and report.to_dict()["groups"] == 20


def test_training_is_the_same_in_any_units():
    scores = []
    for units in ({}, {"scale": 1, "offset": 0}):
        model, how = vit(), dict(probe=False, epochs=8, flip=False)
        result = tune(model, dataset(**units), dataset(16, 1, **units), **how)
        assert result.history["val_mae"][-1] == pytest.approx(result.report.mae, rel=1e-3)
        scores.append([each["r2"] for each in result.report.columns])
    assert scores[0] == pytest.approx(scores[1], abs=0.01) and min(scores[0]) > 0.5


@pytest.mark.one_backend
def test_the_probe_is_the_floor():
    result = tune(vit(), dataset(), dataset(16, 1), epochs=1, learning_rate=3.0)
    assert result.kept_probe and result.report.r2 > 0.8
    assert result.history["val_mae"][-1] == pytest.approx(result.report.mae, rel=1e-3)


@pytest.mark.one_backend
def test_a_stopped_run_continues_to_the_same_best_weights(tmp_path):
    def stop(epoch, logs):
        if epoch == 1:
            raise RuntimeError("stopped")

    parts, how = (
        (dataset(32), dataset(16, 1)),
        dict(epochs=3, keep_best=True, probe=False),
    )
    whole = tune(vit(), *parts, **how)
    assert whole.kept_epoch == np.argmin(whole.history["val_loss"])
    how |= dict(run_dir=tmp_path / "run", checkpoint_every=1)
    with pytest.raises(RuntimeError, match="stopped"):
        tune(vit(), *parts, **how, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=stop)])
    for _ in ("continued", "finished"):
        for ours, expected in zip(
            tune(vit(), *parts, **how).model.get_weights(), whole.model.get_weights(), strict=True
        ):
            np.testing.assert_array_equal(ours, expected)


@pytest.mark.one_backend
@pytest.mark.parametrize("sided", [False, True])
def test_images_are_mirrored_only_if_no_column_depends_on_the_side(sided):
    from keras_vit.probes.head import Probe

    images, labels = pictures(48)
    if sided:
        images[:, :, 8:, 2] = 0
    layers = [keras.Input((16, 16, 3)), keras.layers.AveragePooling2D((16, 8 if sided else 16))]
    model = keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(2)])
    data = kv.data.from_arrays(images, labels * SCALE, regression=True)
    assert Probe.of(model, data, None, 16, False).survives_mirroring() != sided


@pytest.mark.one_backend
def test_auto_tries_fine_tuning_by_r2():
    trial = tune(vit(), dataset(), None, "auto", steps=1, flip=False).choice["fine_tuning"]
    assert trial["kept"] == (trial["r2_after"] > trial["r2_before"]) and trial["r2_before"] > 0.8


@pytest.mark.one_backend
def test_what_needs_classes_is_refused_by_name():
    model, data = vit(), dataset(8)
    wrong = {"class_weights": "balanced", "teacher": model, "mixup": 0.2, "label_smoothing": 0.1}
    for recipe in ("auto", "quick"):
        for name, value in wrong.items():
            with pytest.raises(ValueError, match=f"regression .*{name}"):
                tune(model, data, None, recipe, epochs=1, **{name: value})
    with pytest.raises(ValueError, match="Noisy Student"):
        kv.training.noisy_student(model, data, data)
    with pytest.raises(ValueError, match="regression=True"):
        tune(kv.with_head(model, NAMES), data, epochs=1)
    with pytest.raises(ValueError, match="has 1 for 'price', so there is nothing to learn"):
        tune(model, dataset(8, scale=0, offset=1))


@pytest.mark.one_backend
def test_the_commands_from_a_german_table_to_an_int8_file(tmp_path, monkeypatch, capsys):
    def command(line):
        assert not execute(build_parser().parse_args(line.split()))
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    randomized(TINY_VIT).save("vit.keras")
    for seed, name in enumerate(("labels", "test")):
        rows = ["image;price;tiny"]
        for index, (image, label) in enumerate(zip(*pictures(40, seed), strict=True)):
            Image.fromarray(image).save(f"{name}{index}.png")
            cells = (f"{x:.8f}".replace(".", ",") for x in label * SCALE + OFFSET)
            rows.append(";".join([f"{name}{index}.png", *cells]))
        (tmp_path / f"{name}.csv").write_text("\n".join(rows))
    assert "price" in command("finetune labels.csv --regression --model=vit.keras --run_dir=run")
    further = "--model=run --run_dir=more --validation=test.csv --steps=1 --no_flip --json"
    tuned = command(f"finetune labels.csv --regression {further}")
    assert json.loads(tuned)["mae"] > 0
    assert (
        json.loads((tmp_path / "more/settings.json").read_text())["settings"]["recipe"]["augmentation"][
            "crop"
        ]
        is False
    )
    pytest.importorskip("jax2onnx")
    command("export small.onnx --model=run --quantize=int8")
    for model in ("run", "small.onnx"):
        scores = json.loads(command(f"evaluate test.csv --model={model} --out={model[0]} --json"))
        assert all(each["r2"] > 0.9 for each in scores["columns"])
    first = next(csv.DictReader((tmp_path / "r/predictions.csv").read_text().splitlines()))
    printed = dict(x.split("=") for x in command("predict test0.png --model=run").split()[1:])
    assert [float(printed[x]) for x in NAMES] == pytest.approx(
        [float(first[f"prediction_{x}"]) for x in NAMES], rel=1e-4
    )
