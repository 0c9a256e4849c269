"""Continuing a run after the defaults, the files or the batch have changed."""

import json
import os
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.models.graph.fingerprint import fingerprint
from keras_vit.training.engine import manifest
from keras_vit.training.engine.continuing import kept_settings, stored_recipe
from keras_vit.training.optim.optimizers import AdamW
from tests.tiny import TINY_VIT
from tests.training import jobs
from tests.training.engine import released

pytestmark = pytest.mark.one_backend


@pytest.mark.backends("jax")
def test_a_released_run_of_a_paper_recipe_continues_with_its_own_crop(tmp_path):
    folder = shutil.copytree(released.FOLDER / "run", tmp_path / "rate_0.3")
    preset = kv.training.get_recipe("finetune_pets")
    assert preset.augmentation.crop_sampler == "tensorflow"
    for recipe in ("finetune_pets", preset, preset.replace(name="mine")):
        for run_dir in (folder, tmp_path):  # The second is a sweep's.
            assert kept_settings(run_dir, recipe, {}) == {"crop_sampler": "torchvision"}
    with pytest.raises(ValueError, match=r"crop_sampler was .* and is now 'tensorflow'"):
        released.train(folder, crop_sampler="tensorflow")
    np.testing.assert_allclose(released.train(folder), np.load(released.FOLDER / "weights.npy"), atol=1e-5)
    log = jobs.log_of(folder)
    assert [(row["step"], "input_wait" in row) for row in log] == [(2, False), (3, True), (6, True)]


def small():
    layers = [
        keras.layers.Rescaling(1 / 255),
        keras.layers.Flatten(),
        keras.layers.Dense(2, kernel_initializer="zeros"),
    ]
    return keras.Sequential([keras.Input((4, 4, 3)), *layers])


def train(data, run_dir, stop_after=0, **options):
    model = small()
    callbacks = [jobs.after_batches(stop_after, jobs.terminate)] if stop_after else []
    options = dict(epochs=2, batch_size=4, verbose=0, callbacks=callbacks) | options
    kv.training.train(model, *data, "quick_zero_head", run_dir=run_dir, **options)
    return jobs.weights(model)


@pytest.fixture
def photos(tmp_path):
    return kv.data.from_folder(jobs.write_photos(tmp_path / "photos"), validation=0.2)


def test_a_run_keeps_what_was_chosen_for_it_and_refuses_another_choice(photos, tmp_path):
    folder, chosen = tmp_path / "run", dict(accumulate=2, tf32=False)
    with pytest.raises(ZeroDivisionError):
        train(photos, folder, callbacks=[jobs.after_batches(1, lambda: 1 / 0)], accumulate=4)
    assert stored_recipe(folder) is None  # Nothing was saved, so nothing binds.
    with pytest.raises(SystemExit):
        train(photos, folder, stop_after=2, **chosen)
    assert kept_settings(folder, "quick_zero_head", {"batch_size": 4}) == chosen
    for name, value in dict(accumulate=1, tf32=True).items():
        with pytest.raises(ValueError, match=f"recipe.{name} was {chosen[name]} and is now {value}"):
            train(photos, folder, **{name: value})
    np.testing.assert_array_equal(train(photos, folder), train(photos, None, **chosen))

    settings = json.loads((folder / "settings.json").read_text())
    settings["settings"]["recipe"]["precision"] = "mixed_bfloat16"
    (folder / "settings.json").write_text(json.dumps(settings))
    assert kept_settings(folder, "quick_zero_head", {})["precision"] == "mixed_bfloat16"
    assert "precision" not in kept_settings(folder, "quick_zero_head", {"precision": "float32"})


def test_a_damaged_held_out_file_is_reported_before_any_training(photos, tmp_path):
    os.truncate(photos[1].source(0), 100)
    with pytest.raises(kv.data.ImageError, match=os.path.basename(photos[1].source(0))):
        train(photos, tmp_path / "run", callbacks=[jobs.after_batches(1, pytest.fail)])
    with pytest.warns(match="skipped"):
        assert train(photos, tmp_path / "run", on_error="skip").any()


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("remedy", ["skip", "restore", "replace"])
def test_a_run_continues_past_a_file_that_went_bad(photos, tmp_path, part, remedy):
    folder, path = tmp_path / "run", photos[part].source(1)
    with pytest.raises(SystemExit):
        train(photos, folder, stop_after=1)
    shutil.copy(path, tmp_path / "copy")
    os.truncate(path, 100)
    with pytest.warns(match="damaged or replaced"), pytest.raises(kv.data.ImageError):
        train(photos, folder)
    if remedy == "restore":
        shutil.copy(tmp_path / "copy", path)
        np.testing.assert_array_equal(train(photos, folder), train(photos, None))
        return
    if remedy == "replace":
        Image.new("RGB", (9, 9)).save(path)
    with pytest.warns(match=os.path.basename(path)):
        train(photos, folder, on_error="skip" if remedy == "skip" else "raise")
    assert jobs.log_of(folder)[-1]["step"] == 8 and (folder / "model.keras").exists()


def test_other_photos_or_labels_under_the_same_names_are_refused(photos, tmp_path):
    folder, (images, val) = tmp_path / "run", photos
    with pytest.raises(SystemExit):
        train(photos, folder, stop_after=1)
    os.truncate(images.source(0), 100)
    with pytest.raises(ValueError, match=r"data\.train\.fingerprint"):
        train((images.subset(slice(None, None, -1)), val), folder, on_error="skip")
    for index in range(4):
        Image.new("RGB", (9, 9)).save(images.source(index))
    with pytest.raises(ValueError, match=r"data\.train\.fingerprint"):
        train(photos, folder)


def out_of_memory(*_, **__):
    raise MemoryError


@pytest.mark.parametrize("batches", [1, 5])  # Before and after the first checkpoint.
def test_after_running_out_of_memory_a_smaller_batch_is_taken(photos, tmp_path, batches):
    folder = tmp_path / "run"
    with pytest.raises(MemoryError):
        train(photos, folder, callbacks=[jobs.after_batches(batches, out_of_memory)])
    if batches > 1:
        for changes, name in [(dict(batch_size=8), "batch_size"), (dict(batch_size=2, epochs=3), "epochs")]:
            with pytest.raises(ValueError, match=f"recipe.{name} was"):
                train(photos, folder, **changes)
    with pytest.raises(SystemExit):
        train(photos, folder, stop_after=1, batch_size=2)
    assert jobs.log_of(folder)[-1]["step"] == (1 if batches == 1 else 9)
    with pytest.raises(ValueError, match="batch_size was 2 and is now 1"):
        train(photos, folder, batch_size=1)
    train(photos, folder, batch_size=2)
    assert [row["step"] for row in jobs.log_of(folder) if "val_loss" in row] == [8, 16]


@pytest.mark.parametrize(("old", "new"), [((4, 1), (2, 2)), ((2, 2), (1, 4)), ((2, 2), (1, 1))])
def test_smaller_batches_go_on_from_the_same_optimiser_state(tmp_path, old, new):
    def run(size, accumulate, **options):
        model = jobs.linear(AdamW(0.1, accumulate=accumulate, polyak=0.5))

        def batch(number):  # Every image of an update is the same, however it is cut.
            return tuple(part[[0] * size] for part in jobs.rows_at(number // accumulate))

        return jobs.weights(
            jobs.train_linear(model, batch, batch_size=size, accumulate=accumulate, **options)[0]
        )

    with pytest.raises(MemoryError):
        run(*old, run_dir=tmp_path, callbacks=[jobs.after_batches(3 * old[1], out_of_memory)])
    with pytest.warns(match="ran out of memory"):
        continued = run(*new, run_dir=tmp_path, on_fresh_start=pytest.fail)
    np.testing.assert_allclose(continued, run(*old), atol=1e-6)


def test_runs_and_suites_that_began_before_the_long_side_was_rounded_continue():
    old, new = (
        kv.VisionTransformer(TINY_VIT, preprocessing=kv.Preprocessing(keep_aspect=True, round_long_side=x))
        for x in (False, True)
    )
    new.set_weights(old.get_weights())
    recipe = kv.training.get_recipe("quick")
    assert manifest.settings(recipe, new, {}, None) == manifest.settings(recipe, old, {}, None)
    assert fingerprint(new, ignoring=(manifest.ROUNDING,)) == fingerprint(old) != fingerprint(new)
