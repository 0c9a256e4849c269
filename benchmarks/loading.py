"""Time and peak memory of loading ViT-L/16, beside keras-hub on the same files. Linux only.

    python benchmarks/loading.py --peer_python PYTHON_WITH_KERAS_HUB

keras-hub needs Keras 3.15, hence its own interpreter. It reads only transformers' classifiers, so the
released ImageNet-21k weights are given a head and written out first. Each load runs in a new process,
in turns, on files that the system has cached. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import app, flags

PEER_PYTHON = flags.DEFINE_string(
    "peer_python", None, "A Python with keras-hub; without it, time is not compared."
)
VARIANT = flags.DEFINE_enum("variant", "ViTL16", ["ViTL16", "ViTB16"], "The model to load.")
ROUNDS = flags.DEFINE_integer("rounds", 3, "Loads of each case.", lower_bound=1)
MEASURE = flags.DEFINE_list(
    "measure", None, "Used by the benchmark itself: a library and a path to load once."
)

MAX_PEAK = 1.5
OURS, PEER = "keras_vit", "keras_hub"


def memory(field: str) -> int:
    """Bytes of this process: `VmRSS` now, or `VmHWM` at its peak. Both count mapped pages of files."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def count_draws(owner: type, method: str, drawn: list[int]) -> None:
    original = getattr(owner, method)

    def counting(self: Any, shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
        drawn.append(math.prod(shape))
        return original(self, shape, *args, **kwargs)

    setattr(owner, method, counting)


def measure(library: str, path: str) -> dict[str, float]:
    load: Callable[[], Any]
    drawn: list[int] = []
    if library == OURS:
        import keras_vit
        from keras_vit.layers.initializers import Draw

        count_draws(Draw, "array", drawn)
        load = lambda: keras_vit.load_pretrained(path)  # noqa: E731
    else:
        from keras_hub.models import ViTImageClassifier

        load = lambda: ViTImageClassifier.from_preset(path, preprocessor=None)  # noqa: E731
    import keras
    import numpy as np

    for name in ("VarianceScaling", "RandomNormal", "RandomUniform", "TruncatedNormal"):
        count_draws(getattr(keras.initializers, name), "__call__", drawn)
    # Starting the backend belongs to the bare process.
    keras.ops.convert_to_numpy(keras.ops.zeros(1))

    bare, start, cpu_start = memory("VmRSS"), time.perf_counter(), time.process_time()
    model = load()
    for variable in model.weights:
        getattr(variable.value, "block_until_ready", lambda: None)()
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "peak": (memory("VmHWM") - bare) / (4 * model.count_params()),
        "drawn": sum(drawn),
        "checksum": sum(np.abs(keras.ops.convert_to_numpy(w)).sum(dtype=float) for w in model.weights),
    }


def write_files(folder: Path) -> list[str]:
    from keras_vit import checkpoints
    from keras_vit.models.adapt import adapt

    release = checkpoints.reading.read_release(VARIANT.value, "i21k")
    config: Any = release.config
    classifier = adapt(release, dataclasses.replace(config, classes=1000, pre_logits=False))
    names = ["transformers", "timm", "npz"]
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            checkpoints.save(classifier, folder / name, name)
    if importlib.util.find_spec("torch"):
        import safetensors.torch
        import torch

        names.append("transformers .bin")
        (folder / names[-1]).mkdir()
        for file in (folder / names[0]).glob("*.json"):
            (folder / names[-1] / file.name).write_bytes(file.read_bytes())
        state = safetensors.torch.load_file(folder / names[0] / "model.safetensors")
        torch.save(state, folder / names[-1] / "pytorch_model.bin")
    return names


def in_new_process(library: str, path: Path) -> dict[str, float]:
    python = PEER_PYTHON.value if library == PEER else sys.executable
    command = [str(python), __file__, f"--measure={library},{path}"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def main(_: list[str]) -> int:
    if MEASURE.value:
        print(json.dumps(measure(*MEASURE.value)))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        cases = [(OURS, name) for name in write_files(Path(folder))]
        if PEER_PYTHON.value:
            cases.insert(1, (PEER, "transformers"))
        runs: dict[tuple[str, str], list[dict[str, float]]] = {case: [] for case in cases}
        for _round in range(ROUNDS.value):
            for library, name in cases:
                runs[library, name].append(in_new_process(library, Path(folder, name)))

    misses, seconds = [], {}
    print(
        f"{'library':10} {'format':18} {'seconds':>8} {'CPU seconds':>12} {'peak / weights':>15} "
        f"{'values drawn':>13}"
    )
    for (library, name), results in runs.items():
        seconds[library, name], cpu = (
            statistics.median(r[key] for r in results) for key in ("seconds", "cpu_seconds")
        )
        peak, drawn = (max(r[key] for r in results) for key in ("peak", "drawn"))
        print(f"{library:10} {name:18} {seconds[library, name]:8.1f} {cpu:12.1f} {peak:15.2f} {drawn:13,}")
        if not math.isclose(results[0]["checksum"], runs[cases[0]][0]["checksum"], rel_tol=1e-9):
            misses.append(f"{library} loaded other weights from {name}")
        if library == OURS and (peak >= MAX_PEAK or drawn):
            misses.append(f"{name} must peak below {MAX_PEAK} times its weights and draw nothing")
    if PEER_PYTHON.value:
        ratio = seconds[OURS, "transformers"] / seconds[PEER, "transformers"]
        print(f"Time against keras-hub: {ratio:.2f}")
        if ratio > 1:
            misses.append("loading must take no longer than in keras-hub")
    for miss in misses:
        print(f"Missed: {miss}")
    return bool(misses)


if __name__ == "__main__":
    app.run(main)
