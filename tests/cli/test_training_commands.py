import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.config import VARIANTS
from keras_vit.models.graph.lookup import named_weights
from keras_vit.models.shapes import weight_shapes
from keras_vit_cli.main import build_parser, execute
from tests.tiny import randomized
from tests.training.toys import NAMES, SHALLOW, classifier, colour_images

pytestmark = pytest.mark.one_backend


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line beside `tiny.keras` and `photos/{blue,green,red}/`; ViTTi16 is shrunk."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(VARIANTS, "ViTTi16", SHALLOW["vit"])
    randomized(SHALLOW["vit"]).save("tiny.keras")
    for index, (image, label) in enumerate(zip(*colour_images(30), strict=True)):
        (tmp_path / "photos" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{NAMES[label]}/{index}.png")
    return lambda line: (execute(build_parser().parse_args(line.split())), *capsys.readouterr())


def test_finetune_saves_a_classifier_and_refuses_to_mix_two_runs(command, tmp_path):
    line = "finetune photos --run_dir run --model tiny.keras --no_flip --set weight_decay=0.01"
    status, out, _ = command(f"{line} --json")
    result = json.loads(out)
    assert (status, result["train_images"], result["val_images"]) == (0, 24, 6)
    assert result["history"]["val_accuracy"] == [1]
    assert kv.classify(kv.load_pretrained(result["model"]), "photos/red/2.png")[0].top[0][1] == "red"
    recipe = json.loads((tmp_path / "run/settings.json").read_text())["settings"]["recipe"]
    assert (recipe["weight_decay"], recipe["augmentation"]["flip"], recipe["probe"]) == (0.01, False, True)

    assert "accuracy 100.0% (95% interval" in command(line)[1]
    status, _, errors = command(f"{line} --learning_rate 0.5")
    assert status == 1 and "learning_rate" in errors


def test_finetune_stops_early_and_prints_the_scores_of_the_epoch_that_it_kept(command):
    # The held-out classes are swapped, so training only makes their loss worse.
    shutil.copytree("photos", "swapped")
    for old, new in (("red", "spare"), ("blue", "red"), ("spare", "blue")):
        Path("swapped", old).rename(Path("swapped", new))
    line = "finetune photos --run_dir run --model tiny.keras --validation swapped --no_probe --epochs 9"
    line += " --score_seen --patience 2 --metric loss --vertical_flip --quarter_turns"
    out, result = command(line)[1], json.loads(command(f"{line} --json")[1])
    losses = result["history"]["val_loss"]
    assert result["kept_epoch"] == np.argmin(losses) == len(losses) - 3
    assert f"Loss on the held-out images: {min(losses):.4f}" in out
    assert f"Kept epoch {len(losses) - 2} of" in out
    stored = json.loads(Path("run/settings.json").read_text())["settings"]["recipe"]["augmentation"]
    assert stored["vertical_flip"] and stored["quarter_turns"]


def test_finetune_reads_several_labels_an_image_and_stops_at_the_probe(command, tmp_path):
    tags = {"blue": "cold", "green": "cold;plant", "red": "warm"}
    rows = [f"{path},{tags[path.parent.name]}" for path in sorted(tmp_path.glob("photos/*/*.png"))]
    (tmp_path / "tags.csv").write_text("\n".join(["path,labels", *rows]))
    line = "finetune tags.csv --run_dir run --model tiny.keras --epochs 0 --validation none --image_size 24"
    assert command(line)[:2] == (0, f"Saved run{os.sep}model.keras\n")
    model = kv.load_pretrained("run")
    assert model.input_shape == (None, 24, 24, 3)
    top = kv.classify(model, "photos/green/1.png", threshold=0.5)[0].top
    assert {name for _, name, _ in top} == {"cold", "plant"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe fast", "quick"),
        ("--set rate=1", "no setting 'rate'"),
        ("--set randaugment=2", "LAYERS,MAGNITUDE"),
        ("--recipe masked_patches", "pretrain"),
    ],
)
def test_a_bad_recipe_is_one_line(command, flags, message):
    status, out, errors = command(f"finetune photos --run_dir run --model tiny.keras {flags}")
    assert (status, out, errors.count("\n")) == (1, "", 1)
    assert message in errors


def test_pretrain_builds_the_recipes_architecture(command):
    classifier(SHALLOW["bit"], new_head=False).save("teacher.keras")
    line = "pretrain photos --model ViT-Ti/16 --steps 2 --batch_size 6 --set randaugment=1,5"
    assert command(f"{line} --run_dir run --recipe deit_distilled --teacher teacher.keras")[0] == 0
    recipe = json.loads(Path("run/settings.json").read_text())["settings"]["recipe"]
    assert recipe["augmentation"]["randaugment"]["magnitude"] == 5
    model = kv.load_pretrained("run")
    assert (kv.metadata_of(model).class_names, kv.metadata_of(model).config.drop_path_rate) == (NAMES, 0.1)
    assert np.any(model.get_layer("distillation_head").get_weights()[0])


def test_masked_pretraining_needs_no_class_folders_and_feeds_finetune(command):
    line = "pretrain photos/red --run_dir pre --model ViTTi16 --recipe masked_patches --validation 0.2"
    status, out, _ = command(f"{line} --steps 2 --batch_size 4 --set warmup_steps=0 --json")
    assert status == 0
    assert json.loads(out)["history"]["val_loss"][-1] < np.log(512)
    assert command("finetune photos --run_dir run --model pre --epochs 0")[0] == 0
    before, after = (kv.load_pretrained(run).get_layer("block_0").get_weights() for run in ("pre", "run"))
    for ours, theirs in zip(before, after, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_mae_pretraining_reports_its_loss_and_stores_the_encoder_alone(command):
    line = "pretrain photos/red --run_dir pre --model ViTTi16 --recipe mae --validation 0.2 --steps 2"
    status, out, _ = command(f"{line} --batch_size 4 --set decoder_width=32 --set decoder_depth=1")
    assert status == 0 and "Loss on the held-out images: " in out
    model = kv.load_pretrained("pre")
    assert set(named_weights(model)) == set(weight_shapes(kv.metadata_of(model).config))
    assert (model.get_layer("encoder_norm").gamma.numpy() != 1).any()


def test_masked_pretraining_reads_train_and_val_folders_without_classes(command, tmp_path):
    (tmp_path / "plain").mkdir()
    for colour, side in (("red", "train"), ("blue", "val")):
        (tmp_path / "photos" / colour).rename(tmp_path / "plain" / side)
    (tmp_path / "plain/val/0.png").unlink()
    line = "pretrain plain --run_dir pre --model ViTTi16 --recipe masked_patches --steps 0 --json"
    result = json.loads(command(line)[1])
    assert (result["train_images"], result["val_images"]) == (10, 9)


@pytest.mark.parametrize(
    "line",
    [
        *("finetune photos", "finetune photos --recipe auto", "pretrain photos", "vtab", "table2"),
        *(
            "noisy_student photos --unlabelled photos",
            "finetune photos --teacher gone --unlabelled photos/red",
        ),
    ],
)
def test_others_files_are_refused_before_any_work(command, line):
    Path("run").mkdir()
    before = {Path("run", name): name for name in ("model.keras", "results.json")}
    for path, text in before.items():
        path.write_text(text)
    status, _, errors = command(f"{line} --run_dir run --model missing.keras")
    assert status == 1 and "would be overwritten" in errors and "--overwrite" in errors
    assert {path: path.read_text() for path in Path("run").iterdir()} == before


def test_overwrite_starts_afresh_with_todays_defaults(command):
    line = "finetune photos --run_dir run --model tiny.keras --epochs 0"
    assert command(f"{line} --validation none --accumulate 2")[0] == 0
    assert "--overwrite" in command(f"{line} --seed 1")[2]
    status, out, errors = command(f"{line} --seed 1 --overwrite")
    assert status == 0 and "on 6 images" in out and "--accumulate=1" in errors


@pytest.mark.parametrize(("before", "held_out"), [("0.2", 6), ("none", 0)])
def test_a_run_keeps_the_share_that_an_earlier_default_held_out(command, before, held_out):
    line = "pretrain photos --run_dir run --model ViTTi16 --steps 1 --batch_size 4 --json"
    assert command(f"{line} --validation {before}")[0] == 0
    assert json.loads(command(line)[1])["val_images"] == held_out


def test_a_run_without_labels_that_began_by_reading_them_continues(command):
    data = kv.data.open_source("photos", validation=0.1)
    model = kv.load_pretrained("tiny.keras", include_top=False)
    kv.training.train(model, *data, "masked_patches", steps=0, run_dir="run", verbose=0)
    status, out, errors = command(
        "pretrain photos --run_dir run --model tiny.keras --recipe masked_patches --steps 0 --json"
    )
    assert status == 0, errors
    assert json.loads(out)["val_images"] == len(data[1])


def test_finetune_goes_on_from_the_head_of_a_run(command):
    assert command("finetune photos --run_dir run --model tiny.keras --epochs 0")[0] == 0
    assert command("finetune photos --run_dir more --model run --epochs 0 --seed 1")[0] == 0
    before, after = (kv.load_pretrained(run).get_layer("head").get_weights() for run in ("run", "more"))
    assert before[0].any() and all((a == b).all() for a, b in zip(before, after, strict=True))


def test_the_plain_command_is_auto_and_evaluate_refuses_its_training_images(command, tmp_path):
    status, out, _ = command("finetune photos --run_dir run --model tiny.keras")
    assert status == 0 and "95% interval" in out and "on 30 images" in out
    assert json.loads((tmp_path / "run/report.json").read_text())["recipe"] == "auto"
    status, _, errors = command("evaluate photos --model run")
    assert status == 1 and "--score_seen" in errors
    assert command("evaluate photos --model run --score_seen")[0] == 0
    assert json.loads((tmp_path / "run/evaluation/report.json").read_text())["images"] == 30


def test_classify_gives_the_labels_of_a_multi_label_model_that_scoring_counts(command):
    model = classifier(classifier_activation="sigmoid", new_head=False)
    model.get_layer("head").set_weights([np.full((32, 3), 1e-6), np.array([1.0, -1, 2])])
    model.save("two.keras")
    model.get_layer("head").set_weights([np.full((32, 3), 1e-6), np.full(3, -1.0)])
    model.save("none.keras")
    for name, labels in (("two", ["red", "blue"]), ("none", [""])):
        rows = command(f"classify photos/red/2.png --model {name}.keras --csv")[1].splitlines()[1:]
        assert [row[2] for row in csv.reader(rows)] == labels
    assert kv.classify(kv.load_pretrained("two.keras"), "photos/red/2.png")[0].labels == ["red", "blue"]
