"""The plain command on the paper's data sets and on five small tasks, beside the published scores.

    python -m benchmarks.paper --data=FOLDER --out=results [--tasks flowers cifar100] [--model=ViTL16]

FOLDER holds what the chosen tasks read:

    flowers/{train,valid,test}/CLASS/   Flowers-102, in its official splits
    cifar100/{train,test}/CLASS/        CIFAR-100
    2750/CLASS/                         EuroSAT in RGB
    vtab1k/eurosat_{train,test}.txt     VTAB's images of it, as lines of `path label`
    tasks/NAME/{train,test}/CLASS/      clothing, solar, blood and tiles; and cifar10.npz

The same command continues after a stop. Test images are only ever scored, and none is left out.
"""

import argparse
import contextlib
import csv
import dataclasses
import json
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import keras_vit as kv

Rows = list[tuple[Path, str]]
SMALL = ("clothing", "cifar10", "solar", "blood", "tiles")
_TEST_IMAGES = 3000
_PROTOCOL = "Ours is a ridge regression on frozen features at 224 px, and the paper fine-tunes every weight."


def _folders(*folders: Path) -> Rows:
    paths = (path for folder in folders for path in sorted(folder.glob("*/[!.]*")))
    return [(path, path.parent.name) for path in paths]


def _drawn(rows: Rows, count: int) -> Rows:
    return [rows[index] for index in np.sort(np.random.default_rng(0).permutation(len(rows))[:count])]


def _flowers(data: Path, out: Path) -> tuple[Rows, Rows]:
    return _folders(data / "flowers/train", data / "flowers/valid"), _folders(data / "flowers/test")


def _cifar100(data: Path, out: Path) -> tuple[Rows, Rows]:
    train, test = (_folders(data / "cifar100" / split) for split in ("train", "test"))
    return _drawn(train, 1000), _drawn(test, _TEST_IMAGES)


def _eurosat(data: Path, out: Path) -> tuple[Rows, Rows]:
    lists = ((data / f"vtab1k/eurosat_{split}.txt").read_text().split()[::2] for split in ("train", "test"))
    train, test = ([(data / name, Path(name).parent.name) for name in names] for names in lists)
    return train, test[:_TEST_IMAGES]


def _small(data: Path, out: Path) -> tuple[Rows, Rows]:
    folder = data / "tasks" / out.name
    if out.name == "cifar10":
        folder, arrays = out, np.load(data / "cifar10.npz")
        for split, count in (("train", 100), ("test", 200)):
            pairs = zip(arrays[f"x_{split}"][:count], arrays[f"y_{split}"], strict=False)
            for index, (pixels, label) in enumerate(pairs):
                (place := out / split / str(label)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(place / f"{index:03}.png")
    return _folders(folder / "train"), _folders(folder / "test")


@dataclasses.dataclass(frozen=True)
class Task:
    read: Callable[[Path, Path], tuple[Rows, Rows]]
    published: str = ""
    differences: str = ""


TASKS = {
    "flowers": Task(_flowers, "B/16 99.38, L/16 99.61 (Table 5)", "Table 5 is at 384 px."),
    "cifar100": Task(
        _cifar100,
        "L/16 84.1 (Table 9)",
        "Our 1,000 training images are drawn at random, and 3,000 of the 10,000 test images are scored.",
    ),
    "eurosat": Task(
        _eurosat,
        "L/16 95.6 (Table 9)",
        "The lists follow VTAB's slices, but may not be the paper's images; 3,000 of 5,400 are scored.",
    ),
} | dict.fromkeys(SMALL, Task(_small))


@contextlib.contextmanager
def _timed(path: Path) -> Iterator[None]:
    """Add the block's wall and CPU seconds to the file as it goes, so that a killed run counts too."""
    before = np.array(json.loads(path.read_text()) if path.exists() else [0, 0])
    before, done = before - [time.perf_counter(), time.process_time()], threading.Event()

    def record() -> None:
        while True:
            last = done.wait(5)
            new = path.with_suffix(".new")
            new.write_text(json.dumps(list(before + np.array([time.perf_counter(), time.process_time()]))))
            new.replace(path)
            if last:
                return

    (thread := threading.Thread(target=record)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _minutes(path: Path) -> str:
    return "{:.1f} ({:.1f} of CPU time)".format(*np.array(json.loads(path.read_text())) / 60)


def run(name: str, args: argparse.Namespace) -> dict:
    out = args.out / (args.model or "default").replace(":", "-") / name
    if (out / "score.json").exists():
        return json.loads((out / "score.json").read_text())
    out.mkdir(parents=True, exist_ok=True)
    for split, rows in zip(("train", "test"), TASKS[name].read(args.data, out), strict=True):
        if not rows:
            raise SystemExit(f"{args.data} has no {split} images of {name}; --help says what it must hold.")
        with open(out / f"{split}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("path", "label"), *((x.absolute(), y) for x, y in rows)])
    flags = {"data": str(out / "train.csv"), "model": args.model, "cache_dir": str(args.out / "features")}
    with _timed(out / "train.seconds"):
        trained = kv.training.Job.from_flags(flags | {"run_dir": str(out / "run")}).run().result
    if args.no_test:
        return {}
    # The same classifier again. As validation images, the test images go through the cache.
    flags |= {"run_dir": str(out / "test"), "validation": out / "test.csv", "score_seen": True}
    with _timed(out / "test.seconds"):
        tested = kv.training.Job.from_flags(flags).run().result
    assert tested.choice == trained.choice
    found = {
        "accuracy": tested.report.accuracy,
        "interval": tested.report.interval,
        "images": tested.report.images,
        "reported": trained.report.accuracy,
        "backbone": " and ".join(x["backbone"] for x in (trained.choice, trained.choice.get("joined")) if x),
        "minutes": [_minutes(out / f"{step}.seconds") for step in ("train", "test")],
    }
    (out / "score.new").write_text(json.dumps(found))
    (out / "score.new").replace(out / "score.json")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="the folder for runs, features and scores")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--model", help="as for keras-vit finetune")
    parser.add_argument("--no_test", action="store_true", help="train, and leave the test images unread")
    args = parser.parse_args()
    scores = {name: found for name in args.tasks if (found := run(name, args))}
    for name, found in scores.items():
        low, high = 100 * np.array(found["interval"])
        print(
            f"{name}: {100 * found['accuracy']:.2f}% ({low:.2f} to {high:.2f}) of {found['images']:,} test "
            f"images, by {found['backbone']}; its report said {100 * found['reported']:.1f}.\n"
            f"  Minutes: {found['minutes'][0]} to train, {found['minutes'][1]} to test."
        )
        if (task := TASKS[name]).published:
            print(f"  The paper: {task.published}. {_PROTOCOL} {task.differences}")
    if scores.keys() >= set(SMALL):
        print(f"The five small tasks: {100 * np.mean([scores[name]['accuracy'] for name in SMALL]):.1f}%")


if __name__ == "__main__":
    main()
