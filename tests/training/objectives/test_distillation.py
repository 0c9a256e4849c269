import dataclasses

import keras
import numpy as np
import pytest
from keras.ops import convert_to_numpy as as_numpy
from scipy.special import expit, log_softmax, rel_entr, softmax

import keras_vit as kv
from keras_vit.training import (
    Distiller,
    Momentum,
    SigmoidCrossEntropy,
    SoftmaxCrossEntropy,
    train,
    with_pseudo_labels,
)
from tests.tiny import run
from tests.training.toys import NAMES, SHALLOW, classifier, colour_images, colours

IMAGES, LABELS = colour_images(6, seed=1)
IMAGES, TARGETS = IMAGES.astype("float32"), np.eye(3, dtype="float32")[LABELS]


def teacher_of(size=16, activation="softmax"):
    """A plain Keras model that calls each colour by the next one's name, so its pupils can be told."""
    layers = keras.layers
    stack = [layers.GlobalAveragePooling2D(), layers.Dropout(0.9), layers.Dense(3, activation)]
    teacher = keras.Sequential([keras.Input((size, size, 3)), *stack])
    teacher.set_weights([np.roll(np.eye(3)[::-1], 1, axis=1) / 30, np.full(3, -4.0)])
    return teacher


@pytest.mark.one_backend
@pytest.mark.parametrize("case", ["hard", "soft", "multi-label", "token"])
def test_the_loss_is_deits(case):
    config = dataclasses.replace(SHALLOW["vit"], distillation_token=case == "token")
    student, multi = classifier(config, new_head=False), case == "multi-label"
    teacher = teacher_of(activation="sigmoid" if multi else "softmax")
    names = "head", "distillation_head" if case == "token" else "head"
    features = (
        keras.Model(student.input, student.get_layer(n.replace("head", "pooling")).output) for n in names
    )
    first, second = (
        as_numpy(student.get_layer(n).dense(f(IMAGES))) for n, f in zip(names, features, strict=True)
    )
    taught = IMAGES.mean(axis=(1, 2)) @ teacher.get_weights()[0] - 4

    own = -log_softmax(first, axis=1)[range(6), LABELS]
    if multi:
        own = (np.logaddexp(0, first) - TARGETS * first).sum(1)
        p, q = expit(taught / 2), expit(second / 2)
        term = 4 * (rel_entr(p, q) + rel_entr(1 - p, 1 - q)).sum(1)
    elif case == "soft":
        term = 4 * rel_entr(softmax(taught / 2, axis=1), softmax(second / 2, axis=1)).sum(1)
    else:
        term = -log_softmax(second, axis=1)[range(6), taught.argmax(1)]

    distiller = Distiller(student, teacher, "soft" if multi or case == "soft" else "hard", 0.3, 2, multi)
    distiller.compile(loss=SigmoidCrossEntropy() if multi else SoftmaxCrossEntropy())
    loss = distiller.compute_loss(IMAGES, TARGETS, distiller(IMAGES, training=True))
    assert as_numpy(loss) == pytest.approx((0.7 * own + 0.3 * term).mean(), abs=1e-5)
    np.testing.assert_allclose(as_numpy(distiller(IMAGES)), (first + second) / 2, atol=1e-5)


def test_unlabelled_images_teach_the_teachers_answers_and_leave_it_alone():
    student, teacher = classifier(), teacher_of(size=24)
    before, pool = teacher.get_weights(), kv.data.unlabelled(colour_images(30)[0])
    options = dict(teacher=teacher, distillation="soft", epochs=10, verbose=0)
    history = train(student, pool, colours(6, seed=1), "quick_zero_head", **options).history
    np.testing.assert_array_equal(run(student, IMAGES).argmax(1), (LABELS + 1) % 3)
    assert (history["accuracy"][-1], history["val_accuracy"][-1]) == (1, 0)
    np.testing.assert_array_equal(teacher.get_weights()[0], before[0])
    assert len(teacher.trainable_weights) == 2


def test_a_distiller_fits_in_a_users_own_code_and_reloads(tmp_path):
    distiller = Distiller(classifier(SHALLOW["bit"]), teacher_of(), weight=1)
    distiller.compile(Momentum(0.1), SoftmaxCrossEntropy())
    losses = distiller.fit(IMAGES, TARGETS, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0] == pytest.approx(np.log(3), abs=1e-5)
    distiller.save(tmp_path / "both.keras")
    loaded = keras.saving.load_model(tmp_path / "both.keras")
    for ours, theirs in zip(distiller.get_weights(), loaded.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.one_backend
def test_each_model_gets_the_pixels_in_its_own_scale():
    raw, scaled = (
        [classifier(new_head=False, seed=s, include_preprocessing=p) for s in (0, 1)] for p in (True, False)
    )
    expected = Distiller(*raw)(IMAGES, training=True)["teacher"]
    np.testing.assert_allclose(
        Distiller(raw[0], scaled[1])(IMAGES, training=True)["teacher"], expected, atol=1e-4
    )
    found = Distiller(scaled[0], raw[1])(IMAGES / 127.5 - 1, training=True)["teacher"]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(ValueError, match="shares weights"):
        Distiller(raw[0], raw[0])
    with pytest.raises(ValueError, match="3 classes, and the teacher 3 and 2"):
        Distiller(raw[0], kv.with_head(raw[1], 2))


@pytest.mark.one_backend
def test_pseudo_labels_join_the_labelled_images_and_drop_the_unsure():
    teacher, grey = teacher_of(), np.full((2, 16, 16, 3), 128, "float32")
    pool = np.concatenate([grey, IMAGES])
    both = with_pseudo_labels(colours(3), pool, teacher, threshold=0.5, batch_size=3, verbose=False)
    assert (len(both), both.class_names) == (9, NAMES)
    np.testing.assert_allclose(both.targets(range(9)), [*np.eye(3), *run(teacher, IMAGES)], atol=1e-3)
    np.testing.assert_array_equal(both.raw(4), IMAGES[1])
    hard = with_pseudo_labels(colours(3), pool, teacher, soft=False, threshold=0.5, verbose=False)
    np.testing.assert_array_equal(hard.targets([3, 4]), [[0, 1, 0], [0, 0, 1]])
    assert hard.fingerprint() != both.fingerprint()
    with pytest.raises(ValueError, match="split or count it first"):
        both.split(0.5)

    # The probe sees only the three true labels; the teacher's outnumber them in training.
    student = classifier()
    kv.training.fine_tune(student, hard, epochs=0, verbose=0)
    np.testing.assert_array_equal(run(student, IMAGES).argmax(1), LABELS)
    kv.training.fine_tune(student, hard, epochs=30, learning_rate=0.03, class_weights="balanced", verbose=0)
    np.testing.assert_array_equal(run(student, IMAGES).argmax(1), (LABELS + 1) % 3)
