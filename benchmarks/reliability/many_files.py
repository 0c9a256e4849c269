"""Time and peak memory of listing, `classify` and the training pipeline as the files multiply. Linux only.

    python -m benchmarks.reliability many_files --counts=10000,100000

Each measurement has its own process and a tiny model. The exit status is 1 if the time per file grows by
half, or the memory by a tenth.
"""

from __future__ import annotations

import collections
import gc
import io
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags
from PIL import Image

COUNTS = flags.DEFINE_list("counts", "10000,100000", "Numbers of files, rising.")
MEASURE = flags.DEFINE_list("measure", None, "Used by the benchmark itself: a job and a folder.")
JOBS = ("listing", "classify", "pipeline")


def measure(job: str, folder: str) -> tuple[float, float]:
    import keras_vit as kv

    model = kv.VisionTransformer(
        kv.ViTConfig(image_size=(16, 16), width=8, depth=1, heads=1, mlp_width=8, classes=10)
    )
    kv.classify(model, [Image.new("RGB", (16, 16))] * 100, batch_size=100)  # Compiling is no part of it.
    gc.freeze()  # Or one collection, through all that Keras imported, would outweigh a listing.
    began = time.perf_counter()
    if job == "classify":
        collections.deque(kv.inference.iter_classify(model, folder, batch_size=100), 0)
    elif job == "listing":
        kv.data.from_folder(folder)
    else:
        images = kv.data.from_folder(folder)
        batches = kv.data.training_batches(images, model, batch_size=100)
        collections.deque(itertools.islice(batches, len(images) // 100), 0)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(_: list[str]) -> int:
    if MEASURE.value:
        print(json.dumps(measure(*MEASURE.value)))
        return 0
    Image.effect_noise((16, 16), 50).save(image := io.BytesIO(), "PNG")
    figures, written = collections.defaultdict(list), 0
    with tempfile.TemporaryDirectory() as folder:
        for name in range(10):
            Path(folder, str(name)).mkdir()
        for count in map(int, COUNTS.value):
            for number in range(written, count):
                Path(folder, str(number % 10), f"{number}.png").write_bytes(image.getvalue())
            written = count
            for job in JOBS:
                line = [sys.executable, __file__, f"--measure={job},{folder}"]
                seconds, peak = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
                figures[job].append((seconds / count, peak))
                print(
                    f"{job:9} {count:9,} files {1e6 * seconds / count:7.1f} µs a file {peak:6.0f} MiB",
                    flush=True,
                )
    return any(last[0] > 1.5 * first[0] or last[1] > 1.1 * first[1] for first, *_, last in figures.values())


if __name__ == "__main__":
    app.run(main)
