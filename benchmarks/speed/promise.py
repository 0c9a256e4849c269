"""How often a file that was tuned on a draw of photos keeps its agreement on all of them.

python -m benchmarks.speed.promise --photos=imagenet --out=results

Each of B/16's int8 ONNX candidates runs on the photos once, on one thread, and `--out` keeps its outputs.
Tuning's search is then replayed on draws from those, with replacement.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import binom

import keras_vit as kv
from keras_vit._utils.text import as_table
from keras_vit.export import onnx_merging, onnx_writer, quantizing, tuning
from keras_vit.export.agreement import Agreement
from keras_vit.export.tuning_result import Candidate
from keras_vit.runtimes.sessions import import_runtime

SOURCE, ASIDE, BATCH_SIZE, DRAWS, NEW = "google/vit-base-patch16-224", 16, 8, 2000, 125
Key = tuple[str, tuple[int, ...]]
EXACT: Key = ("float32", ())


class Replay(tuning._Search):
    """The search, given each candidate's speed and the photos whose answer it changes."""

    def __init__(self, changed: dict[Key, Any], speeds: dict[Key, float], schedules: Any, target: float):
        self.changed, self.speeds, self.schedules = changed, speeds, schedules
        self.allowed = tuning.allowed_changes(len(changed[EXACT]), target)
        self.tried, self.differing = {}, []
        self.score(*EXACT)
        for precision in ("int8", "float32"):
            self.climb(precision)

    def score(self, precision: str, merging: tuple[int, ...]) -> Candidate:
        """A candidate that was not run counts as one that differs."""
        changed = self.changed.get(key := (precision, merging), ~self.changed[EXACT])
        agreement = Agreement("class", len(changed), int(changed.sum()))
        candidate = Candidate(*key, self.speeds.get(key, 0), agreement, agreement.changed <= self.allowed)
        self.tried[key] = candidate
        self.differing += [candidate] * (not candidate.qualifies)
        return candidate


def choices(
    changed: dict[Key, Any], speeds: dict[Key, float], schedules: Any, target: float, photos: int, draws: int
) -> list[Key]:
    """What tuning chooses on each draw of so many photos."""
    rows = np.random.default_rng(0).integers(len(changed[EXACT]), size=(draws, photos))
    found = (Replay({key: x[each] for key, x in changed.items()}, speeds, schedules, target) for each in rows)
    return [(search.best.precision, search.best.merging) for search in found]


def candidates(model: Any, photos: np.ndarray, out: Path) -> dict[Key, Callable[[np.ndarray], Any]]:
    exact = onnx_writer.convert(model, kv.data.InputSpec.of(model), out, fold=True)
    smooth, products = quantizing.prepare(exact, photos[:ASIDE], convolutions=False)
    graphs = {"float32": exact, "int8": quantizing.dynamic(smooth, out, products)}
    runtime = import_runtime("onnxruntime")
    (settings := runtime.SessionOptions()).intra_op_num_threads = 1

    def opened(precision: str, merging: tuple[int, ...]) -> Callable[[np.ndarray], Any]:
        graph = onnx_merging.merged(graphs[precision], model, merging, guided=True)
        session = runtime.InferenceSession(graph.SerializeToString(), settings)
        return lambda batch: session.run(None, {"images": batch})[0]

    keys = [EXACT, *(("int8", merging) for merging in [(), *onnx_merging.schedules(model)])]
    return {key: opened(*key) for key in keys}


def speeds_against_transformers(runs: dict[Key, Any], batch: np.ndarray) -> dict[Key, float]:
    """The median ratio of CPU times within three turns."""
    import torch
    import transformers

    def seconds(run: Any, images: Any) -> float:
        began = time.process_time()
        run(images)
        return time.process_time() - began

    torch.set_num_threads(1)
    theirs = transformers.ViTForImageClassification.from_pretrained(SOURCE).eval().requires_grad_(False)
    pixels = torch.from_numpy(batch / 127.5 - 1).permute(0, 3, 1, 2).contiguous()
    turns = np.array(
        [[seconds(theirs, pixels), *(seconds(x, batch) for x in runs.values())] for _ in range(3)]
    )
    return dict(zip(runs, np.median(turns[:, :1] / turns[:, 1:], axis=0), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    (args := parser.parse_args()).out.mkdir(parents=True, exist_ok=True)
    model = kv.load_pretrained(SOURCE)
    photos = np.random.default_rng(0).permutation(kv.prepare(model, sorted(args.photos.iterdir())))
    runs, schedules = candidates(model, photos, args.out), onnx_merging.schedules(model)

    @functools.cache
    def answers(key: Key) -> np.ndarray:
        if not (path := args.out / f"{key[0]}_{[(), *schedules].index(key[1])}.npz").exists():
            batches = np.split(photos, range(BATCH_SIZE, len(photos), BATCH_SIZE))
            np.savez(path, rows=np.vstack([runs[key](batch) for batch in batches]))
        return np.load(path)["rows"][ASIDE:].argmax(axis=1)

    changed = {key: answers(key) != answers(EXACT) for key in runs}
    speeds = speeds_against_transformers(runs, photos[:BATCH_SIZE])
    rows = [[tuning.name_of(*key), f"{speeds[key]:.2f}", str(changed[key].sum())] for key in runs]
    print(as_table([["Candidate", "Speed", f"Changed, of {len(photos) - ASIDE}"], *rows]))
    rows = []
    for target in (0.9, 0.95, 0.97):
        for count in (125, 250, 500, 1024):
            chosen = choices(changed, speeds, schedules, target, count - ASIDE, DRAWS)
            rates = np.array([changed[key].mean() for key in chosen])
            sample = binom.cdf(int((1 - target) * NEW), NEW, rates)
            shares = (np.mean(x) for x in (rates <= 1 - target, sample, [key != EXACT for key in chosen]))
            speed = np.mean([speeds[key] for key in chosen])
            rows.append([str(target), str(count), *(f"{x:.1%}" for x in shares), f"{speed:.2f}"])
    print(as_table([["Agreement", "Photos", "Holds", f"On {NEW} new", "int8", "Mean speed"], *rows]))


if __name__ == "__main__":
    main()
