"""What training decides by itself: the recipe, the flips, and whether the probe is better."""

import json

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.probes.head import Probe
from keras_vit.training import fine_tune
from keras_vit.training.engine import feed
from tests.training import jobs
from tests.training.toys import NAMES, SHALLOW, changed, classifier, colour_images, colours, weights_of

HEAD = {"head/dense/kernel", "head/dense/bias"}


@pytest.mark.one_backend
def test_with_no_setting_the_recipe_is_auto_and_the_given_model_is_a_classifier_too():
    model, (images, labels) = classifier(), colour_images(12, seed=1)
    before = weights_of(model)
    result = fine_tune(model, colours(30), verbose=0)
    assert isinstance(result, kv.training.Result) and isinstance(result, keras.callbacks.History)
    assert result.choice["recipe"] == "auto" and result.report.images == 30
    assert result.history["val_accuracy"][result.kept_epoch] == result.report.accuracy
    assert result.history.keys() == {"accuracy", "loss", "val_accuracy", "val_loss"}
    assert changed(before, model) == HEAD
    assert [each.labels for each in kv.classify(model, images)] == [[NAMES[label]] for label in labels]


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "why", ["setting", "trained head", "frozen", "adapters", "pre-logits", "numbered", "one image a class"]
)
def test_a_model_that_is_meant_to_train_is_trained(why, monkeypatch):
    model = classifier(SHALLOW["vit"].changed(pre_logits=why == "pre-logits"), new_head=why != "trained head")
    model = kv.with_head(model, list("012")) if why == "numbered" else model
    if why == "frozen":
        kv.training.freeze_all_but_last(model, 0)
    model = kv.with_lora(model, 2) if why == "adapters" else model
    monkeypatch.setattr("keras_vit.training.engine.train.train", lambda *arguments, **_: arguments[3])
    data = colours(3 if why == "one image a class" else 30)
    assert fine_tune(model, data, **{"epochs": 1} if why == "setting" else {}) == "quick"


@pytest.mark.one_backend
def test_a_folder_that_began_by_quick_goes_on_by_it(tmp_path):
    fine_tune(classifier(), colours(30), recipe="quick", run_dir=tmp_path, verbose=0)
    assert fine_tune(classifier(), colours(30), run_dir=tmp_path, verbose=0).choice == {}


def halves(count):
    labels = np.arange(count) % 3
    images = np.random.default_rng(0).integers(0, 100, (count, 16, 16, 3), "uint8")
    images[labels == 0, :, :8] += 150
    images[labels == 1, :, 8:] += 150
    return kv.data.from_arrays(images, labels, class_names=NAMES)


def pixel_model():
    flat = [keras.layers.Rescaling(1 / 255), keras.layers.AveragePooling2D(4), keras.layers.Flatten()]
    return keras.Sequential([keras.Input((16, 16, 3)), *flat, keras.layers.Dense(3)])


@pytest.mark.parametrize(("data", "harmless"), [(colours(30), True), (halves(30), False)])
def test_the_probe_tells_whether_mirroring_changes_the_labels(data, harmless):
    assert Probe.of(pixel_model(), data, None, 16, False).survives_mirroring() is harmless


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("data", "options", "flipped"),
    [
        (colours(30), {}, True),
        (halves(30), {}, False),
        (halves(30), {"probe": False}, False),
        (halves(30), {"flip": True}, True),
    ],
)
def test_images_are_flipped_only_if_that_is_harmless_or_asked_for(data, options, flipped, monkeypatch):
    given, batches = [], feed.DatasetSource.training_batches

    def recording(self, **how):
        given.append(how["augmentation"].flip)
        return batches(self, **how)

    monkeypatch.setattr(feed.DatasetSource, "training_batches", recording)
    fine_tune(pixel_model(), data, steps=1, verbose=0, **options)
    assert given[-1] is flipped


@pytest.mark.parametrize("keep_best", [False, True])
def test_a_run_that_ends_worse_than_its_probe_keeps_the_probe_also_after_a_stop(keep_best, tmp_path):
    # Noise around a rate this high leaves the head at chance.
    harmful = dict(epochs=2, optimizer="adamw", learning_rate=30, label_smoothing=0.99, keep_best=keep_best)
    train, val = colours(48), colours(30, seed=1)
    probe = fine_tune(pixel_model(), train, val, epochs=0, verbose=0)

    def start(*callbacks):
        keras.utils.set_random_seed(0)
        how = {"run_dir": tmp_path, "callbacks": callbacks, "verbose": 0}
        return fine_tune(pixel_model(), train, val, **how, **harmful)

    with pytest.raises(SystemExit):
        start(jobs.after_batches(2, jobs.terminate))
    result = start()
    assert result.kept_probe and max(result.history["val_accuracy"][:2]) < 1
    assert result.history["val_accuracy"][result.kept_epoch] == result.report.accuracy == 1
    for model in (result.model, keras.saving.load_model(tmp_path / "model.keras"), start().model):
        np.testing.assert_array_equal(jobs.weights(model), jobs.weights(probe.model))
    stored = json.loads((tmp_path / "report.json").read_text())
    assert (stored["accuracy"], stored["interval"]) == (1, list(result.report.interval))
