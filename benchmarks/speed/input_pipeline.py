"""The input pipeline beside timm's loader.

    python -m benchmarks.speed.input_pipeline --photos FOLDER_OF_JPEGS

Speed is in images per CPU-second of all threads, so other work on the machine hardly changes it. Both
sides deliver standardised float32 batches. timm runs in its cheapest form: in this process, so that
nothing is sent between workers, and with its prefetcher, which standardises whole batches.
The exit status is 1 if a training pipeline is slower than timm's.
"""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import app, flags

from keras_vit import data
from keras_vit.config import Preprocessing

PHOTOS = flags.DEFINE_string("photos", None, "A folder of photos, at any depth.", required=True)
ROUNDS = flags.DEFINE_integer("rounds", 9, "Alternating measurements of each loader.", lower_bound=1)
IMAGES = flags.DEFINE_integer("images", 500, "Images in one measurement.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 50, "Images in a batch.")

SIZE, CLASSES = 224, 10

# Our preprocessing and augmentation (None evaluates), and the same in timm's words.
CASES: dict[str, tuple[Preprocessing, data.Augmentation | None, dict[str, Any]]] = {
    "crop and flip": (
        Preprocessing(),
        data.Augmentation(),
        dict(is_training=True, scale=(0.05, 1.0), interpolation="bilinear"),
    ),
    "DeiT": (
        Preprocessing(interpolation="bicubic"),
        data.Augmentation(
            min_crop_area=0.08,
            randaugment=data.RandAugment(2, 9, "deit"),
            erasing=0.25,
            mixup=0.8,
            cutmix=1.0,
        ),
        dict(
            is_training=True,
            interpolation="bicubic",
            auto_augment="rand-m9-mstd0.5-inc1",
            re_prob=0.25,
            re_mode="pixel",
        ),
    ),
    "evaluation": (
        Preprocessing(keep_aspect=True, crop_fraction=0.9, interpolation="bicubic", round_crop_offset=True),
        None,
        dict(interpolation="bicubic", crop_pct=0.9),
    ),
}


def link_photos(folder: Path, count: int) -> Path:
    """Fill class folders with `count` links to the photos."""
    photos = [Path(path).resolve() for _, path in data.iter_images(PHOTOS.value)]
    for number, photo in zip(range(count), itertools.cycle(photos)):
        link = folder / f"class_{number % CLASSES}" / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photo)
    return folder


def our_batches(folder: Path, case: str, batch_size: int, seed: int = 0) -> Iterator[Any]:
    rule, augmentation, _ = CASES[case]
    dataset, spec = data.from_folder(folder), data.InputSpec((SIZE, SIZE), 3, rule, rescale=True)
    if augmentation is None:
        return iter(data.evaluation_batches(dataset, spec, batch_size=batch_size))
    batches = data.training_batches(
        dataset, spec, batch_size=batch_size, augmentation=augmentation, seed=seed
    )
    return iter(batches)


def timm_batches(folder: Path, case: str, batch_size: int) -> Iterator[Any]:
    import timm.data
    import torch

    torch.set_num_threads(1)
    rule, augmentation, options = CASES[case]
    mixes = augmentation and augmentation.mixup
    loader = timm.data.create_loader(
        timm.data.ImageDataset(str(folder)),
        (3, SIZE, SIZE),
        batch_size,
        color_jitter=0,
        mean=rule.mean,
        std=rule.std,
        num_workers=0,
        device=torch.device("cpu"),
        collate_fn=timm.data.FastCollateMixup(0.8, 1.0, num_classes=CLASSES) if mixes else None,
        **options,
    )
    return iter(loader)


def images_per_cpu_second(batches: Iterator[Any], steps: int, endless: bool = False) -> float:
    # An endless pipeline works ahead. With its buffer full at both ends, it makes `steps` batches between.
    if endless:
        next(batches)
    started = cpu_time_once_idle()
    images = sum(len(batch[0]) for batch in itertools.islice(batches, steps))
    return images / (cpu_time_once_idle() - started)


def cpu_time_once_idle() -> float:
    while True:
        before = time.process_time()
        time.sleep(0.2)
        if time.process_time() - before < 0.002:
            return time.process_time()


def compare_speed(folder: Path) -> bool:
    steps, met = IMAGES.value // BATCH_SIZE.value, True
    print(f"{'Images per CPU-second':<24}{'ours':>8}{'timm':>8}  ratio (range)")
    for case in CASES:
        ours, theirs = [], []
        for seed in range(ROUNDS.value):
            batches = our_batches(folder, case, BATCH_SIZE.value, seed)
            ours.append(images_per_cpu_second(batches, steps, endless=CASES[case][1] is not None))
            theirs.append(images_per_cpu_second(timm_batches(folder, case, BATCH_SIZE.value), steps))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        ratio = statistics.median(ratios)
        print(
            f"{case:<24}{statistics.median(ours):8.0f}{statistics.median(theirs):8.0f}  "
            f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
        # Evaluation must give timm's very pixels, so both do the same work and noise decides the ratio.
        met &= ratio >= 1 or CASES[case][1] is None
    return met


def main(_: list[str]) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        return int(not compare_speed(link_photos(Path(scratch), IMAGES.value)))


if __name__ == "__main__":
    app.run(main)
