"""Continuing a run after the defaults, the files or the batch have changed."""

import json
import os
import shutil

import grain
import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.training.engine.continuing import continued, kept_settings, stored_recipe
from keras_vit.training.optim.optimizers import AdamW
from tests.tiny import pixels, randomized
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
            assert kept_settings(continued(run_dir), recipe, {}) == {"crop_sampler": "torchvision"}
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
    assert stored_recipe(continued(folder)) is None  # Nothing was saved, so nothing binds.
    with pytest.raises(SystemExit):
        train(photos, folder, stop_after=2, **chosen)
    assert kept_settings(continued(folder), "quick_zero_head", {"batch_size": 4}) == chosen
    for name, value in dict(accumulate=1, tf32=True).items():
        with pytest.raises(ValueError, match=f"recipe.{name} was {chosen[name]} and is now {value}"):
            train(photos, folder, **{name: value})
    np.testing.assert_array_equal(train(photos, folder), train(photos, None, **chosen))

    settings = json.loads((folder / "settings.json").read_text())
    settings["settings"]["recipe"]["precision"] = "mixed_bfloat16"
    (folder / "settings.json").write_text(json.dumps(settings))
    assert kept_settings(continued(folder), "quick_zero_head", {})["precision"] == "mixed_bfloat16"
    assert "precision" not in kept_settings(continued(folder), "quick_zero_head", {"precision": "float32"})


def test_a_run_that_overwrites_another_takes_none_of_its_choices(photos, tmp_path):
    train(photos, tmp_path / "run", flip=True, accumulate=2, tf32=False, seed=1)
    np.testing.assert_array_equal(train(photos, tmp_path / "run", overwrite=True), train(photos, None))
    recipe = stored_recipe(continued(tmp_path / "run"))
    assert (recipe["augmentation"]["flip"], recipe["accumulate"], recipe["tf32"]) == (None, 1, None)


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
    with pytest.raises(ValueError, match=r"data\.train\.labels"):
        train((images.subset(slice(None, None, -1)), val), folder, on_error="skip")
    for index in range(4):
        Image.new("RGB", (9, 9)).save(images.source(index))
    with pytest.raises(ValueError, match="4 of the train images were damaged or replaced"):
        train(photos, folder)


def replace_keeping_size_and_time(path):
    status, pixels = os.stat(path), np.array(Image.open(path))
    Image.fromarray(255 - pixels).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert os.path.getsize(path) == status.st_size


@pytest.mark.parametrize("part", [0, 1])
def test_one_replaced_file_of_the_same_size_is_noticed(tmp_path, part, monkeypatch):
    monkeypatch.setattr("keras_vit.data.identity._SETTLED_NS", -(10**12))  # Trust the files' times at once.
    for path in jobs.write_photos(tmp_path / "photos").glob("*/*.png"):
        Image.open(path).save(path.with_suffix(".bmp"))
        path.unlink()
    photos, folder = kv.data.from_folder(tmp_path / "photos", validation=0.2), tmp_path / "run"
    with pytest.raises(SystemExit):
        train(photos, folder, stop_after=1)
    replace_keeping_size_and_time(path := photos[part].source(2))
    with pytest.raises(ValueError, match=f"{os.path.basename(path)}.*Put them back"):
        train(photos, folder)
    replace_keeping_size_and_time(path)
    moved = kv.data.from_folder(shutil.move(tmp_path / "photos", tmp_path / "moved"), validation=0.2)
    first = train(moved, folder)
    replace_keeping_size_and_time(moved[part].source(2))
    with pytest.raises(ValueError, match=r"1 of the .* were damaged or replaced.*overwrite=True"):
        train(moved, folder, on_error="skip")
    np.testing.assert_array_equal(train(moved, folder, overwrite=True), train(moved, None))
    np.testing.assert_array_equal(
        jobs.weights(keras.saving.load_model(folder / "earlier/1/model.keras")), first
    )


def stop(model, folder, data=None):
    callbacks = [jobs.after_batches(1, jobs.terminate)]
    with pytest.raises(SystemExit):
        go_on(model, folder, data, callbacks=callbacks)


def go_on(model, folder, data=None, **options):
    data = jobs.images(8, 0) if data is None else data
    kv.training.train(
        model, data, None, "quick_zero_head", run_dir=folder, steps=3, batch_size=4, verbose=0, **options
    )


def test_a_script_without_a_seed_continues_and_other_weights_do_not(tmp_path):
    def drawn():
        return kv.with_resolution(kv.VisionTransformer(jobs.ONE_BLOCK), 8)

    stop(first := drawn(), tmp_path / "run")
    drawn().save(tmp_path / "other.keras")
    other = kv.load_pretrained(tmp_path / "other.keras")
    before = jobs.weights(other)
    with pytest.raises(ValueError, match="began from other weights"):
        go_on(other, tmp_path / "run")
    np.testing.assert_array_equal(jobs.weights(other), before)
    go_on(second := drawn(), tmp_path / "run")
    go_on(first, tmp_path / "run")  # As when a notebook's cell is run again.
    np.testing.assert_array_equal(jobs.weights(first), jobs.weights(second))
    with pytest.raises(ValueError, match="began from other weights"):  # It would not be trained at all.
        go_on(drawn(), tmp_path / "run")


def test_a_random_head_on_the_same_backbone_is_the_same_start(tmp_path):
    def classifier(seed):
        backbone = randomized(jobs.ONE_BLOCK, seed, include_top=False, pooling="avg")
        return keras.Sequential([backbone, keras.layers.Dense(5)])

    go_on(classifier(0), tmp_path)
    go_on(classifier(0), tmp_path, callbacks=[jobs.after_batches(1, pytest.fail)])
    with pytest.raises(ValueError, match="began from other weights"):
        go_on(classifier(1), tmp_path)


def test_an_edit_to_a_users_own_layer_is_another_run(tmp_path):
    def model(scale):
        class Scaled(keras.layers.Layer):
            def call(self, x):
                return x / scale

        return keras.Sequential(
            [keras.Input((16, 16, 3)), Scaled(), keras.layers.Flatten(), keras.layers.Dense(5)]
        )

    stop(model(255), tmp_path)
    assert json.loads((tmp_path / "settings.json").read_text())["settings"]["model"]["own_layers"] == [
        "Scaled"
    ]
    with pytest.raises(ValueError, match=r"model\.code was"):
        go_on(model(128), tmp_path)
    stop(model(255), tmp_path)


def test_another_pipeline_is_noticed_and_a_random_one_continues(tmp_path):
    def pipeline(seed, order=0):
        rows = [(image, index % 2) for index, image in enumerate(pixels((4, 4), 8, seed=seed))]
        return grain.MapDataset.source(rows).shuffle(order)

    stop(small(), tmp_path / "fixed", pipeline(0))
    with pytest.raises(ValueError, match="train gives other images or labels"):
        go_on(small(), tmp_path / "fixed", pipeline(1))
    go_on(small(), tmp_path / "fixed", pipeline(0, order=1))

    noisy = pipeline(0).map(lambda row: (row[0] * np.random.uniform(0.5, 1), row[1]))
    stop(small(), tmp_path / "noisy", noisy)
    go_on(small(), tmp_path / "noisy", noisy)
    with pytest.raises(ValueError, match="other images in each pass"):
        go_on(small(), tmp_path / "noisy", noisy)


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
