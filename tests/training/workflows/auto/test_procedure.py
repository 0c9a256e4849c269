import dataclasses
import html
import json
import re
import shutil

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit._utils.text import shell_word
from keras_vit.data.learned import seen_by
from keras_vit.devices import precision
from keras_vit.evaluation.answers import wilson_interval
from keras_vit.inference import cached
from keras_vit.training.workflows.auto import backbone, tuning
from keras_vit.training.workflows.auto.images import Images
from keras_vit.training.workflows.auto.search import Search
from keras_vit.training.workflows.job import _Runner
from keras_vit.training.workflows.job_data import JobData
from keras_vit_cli.main import build_parser, execute
from tests.systems import slashed
from tests.tiny import TINY_EFFICIENTNET, TINY_VIT, randomized

NAMES = ("blue", "red")


def pictures(count, seed=0):
    """Noise with a tint for each class."""
    labels = np.arange(count) % 2
    noise = np.random.default_rng(seed).integers(0, 170, (count, 16, 16, 3))
    return (noise + 80 * np.eye(3)[2 - 2 * labels][:, None, None]).astype("uint8"), labels


def dataset(count=24, seed=0):
    return kv.data.from_arrays(*pictures(count, seed), class_names=NAMES)


def auto(model, train, val=None, **options):
    return kv.training.fine_tune(model, train, val, "auto", verbose=0, **options)


def report_in(tmp_path):
    return json.loads((tmp_path / "run/report.json").read_text())


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_VIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def vit():
    return randomized(dataclasses.replace(TINY_VIT, classes=2), class_names=NAMES)


@pytest.fixture
def photos(tmp_path):
    for index, (image, label) in enumerate(zip(*pictures(24), strict=True)):
        (tmp_path / "photos" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / NAMES[label] / f"{index}.png")
    return tmp_path / "photos"


@pytest.fixture
def forcing(monkeypatch):
    """Makes the search prefer the choices that pass a test."""
    compare = Search.compare

    def force(test):
        def preferring(self, among):
            return dict(sorted(compare(self, among).items(), key=lambda item: not test(item[0])))

        monkeypatch.setattr(Search, "compare", preferring)

    return force


@pytest.fixture
def computed(monkeypatch):
    """How many images each forward pass was given."""
    counts, real = [], cached.iter_outputs

    def counting(model, spec, images, *size, **how):
        counts.extend([len(images)] * bool(len(images)))
        return real(model, spec, images, *size, **how)

    monkeypatch.setattr(cached, "iter_outputs", counting)
    return counts


def test_the_saved_model_gives_the_scored_answers(vit, forcing, tmp_path):
    forcing(lambda choice: "pre_logits" not in choice.taps)
    val = dataset(10, seed=1)
    result = auto(vit, dataset(), val, run_dir=tmp_path / "run")
    saved = kv.load_pretrained(tmp_path / "run")
    assert kv.metadata_of(saved).class_names == NAMES and len(kv.models.blocks_of(saved)) == 1
    np.testing.assert_allclose(kv.predict(saved, val).max(1), result.report.answers.confidence, atol=1e-4)
    stored = json.loads((tmp_path / "run/report.json").read_text())
    assert (stored["accuracy"], stored["images"], stored["training_images"]) == (1, 10, 24)
    assert stored["taps"] == ["block_0/token", "block_0/avg", "block_0/max"]
    assert kv.probes.head.has_new_head(vit) is False and result.model is not vit


@pytest.mark.one_backend
def test_a_second_run_of_the_command_pays_only_for_new_images(vit, photos, computed, tmp_path, capsys):
    vit.save(tmp_path / "vit.keras")
    flags = f"finetune {photos} --run_dir {tmp_path}/run --recipe auto --model {tmp_path}/vit.keras".split()
    assert execute(build_parser().parse_args(flags)) == 0
    written = (tmp_path / "run/model.keras").stat().st_ino
    assert execute(build_parser().parse_args(flags)) == 0
    assert capsys.readouterr().out.count("on 24 images") == 2
    assert (tmp_path / "run/model.keras").stat().st_ino == written
    first = (tmp_path / "run/model.keras").read_bytes()
    Image.fromarray(pictures(1, seed=5)[0][0]).save(photos / "blue/new.png")
    (photos / "red").rename(photos / "crimson")
    shutil.move(photos / "blue/0.png", photos / "crimson/0.png")
    assert execute(build_parser().parse_args([*flags, "--json"])) == 0
    assert computed == [24, 1] and json.loads(capsys.readouterr().out)["images"] == 25
    stored = json.loads((tmp_path / "run/report.json").read_text())
    assert slashed(stored["likely_wrong_labels"][0]["image"]).endswith("crimson/0.png")
    assert kv.metadata_of(kv.load_pretrained(tmp_path / "run")).class_names == ("blue", "crimson")
    assert (tmp_path / "run/earlier/1/model.keras").read_bytes() == first


@pytest.mark.backends("torch")
def test_the_plain_call_can_be_made_again_with_the_model_that_it_fitted(vit, tmp_path):
    model = kv.with_head(vit, NAMES)
    first, second = (
        kv.training.fine_tune(model, dataset(), run_dir=tmp_path / "run", verbose=0) for _ in "12"
    )
    assert first.choice["recipe"] == "auto" and second.choice == first.choice
    assert not (tmp_path / "run/earlier").exists()


@pytest.mark.one_backend
def test_another_task_is_refused_and_renamed_classes_are_not(vit, computed, tmp_path):
    auto(vit, dataset(), run_dir=tmp_path / "run")
    other = kv.data.from_arrays(*pictures(24, seed=1), class_names=["bolt", "nut"])
    with pytest.raises(ValueError, match=r"other images and classes: 'blue', 'red'.*overwrite=True"):
        auto(vit, other, run_dir=tmp_path / "run")
    assert computed == [24]
    auto(vit, kv.data.from_arrays(*pictures(24), class_names=["cold", "warm"]), run_dir=tmp_path / "run")
    auto(vit, other, run_dir=tmp_path / "run", overwrite=True)
    models = (kv.load_pretrained(tmp_path / "run" / name) for name in ("earlier/1", "earlier/2", ""))
    assert [kv.metadata_of(each).class_names[0] for each in models] == ["blue", "cold", "bolt"]


@pytest.mark.one_backend
def test_copies_do_not_flatter_the_score(vit, computed):
    images = np.random.default_rng(0).integers(0, 256, (30, 16, 16, 3)).astype("uint8")
    result = auto(
        vit, kv.data.from_arrays(np.tile(images, (3, 1, 1, 1)), np.arange(90) % 2, class_names=NAMES)
    )
    assert result.report.accuracy < 0.75 and result.report.interval[0] < 0.5 and computed == [30]


@pytest.mark.one_backend
def test_validation_images_that_the_classifier_has_seen_are_not_scored(vit, tmp_path):
    train, (images, labels) = dataset().with_groups(list(range(24))), pictures(8, seed=1)
    images[0] = train.raw(0)
    val = kv.data.from_arrays(images, labels, class_names=NAMES, groups=[30, 5, *range(32, 38)])
    result = auto(vit, train, val, run_dir=tmp_path / "run").report
    assert re.search(
        "2 of 8 validation .*'image 0', 'image 1'. They are left out", report_in(tmp_path)["note"]
    )
    assert [result.dataset.source(i) for i in range(result.images)] == [val.source(i) for i in range(2, 8)]
    assert auto(vit, train, val.subset(slice(3)), run_dir=tmp_path / "run").report.images == 24
    assert re.search("2 of 3 validation .* from the training images instead", report_in(tmp_path)["note"])


@pytest.mark.one_backend
def test_the_files_carry_the_interval_of_the_cross_validation(vit, tmp_path):
    noise = kv.data.from_arrays(pictures(48)[0][::2], np.arange(24) % 2, class_names=NAMES)
    result = auto(vit, noise, run_dir=tmp_path / "run").report
    (low, high), independent = result.interval, wilson_interval(result.accuracy, 24)
    assert low < independent[0] and high > independent[1] and report_in(tmp_path)["interval"] == [low, high]
    shown = f"{low:.1%} to {high:.1%}"
    assert shown in result.summary() and shown in (page := (tmp_path / "run/report.html").read_text("utf-8"))
    assert shell_word(f"--model={tmp_path / 'run'}") + " --threshold T" in html.unescape(page)


@pytest.mark.one_backend
def test_a_fraction_of_the_command_divides_no_copies(photos):
    for path in list(photos.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem}_copy"))
    assert JobData(str(photos), None, 0, {}).for_auto()[1] is None
    parts = JobData(str(photos), 0.25, 0, {}).for_auto()
    train, val = ({part.image(i).tobytes() for i in range(len(part))} for part in parts)
    assert (len(train), len(val), train & val) == (18, 6, set())


@pytest.mark.one_backend
def test_copies_of_ten_bit_pictures_are_found(tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(12)]
    for index, path in enumerate(paths):
        Image.fromarray(pictures(6)[0][index % 6, ..., 1].astype("uint16") * 4).save(path)
    model = randomized(dataclasses.replace(TINY_VIT, classes=2, depth=1), pixel_max=1023)
    result = auto(model, kv.data.from_arrays(paths, np.arange(12) % 2))
    assert result.report.duplicates.tolist() == [*range(6)] * 2


@pytest.mark.one_backend
def test_a_giant_group_is_named_and_is_not_the_trials_third(vit, tmp_path):
    def images(others):
        data = dataset().with_groups([min(index, others) for index in range(24)])
        return Images.read(data, backbone.backbones_of([vit], data, False), tmp_path, 24, "raise", False)

    with pytest.raises(ValueError, match=r"23 of the 24 images cannot be scored, such as 'image 1'"):
        auto(vit, images(1).data)
    assert tuning.third_to_test(images(6), 0).sum() == 3
    result = auto(vit, images(6).data, run_dir=tmp_path / "run").report
    assert result.images == 6 and result.interval[0] < 6 / 24 and result.interval[1] > 18 / 24
    assert "18 of the 24 images" in report_in(tmp_path)["note"]


@pytest.mark.one_backend
def test_the_better_backbone_wins_and_may_be_convolutional(vit, forcing):
    kernel = vit.get_layer("patch_embedding").weights[0]
    kernel.assign(np.zeros(kernel.shape))
    forcing(lambda choice: len(choice.taps) > 1)
    images, labels = pictures(24)
    targets = np.c_[labels, 1 - labels, np.ones(24)].astype(int)
    data = kv.data.from_arrays(images, targets, class_names=[*NAMES, "all"])
    result = auto([vit, randomized(TINY_EFFICIENTNET)], data)
    assert result.choice["backbone_index"] == 1
    assert kv.metadata_of(result.model).config.frozen_statistics and result.report.multi_label
    assert result.report.accuracy > 0.9 and ((kv.predict(result.model, data) > 0.5) == targets).all()


@pytest.fixture
def second():
    config = dataclasses.replace(TINY_VIT, classes=0, width=16, patch_size=8)
    return randomized(config, 1, preprocessing=kv.Preprocessing(mean=(0.4,) * 3, interpolation="bicubic"))


@pytest.mark.backends("torch")
@pytest.mark.parametrize("own", [True, False])
def test_a_joined_classifier_answers_as_it_was_scored(vit, second, own, forcing, monkeypatch, tmp_path):
    forcing(lambda choice: choice.joined)
    sets, copy = backbone._sets, kv.with_head(vit, ["a"])  # No head is fitted in place.
    monkeypatch.setattr(backbone, "_sets", lambda x: [sets(x)[0 if own else -1]])
    images, labels = pictures(10, seed=1)
    images[:2] = 255 * (np.indices((16, 16, 3))[1] % 2)
    val = kv.data.from_arrays(images.repeat(2, 1)[:, 3:], labels, class_names=NAMES)
    result = auto([copy, second], dataset(), val, run_dir=tmp_path / "run")
    saved = kv.load_pretrained(tmp_path / "run")
    assert report_in(tmp_path)["joined"]["backbone_index"] == 1 and kv.metadata_of(saved).config.joined
    again = kv.evaluation.report(saved, val)
    np.testing.assert_allclose(again.answers.confidence, result.report.answers.confidence, atol=1e-4)
    np.testing.assert_allclose(again.distances, result.report.distances, rtol=0.02)
    assert (again.distances[:2] > 1).all()
    # Its pretrained parts have learned nothing, and may still be scored on these images.
    assert not seen_by(second).covers(dataset()).any() and seen_by(saved).covers(dataset()).all()


@pytest.mark.one_backend
def test_only_vits_of_the_same_images_are_joined(vit, second):
    others = (
        randomized(TINY_EFFICIENTNET),
        kv.with_resolution(second, 24),
        kv.with_config(second, resize="pad"),
    )
    found = backbone.backbones_of([vit, second, *others], dataset(), False)
    assert [each.pixels == found[0].pixels for each in found] == [True, True, False, False, False]
    assert [each.spec.preprocessing.interpolation for each in found[:3]] == ["bicubic", "bicubic", "bilinear"]


def test_a_cpu_with_bfloat16_computes_the_features_in_it(vit, monkeypatch, tmp_path):
    exact = kv.predict(auto(vit, dataset()).model, dataset())
    (tmp_path / "cpuinfo").write_text("flags : avx2 avx512_bf16")
    monkeypatch.setattr(precision, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(backbone, "_MACS_FOR_BFLOAT16", 0)
    model = auto(vit, dataset()).model
    assert kv.models.blocks_of(model)[0].compute_dtype == "float32"
    assert 0 < abs(kv.predict(model, dataset()) - exact).max() < 0.02
    asked = auto(vit, dataset(), precision="float32").model
    np.testing.assert_array_equal(kv.predict(asked, dataset()), exact)


@pytest.mark.one_backend
def test_the_plain_command_compares_two_backbones():
    def models(**fields):
        return [each.model for each in _Runner(kv.training.Job(run_dir="none", data="x", **fields)).models]

    assert models() == models(recipe="auto", options={"epochs": 1}) == ["ViTB16", "DINOv2S14"]
    assert models(weights="siglip") == models(options={"epochs": 1}) == models(model="ViTB16") == ["ViTB16"]
    assert [len(models(options={"image_size": size})) for size in (384, 448, (224, 256))] == [1, 2, 1]


@pytest.mark.one_backend
def test_any_keras_classifier_gets_its_head_in_place_even_from_few_images():
    layers = keras.Input((16, 16, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3)
    images, labels = pictures(9)
    labels[-1] = 2
    result = auto(model := keras.Sequential(layers), kv.data.from_arrays(images, labels))
    assert (
        result.model is model and result.report.support.tolist() == [4, 4, 0] and result.report.accuracy == 1
    )
    with pytest.raises(ValueError, match=r"9 of the 9 images.* left of its class.* give validation images"):
        auto(model, kv.data.from_arrays(images, labels, groups=labels))


@pytest.mark.one_backend
def test_an_unreadable_image_stops_the_run_or_is_skipped(vit, photos, computed):
    (photos / "red/z.png").write_bytes(b"no picture")
    with pytest.raises(kv.data.ImageError, match=r"z\.png"):
        auto(vit, kv.data.from_folder(photos), batch_size=5)
    with pytest.warns(UserWarning, match=r"Skipped 1 of 25 images .*z\.png") as caught:
        assert auto(vit, kv.data.from_folder(photos), on_error="skip").report.images == 24
    assert computed == [25, 5] and len(caught) == 1


@pytest.mark.one_backend
@pytest.mark.parametrize("better", [False, True])
def test_fine_tuning_is_kept_only_if_better_and_then_sees_every_image(vit, forcing, better, monkeypatch):
    forcing(lambda choice: choice.taps == ("pre_logits",))
    data, seen = dataset(), []
    probe = kv.predict(auto(vit, data).model, data)

    def fit(model, train, *_, **__):
        seen.append({train.source(i) for i in range(len(train))})
        kv.models.blocks_of(model)[0].weights[0].assign(kv.models.blocks_of(model)[0].weights[0] * 1.01)
        return kv.training.Result(model, [], 0)

    calls = iter([0, 1] if better else [1, 1])
    monkeypatch.setattr(tuning, "_right", lambda answers, _: np.full(len(answers), float(next(calls))))
    monkeypatch.setattr(tuning, "train", fit)
    result = auto(vit, data, epochs=1)
    assert result.choice["fine_tuning"]["kept"] is better
    assert [len(each) for each in seen] == ([16, 24] if better else [16])
    assert np.array_equal(kv.predict(vit, data), probe) is not better
    scored = {result.report.dataset.source(i) for i in range(result.report.images)}
    assert len(scored) == (8 if better else 24) and not (better and scored & seen[0])


@pytest.mark.one_backend
@pytest.mark.parametrize(("given", "rank"), [({}, 8), ({"learning_rate": 0.01}, None), ({"lora_rank": 0}, 0)])
def test_fine_tuning_is_by_lora_unless_it_is_described(vit, given, rank, monkeypatch):
    seen = {}
    monkeypatch.setattr(tuning, "train", lambda *_, **options: seen.update(options))
    auto(vit, dataset(), epochs=1, **given)
    assert seen.get("lora_rank") == rank and (seen.get("optimizer") == "adamw") == bool(rank)


@pytest.mark.backends("torch")
def test_a_joined_classifier_is_fine_tuned_in_both_backbones(vit, second, forcing, monkeypatch):
    forcing(lambda choice: choice.joined)
    monkeypatch.setattr(tuning, "_verdicts", lambda gains, _: (True, gains == gains))
    before, after = (auto([vit, second], dataset(), **x).model for x in ({}, {"epochs": 2}))
    for name in ("block_0", "joined_block_0"):
        old, new = (each.get_layer(name).attention.value.kernel for each in (before, after))
        assert 0 < float(keras.ops.max(keras.ops.abs(new - old))) < 0.1
    assert not kv.metadata_of(after).options.lora_rank


@pytest.mark.one_backend
def test_an_image_never_decides_which_model_answers_it():
    better, by_others = tuning._verdicts(np.array([1.0, 1, 0, -1]), np.array([4, 4, 7, 7]))
    assert better and by_others.tolist() == [False, False, True, True]


@pytest.mark.one_backend
def test_a_model_with_taps_fine_tunes_in_the_run_folder(vit, forcing, tmp_path, monkeypatch):
    forcing(lambda choice: len(choice.taps) > 1)
    (photo := tmp_path / "run/fine_tuning/1/cat.png").parent.mkdir(parents=True)
    photo.write_text("mine")

    def logs(**options):
        result = auto(vit, dataset(), run_dir=tmp_path / "run", **options)
        found = tmp_path.glob("run/fine_tuning/*/trial/log.csv")
        return result.choice.get("fine_tuning"), {path.parts[-3]: path.stat().st_mtime_ns for path in found}

    trial, first = logs(epochs=1, crop=False)
    assert trial == dict(kept=False, images=8, accuracy_before=1, accuracy_after=1) and list(first) == ["1"]
    assert logs()[1] == first == logs(epochs=1, crop=False)[1]
    assert list(logs(epochs=2, crop=False)[1]) == ["2"] and photo.exists()


@pytest.mark.one_backend
def test_mistakes_are_refused_before_any_image_is_read(vit, computed, tmp_path):
    (tmp_path / "model.keras").write_text("mine")
    for options, message in [
        (dict(run_dir=tmp_path), "would be overwritten"),
        (dict(learning_rate=0.1), "only if it is given epochs"),
        (dict(epochs=1, patience=1), "decides patience"),
        (dict(epoch=1), "epoch"),
        (dict(class_weights={"green": 2}), "green"),
        (dict(val=[1]), "labelled data set"),
    ]:
        with pytest.raises(ValueError, match=message):
            auto(vit, dataset(), **options)
    assert not computed and (tmp_path / "model.keras").read_text() == "mine"
