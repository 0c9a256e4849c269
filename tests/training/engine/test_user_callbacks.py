import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.training import fine_tune
from tests.tiny import randomized, run
from tests.training.toys import NAMES, SHALLOW, classifier, colour_images, colours

IMAGES = colour_images(6, seed=1)[0].astype("float32")
QUICK = dict(epochs=2, learning_rate=0.01, probe=False, verbose=0)


def nested():
    backbone = randomized(SHALLOW["vit"], include_top=False, pooling="avg")
    top = keras.layers.Dense(3, "sigmoid")
    return keras.Sequential([keras.Input((16, 16, 3)), keras.layers.BatchNormalization(), backbone, top])


class SaveByFunction(keras.callbacks.Callback):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def on_epoch_end(self, epoch, logs=None):
        keras.saving.save_model(self.model, self.path)
        self.seen = (
            [x.top for x in kv.classify(self.model, IMAGES)],
            int(self.model.optimizer.iterations.numpy()),
        )


@pytest.mark.parametrize(
    "kind",
    ["lora", *(pytest.param(k, marks=pytest.mark.one_backend) for k in ("precision", "teacher", "nested"))],
)
def test_what_a_callback_saves_is_the_users_classifier(kind, tmp_path):
    make = nested if kind == "nested" else lambda: classifier(classifier_activation="sigmoid")
    options = {
        "lora": lambda: dict(lora_rank=2),
        "precision": lambda: dict(precision="mixed_bfloat16"),
        "teacher": lambda: dict(teacher=classifier(new_head=False, classifier_activation="sigmoid")),
        "nested": lambda: dict(last_blocks=1),
    }[kind]()
    model, own = make(), SaveByFunction(tmp_path / "own.keras")
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True, save_freq=1),
        own,
    ]
    fine_tune(model, colours(6), callbacks=callbacks, **options, **QUICK)

    first, *saved = (keras.saving.load_model(tmp_path / f"{name}.keras") for name in (1, 2, "own"))
    (fresh := make()).load_weights(tmp_path / "last.weights.h5")
    for each in (*saved, fresh):
        np.testing.assert_allclose(run(each, IMAGES), run(model, IMAGES), atol=1e-6)
        assert len(each.trainable_weights) == len(model.trainable_weights)
        assert kv.models.describe(each).class_names == (None if kind == "nested" and each is fresh else NAMES)
    assert np.abs(run(first, IMAGES) - run(model, IMAGES)).max() > 1e-5
    assert own.seen == ([x.top for x in kv.classify(model, IMAGES)], 2)


@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.one_backend), {"lora_rank": 2}])
def test_early_stopping_restores_the_best_weights(options, tmp_path):
    model, scores = classifier(new_head=False), []

    class Worsening(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs["figure"] = abs(epoch - 1)
            scores.append(run(self.model, IMAGES))

    stop = keras.callbacks.EarlyStopping("figure", mode="min", restore_best_weights=True)
    options = QUICK | options | dict(epochs=5, run_dir=tmp_path)
    fine_tune(model, colours(6), callbacks=[Worsening(), stop], **options)
    assert len(scores) == 3 and np.abs(scores[1] - scores[2]).max() > 1e-4
    for each in (model, keras.saving.load_model(tmp_path / "model.keras")):
        np.testing.assert_allclose(run(each, IMAGES), scores[1], atol=1e-6)
