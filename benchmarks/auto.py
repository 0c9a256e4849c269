"""The recipe `auto` on small real tasks: accuracy, the honesty of its score, wrong labels, time and scale.

    python -m benchmarks.auto accuracy labels unknown --data=FOLDER [--models=ViTB16,DINOv2S14,ViTB16:siglip]
    python -m benchmarks.auto time scale --data=FOLDER
    python -m benchmarks.auto houses --data="Houses Dataset" --models=DINOv2S14

FOLDER holds cifar10.npz, and tasks/NAME with train/ and test/. Test images are only ever scored, all of them.
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import keras_vit as kv
from keras_vit.checkpoints.sources.catalog import default_tag
from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.training.workflows.auto.backbone import Backbone
from keras_vit.training.workflows.auto.images import Images

TASKS = ("clothing", "cifar10", "solar", "blood", "tiles")


def task(folder: Path, name: str) -> tuple[kv.data.Dataset, ...]:
    if name != "cifar10":
        return tuple(kv.data.from_folder(folder / "tasks" / name / split) for split in ("train", "test"))
    arrays = np.load(folder / "cifar10.npz")
    return tuple(
        kv.data.from_arrays(arrays[f"x_{split}"][:count], arrays[f"y_{split}"][:count])
        for split, count in (("train", 100), ("test", 200))
    )


def backbones(args: argparse.Namespace, classes: Sequence[str]) -> list[Any]:
    names = (name.partition(":") for name in args.models.split(","))
    return [
        getattr(kv, name)(weights=tag or default_tag(name, "i21k"), classes=classes) for name, _, tag in names
    ]


def auto(
    args: argparse.Namespace, models: Any, train: kv.data.Dataset, val: Any = None, **options: Any
) -> Any:
    options = {"cache_dir": args.cache_dir, "verbose": 0} | options
    return kv.training.fine_tune(models, train, val, "auto", **options)


def score(report: kv.evaluation.Report) -> str:
    return f"{100 * report.accuracy:.1f} ({100 * report.interval[0]:.1f} to {100 * report.interval[1]:.1f})"


def accuracy(args: argparse.Namespace) -> None:
    found = {}
    for name in args.tasks:
        train, test = task(args.data, name)
        models, readings = backbones(args, train.class_names), {name: train}
        if name == "tiles":
            readings["tiles, by tile"] = kv.data.from_csv(
                args.data / "tasks/tiles/train.csv", label_columns=["label"], group_column="tile"
            )
        for title, data in readings.items():
            reported, tested = (
                auto(args, models, data).report,
                auto(args, models, data, test, score_seen=True),
            )
            found[title], choice = tested.report.accuracy, tested.choice
            blocks = " ".join(dict.fromkeys(tap.partition("/")[0] for tap in choice["taps"]))
            print(
                f"{title}: reported {score(reported)}, test {score(tested.report)}; "
                f"{choice['backbone']}, {blocks}, penalty {choice['penalty']}",
                flush=True,
            )
    print(f"Mean test accuracy: {100 * np.mean([found[name] for name in args.tasks]):.1f}")


def labels(args: argparse.Namespace) -> None:
    for name in ("clothing", "cifar10"):
        train, shares = task(args.data, name)[0], []
        models, classes = backbones(args, train.class_names), len(train.class_names)
        for seed in range(5):
            random, given = np.random.default_rng(seed), train.labels
            swapped = random.choice(len(train), len(train) // 10, replace=False)
            given[swapped] = (given[swapped] + random.integers(1, classes, len(swapped))) % classes
            images = [train.raw(index) for index in range(len(train))]
            report = auto(
                args, models, kv.data.from_arrays(images, given, class_names=train.class_names)
            ).report
            shares.append(float(np.isin(swapped, report.suspects[: 2 * len(swapped)]).mean()))
        print(f"{name}: {np.mean(shares):.0%} of the swapped labels among twice as many suspects, {shares}")


def unknown(args: argparse.Namespace) -> None:
    """The shares that are called unknown: of the task's test images, of foreign ones, and of a new class."""
    random = np.random.default_rng(0)
    noise = [
        random.integers(0, 256, (side, side, bands), "uint8")
        for side in (32, 64, 128, 224)
        for bands in (1, 3)
    ]
    noise += [
        random.normal(level, 15, (224, 224, 1)).clip(0, 255).astype("uint8") for level in range(20, 256, 30)
    ]
    colours: list[Any] = [*range(0, 256, 32), 255, (255, 0, 0), (0, 160, 0), (0, 0, 255)]
    foreign = {
        "ImageNet": sorted(map(str, (args.data / "imagenet").glob("*.JPEG")))[::2],
        "noise": [np.broadcast_to(each, (*each.shape[:2], 3)) for each in noise],
        "blank": [np.full((224, 224, 3), colour, "uint8") for colour in colours],
    }

    def share(models: Any, train: kv.data.Dataset, images: Any) -> str:
        # As validation images they come from the cache. Their labels do not matter.
        val = kv.data.from_arrays(images, np.zeros(len(images), int), class_names=train.class_names)
        return f"{auto(args, models, train, val, score_seen=True).report.unknown:.1%}"

    for name in args.tasks:
        train, test = task(args.data, name)
        models, own = backbones(args, train.class_names), list(map(test.raw, range(len(test))))
        found = {title: share(models, train, images) for title, images in ({"own": own} | foreign).items()}
        if len(train.class_names) > 2:
            rest = train.subset(train.labels != 0)
            rest = kv.data.from_arrays(list(map(rest.raw, range(len(rest)))), rest.labels - 1)
            new = [own[index] for index in np.flatnonzero(test.labels == 0)]
            found[f"held-out class {train.class_names[0]}"] = share(
                backbones(args, rest.class_names), rest, new
            )
        print(name, found, flush=True)


def houses(args: argparse.Namespace) -> None:
    """Prices from the front and the kitchen of each house, with a quarter of the houses held out."""
    from sklearn import linear_model, model_selection, pipeline, preprocessing

    prices = np.loadtxt(args.data / "HousesInfo.txt")[:, -1]
    owners = np.arange(len(prices)).repeat(2)
    paths = [args.data / f"{i + 1}_{room}.jpg" for i in range(len(prices)) for room in ("frontal", "kitchen")]
    data = kv.data.from_arrays(paths, prices[owners], regression=True, class_names=["price"], groups=owners)
    train, test = data.split(0.25)
    models = [kv.with_head(each, data.class_names, regression=True) for each in backbones(args, ["price"])]
    print(f"Reported:\n{auto(args, models, train).report}", flush=True)
    tested = auto(args, models, train, test)
    print(f"Test, {tested.choice}:\n{tested.report}", flush=True)

    backbone, test = Backbone(models[0], train), tested.report.dataset
    read = (Images.read(each, [backbone], args.cache_dir, 32, "raise", False) for each in (train, test))
    x, x_test = (each.features[0][:, backbone.columns[OWN_FEATURES]] for each in read)
    folds = list(model_selection.GroupKFold(10).split(x, groups=train.groups))
    ridge = linear_model.RidgeCV(np.logspace(0, 5, 11), cv=folds, scoring="neg_mean_squared_error")
    found = pipeline.make_pipeline(preprocessing.StandardScaler(), ridge).fit(x, train.values).predict(x_test)
    mean = np.full(len(test), np.mean(np.asarray(train.values)))
    for title, answers in {"scikit-learn's ridge on the final features": found, "The mean": mean}.items():
        report = kv.evaluation.RegressionReport(test, answers.reshape(-1, 1), tested.report.duplicates)
        print(f"{title}:\n{report}")


def seconds(
    function: Callable[..., Any],
    *arguments: Any,
    clock: Callable[[], float] = time.perf_counter,
    **options: Any,
) -> float:
    start = clock()
    function(*arguments, **options)
    return clock() - start


def timing(args: argparse.Namespace) -> None:
    train = task(args.data, args.tasks[-1])[0]
    model = backbones(args, train.class_names)[0]
    print(f"{len(train)} images, one pass: {seconds(kv.predict, model, train):.1f} s", flush=True)
    given = train.labels
    given[0] = given[-1]
    changed = kv.data.from_arrays(
        list(map(train.raw, range(len(train)))), given, class_names=train.class_names
    )
    with tempfile.TemporaryDirectory() as folder:
        where: dict[str, Any] = {"run_dir": f"{folder}/run", "cache_dir": f"{folder}/cache"}
        for title, data in (("First run", train), ("The same again", train), ("With another label", changed)):
            print(f"{title}: {seconds(auto, args, model, data, **where):.1f} s", flush=True)


def scale(args: argparse.Namespace) -> None:
    arrays = np.load(args.data / "cifar10.npz")
    # Turned, the 20,000 images are new to the cache and no near-duplicates.
    images = np.concatenate([np.rot90(arrays["x_train"], turns, (1, 2)) for turns in range(3)])
    classes = np.tile(arrays["y_train"], 3)
    config = kv.ViTConfig(
        image_size=(32, 32), patch_size=8, width=32, depth=4, heads=2, mlp_width=64, classes=10
    )
    for count in (5000, 50_000):
        model, data = kv.VisionTransformer(config), kv.data.from_arrays(images[:count], classes[:count])
        with tempfile.TemporaryDirectory() as folder:
            where: dict[str, Any] = {"run_dir": f"{folder}/run", "cache_dir": f"{folder}/cache"}
            taken = seconds(auto, args, model, data, clock=time.process_time, **where)
            page = os.path.getsize(f"{folder}/run/report.html")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{count:,} images: {taken:.1f} CPU seconds, page {page / 1e6:.2f} MB, peak {peak:.2f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "labels": labels, "unknown": unknown, "time": timing, "scale": scale}
    parts["houses"] = houses
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", default="ViTB16")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="time takes the last")
    parser.add_argument("--cache_dir")
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments)
