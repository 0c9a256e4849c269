import dataclasses
import json
import os
import types

import keras
import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

import keras_vit as kv
from benchmarks.speed import promise
from keras_vit.export import quantizing, tuning
from keras_vit.export.agreement import Agreement
from keras_vit.runtimes import Exported, sessions
from keras_vit_cli.main import build_parser, execute
from tests.export.test_export import onnx  # noqa: F401
from tests.tiny import LATER, TINY_BIT, TINY_VIT, pixels, randomized, run

pytestmark = pytest.mark.usefixtures("onnx")
PHOTOS = pixels((4, 4), 56).repeat(4, axis=1).repeat(4, axis=2).astype("uint8")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A tiny model's times are noise, so a batch takes as long as its precision and its tokens suggest."""
    now, predict, build, cost = [0.0], Exported.predict_on_batch, tuning._Search.build, [1.0]

    def building(search, precision, merging):
        cost[0] = search.schedules.get(merging, 1) / (
            1 + 3 * ("int8" in precision) + ("bfloat16" in precision)
        )
        return build(search, precision, merging)

    def predicting(file, images):
        now[0] += cost[0]
        return predict(file, images)

    monkeypatch.setattr(tuning._Search, "build", building)
    monkeypatch.setattr(Exported, "predict_on_batch", predicting)
    monkeypatch.setattr(tuning, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))


def test_the_file_is_the_fastest_that_agrees_and_says_how_it_was_chosen(tmp_path, capsys):
    model = randomized(TINY_VIT, class_names=list("abcde"))
    photos = [*PHOTOS, *PHOTOS[:9]]
    done = kv.export_model(model, tmp_path / "a.onnx", tune=photos, agreement=0.7)
    found, file = done.tuning, kv.load_exported(done.path)
    assert found.chosen.precision == "int8" and any(found.chosen.merging)
    for each in found.candidates:
        assert each.images_per_second <= found.chosen.images_per_second or each.agreement.changed > 8
    assert done.agreement.photos == 42 and done.agreement.changed <= found.allowed == 8
    spec = file.image_input
    compared = tuning.usable_photos(kv.export.checking.read_photos("", photos, spec, 99), 0.7)[14:]
    answers = np.vstack([file.predict_on_batch(compared[i : i + 8]) for i in range(0, 42, 8)]).argmax(1)
    assert done.agreement.changed == (answers != run(model, compared).argmax(1)).sum()
    assert file.description.tuning == json.loads(json.dumps(done.to_dict()["tuning"]))
    assert file.description.class_names == tuple("abcde") and os.listdir(tmp_path) == ["a.onnx"]
    assert "chosen" in str(done) and "The predicted class changed for" in str(done)
    assert "images a second" in capsys.readouterr().err


@pytest.mark.one_backend
def test_the_command_calibrates_on_photos_that_it_does_not_compare(tmp_path, monkeypatch, capsys):
    pytest.importorskip("nncf")
    seen, calibrated = [], quantizing.calibrated
    monkeypatch.setattr(
        quantizing, "calibrated", lambda *args: seen.append(len(args[1])) or calibrated(*args)
    )
    monkeypatch.setattr(sessions, "int8_may_overflow", lambda: True)
    monkeypatch.chdir(tmp_path)
    os.mkdir("photos")
    for index, photo in enumerate(PHOTOS):
        Image.fromarray(photo).save(f"photos/{index}.png")
    (tmp_path / "photos/broken.png").write_bytes(b"")
    (model := randomized(TINY_VIT, classifier_activation="sigmoid")).save("tiny.keras")
    line = "export a.xml --model tiny.keras --tune photos --agreement 0.5 --images photos --json --quiet"
    assert execute(build_parser().parse_args(line.split())) == 0
    out, err = capsys.readouterr()
    done = json.loads(out)
    assert "Skipped 1" in err and "images a second" not in err
    assert seen == [14] and done["tuning"]["chosen"]["agreement"]["photos"] == 42
    assert "int8" in done["tuning"]["chosen"]["precision"]
    exact, found = (kv.predict(each, PHOTOS) > 0.5 for each in (model, kv.load_exported("a.xml")))
    assert done["agreement"] == {"answer": "labels", "photos": 56, "changed": (exact != found).any(1).sum()}


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("config", "name"), [(dataclasses.replace(TINY_BIT, image_size=16), "a.xml"), (LATER["dinov3"], "a.onnx")]
)
def test_features_of_models_that_cannot_merge_are_quantised(config, name, tmp_path):
    pytest.importorskip("nncf")
    model = randomized(config, include_top=False, pooling="avg")
    done = kv.export_model(model, tmp_path / name, tune=PHOTOS, agreement=0.4, progress=False)
    assert "int8" in done.tuning.chosen.precision and done.agreement.answer == "neighbour"
    assert not any(each.merging for each in done.tuning.candidates) and done.relative_error > 1e-3


@pytest.mark.one_backend
@pytest.mark.parametrize(("name", "vnni"), [("a.xml", False), ("a.xml", True), ("a.onnx", False)])
def test_without_vnni_openvino_points_to_onnx(name, vnni, tmp_path, monkeypatch, capsys):
    pytest.importorskip("nncf")
    monkeypatch.setattr(sessions, "int8_may_overflow", lambda: not vnni)
    monkeypatch.setattr(tuning._Search, "climb", lambda *_: None)
    kv.export_model(randomized(TINY_VIT), tmp_path / name, tune=PHOTOS, agreement=0.5)
    assert ("an .onnx file may be much faster" in capsys.readouterr().err) == (name == "a.xml" and not vnni)


@pytest.mark.one_backend
def test_if_nothing_qualifies_the_export_is_exact_and_scoring_stops_early(tmp_path):
    config = dataclasses.replace(TINY_VIT, classes=2000, multi_label=True)  # Any error flips some label.
    with pytest.raises(ValueError, match=r"only 56. To show that 99% .* at least 246"):
        kv.export_model(randomized(config), tmp_path / "a.onnx", tune=PHOTOS, agreement=0.99)
    done = kv.export_model(randomized(config), tmp_path / "a.onnx", tune=PHOTOS, agreement=0.92)
    exact, *others = done.tuning.candidates
    assert done.tuning.chosen == exact and done.relative_error < 1e-4
    assert others and {each.agreement.photos for each in others} == {8}
    assert "Nothing faster qualifies" in str(done)


@pytest.mark.one_backend
@pytest.mark.parametrize(("speed", "chosen"), [(1.05, "float32"), (1.2, "int8")])
def test_a_gain_within_the_clocks_noise_is_not_worth_rounding(speed, chosen):
    speeds = {("float32", ()): 1.0, ("int8", ()): speed}
    unchanged = dict.fromkeys(speeds, np.zeros(100, bool))
    assert promise.Replay(unchanged, speeds, {}, 0.9).best.precision == chosen


@pytest.mark.one_backend
@pytest.mark.parametrize("target", [0.01, 0.5, 0.9, 0.95, 0.997])
def test_the_allowed_changes_are_those_of_scipys_exact_interval(target):
    for photos in (3, 44, 45, 109, 234, 1008):
        allowed = tuning.allowed_changes(photos, target)
        tests = (binomtest(photos - x, photos, alternative="greater") for x in (max(allowed, 0), allowed + 1))
        passing, failing = (each.proportion_ci(0.9).low for each in tests)
        assert (passing >= target) == (allowed >= 0) and failing < target


@pytest.mark.one_backend
@pytest.mark.parametrize(("target", "photos"), [(0.95, 45), (0.95, 109), (0.95, 1008), (0.9, 234)])
def test_the_agreement_holds_on_new_photos_in_nine_draws_of_ten(target, photos, monkeypatch):
    """Margins are exponential. Each precision and each step of merging adds its own noise."""
    random, schedules = np.random.default_rng(0), {(step,): 1 - step / 11 for step in range(1, 9)}
    margins, rounding, *noise = random.exponential(size=20_000), *random.normal(size=(9, 20_000))
    merging = dict(zip([(), *schedules], np.cumsum([0 * margins, *noise], axis=0), strict=True))
    changed, speeds = {}, {}
    for step, error in merging.items():
        for precision, int8 in (("float32", 0), ("int8", 1)):
            changed[precision, step] = (1 - target) * (
                int8 * rounding + 0.6 * sum(step) ** 0.5 * error
            ) > margins
            speeds[precision, step] = (1 + int8) / schedules.get(step, 1)

    def holds():
        chosen = promise.choices(changed, speeds, schedules, target, photos, 300)
        assert np.mean([speeds[key] for key in chosen]) > 1.3
        return np.mean([changed[key].mean() <= 1 - target for key in chosen])

    assert holds() >= 0.9
    monkeypatch.setattr(tuning, "allowed_changes", lambda photos, target: (1 - target) * photos)
    assert holds() < 0.9


@pytest.mark.one_backend
@pytest.mark.parametrize("activation", ["softmax", None])
def test_the_photos_that_a_head_was_fitted_to_do_not_excuse_large_errors(activation, tmp_path):
    config = dataclasses.replace(TINY_VIT, width=32, classes=2)
    model, seen = randomized(config, classifier_activation=activation), PHOTOS[:24]
    features = kv.embed(model, seen)
    targets = 4 * np.eye(2)[np.arange(24) % 2]
    model.get_layer("head").set_weights([np.linalg.lstsq(features, targets)[0], np.zeros(2)])
    done = kv.export_model(model, tmp_path / "a.onnx", tune=seen, agreement=0.87, progress=False)
    whole = [each for each in done.tuning.candidates if each.agreement == Agreement("class", 18, 0)]
    assert not all(each.qualifies for each in whole)
    new = pixels((4, 4), 400)[56:].repeat(4, axis=1).repeat(4, axis=2)
    assert np.mean(kv.predict(kv.load_exported(done.path), new).argmax(1) == run(model, new).argmax(1)) > 0.87


@pytest.mark.one_backend
def test_photos_that_a_run_taught_the_model_are_not_tuned_on(tmp_path):
    model, photos = randomized(dataclasses.replace(TINY_VIT, classes=2)), pixels((16, 16), 12).astype("uint8")
    train = kv.data.from_arrays(photos[:8], np.arange(8) % 2)
    kv.training.train(model, train, None, "quick", steps=1, warmup_steps=0, batch_size=4, verbose=0)
    for count, message in ((8, "learned from all the photos"), (12, "only 4. ")):
        with pytest.raises(ValueError, match=message):
            kv.export_model(model, tmp_path / "a.onnx", tune=photos[:count])


@pytest.mark.one_backend
def test_a_head_of_one_output_is_sure_where_its_logit_is_far_from_zero():
    described = kv.models.ModelDescription("m", None, "logits", 1)
    sure, unsure = np.resize([-4.0, 4.0], (40, 1)), np.linspace(-4, 4, 40)[:, None]
    assert kv.export.checking.hidden_loss(described, sure, 0.75 * sure) == 0.25
    assert kv.export.checking.hidden_loss(described, unsure, 0.75 * unsure) == 0


@pytest.mark.backends("torch")
def test_a_model_with_nothing_to_try_says_so(tmp_path):
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(4, 3)])
    done = kv.export_model(model, tmp_path / "a.onnx", tune=PHOTOS, agreement=0.4, progress=False)
    assert "Convolutions are quantised only in an .xml" in str(done)


@pytest.mark.one_backend
def test_photos_from_0_to_1_are_refused():
    spec = kv.data.InputSpec((16, 16))
    with pytest.raises(ValueError, match="255"):
        kv.export.checking.read_photos("tune", PHOTOS / 255, spec, 99)


@pytest.mark.backends("torch")
def test_a_linear_head_of_your_own_is_a_classifier_only_if_its_classes_are_named(tmp_path):
    model = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Flatten(), keras.layers.Dense(2)])
    for names, answer in ((None, "values"), (["a", "b"], "class")):
        done = kv.export_model(model, tmp_path / "a.onnx", images=PHOTOS, class_names=names)
        assert done.agreement == kv.export.agreement.Agreement(answer, 56, 0)


@pytest.mark.one_backend
def test_weights_of_8_bits_give_right_answers_or_an_error_on_any_cpu(tmp_path, monkeypatch):
    pytest.importorskip("openvino")
    monkeypatch.setattr(kv.runtimes.exported, "int8_may_overflow", lambda: True)
    # Every product is as large as 8 bits allow, so that two of them overflow 16.
    dense = keras.layers.Dense(16, use_bias=False, kernel_initializer="ones")
    model, white = keras.Sequential([keras.Input((4, 4, 16)), dense]), np.full((2, 4, 4, 16), 255, "float32")
    described = kv.models.describe(model)
    description = dataclasses.replace(kv.runtimes.description.Description.of(described), needs_vnni=True)
    graph = kv.export.onnx_writer.convert(model, described.input, tmp_path, fold=True)
    kv.export.onnx_writer.save(graph, description, tmp_path / "a.xml")
    with pytest.raises(ValueError, match="tune the model again"):
        kv.load_exported(tmp_path / "a.xml")
    runtime, path = sessions.import_runtime("onnxruntime"), tmp_path / "a.onnx"
    rounded = quantizing.dynamic(graph, tmp_path).SerializeToString()
    np.testing.assert_allclose(
        runtime.InferenceSession(rounded).run(None, {"images": white})[0], 16 * 255, 0.01
    )
    # As an earlier release wrote it on a CPU with VNNI.
    kv.export.onnx_writer.save(graph, description, path)
    runtime.quantization.quantize_dynamic(path, path, per_channel=True)
    assert b"MatMulInteger" in rounded and b"MatMulInteger" in path.read_bytes()
    np.testing.assert_allclose(kv.load_exported(path).predict_on_batch(white), 16 * 255, 0.01)


@pytest.mark.one_backend
def test_usage_statistics_are_off_before_a_runtime_is_imported(monkeypatch):
    names = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT")
    monkeypatch.setattr(sessions, "os", types.SimpleNamespace(environ=(environment := {})))
    monkeypatch.setattr(sessions, "require", lambda *_: dict(environment))
    assert sessions.import_runtime("nncf") == dict.fromkeys(names, "1")
