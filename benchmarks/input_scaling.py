"""How the input pipeline scales: over processes, from a slow bucket, and over many files.

    python -m benchmarks.input_scaling --photos FOLDER_OF_JPEGS

These are wall-clock figures, so they need two idle cores. The records need the `tfds` extra.
The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from absl import app, flags

from keras_vit import data
from tests.stand_in_bucket import Bucket, examples, write_shards

PHOTOS = flags.DEFINE_string("photos", None, "A folder of photos, at any depth.", required=True)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Measurements of each case, of which the median counts.")
SECONDS = flags.DEFINE_float("seconds", 5, "The length of one measurement of batches.")
PARTS = flags.DEFINE_list("parts", ["processes", "bucket", "shards"], "What to measure.")

MIN_PROCESS_GAIN, MIN_RECORDS_PER_SECOND, MAX_SHARD_COST = 1.7, 2000, 2
LATENCY = 0.04


def images_per_second(dataset: data.Dataset, size: int, batch_size: int, **options: Any) -> float:
    batches = iter(
        data.training_batches(
            dataset, data.InputSpec((size, size)), batch_size=batch_size, uint8=True, **options
        )
    )
    with contextlib.closing(batches):
        # Until the buffers are drained, batches arrive faster than they are made.
        for _ in itertools.islice(batches, 16):
            pass
        images, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < SECONDS.value:
            images += len(next(batches)[0])
        return images / elapsed


def medians(*cases: Callable[[], float]) -> list[float]:
    """The cases take turns, so that a change in the machine's load meets them all."""
    rounds = [[case() for case in cases] for _ in range(ROUNDS.value)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def processes(_: str) -> bool:
    photos = data.unlabelled(PHOTOS.value)
    one, two, threads = medians(
        lambda: images_per_second(photos, 224, 32, processes=1),
        lambda: images_per_second(photos, 224, 32, processes=2),
        lambda: images_per_second(photos, 224, 32, workers=2),
    )
    print(f"Photos a second: {one:.0f} from one process, {two:.0f} from two, {threads:.0f} from two threads")
    print(f"Two processes give {two / one:.2f} times one; the target is {MIN_PROCESS_GAIN}")
    return two / one >= MIN_PROCESS_GAIN


def bucket(_: str) -> bool:
    Bucket.empty(LATENCY)
    records = write_shards("standin://bucket/set/1.0.0", examples(4096), 8)()
    [rate] = medians(lambda: images_per_second(records, 32, 128))
    print(
        f"Records a second at {LATENCY * 1000:.0f} ms: {rate:,.0f}; the target is {MIN_RECORDS_PER_SECOND:,}"
    )
    return rate >= MIN_RECORDS_PER_SECOND


def shards(scratch: str) -> bool:
    records, met = list(examples(8192)), True
    order = np.random.default_rng(0).permutation(len(records)).tolist()

    def timer(file_format: str, count: int) -> Callable[[], float]:
        os.mkdir(folder := os.path.join(scratch, f"{file_format}_{count}"))
        dataset = write_shards(folder, records, count, file_format)()

        def microseconds() -> float:
            started = time.perf_counter()
            for index in order:
                dataset.raw(index)
            return (time.perf_counter() - started) / len(order) * 1e6

        microseconds()  # This opens the files.
        return microseconds

    for file_format in ("array_record", "tfrecord"):
        few, many = medians(timer(file_format, 8), timer(file_format, 1024))
        print(
            f"Microseconds a random read of {file_format}: {few:.0f} in 8 files, {many:.0f} in 1,024, "
            f"{many / few:.2f} times; the limit is {MAX_SHARD_COST}"
        )
        met &= many / few <= MAX_SHARD_COST
    return met


def main(_: list[str]) -> int:
    parts = {part.__name__: part for part in (processes, bucket, shards)}
    if unknown := set(PARTS.value) - set(parts):
        raise app.UsageError(f"--parts has {min(unknown)!r}; choose from {', '.join(parts)}.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KERAS_VIT_CACHE"] = scratch
        met = [parts[name](scratch) for name in PARTS.value]
    return int(not all(met))


if __name__ == "__main__":
    app.run(main)
