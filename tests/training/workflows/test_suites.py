"""VTAB and Table 2, on TFDS's own builders filled with made-up examples."""

import json
import statistics

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.data import VTAB_TASKS
from keras_vit.training.workflows import table2, transfer, vtab
from keras_vit.training.workflows.results import Ledger
from keras_vit.training.workflows.sweeps import Runs
from keras_vit_cli.main import build_parser, execute
from tests import mock_tfds
from tests.tiny import TINY_BIT, TINY_EFFICIENTNET, TINY_VIT, randomized

# Dozens of runs, none of which depends on the backend; torch needs no compilation for each.
pytestmark = pytest.mark.backends("torch")
SHORT = dict(steps=2, warmup_steps=0, batch_size=4, image_size=16, verbose=0, workers=0)
SHORT_FLAGS = "--steps 1 --set warmup_steps=0 --batch_size 4 --image_size 16 --quiet"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_VIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def data_dir(tfds, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    splits = {}
    for task in VTAB_TASKS.values():
        splits.setdefault(task.source, {}).update({part[0]: 10 for part in task.parts})
    splits["cifar10"] = {"train": 50, "test": 4}
    splits["imagenet2012"] = {"train": 100, "validation": 4}
    for source, sizes in splits.items():
        mock_tfds.prepare(
            tfds, source, folder, sizes, lambda *_, s=source: {"label": 7} if "net" in s else {}
        )
    lists = [[7, 8], [], [9], [1, 7]]
    mock_tfds.prepare(
        tfds, "imagenet2012_real", folder, {"validation": 4}, lambda _, i: {"real_label": lists[i]}
    )
    return folder


def test_all_19_tasks_train_and_score(data_dir):
    heads, backbone = [], randomized(TINY_VIT)

    def make_model(class_names):
        heads.append(len(class_names))
        return kv.with_head(backbone, class_names)

    result = kv.training.vtab(make_model, runs=1, data_dir=data_dir, **SHORT)
    assert heads[1:] == [102, 100, 47, 102, 37, 397, 10, 2, 10, 45, 5, 8, 6, 6, 16, 16, 4, 18, 9]
    assert result.complete and list(result.groups) == ["natural", "specialized", "structured"]
    assert all(0 <= runs.mean <= 1 for runs in result.tasks.values())
    assert "mean, 19 of 19" in str(result)


def test_an_efficientnet_takes_part_in_table_2(data_dir):
    model = randomized(TINY_EFFICIENTNET)
    options = SHORT | dict(row="NoisyStudent", runs=1, learning_rate=0.01, data_dir=data_dir)
    columns = kv.training.table2(model, ["imagenet"], **options).to_dict()["columns"]
    assert columns["imagenet"]["published"] == 0.884 and len(columns) == 1


def test_the_score_is_the_mean_of_tasks_and_the_papers_figures_add_up():
    paper = vtab.VtabResult({name: Runs((x / 100, x / 100 + 0.02)) for name, x in vtab.PUBLISHED.items()})
    assert 100 * paper.overall.accuracies[0] == pytest.approx(table2.PUBLISHED["L/16-21k"][-1], abs=0.03)
    assert paper.overall.std == pytest.approx(0.02 / 2**0.5)
    assert paper.groups["specialized"].accuracies[0] == pytest.approx(
        statistics.fmean([0.825, 0.956, 0.852, 0.753])
    )


def test_vtab_continues_task_by_task(data_dir, tmp_path, monkeypatch):
    model, train, begun = randomized(TINY_BIT), vtab.train_new_model, []

    def dying(make_model, images, *arguments, **options):
        begun.append(len(images.class_names))
        if len(begun) == 3:
            raise KeyboardInterrupt
        return train(make_model, images, *arguments, **options)

    monkeypatch.setattr(vtab, "train_new_model", dying)
    options = dict(tasks=["camelyon", "dmlab"], runs=2, data_dir=data_dir, **SHORT)
    with pytest.raises(KeyboardInterrupt):
        kv.training.vtab(model, run_dir="run", **options)
    resumed = kv.training.vtab(model, run_dir="run", **options)
    assert begun == [2, 2, 6, 6, 6]
    assert resumed == kv.training.vtab(model, **options)
    assert (tmp_path / "run/dmlab/seed_1/log.csv").exists() and not list(tmp_path.glob("run/**/*.keras"))
    # What is finished needs its data no more.
    assert resumed == kv.training.vtab(model, run_dir="run", **options | {"data_dir": tmp_path})
    with pytest.raises(ValueError, match=r"recipe\.steps was 2 and is now 3"):
        kv.training.vtab(model, run_dir="run", **options | {"steps": 3})
    with pytest.raises(ValueError, match=r"model\.weights was"):
        kv.training.vtab(randomized(TINY_BIT, seed=1), run_dir="run", **options)


def test_a_missing_manual_download_is_reported_before_any_training(tfds, tmp_path):
    with pytest.raises(OSError, match=r"task resisc45 has no data.*manual download"):
        kv.training.vtab(randomized(TINY_VIT), ["svhn", "resisc45"], data_dir=tmp_path)
    with pytest.raises(ValueError, match='tasks="cifar" is not known'):
        kv.training.vtab(randomized(TINY_VIT), ["cifar"])


def test_the_cifar_100_task_learns_from_real_images(tfds, shared_data, tmp_path):
    arrays = dict(np.load(shared_data / "cifar100.npz"))

    def fields(split, index):
        return {"image": arrays[f"x_{split}"][index], "label": int(arrays[f"y_{split}"][index])}

    mock_tfds.prepare(tfds, "cifar100", tmp_path, {"train": 2000, "test": 500}, fields)
    train, test = kv.data.from_vtab("cifar100", data_dir=tmp_path)
    assert (len(train), len(test)) == (1000, 500)
    np.testing.assert_array_equal(train.image(800), arrays["x_train"][1800])
    settings = SHORT | dict(steps=100, batch_size=50, optimizer="adamw", learning_rate=0.01)
    keras.utils.set_random_seed(0)
    result = kv.training.vtab(
        kv.VisionTransformer(TINY_VIT), ["cifar100"], runs=1, data_dir=tmp_path, **settings
    )
    assert result.overall.mean > 0.025  # Guessing gives 0.01, with a deviation of 0.0045.


def test_the_commands(data_dir, capsys):
    def command(line):
        line += f" --model tiny.keras --data_dir {data_dir} {SHORT_FLAGS}"
        assert execute(build_parser().parse_args(line.split())) == 0
        return capsys.readouterr().out

    randomized(TINY_VIT).save("tiny.keras")
    result = json.loads(command("vtab --tasks dmlab,pets --runs 1 --run_dir vtab --json"))
    assert (list(result["groups"]), result["complete"]) == (["structured", "natural"], False)

    # Every mock ImageNet image is of class 7, which two of the three ReaL images allow.
    line = "table2 --columns real,imagenet,cifar10 --runs 2 --run_dir table --row B/16-21k"
    columns = json.loads(command(f"{line} --json"))["columns"]
    assert (columns["imagenet"]["mean"], columns["real"]["mean"]) == (1, pytest.approx(2 / 3))
    assert [column["published"] for column in columns.values()] == [0.8397, 0.8835, 0.9895]
    assert columns["cifar10"]["learning_rate"] in (0.001, 0.003, 0.01, 0.03)
    with open("table/cifar10/seed_1/settings.json") as file:
        settings = json.load(file)["settings"]
    assert settings["recipe"]["learning_rate"] == columns["cifar10"]["learning_rate"]
    assert settings["data"]["train"]["images"] == 50
    lines = command(line).splitlines()
    assert lines[1].split()[2:5] == ["100.00", "±", "0.00"] and lines[2].split()[2:] == [
        "83.97",
        "88.35",
        "98.95",
    ]


def test_table_2_holds_vtab(data_dir, monkeypatch):
    calls = []
    result = vtab.VtabResult({"dtd": Runs((0.5,)), "dmlab": Runs((0.25,))})
    monkeypatch.setattr(table2, "vtab", lambda _, **options: calls.append(options) or result)
    row = kv.training.table2(
        randomized(TINY_VIT), ["vtab"], runs=1, run_dir="run", data_dir=data_dir, steps=2
    )
    assert (row.columns["vtab"].mean, row.to_dict()["columns"]["vtab"]["published"]) == (0.375, 0.7272)
    assert calls[0]["run_dir"].endswith("run/vtab") and calls[0]["steps"] == 2


def test_a_ledger_refuses_a_folder_that_is_not_its_own(tmp_path):
    with Ledger.at(tmp_path, "a", {}) as ledger:
        assert ledger.result("key", lambda _: (1, 2)) == [1, 2]
        with pytest.raises((ValueError, OSError), match="run"), Ledger.at(tmp_path, "a", {}):
            pass
    with pytest.raises(ValueError, match='kind "a"'), Ledger.at(tmp_path, "b", {}):
        pass
    (tmp_path / "results.json").write_text("{")
    with pytest.raises(ValueError, match=r"results\.json is damaged"), Ledger.at(tmp_path, "a", {}):
        pass
    (tmp_path / "settings.json").write_text("mine")
    with pytest.raises(ValueError, match="would be overwritten"), Ledger.at(tmp_path, "a", {}):
        pass
    assert (tmp_path / "settings.json").read_text() == "mine"


def test_a_model_is_never_trained_twice():
    model, images = randomized(TINY_VIT), kv.data.from_arrays(np.zeros((5, 16, 16, 3), "uint8"), range(5))
    with pytest.raises(ValueError, match="must build a new one"):
        kv.training.repeat(lambda: model, images, images, "finetune_vtab", score_seen=True, **SHORT)


def test_a_trial_is_not_called_the_vtab_score():
    tasks = dict.fromkeys(VTAB_TASKS, Runs((0.5,)))
    tuned, cut = vtab.VtabResult(tasks, tuning=True), vtab.VtabResult(tasks, test_images=100)
    assert not tuned.complete and not cut.complete
    assert "validation accuracy" in str(tuned) and "at most 100 images" in str(cut)


def test_a_suite_checks_its_start_before_it_opens_any_data(tmp_path):
    plain = keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Flatten()])
    for suite in (kv.training.vtab, kv.training.table2):
        with pytest.raises(ValueError, match="a function from class names"):
            suite(plain)
    model = randomized(TINY_VIT)
    with pytest.raises(ValueError, match="test_images"):
        transfer.open_ledger("vtab", model, {}, "run", False, {}, test_images=0)
    with transfer.open_ledger("vtab", model, {}, "run", False, {}):
        model.get_layer("block_0").trainable = False
    with (
        pytest.raises(ValueError, match="frozen_weights"),
        transfer.open_ledger("vtab", model, {}, "run", False, {}),
    ):
        pass
