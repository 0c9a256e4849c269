"""The second output of a classifier that knows what its images look like."""

import dataclasses

import keras
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import keras_vit as kv
from keras_vit.export import onnx_writer
from keras_vit.export.agreement import count_changes
from keras_vit.layers.novelty import Familiar
from keras_vit.models import ModelDescription, novelty
from keras_vit.runtimes import sessions
from tests.export.test_export import assert_is_opset_18, onnx  # noqa: F401
from tests.export.test_tuning import clock  # noqa: F401
from tests.tiny import TINY_VIT, randomized, run
from tests.training.toys import NAMES, classifier, colour_images

OWN, LABELS = colour_images(64, strength=200)
FOREIGN = np.stack([np.full((16, 16, 3), colour, "uint8") for colour in (0, 255, (255, 0, 255))])
IMAGES = np.concatenate([OWN[:5], FOREIGN]).astype("float32")


def knowing(model, margin=1.5):
    """The model, and what its export's `unknown` should be for `IMAGES`."""
    view = novelty.points_model(model)
    points = run(view, OWN.astype("float32"))
    centres = np.float16([points[each == LABELS].mean(axis=0) for each in range(3)]).astype("float32")
    limit = margin * float(cdist(points, centres).min(axis=1).max())
    novelty.set_familiar(model, Familiar(centres, limit))
    distances = cdist(run(view, IMAGES), centres).min(axis=1) / limit
    assert (distances > 1).tolist() == [False] * 5 + [True] * 3
    return model, distances * (distances > 1)


@pytest.fixture(scope="module")
def known():
    return knowing(classifier(TINY_VIT, new_head=False))


def assert_tells(path, model, expected, rtol=1e-3):
    file = kv.load_exported(path)
    np.testing.assert_allclose([each.distance for each in kv.classify(file, IMAGES)], expected, rtol)
    assert [each.unknown for each in kv.classify(file, IMAGES)] == (expected > 1).tolist()
    np.testing.assert_allclose(kv.predict(file, IMAGES), run(model, IMAGES), atol=rtol)
    data = kv.data.from_arrays(IMAGES.astype("uint8"), np.arange(8) % 3, class_names=NAMES)
    assert kv.evaluation.report(file, data).unknown == 3 / 8


def test_onnx_from_this_backend_is_not_quantised_in_its_distance(known, onnx, tmp_path):  # noqa: F811
    model, expected = known
    done = kv.export_model(model, tmp_path / "a.onnx", images=IMAGES)
    assert done.agreement.changed == 0
    assert_tells(done.path, model, expected)
    assert_is_opset_18(onnx, done.path, ["output_0", "unknown"])
    graph = kv.export.quantizing.dynamic(onnx.load(done.path), tmp_path)
    products = [node for node in graph.graph.node if node.op_type == "MatMulInteger"]
    assert len(products) <= 2 * 6 + 2  # Those of the blocks, the patches and the head.
    session = sessions.import_runtime("onnxruntime").InferenceSession(graph.SerializeToString())
    (found,) = session.run(["unknown"], {"images": IMAGES})
    assert (found.dtype, found.shape) == ("float32", (8,))
    np.testing.assert_allclose(found, expected, 0.1)


@pytest.mark.backends("tensorflow")
@pytest.mark.usefixtures("onnx")
@pytest.mark.parametrize(
    ("name", "quantize"), [("a.xml", None), ("a", None), ("a.tflite", None), ("b.tflite", "int8")]
)
def test_the_other_formats_name_it_too(known, name, quantize, tmp_path):
    model, expected = known
    path = kv.export_model(model, tmp_path / name, quantize).path
    assert_tells(path, model, expected, 0.1 if quantize else 1e-3)
    if name == "a.xml":
        outputs = sessions.import_runtime("openvino").Core().read_model(path).outputs
        names = [each.get_any_name() for each in outputs]
    elif name == "a":
        loaded = pytest.importorskip("tensorflow").saved_model.load(path)
        names = sorted(loaded.signatures["serving_default"].structured_outputs)
    else:
        interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(path)
        names = sorted(interpreter.get_signature_runner().get_output_details())
        assert [len(each["shape"]) for each in interpreter.get_output_details()] == [2, 1]
    assert names == ["output_0", "unknown"]


@pytest.mark.backends("tensorflow")
@pytest.mark.usefixtures("onnx")
@pytest.mark.parametrize("kind", ["merged", "own"])
def test_it_survives_merging_and_a_head_of_your_own(known, kind, tmp_path):
    body = randomized(TINY_VIT, include_top=False, pooling="avg")
    own = keras.Sequential([keras.Input((16, 16, 3)), body, keras.layers.Dense(3, "softmax")])
    model, expected = knowing(own if kind == "own" else kv.with_token_merging(known[0], 1))
    path = kv.export_model(model, tmp_path / "a.onnx", class_names=NAMES).path
    assert_tells(path, model, expected, 0.05)


@pytest.mark.backends("tensorflow")
@pytest.mark.usefixtures("onnx", "clock")
@pytest.mark.parametrize("name", ["a.onnx", "a.xml"])
def test_it_survives_tuning(known, name, tmp_path):
    model, expected = known
    done = kv.export_model(model, tmp_path / name, tune=OWN, agreement=0.8, progress=False)
    assert "int8" in done.tuning.chosen.precision
    file = kv.load_exported(done.path)
    assert [each.unknown for each in kv.classify(file, IMAGES)] == (expected > 1).tolist()
    assert np.mean([each.unknown for each in kv.classify(file, colour_images(99, 1, 200)[0])]) <= 0.2


@pytest.mark.backends("tensorflow")
@pytest.mark.usefixtures("onnx", "clock")
@pytest.mark.parametrize("factor", [0.01, 100])
def test_a_file_with_the_right_classes_and_the_wrong_verdicts_is_not_kept(
    known, factor, tmp_path, monkeypatch
):
    def rounded(graph, *_):
        familiar, copy = novelty.familiar_of(known[0]), kv.with_config(known[0])
        novelty.set_familiar(copy, dataclasses.replace(familiar, limit=familiar.limit * factor))
        return onnx_writer.convert(copy, kv.data.InputSpec.of(copy), tmp_path)

    monkeypatch.setattr(kv.export.quantizing, "dynamic", rounded)
    with pytest.raises(ValueError, match="was not kept"):
        kv.export_model(known[0], tmp_path / "a.onnx", "int8", images=OWN)
    done = kv.export_model(known[0], tmp_path / "a.onnx", tune=OWN, agreement=0.8, progress=False)
    assert done.tuning.chosen.precision == "float32"


@pytest.mark.one_backend
def test_a_verdict_counts_as_an_answer_unless_the_image_is_at_the_very_limit():
    was, now = [0.5, 0.99999, 1.00001, 3, 0.9, 1.1, 2], [0, 1.00001, 0, 2, 1.1, 0, np.nan]
    rows = (np.column_stack([np.eye(2)[[0] * 7], each]) for each in (was, now))
    assert count_changes(ModelDescription("m", None, "softmax", 2), *rows).changed == 3
