"""Whole jobs from start to exit, beside transformers, with the weights already downloaded.

python -m benchmarks.speed.commands --photos=examples/cat.jpg --rounds=5
python -m benchmarks.speed.commands --photos=imagenet/       # classify 250 JPEG files
python -m benchmarks.speed.commands --data=cifar10.npz       # from a folder of 320 images to 94%
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks.speed.case import BACKENDS
from benchmarks.speed.class_folders import write_folders
from benchmarks.speed.turns import ROUNDS, environment

PHOTOS = flags.DEFINE_string("photos", None, "A photo, or a folder of files named INDEX_*, by their class.")
BACKEND = flags.DEFINE_enum("backend", "jax", BACKENDS, "Of our commands.")
PROBE_IMAGES = flags.DEFINE_list("probe_images", "100,320", "Sizes of the probe's sample.")
DATA = flags.DEFINE_string("data", None, "An .npz of {x,y}_{train,test} and class_names.")

OURS, THEIRS = ["-m", "keras_vit_cli"], ["-m", "benchmarks.speed.transformers_jobs"]


def run(*arguments: object) -> tuple[float, Any]:
    """The seconds from start to exit, and the JSON that was printed."""
    began, line = time.perf_counter(), [sys.executable, *map(str, arguments)]
    done = subprocess.run(line, env=environment(BACKEND.value), stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - began, json.loads(done.stdout)


def _answers(results: list[Any]) -> str:
    if len(results) == 1:
        return f"class {results[0]['top'][0]['index']}"
    right = sum(r["top"][0]["index"] == int(Path(r["source"]).name.split("_")[0]) for r in results)
    return f"{right} of {len(results)} right"


def time_classifying(photos: str) -> None:
    jobs = {
        "transformers pipeline": [*THEIRS, "classify", photos],
        "keras-vit classify": [*OURS, "classify", photos, "--json", "--quiet"],
    }
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in jobs}
    for round in range(ROUNDS.value or 2):
        for name in sorted(jobs, reverse=bool(round % 2)):
            before = sum(os.times()[2:4])
            taken, results = run(*jobs[name])
            seconds[name].append((taken, cpu := sum(os.times()[2:4]) - before))
            print(f"{name}: {taken:.1f} s, {cpu:.1f} s of CPU time; {_answers(results)}", flush=True)
    theirs, ours = map(np.array, seconds.values())
    print("Our time against theirs: {:.2f}; in CPU time, {:.2f}".format(*np.median(ours / theirs, axis=0)))


def time_fine_tuning(data: str, root: Path) -> None:
    write_folders(data, root, train=320, test=300)
    seconds = {"transformers": run(*THEIRS, "fine_tune", root / "train", root / "transformers")[0]}
    for count in PROBE_IMAGES.value:
        options = ["--epochs=0", "--validation=none", f"--probe_images={count}", "--json", "--quiet"]
        name = f"probe_{count}"
        seconds[name] = run(*OURS, "finetune", root / "train", "--run_dir", root / name, *options)[0]
    for name, taken in seconds.items():
        print(f"{name}: {taken:.1f} s, {taken / seconds['transformers']:.2f} of theirs", flush=True)
    for name in seconds:
        score = run(*OURS, "evaluate", root / "test", "--model", root / name, "--json", "--quiet")[1]
        print(f"{name}: {score['accuracy']:.1%} of 300 test images", flush=True)


def main(_: list[str]) -> None:
    if not PHOTOS.value and not DATA.value:
        raise app.UsageError("Give --photos, --data or both.")
    if PHOTOS.value:
        time_classifying(PHOTOS.value)
    if DATA.value:
        with tempfile.TemporaryDirectory() as folder:
            time_fine_tuning(DATA.value, Path(folder))


if __name__ == "__main__":
    app.run(main)
