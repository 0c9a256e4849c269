"""No image is scored by a model that learned from it, or from its twin."""

import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.data import learned
from keras_vit.storage import lineage
from keras_vit.training import fine_tune
from tests.training.toys import NAMES, classifier

pytestmark = pytest.mark.one_backend


def photos(numbers, turned=False):
    def picture(number):
        small = np.random.default_rng(number).integers(0, 160, (8, 8, 3), "uint8")
        small[..., 2 - number % 3] += 90
        return np.rot90(np.array(Image.fromarray(small).resize((48, 48), Image.BICUBIC)), int(turned))

    return kv.data.from_arrays([*map(picture, numbers)], np.array(numbers) % 3, class_names=NAMES)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fine_tune(classifier(), photos(range(18)), steps=2, flip=False, run_dir=folder, verbose=0)
    return folder


def test_scoring_leaves_out_what_was_learned_and_its_twins(trained):
    model = kv.load_pretrained(trained)
    for turned in (False, True):
        report = kv.evaluation.report(model, photos(range(12, 27), turned))
        assert (report.images, report.left_out) == (9, 6) and "left out: 6" in report.summary()
    with pytest.raises(ValueError, match=r"None of the 6 images.*score_seen=True"):
        kv.evaluation.report(model, photos(range(6)))
    assert kv.evaluation.report(model, photos(range(6)), score_seen=True).images == 6


def test_a_copy_is_known_through_the_index_and_carries_nothing_itself(tmp_path):
    fine_tune(classifier(), photos(range(18)), run_dir=tmp_path / "run", verbose=0)
    learned._RUNS.clear()
    model = keras.saving.load_model(shutil.copy(tmp_path / "run/model.keras", tmp_path / "shipped.keras"))
    assert kv.evaluation.report(model, photos(range(12, 27))).left_out == 6
    shutil.rmtree(lineage.cache_folder())
    assert kv.evaluation.report(model, photos(range(12, 27))).left_out == 0


def test_an_export_is_known_too(trained, tmp_path):
    pytest.importorskip("onnxruntime")
    shutil.copytree(trained, run := tmp_path / "run")
    kv.export_model(kv.load_pretrained(run), run / "model.onnx")
    lineage._OPENED.clear()
    assert kv.evaluation.report(kv.load_exported(run / "model.onnx"), photos(range(12, 27))).left_out == 6


@pytest.mark.parametrize("heir", ["new head", "student", "pseudo-labels", "auto"])
def test_later_runs_inherit_the_images(trained, heir, tmp_path):
    first, train, val = kv.load_pretrained(trained), photos(range(30, 48)), photos(range(12, 27))
    model, options = classifier(seed=1), {"steps": 1, "flip": False}
    if heir == "student":
        options["teacher"] = first
    elif heir == "pseudo-labels":
        train = kv.training.with_pseudo_labels(train, photos(range(50, 56)), first, verbose=False)
    else:
        model = kv.with_head(kv.with_head(first, 7), NAMES)
        options = {"recipe": "auto"} if heir == "auto" else options
    assert fine_tune(model, train, val, run_dir=tmp_path, verbose=0, **options).report.left_out == 6
    for known in (learned._RUNS, lineage._OPENED):
        known.clear()
    report = kv.evaluation.report(kv.load_pretrained(tmp_path), photos(range(12, 36)))
    assert (report.images, report.left_out) == (12, 12)


def test_cross_validation_leaves_out_what_the_backbone_learned(trained):
    result = fine_tune(kv.load_pretrained(trained), photos(range(36)), recipe="auto", verbose=0)
    assert (result.report.images, result.report.left_out) == (18, 18)
    with pytest.raises(ValueError, match="None of the 18 images"):
        fine_tune(kv.load_pretrained(trained), photos(range(18)), recipe="auto", verbose=0)


def test_a_body_that_did_not_train_has_learned_nothing():
    first = fine_tune(classifier(), photos(range(18)), epochs=0, verbose=0).model
    assert kv.evaluation.report(first, photos(range(12, 27))).left_out == 6
    assert fine_tune(first, photos(range(18)), recipe="auto", verbose=0).report.left_out == 0


def test_validation_images_with_a_twin_in_training_leave_the_score(capsys):
    result = fine_tune(
        classifier(), photos(range(18)), photos(range(15, 24), turned=True), epochs=0, verbose=2
    )
    assert (result.report.images, result.report.left_out) == (6, 3)
    assert result.history["val_accuracy"] == [pytest.approx(result.report.accuracy)]
    assert "3 of the 9 validation images are left out" in capsys.readouterr().err
    with pytest.raises(ValueError, match="None of the 6 images"):
        fine_tune(classifier(), photos(range(18)), photos(range(6)), epochs=0, verbose=0)


def test_a_damaged_record_is_named(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    (tmp_path / "run/learned.npz").write_bytes(b"PK")
    with pytest.raises(ValueError, match=r"learned\.npz is damaged"):
        kv.evaluation.report(kv.load_pretrained(tmp_path / "run"), photos(range(30, 33)))
