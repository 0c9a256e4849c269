import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit_cli.main import build_parser, execute
from tests.tiny import TINY_VIT, pixels, randomized

pytestmark = pytest.mark.one_backend


@pytest.fixture(scope="module")
def model():
    return randomized(TINY_VIT, class_names=list("abcde"))


@pytest.fixture
def command(model, tmp_path, monkeypatch, capsys):
    """Runs a command line beside `tiny.keras` and `photos/{a,b}/`; returns status, output and errors."""
    monkeypatch.chdir(tmp_path)
    model.save("tiny.keras")
    for index, image in enumerate(pixels((20, 30), 4).astype("uint8")):
        (folder := tmp_path / "photos" / "ab"[index // 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    return lambda line: (execute(build_parser().parse_args(line.split())), *capsys.readouterr())


def test_classify_prints_what_the_function_returns(command, model):
    expected = kv.classify(model, "photos", top=2)
    status, out, _ = command("classify photos --model tiny.keras --top 2 --json")
    assert status == 0
    assert [(r["source"], [tuple(c.values()) for c in r["top"]]) for r in json.loads(out)] == [
        (r.source, r.top) for r in expected
    ]
    _, out, _ = command("classify photos/a/0.png --model tiny.keras")
    assert out.split()[:3] == ["photos/a/0.png", f"{expected[0].top[0][2]:.1%}", expected[0].top[0][1]]


def test_predict_prints_a_map(command):
    layers = keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(2, 3)
    (maps := keras.Sequential([keras.Input((4, 5, 3)), *layers])).save("maps.keras")
    [expected], line = kv.predict(maps, "photos/a/0.png"), "predict photos/a/0.png --model maps.keras"
    np.testing.assert_allclose(json.loads(command(f"{line} --json")[1])[0]["values"], expected, atol=1e-5)
    np.testing.assert_allclose(np.float32(command(line)[1].split()[1:]), expected.ravel(), atol=1e-4)


def test_embed_writes_features_beside_their_sources(command, model, tmp_path):
    expected = kv.embed(model, "photos")
    (tmp_path / "photos/a/broken.jpg").write_text("no")
    status, _, errors = command("embed photos --model tiny.keras --out f.npz --quiet")
    assert status == 1 and "broken.jpg" in errors and not list(tmp_path.glob("*.npz"))
    status, _, errors = command("embed photos --model tiny.keras --out f.npz --on_error skip --quiet")
    assert status == 0 and "warning: Skipped 1 of 5" in errors
    with np.load("f.npz") as file:
        np.testing.assert_allclose(file["features"], expected, atol=1e-5)
        assert [source[-5:] for source in file["sources"]] == [f"{i}.png" for i in range(4)]
    _, out, _ = command("embed photos/b --model tiny.keras --out g.npz --grid --quiet")
    assert out == "Wrote 2 grids of 4x4 vectors of 32 values to g.npz\n"
    with np.load("g.npz") as file:
        np.testing.assert_allclose(file["features"], kv.embed(model, "photos/b", grid=True), atol=1e-5)


def test_evaluate_scores_the_whole_folder(command, model):
    status, out, _ = command("evaluate photos --model tiny.keras --json")
    assert status == 0
    scores = kv.evaluation.report(model, kv.data.from_folder("photos")).to_dict()
    assert json.loads(out) == scores | {"report": str(Path("evaluation/report.html"))}


def test_evaluate_takes_data_of_one_class(command, tmp_path):
    (tmp_path / "photos/b").rename(tmp_path / "elsewhere")
    status, out, _ = command("evaluate photos --model tiny.keras --json")
    assert status == 0 and [c["support"] for c in json.loads(out)["classes"]] == [2, 0, 0, 0, 0]


def test_json_stays_valid_when_a_later_image_fails(command, tmp_path):
    (tmp_path / "photos/b/broken.jpg").write_text("no")
    status, out, _ = command("classify photos --model tiny.keras --batch_size 1 --json")
    assert status == 1 and len(json.loads(out)) == 4


def test_models_lists_variants_and_releases(command):
    assert "86.6M" in next(line for line in command("models")[1].splitlines() if line.startswith("ViTB16"))
    assert "google/vit-base-patch16-224-in21k" in command("models ViTB16")[1]
    assert json.loads(command("models ViTL16 --json")[1])[0]["parameters"] == 304_326_632


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("classify cat.jpg", "no file or folder cat.jpg"),
        ("classify photos --model ViTB17", "use one of ViTTi16"),
        ("classify photos --model ViT-B/16 --weights jft", "never released"),
        ("classify photos --model gone.keras", "no file gone.keras"),
        ("classify photos --model tiny.keras --weights i21k", "drop --weights"),
        ("classify photos --model tiny.keras --image_size 18", "16x16 or 20x20"),
        ("embed photos --out f.csv", "such as features.npz"),
        ("evaluate nowhere/ --model tiny.keras", "nowhere"),
        ("models B16", 'variant="B16"'),
    ],
)
def test_an_error_is_one_line_and_a_status(command, line, message):
    status, out, errors = command(line + " --json --quiet")
    assert (status, out) == (1, "")
    assert errors.startswith("keras-vit: error: ") and errors.count("\n") == 1 and message in errors


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["classify", "a.jpg", "--tpo=3"], 2)])
def test_flags_are_parsed_before_keras_loads(arguments, status):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "keras_vit_cli", *arguments],
        capture_output=True,
        text=True,
    )
    assert done.returncode == status and "keras-vit" in done.stdout + done.stderr
    assert not {"keras", "numpy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
