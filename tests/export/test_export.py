import dataclasses
import json
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit import export
from keras_vit_cli.main import build_parser, execute
from tests.tiny import TINY_HYBRID, TINY_VIT, pixels, randomized, run

NAMES = ["=1+1", "größe", "<c>", "d", "e"]
RULE = kv.Preprocessing(keep_aspect=True, crop_fraction=0.8, interpolation="bicubic")
PHOTOS = list(pixels((50, 70), 3).astype("uint8"))
CONVERTER = {"jax": "jax2onnx", "tensorflow": "tf2onnx", "torch": "onnxscript"}[keras.backend.backend()]


@pytest.fixture(scope="module")
def model():
    """Every kind of layer in one model: convolutions, exact GELU, merging and a class-token block."""
    config = dataclasses.replace(
        TINY_HYBRID, gelu="exact", stem=dataclasses.replace(TINY_HYBRID.stem, units=(1,)), patch_size=2
    )
    return kv.with_token_merging(randomized(config, class_names=NAMES, preprocessing=RULE), 3)


@pytest.fixture
def onnx():
    pytest.importorskip("onnxruntime")
    pytest.importorskip(CONVERTER)
    return pytest.importorskip("onnx")


def assert_classifies_alike(path, model, atol=1e-4):
    file, batch = kv.load_exported(path), kv.prepare(model, PHOTOS)
    np.testing.assert_array_equal(kv.prepare(file, PHOTOS), batch)
    np.testing.assert_allclose(file.predict_on_batch(batch), run(model, batch), atol=atol)
    assert sorted(name for _, name, _ in kv.classify(file, PHOTOS[0])[0].top) == sorted(NAMES)


def assert_is_opset_18(onnx, path, outputs):
    onnx.checker.check_model(proto := onnx.load(path), full_check=True)
    assert {each.version for each in proto.opset_import if not each.domain} == {18} and proto.ir_version == 8
    assert {node.domain for node in proto.graph.node} == {""}
    assert [each.name for each in (*proto.graph.input, *proto.graph.output)] == ["images", *outputs]


def test_onnx_from_this_backend_and_its_int8(model, onnx, tmp_path, monkeypatch):
    done = kv.export_model(model, tmp_path / "a.onnx")
    assert done.relative_error < 1e-4 and [path.name for path in tmp_path.iterdir()] == ["a.onnx"]
    assert_classifies_alike(done.path, model)
    assert not re.search(rb"site-packages|keras_vit/\w+/\w+\.py", (tmp_path / "a.onnx").read_bytes())
    assert_is_opset_18(onnx, done.path, ["output_0"])
    assert "block_1/softmax" in [node.name for node in onnx.load(done.path).graph.node]
    monkeypatch.setattr(onnx.shape_inference, "infer_shapes_path", None)  # On Windows it fails on accents.
    onnx.save(export.quantizing.dynamic(onnx.load(done.path), tmp_path), done.path)
    # Six dense layers in each of two blocks, at least; the patch embedding and the head may follow.
    assert [node.op_type for node in onnx.load(done.path).graph.node].count("MatMulInteger") >= 12
    assert_classifies_alike(done.path, model, atol=0.1)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize(("name", "runtime"), [("a.tflite", "ai_edge_litert"), ("a.xml", "openvino")])
def test_litert_and_openvino(model, onnx, tmp_path, name, runtime):
    pytest.importorskip(runtime)
    assert_classifies_alike(kv.export_model(model, tmp_path / name).path, model)
    file, maps = kv.load_exported(tmp_path / name), Path("/proc/self/maps")  # Windows could not move it.
    assert file and not (maps.exists() and str(tmp_path) in maps.read_text())
    assert runtime == "openvino" or b"Flex" not in (tmp_path / name).read_bytes()


@pytest.mark.backends("tensorflow")
def test_int8_litert_is_smaller(tmp_path):
    pytest.importorskip("ai_edge_litert")
    model = randomized(dataclasses.replace(TINY_VIT, width=128, mlp_width=256, depth=1))
    done = kv.export_model(model, tmp_path / "a.tflite", "int8")
    assert done.bytes < 2 * model.count_params() and 0 < done.relative_error < 0.1


@pytest.mark.backends("torch")
def test_a_saved_model_from_another_backend_replaces_only_its_like(model, tmp_path):
    pytest.importorskip("tensorflow")
    (tmp_path / "mine.txt").touch()
    with pytest.raises(FileExistsError, match="in the way"):
        kv.export_model(model, tmp_path, format="saved_model")
    assert_classifies_alike(kv.export_model(model, served := tmp_path / "served").path, model)
    (served / "variables" / "variables.index").write_text("mine")
    with pytest.raises(FileExistsError, match=r"variables\.index is in the way"):
        kv.export_model(model, served)


@pytest.mark.backends("tensorflow")
def test_the_commands_and_a_program_that_has_only_the_file(onnx, tmp_path, monkeypatch, capsys):
    import onnxruntime

    def command(line):
        assert execute(build_parser().parse_args(f"{line} --json --quiet".split())) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    model = kv.with_lora(
        randomized(TINY_VIT, class_names=NAMES, classifier_activation=None, dtype="mixed_bfloat16"), 2
    )
    model.save("tiny.keras")
    Image.fromarray(PHOTOS[0]).save("photo.png")
    assert (
        command("export a.onnx --model tiny.keras --quantize int8 --merge_tokens 2")["relative_error"] < 0.1
    )
    best = command("classify photo.png --model a.onnx")[0]["top"][0]

    session = onnxruntime.InferenceSession("a.onnx")
    stored = json.loads(session.get_modelmeta().custom_metadata_map["keras_vit"])
    assert (stored["format_version"], stored["output"], stored["quantize"]) == (2, "logits", "int8")
    image = Image.open("photo.png").resize(stored["input"]["size"][::-1], Image.Resampling.BILINEAR)
    (logits,) = session.run(None, {"images": np.float32(image)[None]})[0]
    assert stored["class_names"][logits.argmax()] == best["name"]
    assert best["score"] == pytest.approx(np.exp(logits.max()) / np.exp(logits).sum(), abs=1e-5)

    graph = onnx.load("a.onnx")
    for text, message in ((json.dumps(stored | {"format_version": 3}), "upgrade"), ("{}", "damaged")):
        next(entry for entry in graph.metadata_props if entry.key == "keras_vit").value = text
        onnx.save(graph, "b.onnx")
        with pytest.raises(ValueError, match=message):
            kv.load_exported("b.onnx")


@pytest.mark.one_backend
@pytest.mark.parametrize("wrong", [lambda y: y[:, ::-1], lambda y: y * np.nan, lambda y: y[:1]])
def test_a_wrong_export_replaces_nothing(wrong, tmp_path, monkeypatch):
    model, written = randomized(dataclasses.replace(TINY_VIT, depth=1)), {}

    def write(_, description, path):
        written["text"] = description.to_json()
        path.write_text("new")

    def predict(batch):
        return [wrong(keras.ops.convert_to_numpy(model(batch)))]

    monkeypatch.setattr(export.onnx_writer, "write", write)
    monkeypatch.setitem(kv.runtimes.sessions.RUNTIMES, "onnx", lambda _: (predict, written["text"]))
    (tmp_path / "a.onnx").write_text("old")
    with pytest.raises(ValueError, match="was not kept"):
        kv.export_model(model, tmp_path / "a.onnx", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.one_backend
def test_what_cannot_be_exported_is_refused_at_once(model, tmp_path):
    cases = {
        "end it in": dict(path=tmp_path / "a.pt"),
        "does not fit": dict(path=tmp_path / "a.onnx", format="litert"),
        "no quantiser": dict(path=tmp_path / "a.xml", quantize="int8"),
        'quantize="int4"': dict(path=tmp_path / "a.onnx", quantize="int4"),
        "images is empty": dict(path=tmp_path / "a.onnx", images=[]),
        "tune is empty": dict(path=tmp_path / "a.onnx", tune=[]),
        "too few different photos to tune on, only 3": dict(path=tmp_path / "a.onnx", tune=PHOTOS * 9),
        "Tuning is for": dict(path=tmp_path / "a.tflite", tune=PHOTOS),
        "quantisation itself": dict(path=tmp_path / "a.onnx", tune=PHOTOS, quantize="int8"),
        "agreement=95 must be a share": dict(path=tmp_path / "a.onnx", tune=PHOTOS, agreement=95),
        "No photos can show": dict(path=tmp_path / "a.onnx", tune=PHOTOS, agreement=1),
        "pass tune too": dict(path=tmp_path / "a.onnx", agreement=0.9),
    }
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            kv.export_model(model, **arguments)
    with pytest.raises(ValueError, match="never trained"):
        kv.export_model(kv.with_head(model, ["a", "b"]), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())
    for name, mine in {"a.onnx": "a.onnx", "a.tflite": "a.tflite", "a.xml": "a.bin", "a": "a/notes"}.items():
        (tmp_path / mine).parent.mkdir(exist_ok=True)
        (tmp_path / mine).write_text("mine")
        with pytest.raises(FileExistsError, match="overwrite=True"):
            kv.export_model(model, tmp_path / name)


def test_a_users_own_block_is_what_the_file_computes(onnx, tmp_path):
    class Halved(kv.layers.TransformerBlock):
        def call(self, x, training=False):
            return super().call(x, training=training) - x / 2

    config = dataclasses.replace(TINY_VIT, depth=1)
    model = randomized(config, class_names=NAMES, block=Halved)
    stock = randomized(config, class_names=NAMES)
    stock.set_weights(model.get_weights())
    assert np.abs(kv.predict(model, PHOTOS) - kv.predict(stock, PHOTOS)).max() > 0.01
    done = kv.export_model(kv.with_config(model, dtype="mixed_bfloat16"), tmp_path / "a.onnx")
    assert_classifies_alike(done.path, model)
    assert_is_opset_18(onnx, done.path, ["output_0"])
    with pytest.raises(ValueError, match="Tuning cannot honour your own Halved"):
        kv.export_model(model, tmp_path / "b.onnx", tune=PHOTOS)


def test_a_model_that_gives_maps(onnx, tmp_path):
    images = keras.Input((16, 16, 3))
    backbone = kv.with_features(randomized(dataclasses.replace(TINY_VIT, depth=1)), [0])
    logits = keras.layers.Conv2D(2, 1)(keras.tree.flatten(backbone(images))[0])
    model = keras.Model(images, keras.layers.UpSampling2D(4, interpolation="bilinear")(logits))
    done = kv.export_model(model, tmp_path / "a.onnx", images=PHOTOS)
    assert (done.agreement.answer, done.agreement.changed) == ("maps", 0)
    assert_is_opset_18(onnx, done.path, ["output_0"])
    file = kv.load_exported(done.path)
    assert kv.models.describe(file).output == "maps"
    np.testing.assert_allclose(kv.predict(file, PHOTOS), run(model, kv.prepare(model, PHOTOS)), atol=1e-4)


@pytest.mark.one_backend
def test_a_regression_on_12_bit_pictures_is_exported_as_that(onnx, tmp_path):
    config = dataclasses.replace(TINY_VIT, depth=1, classes=1, regression=True)
    model, picture = randomized(config, pixel_max=4095), tmp_path / "scan.png"
    grey = pixels((16, 16), 1)[0, ..., 0].astype("uint16")
    Image.fromarray(np.round(grey * (4095 / 255)).astype("uint16")).save(picture)
    file = kv.load_exported(kv.export_model(model, tmp_path / "a.onnx").path)
    assert (file.description.output, kv.models.describe(file).classes) == ("values", 1)
    expected = run(model, np.float32(grey)[None, ..., None].repeat(3, axis=-1))
    for each in (model, file):
        np.testing.assert_allclose(kv.predict(each, picture), expected, atol=1e-3)
    with pytest.raises(ValueError, match="regression head"):
        kv.classify(file, picture)


@pytest.mark.one_backend
def test_a_column_of_large_values_hides_no_error_in_another():
    model = randomized(dataclasses.replace(TINY_VIT, depth=1, classes=2, regression=True))
    exact = np.tile([1e6, 1e-4], (4, 1))
    assert export.checking.relative_error(model, exact, exact * [1, 2]) == pytest.approx(0.5**0.5)
