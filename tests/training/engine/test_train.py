import csv
import dataclasses
import json

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.data.class_checks import check_classes
from keras_vit.probes import head
from keras_vit.training import fine_tune, logits_of
from keras_vit.training.engine import train as trainer
from tests.tiny import TINY_VIT, randomized, run
from tests.training.toys import NAMES, SHALLOW, changed, classifier, colour_images, colours, weights_of

IMAGES, LABELS = colour_images(12, seed=1)
IMAGES = IMAGES.astype("float32")


def test_a_folder_run_trains_the_model_itself_and_saves_a_plain_classifier(tmp_path):
    model = classifier()
    before = weights_of(model)
    history = fine_tune(
        model, colours(30), colours(12, seed=1), epochs=2, run_dir=tmp_path, verbose=0
    ).history

    # The first steps go on from the probe, far below a zero head's ln 3.
    assert max(history["loss"]) < 0.3
    assert history["val_accuracy"] == [1, 1]
    assert {"head/dense/kernel", "patch_embedding/kernel"} <= changed(before, model)
    scores, saved = run(model, IMAGES), keras.saving.load_model(tmp_path / "model.keras")
    assert -np.log(scores[range(12), LABELS]).mean() == pytest.approx(history["val_loss"][-1], abs=1e-4)
    np.testing.assert_allclose(run(saved, IMAGES), scores, atol=1e-6)
    assert kv.metadata_of(saved).class_names == NAMES
    assert json.loads((tmp_path / "settings.json").read_text())["settings"]["recipe"]["epochs"] == 2
    sides = [row["split"] for row in csv.DictReader((tmp_path / "split.csv").read_text().splitlines())]
    assert sides == ["train"] * 30 + ["val"] * 12


@pytest.mark.one_backend
@pytest.mark.parametrize("family", ["hybrid", "bit", "distilled"])
def test_no_epochs_fit_the_head_alone(family):
    model = classifier(SHALLOW.get(family) or dataclasses.replace(SHALLOW["vit"], distillation_token=True))
    before = weights_of(model)
    fine_tune(model, colours(30), epochs=0, verbose=0)
    assert changed(before, model) == {name for name in before if "head/" in name}
    np.testing.assert_array_equal(run(model, IMAGES).argmax(1), LABELS)


@pytest.mark.one_backend
def test_a_trained_head_is_kept():
    model = classifier(new_head=False)
    before = weights_of(model)
    fine_tune(model, colours(9), epochs=0, verbose=0)
    assert not changed(before, model)


@pytest.mark.one_backend
def test_the_zero_head_starts_at_chance_and_learns():
    model = classifier()
    options = dict(probe=False, epochs=8, crop=False, flip=False, verbose=0)
    losses = fine_tune(model, colours(15), **options).history["loss"]
    assert losses[0] == pytest.approx(np.log(3), abs=1e-5)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.one_backend
def test_multi_label_with_class_weights():
    table = np.array([[1, 0, 1], [0, 1, 1], [0, 0, 0]])
    images, labels = colour_images(30)
    train = kv.data.from_arrays(images, table[labels], class_names=NAMES)
    with pytest.raises(ValueError, match='classifier_activation="sigmoid"'):
        fine_tune(classifier(), train, epochs=1)
    model = classifier(classifier_activation="sigmoid")
    assert fine_tune(model, train, class_weights="balanced", verbose=0).history["accuracy"][0] > 0.9
    np.testing.assert_array_equal(run(model, IMAGES) > 0.5, table[LABELS])


def around_a_backbone(*top):
    backbone = randomized(SHALLOW["vit"], include_top=False, pooling="avg")
    return keras.Sequential([keras.Input((16, 16, 3)), backbone, keras.layers.Dropout(0.1, seed=1), *top])


def test_a_users_model_around_our_backbone_is_probed_and_keeps_its_own_compilation():
    model = around_a_backbone(keras.layers.Dense(3, "softmax"))
    model.compile("sgd", "mse")
    history = fine_tune(model, colours(30), last_blocks=0, verbose=0).history
    assert history["loss"][0] < 0.3
    np.testing.assert_array_equal(run(model, IMAGES).argmax(1), LABELS)
    assert model.loss == "mse"
    assert len(model.trainable_weights) == len(model.weights)


class Hidden(keras.Model):
    """Nothing but its values says that this ends in a softmax."""

    def __init__(self):
        super().__init__()
        self.body = around_a_backbone(keras.layers.Dense(3))

    def call(self, images):
        return keras.ops.softmax(self.body(images))


@pytest.mark.one_backend
@pytest.mark.parametrize("end", ["fused", "sigmoid", "layer", "nested", "hidden"])
def test_logits_of_any_classifier_give_its_probabilities(end):
    dense = keras.layers.Dense
    tops = {
        "fused": [dense(3, "softmax")],
        "sigmoid": [dense(3, "sigmoid")],
        "layer": [dense(3), keras.layers.Softmax()],
        "nested": [keras.Sequential([dense(3, "softmax")])],
    }
    model = Hidden() if end == "hidden" else around_a_backbone(*tops[end])
    activation = keras.ops.sigmoid if end == "sigmoid" else keras.ops.softmax
    ours, theirs = activation(logits_of(model)(IMAGES)), model(IMAGES)
    np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (ours, theirs)), atol=1e-6)


@pytest.mark.one_backend
def test_arithmetic_after_the_last_layer_is_part_of_the_model():
    images, dense = keras.Input((16, 16, 3)), keras.layers.Dense(3)
    scores = dense(keras.layers.GlobalAveragePooling2D()(images / 255))
    plain, scaled = (keras.Model(images, keras.ops.softmax(logits)) for logits in (scores, scores * -5))
    for model in (plain, scaled):
        ours, theirs = keras.ops.softmax(logits_of(model)(IMAGES)), model(IMAGES)
        np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (ours, theirs)), atol=1e-6)
    assert (head.head_layers(plain), head.head_layers(scaled)) == ([dense], [])


@pytest.mark.one_backend
def test_a_hidden_sigmoid_is_not_silently_taken_for_logits():
    hidden = keras.layers.Lambda(lambda x: keras.ops.sigmoid(x / 255))
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.GlobalAveragePooling2D(), hidden])
    with pytest.raises(ValueError, match="logits cannot be found"):
        logits_of(model)


@pytest.mark.one_backend
def test_data_that_does_not_fit_the_model_is_refused_before_anything_is_written(tmp_path):
    model, (images, labels) = classifier(), colour_images(6)
    reordered = kv.data.from_arrays(images, labels, class_names=NAMES[::-1])
    backbone = randomized(SHALLOW["vit"], include_top=False, pooling="avg")
    pool = kv.data.unlabelled(images)
    tagged = kv.data.from_arrays(images, np.ones((6, 3), int), class_names=NAMES)
    custom = around_a_backbone(keras.layers.Dense(3))
    for arguments, options, message in [
        ((model, reordered), {}, "Class 0 is 'blue' to the model but 'red'"),
        ((model, colours(6), reordered), {}, "train and val have different classes"),
        ((model, kv.data.from_arrays(images, labels % 2)), {}, "3 classes and the data 2"),
        ((backbone, colours(6)), {}, "has no head"),
        ((model, images), {}, "from_arrays"),
        ((model, pool), {}, "pass a teacher"),
        ((model, colours(6)), {"epoch": 2}, "no setting 'epoch'"),
        ((model, colours(6)), {"image_size": 32}, "with_resolution"),
        ((model, colours(6)), {"last_blocks": 2}, "the model has 1"),
        ((model, colours(6)), {"temperature": 2}, "temperature says how to learn from a teacher"),
        ((model, colours(6), None, "deit_distilled"), {}, "give it a teacher"),
        ((model, colours(6)), {"teacher": "run"}, "load_pretrained"),
        ((model, pool), {"teacher": kv.with_head(model, NAMES[::-1])}, "the teacher's 'red'"),
        ((kv.with_head(model, NAMES, "sigmoid"), pool), {"teacher": model}, "multi-label teacher"),
        ((model, colours(6)), {"class_weights": [1, 2]}, "class_weights"),
        ((model, colours(6)), {"callbacks": keras.callbacks.EarlyStopping()}, "must be a list"),
        ((model, colours(6)), {"callbacks": [keras.callbacks.ReduceLROnPlateau()]}, "sets the learning rate"),
        ((custom, colours(6), tagged), {}, "val is multi-label"),
        ((custom, colours(6)), {"lora_rank": 2}, "build the backbone"),
        ((kv.with_lora(model, 2), colours(6)), {"lora_rank": 4}, "adapters of rank 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            fine_tune(*arguments, run_dir=tmp_path / "run", **{"epochs": 1} | options)
    assert not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match="pass run_dir"):
        fine_tune(model, colours(6), checkpoint_every=10)


@pytest.mark.one_backend
def test_a_run_that_cannot_fit_the_head_is_refused():
    with pytest.raises(ValueError, match="no steps and no probe"):
        fine_tune(classifier(), colours(6), epochs=0, probe=False, verbose=0)


@pytest.mark.one_backend
def test_unlabelled_images_get_the_zero_heads_recipe(monkeypatch):
    monkeypatch.setattr(trainer, "train", lambda model, train, val, recipe, **_: recipe)
    model, images = classifier(), colours(6)
    assert fine_tune(model, images, epochs=1) == "quick"
    assert fine_tune(model, kv.data.unlabelled(images)) == "quick_zero_head"


@pytest.mark.one_backend
def test_a_batch_norm_before_the_last_blocks_is_frozen_for_the_run_alone(tmp_path):
    norm, backbone = keras.layers.BatchNormalization(), randomized(SHALLOW["vit"], include_top=False)
    top = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)
    model = keras.Sequential([keras.Input((16, 16, 3)), norm, backbone, *top])
    fine_tune(model, colours(6), probe=False, last_blocks=0, run_dir=tmp_path, verbose=0)
    assert not norm.moving_mean.numpy().any()
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        assert len(each.non_trainable_weights) == 2


@pytest.mark.one_backend
def test_imagenet_ids_and_bare_indices_match_a_models_names():
    config = dataclasses.replace(TINY_VIT, depth=1, classes=1000)
    model, images = randomized(config, class_names=kv.labels.imagenet_names()), colour_images(2)[0]
    for names in (kv.labels.imagenet_wnids(), range(1000)):
        check_classes(model, kv.data.from_arrays(images, [0, 999], class_names=list(map(str, names))))
    with pytest.raises(ValueError, match="Class 0"):
        check_classes(
            model, kv.data.from_arrays(images, [0, 1], class_names=kv.labels.imagenet_wnids()[::-1])
        )


@pytest.mark.one_backend
@pytest.mark.parametrize("multi_label", [False, True])
def test_a_sigmoid_head_has_the_accuracy_of_its_report(multi_label):
    model = classifier(new_head=False, classifier_activation="sigmoid")
    best = run(model, IMAGES).argmax(1)
    labels = np.where(np.arange(12) < 8, best, (best + 1) % 3)
    val = kv.data.from_arrays(IMAGES, labels, class_names=NAMES)
    train = kv.data.from_arrays(IMAGES, np.ones((12, 3), int), class_names=NAMES) if multi_label else val
    (accuracy,) = fine_tune(model, train, val, epochs=0, score_seen=True, verbose=0).history["val_accuracy"]
    assert accuracy == pytest.approx(8 / 12) == kv.evaluation.report(model, val).accuracy
