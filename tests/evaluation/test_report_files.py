import csv
import dataclasses
import io
import json
import shlex
import shutil
from pathlib import Path

import grain
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.evaluation import Report, pages
from keras_vit.evaluation.thresholds import GOALS
from keras_vit.layers.novelty import Familiar
from keras_vit.models import novelty
from keras_vit_cli import model_flags
from keras_vit_cli.main import build_parser, execute
from tests.systems import WINDOWS, slashed
from tests.tiny import TINY_VIT, randomized

pytestmark = pytest.mark.one_backend

NAMES = ["=1+1", '<img src=x onerror="document.title=1">', "größe\x1b[2J, {{ 7*7 }}"]
SHOWN = [*NAMES[:2], "größe\\x1b[2J, {{ 7*7 }}"]
MARKUP = "&amp;" if WINDOWS else "<b>"  # Windows has no < in file names.
CONFIG = dataclasses.replace(TINY_VIT, classes=3, depth=1)


def pictures(count):
    coarse = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), np.uint8)
    return np.array([Image.fromarray(each).resize((32, 32)) for each in coarse])


def read(folder):
    def refuse(constant):
        raise ValueError(constant)

    with open(folder / "predictions.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    values = json.loads((folder / "report.json").read_text(), parse_constant=refuse)
    return values, rows, (folder / "report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Twenty pictures, of which the last is a copy of the first under another label."""
    folder, model = tmp_path_factory.mktemp("report"), randomized(CONFIG, class_names=NAMES)
    paths = [str(folder / f"{MARKUP}{index}.png") for index in range(20)]
    for path, pixels in zip(paths, pictures(19)[np.arange(20) % 19], strict=True):
        Image.fromarray(pixels).save(path)
    data = kv.data.from_arrays(paths, np.arange(20) % 3, class_names=NAMES).with_groups(["@a", "b"] * 10)
    result = kv.evaluation.report(model, data)
    result.save(folder, model, heat_maps=2, note="<i>Held out.", facts={"tried": [{"score": np.float32(1)}]})
    return folder, result, kv.predict(model, data)


def test_the_three_files_agree_with_the_model(saved):
    folder, result, scores = saved
    values, rows, _ = read(folder)
    assert values.items() >= result.with_duplicates().to_dict().items()
    assert (values["format"], values["tried"], values["groups"]) == (1, [{"score": 1}], 1)
    assert values["duplicates"] == [[rows[0]["image"], rows[19]["image"]]]
    assert [row["duplicate_set"] for row in rows] == ["1", *[""] * 18, "1"]
    cells = ["'=1+1", *SHOWN[1:]]
    assert [row["label"] for row in rows[:3]] == cells and rows[0]["group"] == "'@a"
    assert [row["prediction"] for row in rows] == [cells[each] for each in scores.argmax(1)]
    assert np.mean([int(row["correct"]) for row in rows]) == values["accuracy"] < 1
    found = [(float(row["confidence"]), float(row["label_probability"])) for row in rows]
    np.testing.assert_allclose(
        np.transpose(found), [scores.max(1), scores[range(20), np.arange(20) % 3]], 1e-4
    )
    ranks = [int(rows[each["index"]]["suspect_rank"]) for each in values["likely_wrong_labels"]]
    assert ranks == list(range(1, len(result.suspects) + 1))
    assert "\x1b" not in result.summary() and "and 1 more" in result.summary(2)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not on the PATH.")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=[*flags, "--disable-component-update"])


@pytest.fixture
def page(browser):
    with browser.new_page(offline=True) as opened:
        yield opened


def show(page, folder, scores, labels, names, images=None, model=None, **options):
    images = np.zeros((len(labels), 2, 2, 3), "uint8") if images is None else images
    data = kv.data.from_arrays(images, labels, class_names=names, multi_label=np.ndim(labels) > 1)
    result = Report.from_probabilities(scores, data, **{"duplicates": np.arange(len(labels))} | options)
    page.goto(result.save(folder, model, heat_maps=0).as_uri())
    return result


def cells(page, rows):
    return [row.locator("th, td").all_inner_texts() for row in page.locator(rows).all()]


def assert_prints_whole(page):
    """A4 paper is about 700 pixels wide within its margins."""
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 1000})
    cut = "x => x.getBoundingClientRect().right > 700 || (x.clientWidth && x.scrollWidth > x.clientWidth + 1)"
    assert not page.evaluate(f"[...document.querySelectorAll('th, td, small, bdi')].filter({cut}).length")


def test_the_page_in_a_browser(saved, page):
    (folder, result, _), events = saved, []
    for kind in ("request", "console", "pageerror"):
        page.on(kind, lambda event: events.append(getattr(event, "url", event)))
    page.goto(address := (folder / "report.html").as_uri())
    assert [each for each in events if not str(each).startswith("data:")] == [address]
    assert page.inner_text("#accuracy") == f"{result.accuracy:.1%}"
    assert page.locator("#classes tbody th").all_inner_texts() == SHOWN
    assert f"{MARKUP}19.png" in page.inner_text("#duplicates") and "<i>Held out." in page.inner_text("header")
    counts = [int(each or 0) for each in page.locator(".matrix td").all_inner_texts()]
    assert counts == result.confusion.ravel().tolist()
    assert page.get_by_alt_text("Its heat map").count() == 2 and page.locator("svg").count() == 2
    assert page.evaluate("[...document.images].every(image => image.naturalWidth >= 224)")
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    assert "blue frame" not in page.inner_text("body")
    bar, track = (page.locator(f"#classes .track{each}").first.bounding_box() for each in (" i", ""))
    assert bar["x"] == track["x"] and abs(bar["width"] / track["width"] - result.recall[0]) < 0.01
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_a_picture_enlarges_and_shows_its_whole_path_and_its_crop(page, tmp_path):
    (folder := tmp_path.joinpath(*["line_3_camera_2" * 10] * 5)).mkdir(parents=True)
    pixels = np.full((900, 1200, 3), 200, "uint8")
    pixels[450:454, 600:604] = 0
    Image.fromarray(pixels).save(path := str(folder / "part.png"))
    model = randomized(CONFIG, class_names=list("abc"), preprocessing=kv.Preprocessing(resize="crop"))
    show(page, tmp_path, [[0.9, 0.1, 0]], [1], list("abc"), [path], model)
    page.set_viewport_size({"width": 1216, "height": 1004})
    page.locator("#mistakes img").click()
    screen = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))[8:, 8:].astype(int)
    assert screen[451:453, 601:603].max() < 60 and screen[440, 590].min() > 190
    # The photo is scaled to 21 columns, and the model sees those from 2 to 17.
    assert abs(screen[300, [117, 1024]] - (0, 255, 255)).max() < 60
    assert "only what is inside a picture's light blue frame" in page.inner_text("#mistakes")
    page.mouse.click(300, 300)
    assert page.locator("#mistakes img").bounding_box()["width"] < 300
    assert_prints_whole(page)
    assert page.inner_text("#mistakes figure small") == path


def test_a_picture_keeps_to_its_bytes():
    noise = np.random.default_rng(0).integers(0, 256, (1280, 1280, 3), np.uint8)
    assert 100_000 < len(pages.as_jpeg(Image.fromarray(noise))) <= 200_000


def test_a_set_of_duplicates_shows_each_label(page, tmp_path):
    labels = [0, 0, 0, 0, 0, 1, 2, 3, 4, 1, 1, 2]
    show(page, tmp_path, np.eye(5)[labels], labels, list("abcde"), duplicates=[0] * 9 + [1, 1, 2])
    assert "a (5); b (1); c (1); d (1); e (1)" in page.inner_text("#duplicates")
    assert page.locator("#duplicates figcaption span").all_inner_texts() == list("abcdbb")
    assert [row["label_conflict"] for row in read(tmp_path)[1]] == ["1"] * 9 + ["0", "0", ""]


@pytest.mark.parametrize(
    ("right", "verdict"),
    [
        ((60, 96), "about as sure as it should be"),
        ((78, 78), "too sure of some images, and better than it claimed on others"),
        ((50, 80), "surer than it should be"),
        ((80, 100), "better than it claimed."),
    ],
)
def test_the_verdict_on_calibration_follows_its_error(page, tmp_path, right, verdict):
    labels = np.concatenate([np.arange(100) >= each for each in right]).astype(int)
    show(page, tmp_path, np.repeat([[0.6, 0.4], [0.96, 0.04]], 100, axis=0), labels, ["a", "b"])
    assert verdict in page.inner_text("#calibration")


def test_one_mistake_or_hit_is_not_rounded_away(page, tmp_path):
    labels = (np.arange(2500) > 0).astype(int)
    for guess, shown, never in ((1, ">99.9%", "100.0%"), (0, "<0.1%", " 0.0%")):
        result = show(page, tmp_path, np.eye(2)[[guess] * 2500], labels, ["a", "b"])
        assert page.inner_text("#accuracy") == shown and never not in f" {page.inner_text('header')}"
        assert f"accuracy {shown}" in result.summary() and never not in result.summary().splitlines()[-1]
    assert cells(page, "#classes tbody tr")[0][3:] == ["100%", "<1%", "<1%"]


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_class_without_images_is_no_failure(page, tmp_path, multi_label):
    labels = np.eye(4, dtype=int)[[0, 0, 1]] if multi_label else [0, 0, 1]
    result = show(page, tmp_path, np.eye(4)[[0, 2, 1]], labels, list("abcd"))
    values = read(tmp_path)[0]
    assert [[each[key] for key in ("precision", "recall", "f1")] for each in values["classes"][2:]] == [
        [None] * 3
    ] * 2
    assert values["balanced_accuracy"] == 0.75 and len(result.summary().splitlines()) == 5
    assert cells(page, "#classes tbody tr")[2:] == [["c", "0", "", "no images, so not scored"]]
    assert cells(page, "#errors tbody tr")[2][:4] == ["c", "0", "0", "1"]
    assert (
        "in 2 classes" in page.inner_text("header") and ("83.3%" in page.inner_text("header")) == multi_label
    )


@pytest.mark.parametrize("name", ["不良品{}", "inspection/station_7/surface_defect_{}_on_the_left_edge"])
def test_the_matrix_can_be_read_and_printed(page, tmp_path, name):
    names, rng = [name.format(index) for index in range(25)], np.random.default_rng(0)
    show(page, tmp_path, rng.dirichlet([0.1] * 25, 200), np.arange(200) % 25, names)
    rows, columns = (page.locator(f".matrix {part} th").all_inner_texts() for part in ("tbody", "thead"))
    assert len(set(rows)) == len(rows) == 20 and {row.split(" ")[0] for row in rows} <= set(names)
    assert all(row == x or row.endswith(f" ({x})") for row, x in zip(rows, columns[1:-1], strict=True))
    # Vertical writing keeps Japanese upright, unless it is also rotated.
    turned = "x => ['rotate', 'transform'].some(key => getComputedStyle(x)[key] != 'none')"
    assert not page.evaluate(f"[...document.querySelectorAll('.matrix *')].some({turned})")
    assert_prints_whole(page)


@pytest.mark.parametrize(
    ("classes", "activation", "multi_label"),
    [(3, None, False), (3, "sigmoid", True), (3, "sigmoid", False), (1, "sigmoid", False)],
)
def test_the_pages_commands_give_the_pages_figures(
    page, tmp_path, monkeypatch, capsys, classes, activation, multi_label
):
    monkeypatch.chdir(tmp_path)
    names, rng, images = list("abc"[: max(classes, 2)]), np.random.default_rng(0), pictures(60)
    model = randomized(
        dataclasses.replace(CONFIG, classes=classes),
        class_names=names[-classes:],
        classifier_activation=activation,
    )
    points = kv.predict(novelty.points_model(model), images)
    centre = points.mean(0, keepdims=True)
    novelty.set_familiar(model, Familiar(centre, 1))
    limit = np.sort([each.distance for each in kv.classify(model, images)])[53:55].mean()
    novelty.set_familiar(model, Familiar(centre, float(limit)))
    model.save("my model.keras")
    monkeypatch.setattr(kv, "load_pretrained", lambda *_, **__: model)  # So that it compiles once.

    # The model's own answers are the labels, but many of its less confident ones are changed.
    results = kv.classify(
        model, images, top=None if multi_label else 1, threshold=0.4 if multi_label or classes == 1 else None
    )
    answers = [set(x.labels) if multi_label else {x.top[0][1] if x.top else "a"} for x in results]
    changed = rng.random(60) < 0.9 - np.argsort(np.argsort([x.confidence for x in results])) / 40
    labels = [
        x if not wrong else x ^ {"b"} if multi_label else {names[names.index(*x) - 1]}
        for x, wrong in zip(answers, changed, strict=True)
    ]
    Path("my photos").mkdir()
    truth = {f"my photos/{index:02}.png": each for index, each in enumerate(labels)}
    for path, pixels in zip(truth, images, strict=True):
        Image.fromarray(pixels).save(path)
    data = kv.data.from_arrays(
        list(truth),
        [[int(x in each) for x in names] if multi_label else names.index(*each) for each in labels],
        class_names=names,
    )
    monkeypatch.setattr(kv.data, "open_test_set", lambda *_, **__: data)

    def run(command):
        assert execute(build_parser().parse_args(shlex.split(command)[1:])) == 0
        return capsys.readouterr().out

    def answers_of(command):
        rows, found = list(csv.DictReader(run(f"{command} --csv").splitlines())), {}
        for row in (row for row in rows if not row["error"]):
            found.setdefault(row["image"], set()).update({row["prediction"]} - {""})
        return found, [row["error"] for row in rows]

    def errors(found, name):
        pairs = [(name in truth[path], name in each) for path, each in found.items()]
        return [str(pairs.count(each)) for each in ((True, False), (False, True))]

    evaluate = "keras-vit evaluate 'my photos' --model 'my model.keras' --threshold 0.4 --out out"
    run(evaluate)
    page.goto((tmp_path / "out/report.html").as_uri())
    assert (
        "6 of 60 images (10.0%)" in page.inner_text("#unknown") and page.locator("#unknown img").count() == 6
    )
    assert [row["unknown"] for row in read(tmp_path / "out")[1]] == [str(int(x.unknown)) for x in results]
    goals, by_class = (
        cells(page, "#coverage tbody tr:first-child"),
        cells(page, "#errors table:not([id]) tbody tr"),
    )
    for i, command in enumerate(page.locator("#coverage .command").all_inner_texts()):
        found, problems = answers_of(command)
        found = {path: each or ({"a"} if classes == 1 else each) for path, each in found.items()}
        wrong = sum(each != truth[path] for path, each in found.items())
        assert goals[i][2:4] == [f"{len(found)} of 60", str(wrong)] and 1 - wrong / len(found) >= GOALS[i]
        assert problems.count("unknown") == 6 and problems.count("unsure") == 54 - len(found) > 0
        assert all(row[4 + 2 * i : 6 + 2 * i] == errors(found, row[0]) for row in by_class)
    assert i == 2 and run(command).count("unsure") == 54 - len(found)
    assert sum(not (x["unsure"] or x["unknown"]) for x in json.loads(run(f"{command} --json"))) == len(found)
    assert f"{len(found)} right of {len(found)}," in run(f"{evaluate} --min_confidence {goals[2][1]}")

    name, *figures = cells(page, "#trade tbody tr")[0]
    for missed, alarms, threshold in np.reshape(figures, (3, 3))[::2]:
        flagged, _ = answers_of(page.inner_text("#errors .command").removesuffix("T") + threshold)
        assert errors(flagged, name) == [missed, alarms]
    if multi_label:
        run(f"{command} --out answers.csv")
        with pytest.warns(UserWarning, match="without a label"):
            assert len(kv.data.from_csv("answers.csv", multi_label=True)) == len(found)


def test_the_commands_flags_open_the_model_that_was_scored():
    model = randomized(CONFIG, class_names=["a", "b, c", "d"], classifier_activation="sigmoid")
    line = """--model=ViTB16 --weights=siglip --image_size=64x32 --resize=pad --merge_tokens=2 --sigmoid
        --template='an {}' --classes='a=apple,"b, c",d'"""
    scored = build_parser().parse_args(["evaluate", "x", *shlex.split(line)])
    typed = [shlex.split(line), model_flags.as_typed(scored, model)]
    expected, found = (vars(build_parser().parse_args(["classify", "x", *each])) for each in typed)
    assert {key: x for key, x in found.items() if x != expected[key]}.keys() <= {"parser"}


def test_the_page_stays_small_with_many_classes_mistakes_and_copies(tmp_path):
    labels, names = np.arange(1200) % 600, [f"{index}{'x' * 2000}" for index in range(600)]
    data = kv.data.from_arrays(pictures(300)[np.arange(1200) % 300], labels, class_names=names)
    result = Report.from_probabilities(np.eye(600)[labels * 7 % 600], data, duplicates=labels % 300)
    page = result.save(tmp_path).read_text("utf-8")
    assert len(page) < 2e6 and "20 that are confused most" in page and "30 weakest of 600" in page
    assert len(result.summary().splitlines()) == 14


def test_a_multi_label_report_lists_each_images_classes(tmp_path):
    model = randomized(CONFIG, class_names=["a", "-b", "c"], classifier_activation="sigmoid")
    targets = np.array([[1, 1, 0], [0, 0, 0], [0, 1, 0], [1, 1, 1]])
    data = kv.data.from_arrays(pictures(4), targets, class_names=["a", "-b", "c"])
    kv.evaluation.report(model, data).save(tmp_path, model, heat_maps=1)
    values, rows, page = read(tmp_path)
    assert [row["label"] for row in rows] == ["a|'-b", "", "'-b", "a|'-b|c"]
    assert values["multi_label"] and "False alarms" in page and "the map is for" in page


def test_a_pipeline_without_mistakes_gets_a_page_without_pictures(tmp_path):
    model, images = randomized(CONFIG, classes=1), pictures(2)
    labels = (kv.predict(model, images)[:, 0] > 0.5).astype(int)
    batches = grain.MapDataset.source(list(zip(images, labels, strict=True))).batch(2)
    kv.evaluation.report(model, batches).save(tmp_path, model)
    values, rows, page = read(tmp_path)
    assert (values["accuracy"], values["duplicates"], len(rows)) == (1, None, 2)
    assert (
        min(float(row["confidence"]) for row in rows) >= 0.5 and "no mistake" in page and "<img" not in page
    )


@pytest.mark.parametrize("facts", [{"loss": float("nan")}, {"accuracy": 1}, {"model": object()}])
def test_bad_facts_are_refused_and_the_earlier_report_stays(saved, facts):
    folder, result, _ = saved
    before = read(folder)
    with pytest.raises(ValueError, match="facts"):
        result.save(folder, facts=facts)
    assert read(folder) == before


def test_the_commands_write_a_report_and_csv(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = randomized(CONFIG, class_names=["=a", "b", "c"])
    model.save("tiny.keras")
    monkeypatch.setattr(kv, "load_pretrained", lambda *_: model)  # So that it compiles once.
    for index, pixels in enumerate(pictures(4)):
        (folder := tmp_path / "+photos" / ("=a", "b")[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")

    def run(line):
        return execute(build_parser().parse_args([*line.split(), "--model=tiny.keras"])), *capsys.readouterr()

    status, out, _ = run("evaluate +photos --out=out")
    values, rows, page = read(tmp_path / "out")
    assert status == 0 and "95% interval" in out and out.endswith("report.html\n") and "Its heat map" in page
    printed = json.loads(run("evaluate +photos --json")[1])
    assert Path(printed.pop("report")).is_file() and values.items() >= printed.items()
    assert "is not a folder that can be written" in run("evaluate +photos --out=tiny.keras/out")[2]

    (tmp_path / "+photos/b/9.png").write_text("damaged")
    printed = run("classify +photos --csv --on_error=skip")[1]
    assert run("classify +photos --out=a.csv")[0] == 1 and not list(tmp_path.glob("*.csv"))
    assert run("classify +photos --out=a.csv --on_error=skip")[:2] == (0, "")
    assert (tmp_path / "a.csv").read_text("utf-8-sig") == printed
    *listed, skipped = csv.DictReader(printed.splitlines())
    keys = ("image", "prediction")
    assert [[row[key] for key in keys] for row in listed] == [[row[key] for key in keys] for row in rows]
    assert slashed(listed[0]["image"]) == "./+photos/=a/0.png" and "Cannot read" in skipped["error"]
    assert float(listed[0]["confidence"]) == pytest.approx(float(rows[0]["confidence"]), abs=1e-4)
    assert "drop one of them" in run("classify +photos --csv --json")[2]
