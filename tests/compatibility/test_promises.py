"""What users wrote against a release, and what they stored with it, still works."""

import json
import re
import shutil
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.data.learned import seen_by
from tests.compatibility import stored, stored_classifiers, stored_suites, stored_workflows
from tests.tiny import run

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("format_*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def assert_whole(found, wanted):
    """A later release may add fields, and must keep every stored one."""
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            if key == "outputs":
                np.testing.assert_allclose(found[key], value, atol=2e-5)
            elif key != "format_version":
                assert_whole(found[key], value)
    else:
        assert found == wanted


@pytest.mark.oldest_keras
@pytest.mark.parametrize("name", ["vit", "hybrid", "bit", "deit"])
def test_stored_models_open_whole(folder, expected, name):
    assert_whole(stored.facts(kv.load_pretrained(folder / f"{name}.keras")), expected[name])


@pytest.mark.one_backend
def test_a_stored_npz_opens(folder, expected):
    model = kv.load_pretrained(folder / "vit.npz")
    np.testing.assert_allclose(run(model, stored.IMAGES[:2].astype("float32")), expected["npz"], atol=2e-5)


@pytest.mark.one_backend
def test_a_stored_export_opens(folder, expected):
    pytest.importorskip("onnxruntime")
    export = kv.load_exported(folder / "vit.onnx")
    np.testing.assert_allclose(
        export.predict_on_batch(stored.IMAGES[:2]), expected["vit"]["outputs"], atol=2e-5
    )
    assert export.description.class_names == stored.NAMES
    assert export.image_input == kv.data.InputSpec.of(keras.saving.load_model(folder / "vit.keras"))


@pytest.mark.backends("jax")
@pytest.mark.parametrize("name", ["stopped_run", "finished_run"])
def test_a_stored_run_continues(folder, expected, name):
    steps = []
    count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(batch))
    model = stored.train(folder / "vit.keras", folder / name, callbacks=[count])
    assert len(steps) == (2 if name == "stopped_run" else 0)
    for each in (model, kv.load_pretrained(folder / name)):
        np.testing.assert_allclose(stored.facts(each)["outputs"], expected["run"]["outputs"], atol=2e-5)


@pytest.mark.one_backend
def test_a_stored_study_keeps_its_results(folder):
    with stored.ledger(folder / "study") as results:
        assert results.result("seed_0", lambda _: pytest.fail("The run was repeated.")) == 0.5


@pytest.mark.one_backend
@pytest.mark.parametrize("name", [*stored_suites.MODELS, "table2"])
def test_a_stored_suite_knows_its_model_and_keeps_its_results(folder, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)  # No run can be repeated without data.
    if name == "table2":
        found, key = stored_suites.table2(folder).columns["pets"], "table2"
    else:
        found, key = stored_suites.vtab(folder, name).tasks["dtd"], f"vtab_{name}"
    (result,) = json.loads((folder / "suites" / key / "results.json").read_text())["results"].values()
    assert found.accuracies == (result["pets"] if name == "table2" else result,)


@pytest.fixture
def workflows(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return json.loads((folder / "workflows.json").read_text())


def counting(steps):
    return [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: steps.append(batch))]


@pytest.mark.one_backend
def test_the_models_of_stored_workflows_open(workflows):
    for name in ("auto", "auto_tuned", "students"):
        np.testing.assert_allclose(
            stored_workflows.outputs(kv.load_pretrained(name)), workflows[name], atol=2e-5
        )


@pytest.mark.backends("jax")
def test_a_stored_run_on_files_continues_and_is_then_known_by_content(workflows):
    steps = []
    model = stored_workflows.on_files(callbacks=counting(steps))
    np.testing.assert_allclose(stored_workflows.outputs(model), workflows["on_files"], atol=1e-4)
    assert len(steps) == 15 - 7 and Path("stopped_on_files/images.npz").exists()


@pytest.mark.backends("jax")
def test_stored_students_are_not_trained_again(workflows):
    steps = []
    stored_workflows.students(callbacks=counting(steps))
    last = kv.load_pretrained("students/round_1")
    np.testing.assert_allclose(stored_workflows.outputs(last), workflows["students"], atol=2e-5)
    assert not steps


@pytest.mark.backends("jax")
@pytest.mark.parametrize("name", ["auto", "auto_tuned"])
def test_a_stored_auto_folder_is_taken_up_and_keeps_its_model(workflows, name):
    before = Path(name, "model.keras").read_bytes()
    model = getattr(stored_workflows, name)()
    kept = Path(name, "earlier/1") if Path(name, "earlier").exists() else Path(name)
    earlier = kv.load_pretrained(kept)
    assert kv.metadata_of(model).config == kv.metadata_of(earlier).config
    if name == "auto_tuned":  # The other is calibrated afresh, now that shifted copies count as twins.
        np.testing.assert_allclose(stored_workflows.outputs(model), workflows[name], atol=0.01)
    assert (kept / "model.keras").read_bytes() == before


@pytest.mark.parametrize("name", stored_classifiers.CLASSIFIERS)
def test_the_classifiers_of_format_2_open_whole(name):
    expected = json.loads((HERE / "format_2/classifiers.json").read_text())[name]
    model = kv.load_pretrained(HERE / "format_2" / name)
    assert_whole(kv.metadata_of(model).to_dict(), expected["metadata"])
    np.testing.assert_allclose(stored_classifiers.outputs(model), expected["outputs"], rtol=1e-3, atol=1e-4)
    assert seen_by(model).covers(stored_classifiers.images(name)).all()
    if name != "regression":
        assert [each.unknown for each in kv.classify(model, stored_classifiers.SHOWN)] == [False, True]


@pytest.mark.one_backend
@pytest.mark.parametrize("name", stored_classifiers.CLASSIFIERS)
def test_their_exports_open(name):
    pytest.importorskip("onnxruntime")
    export, model = (
        kv.load_exported(HERE / f"format_2/{name}.onnx"),
        kv.load_pretrained(HERE / "format_2" / name),
    )
    np.testing.assert_allclose(
        *(kv.predict(x, stored_classifiers.SHOWN) for x in (export, model)), 1e-3, 1e-4
    )
    assert export.description.unknown == (name != "regression")
    assert export.description.class_names == kv.metadata_of(model).class_names


def raise_version(path, member=None):
    def newer(text):
        return re.sub(rb'("format|_version|"keras_vit)": \d', rb'\1": 9', text)

    if member is None:
        return path.write_bytes(newer(path.read_bytes()))
    with zipfile.ZipFile(path) as archive:
        members, comment = {name: archive.read(name) for name in archive.namelist()}, archive.comment
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = newer(comment)
        for name, content in members.items():
            archive.writestr(name, newer(content) if name == member else content)


@pytest.mark.backends("jax")
@pytest.mark.parametrize(
    ("file", "member"),
    [
        ("vit.keras", "config.json"),
        ("vit.npz", "its comment"),
        ("vit.onnx", None),
        ("stopped_run/settings.json", None),
        ("stopped_run/checkpoints/00000002.npz", "progress.json"),
        ("study/results.json", None),
    ],
)
def test_a_newer_format_is_refused(folder, file, member):
    if file.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    raise_version(folder / file, member)
    with pytest.raises(ValueError, match=r"(?i)upgrade keras_vit"):
        if file.startswith("study"):
            stored.ledger(folder / "study").__enter__()
        elif file.startswith("stopped_run"):
            stored.train(folder / "vit.keras", folder / "stopped_run")
        else:
            (kv.load_exported if file.endswith(".onnx") else kv.load_pretrained)(folder / file)
