"""The share that a classifier calls unknown: of its own test images, of foreign ones, and of a new class.

    python -m benchmarks.accuracy unknown --data=FOLDER [--models ViTB16]

FOLDER holds imagenet/, and tasks/NAME with train/ and test/. The foreign images are every second photo of
imagenet/, 16 of noise and 12 blank frames. For the new class, the classifier is fitted without the task's
first class.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import keras_vit as kv
from keras_vit.checkpoints.sources.catalog import default_tag

TASKS = ("clothing", "solar", "blood", "tiles")


def foreign_images(folder: Path) -> dict[str, list[Any]]:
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
    return {
        "ImageNet": sorted(map(str, (folder / "imagenet").glob("*.JPEG")))[::2],
        "noise": [np.broadcast_to(each, (*each.shape[:2], 3)) for each in noise],
        "blank": [np.full((224, 224, 3), colour, "uint8") for colour in colours],
    }


def shares(args: argparse.Namespace, train: kv.data.Dataset, sets: dict[str, list[Any]]) -> dict[str, str]:
    names, found = train.class_names, {}
    models = [getattr(kv, name)(weights=default_tag(name, "i21k"), classes=names) for name in args.models]
    options = {"cache_dir": args.cache_dir, "score_seen": True, "verbose": 0}
    for title, images in sets.items():
        # As validation images they go through the cache. Their labels do not matter.
        val = kv.data.from_arrays(images, np.zeros(len(images), int), class_names=names)
        found[title] = f"{kv.training.fine_tune(models, train, val, 'auto', **options).report.unknown:.1%}"
    return found


def main(args: argparse.Namespace) -> None:
    for name in args.tasks:
        train, test = (kv.data.from_folder(args.data / "tasks" / name / x) for x in ("train", "test"))
        own = list(map(test.raw, range(len(test))))
        found = shares(args, train, {"own": own} | foreign_images(args.data))
        if len(train.class_names) > 2:
            rest = train.subset(train.labels != 0)
            rest = kv.data.from_arrays(list(map(rest.raw, range(len(rest)))), rest.labels - 1)
            new = [own[index] for index in np.flatnonzero(test.labels == 0)]
            found |= shares(args, rest, {f"held-out class {train.class_names[0]}": new})
        print(name, found, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=["ViTB16", "DINOv2S14"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--cache_dir")
    main(parser.parse_args())
