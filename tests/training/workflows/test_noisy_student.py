"""Noisy Student: which images a student gets, and the rounds."""

import dataclasses
import json
import sys
import types

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.training import noisy_student, with_pseudo_labels
from keras_vit.training.objectives import pseudo_labels
from keras_vit.training.workflows import noisy_student as self_training
from tests.data.test_duplicates import photos
from tests.training import jobs
from tests.training.toys import NAMES, SHALLOW, changed, classifier, colour_images, colours, weights_of

# Nothing here depends on the backend, and torch compiles nothing.
pytestmark = pytest.mark.backends("torch")

POOL, POOL_LABELS = colour_images(12, seed=2)


def linear(_=0, trained=False, size=16):
    """It reads an image's mean colour."""
    layers = [keras.layers.Rescaling(1 / 255, -0.5), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((size, size, 3)), *layers, keras.layers.Dense(3, "softmax")])
    model.set_weights([10 * trained * np.eye(3)[::-1], np.zeros(3)])
    return model


@pytest.mark.parametrize("seed", range(5))
def test_each_class_gets_its_most_confident_images_equally_often(seed):
    scores = np.random.default_rng(seed).dirichlet([2, 1, 0.5], 200)
    sure = [[i for i in np.argsort(-scores[:, c]) if scores[i, c] >= 0.6] for c in range(3)]

    def rows(balance, per_class):
        return pseudo_labels.Selection(0.6, True, balance, per_class, 0).rows(scores, NAMES).tolist()

    assert rows(False, None) == sorted(np.concatenate(sure))
    assert rows(False, 20) == sorted(i for members in sure for i in members[:20])
    for given, count in ((20, 20), (None, -(-sum(map(len, sure)) // 3))):
        assert rows(True, given) == sorted(i for members in sure for i in (members * count)[:count])


def test_a_class_that_the_teacher_never_names_draws_a_warning():
    with pytest.warns(UserWarning, match="no unlabelled image of 'red'"):
        both = with_pseudo_labels(colours(3), POOL[POOL_LABELS < 2], linear(trained=True), balance=True)
    assert len(both) == 3 + 8


def test_labelled_images_are_repeated_up_to_their_share():
    train = colours(4)
    both = with_pseudo_labels(train, POOL, linear(trained=True), labelled_share=0.5, soft=False)
    np.testing.assert_array_equal(both.targets(range(24)).argmax(1), [*[*train.labels] * 3, *POOL_LABELS])
    np.testing.assert_array_equal([both.raw(9), both.raw(13)], [train.raw(1), POOL[1]])
    assert both.sample_weights([1, 2, 3]).tolist() == [1, 2, 3, 1] * 3 + [1] * 12
    assert both._parts()[0] is train


@pytest.mark.filterwarnings("ignore:Skipped")
def test_unreadable_images_are_named_or_skipped():
    teacher, pool = linear(trained=True), [*POOL[:3], b"no image"]
    with pytest.raises(kv.data.ImageError, match="3"):
        with_pseudo_labels(colours(3), pool, teacher)
    assert len(with_pseudo_labels(colours(3), pool, teacher, on_error="skip")) == 6


def test_rounds_that_were_stopped_end_as_unbroken_ones(tmp_path):
    def rounds(**options):
        # A batch has all of a student's images, since at this rate uneven classes would throw the bias off.
        options = dict(rounds=2, steps=3, batch_size=18, probe=False, learning_rate=3, threshold=0) | options
        return noisy_student(
            linear, colours(3), POOL, colours(6, seed=1), randaugment=None, verbose=0, **options
        )

    whole = rounds()
    assert whole.accuracies == [1, 1, 1] and whole.pseudo_labelled == [0, 12, 12]
    with pytest.raises(SystemExit):
        rounds(run_dir=tmp_path, callbacks=[jobs.after_batches(4, jobs.terminate)])
    assert [path.name for path in tmp_path.glob("round_1/checkpoints/*")] == ["00000001.npz"]
    with pytest.raises(ValueError, match="round_1 holds a run with other settings"):
        rounds(run_dir=tmp_path, soft=False)
    continued = rounds(run_dir=tmp_path)
    for model in (continued.model, keras.saving.load_model(tmp_path / "model.keras")):
        np.testing.assert_array_equal(jobs.weights(model), jobs.weights(whole.model))
    assert json.loads((tmp_path / "rounds.json").read_text()) == whole.to_dict()


@pytest.mark.filterwarnings("ignore:The teacher is sure of no")
def test_multi_label_efficientnets_continue_after_a_kill_between_labelling_and_training(
    tmp_path, monkeypatch
):
    model = classifier(jobs.BATCH_NORMED, classifier_activation="sigmoid")
    images, labels = colour_images(6, seed=1)
    train = kv.data.from_arrays(images, np.eye(3)[labels] + np.eye(3)[labels - 1], class_names=NAMES)
    teacher = classifier(
        dataclasses.replace(SHALLOW["vit"], image_size=8), False, classifier_activation="sigmoid"
    )
    options = dict(teacher=teacher, rounds=2, steps=2, batch_size=6, verbose=0)
    whole = noisy_student(model, train, POOL, **options)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(self_training, "engine", types.SimpleNamespace(train=lambda *_, **__: sys.exit()))
        noisy_student(model, train, POOL, run_dir=tmp_path, **options)
    continued = noisy_student(model, train, POOL, run_dir=tmp_path, **options)
    assert train.multi_label and all(whole.pseudo_labelled[1:])
    np.testing.assert_array_equal(jobs.weights(continued.model), jobs.weights(whole.model))


def test_validation_images_among_the_unlabelled_leave_the_score():
    images = photos(8)
    train, val = (kv.data.from_arrays(images[i : i + 3], [0, 1, 2], class_names=NAMES) for i in (0, 3))
    options = dict(teacher=linear(trained=True), rounds=1, steps=1, balance=False, verbose=0)
    report = noisy_student(linear, train, images[4:], val, **options).report
    assert (report.images, report.left_out) == (1, 2)


def test_each_student_is_a_fresh_noised_copy_and_teaches_the_next(monkeypatch):
    model, calls = classifier(), []
    before = weights_of(model)

    def train(student, images, val, recipe, **options):
        assert not changed(before, student)
        calls.append((images.targets([len(images) - 1]).argmax(), options))
        # This student calls everything the class of its round.
        student.get_layer("head").dense.bias.assign(9 * np.eye(3)[len(calls)])
        student.get_layer("head").dense.kernel.assign(
            np.full(student.get_layer("head").dense.kernel.shape, 1e-3)
        )

    monkeypatch.setattr(self_training, "engine", types.SimpleNamespace(train=train))
    noisy_student(model, colours(3), POOL, rounds=1, balance=False, drop_path_rate=0.3, verbose=0)
    noise = {"randaugment": kv.data.RandAugment(2, 9, "deit"), "dropout_rate": 0.1, "drop_path_rate": 0.3}
    assert not calls[0][1].keys() & noise.keys() and noise.items() <= calls[1][1].items()
    assert calls[1][0] == 1 and not changed(before, model)

    calls.clear()
    noisy_student(model, colours(3), POOL, teacher=linear(trained=True), rounds=2, balance=False, verbose=0)
    assert [label for label, _ in calls] == [POOL_LABELS[-1], 1]


@pytest.mark.parametrize(
    ("scores", "best"), [([0.5, 0.9, 0.7], 1), ([0.9, 0.5, 0.7], 0), ([0.7, 0.7, 0.7], 2)]
)
def test_the_best_round_is_saved(scores, best, tmp_path, monkeypatch):
    students = []

    def train(student, *_, **__):
        students.append(student)
        student.set_weights([each + len(students) for each in linear(trained=True).get_weights()])

    def report_on(*_):
        return types.SimpleNamespace(accuracy=scores[len(students) - 1])

    monkeypatch.setattr(self_training, "engine", types.SimpleNamespace(train=train))
    monkeypatch.setattr(self_training, "report_on", report_on)
    monkeypatch.setattr(self_training, "report_files", lambda *_: {})
    options = dict(rounds=2, threshold=0, balance=False, run_dir=tmp_path, verbose=0)
    result = noisy_student(lambda _: linear(), colours(3), POOL, colours(3, seed=1), **options)
    assert result.best_round == best and result.model is students[best]
    saved = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(jobs.weights(saved), jobs.weights(students[best]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(rounds=0), "at least 1"),
        (dict(model=linear()), "Pass a function that builds it"),
        (dict(threshold=1), "below 1"),
        (dict(per_class=0), "at least 1"),
        (dict(dropout_rate=2), "below 1"),
        (dict(recipe="mae"), "uses no labels"),
        (dict(unlabelled="nowhere"), "does not exist"),
        (dict(train=kv.data.unlabelled(POOL)), "labelled data sets"),
    ],
)
def test_bad_arguments_are_refused_before_the_teacher_is_trained(options, message, monkeypatch):
    monkeypatch.setattr(self_training, "engine", types.SimpleNamespace(train=pytest.fail))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        noisy_student(**dict(model=linear, train=colours(3), unlabelled=POOL) | options)


def test_another_model_in_the_folder_is_not_overwritten(tmp_path):
    (tmp_path / "model.keras").write_text("mine")
    with pytest.raises(ValueError, match="would be overwritten"):
        noisy_student(linear, colours(3), POOL, run_dir=tmp_path)


def test_images_that_a_function_s_model_has_learned_from_leave_the_score():
    val = colours(9, seed=31)
    kv.training.fine_tune(base := classifier(), val.subset(np.arange(6)), epochs=0, verbose=0)
    options = {"rounds": 1, "steps": 1, "last_blocks": 0, "unknown": False, "verbose": 0}
    rounds = noisy_student(lambda _: kv.with_config(base), colours(6), POOL, val, **options)
    assert (rounds.report.images, rounds.report.left_out) == (3, 6)
