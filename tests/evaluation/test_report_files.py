import csv
import dataclasses
import json
import shutil
from pathlib import Path

import grain
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.evaluation import Report
from keras_vit_cli.main import build_parser, execute
from tests.tiny import TINY_VIT, randomized

pytestmark = pytest.mark.one_backend

NAMES = ["=1+1", '<img src=x onerror="document.title=1">', "größe\x1b[2J, {{ 7*7 }}"]
SHOWN = [*NAMES[:2], "größe\\x1b[2J, {{ 7*7 }}"]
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
    paths = [str(folder / f"<b>{index}.png") for index in range(20)]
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


def test_the_page_in_a_browser(saved):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not on the PATH.")
    folder, result, _ = saved
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium, args=[*flags, "--disable-component-update"]
        )
        page, events = browser.new_page(offline=True), []
        for kind in ("request", "console", "pageerror"):
            page.on(kind, lambda event: events.append(getattr(event, "url", event)))
        page.goto(address := (folder / "report.html").as_uri())
        assert [each for each in events if not str(each).startswith("data:")] == [address]
        assert page.inner_text("#accuracy") == f"{result.accuracy:.1%}"
        assert page.locator("#classes tbody th").all_inner_texts() == SHOWN
        assert "<b>19.png" in page.inner_text("#duplicates") and "<i>Held out." in page.inner_text("header")
        cells = [int(each or 0) for each in page.locator(".matrix td").all_inner_texts()]
        assert cells == result.confusion.ravel().tolist()
        assert page.get_by_alt_text("Its heat map").count() == 2 and page.locator("svg").count() == 2
        assert page.evaluate("[...document.images].every(image => image.naturalWidth >= 224)")
        assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
        bar, track = (page.locator(f"#classes .track{each}").first.bounding_box() for each in (" i", ""))
        assert bar["x"] == track["x"] and abs(bar["width"] / track["width"] - result.recall[0]) < 0.01
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        browser.close()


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
    assert listed[0]["image"] == "./+photos/=a/0.png" and "Cannot read" in skipped["error"]
    assert float(listed[0]["confidence"]) == pytest.approx(float(rows[0]["confidence"]), abs=1e-4)
    assert "drop one of them" in run("classify +photos --csv --json")[2]
