"""Classifying photos from start to exit, beside transformers, with the weights already downloaded.

python -m benchmarks.speed.commands --photos=examples/cat.jpg --rounds=5
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from benchmarks.speed.case import BACKENDS
from benchmarks.speed.turns import ROUNDS, environment

PHOTOS = flags.DEFINE_string(
    "photos", None, "A photo, or a folder of files named CLASSINDEX_*.", required=True
)
BACKEND = flags.DEFINE_enum("backend", "jax", BACKENDS, "Of our commands.")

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


def main(_: list[str]) -> None:
    jobs = {
        "transformers pipeline": [*THEIRS, PHOTOS.value],
        "keras-vit classify": [*OURS, "classify", PHOTOS.value, "--json", "--quiet"],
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


if __name__ == "__main__":
    app.run(main)
