"""What `find_duplicates` joins in real sets, which altered copies and clips it finds, and how its time grows.

    python -m benchmarks.accuracy duplicates DATA [real features copies clips seconds]

docs/contributing.md describes the folder DATA. `features` downloads DINOv2-S, whose features help as they do
in `auto`. Photos of one tile are known by their file numbers.
"""

import argparse
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

import keras_vit as kv
from keras_vit.data.duplicates import duplicate_groups, signatures_of


def jpeg(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file).convert("RGB")


def cut(image: Image.Image, *box: float) -> Image.Image:
    return image.crop(tuple(np.tile(image.size, 2) * box))


ALTERATIONS = {
    "half the size, JPEG quality 40": lambda x: jpeg(x.reduce(2)),
    "1.4 times as bright": lambda x: ImageEnhance.Brightness(x).enhance(1.4),
    "mirrored and turned, JPEG quality 40": lambda x: jpeg(x.transpose(Image.Transpose.TRANSVERSE)),
    "5% cut from each side": lambda x: cut(x, 0.05, 0.05, 0.95, 0.95),
    "10% cut from each side": lambda x: cut(x, 0.1, 0.1, 0.9, 0.9),
    "15% cut from two sides, mirrored": lambda x: ImageOps.mirror(cut(x, 0.15, 0.15, 1, 1)),
    "tilted by 5 degrees": lambda x: x.rotate(5, Image.Resampling.BILINEAR),
}
# Where each frame's window lies, which has half the photo's width.
CLIPS = {
    "still, 60 frames": np.full((60, 2), 0.25),
    "pan, 100 frames": np.linspace((0, 0.25), (0.5, 0.25), 100),
    "pan, 12 frames": np.linspace((0, 0.25), (0.5, 0.25), 12),
    "hand-held, 30 frames": np.random.default_rng(0).uniform(0.22, 0.28, (30, 2)),
}


def groups_of(images: object) -> np.ndarray:
    return kv.data.find_duplicates(kv.data.unlabelled(images))


def cifar(data: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(data / "cifar10.npz") as arrays:
        return arrays["x_train"], arrays["y_train"]


def task(data: Path, name: str) -> tuple[list[str], list[str]]:
    paths = sorted(data.glob(f"tasks/{name}/*/*/*"))
    return list(map(str, paths)), [path.parent.name for path in paths]


def photos(paths: Iterable[Any]) -> list[Image.Image]:
    return [ImageOps.contain(Image.fromarray(kv.load_image(path)), (256, 256)) for path in paths]


def print_joined(name: str, groups: np.ndarray, labels: Any) -> None:
    sizes = np.bincount(groups)
    mixed = np.bincount([group for group, _ in set(zip(groups, labels, strict=True))]) > 1
    print(
        f"{name}: {sizes[sizes > 1].sum()} of {len(groups)} joined, {sizes[mixed].sum()} to another class, "
        f"at most {sizes.max()} together"
    )


def print_tiles(data: Path, find: Callable[[Any], np.ndarray]) -> None:
    tiles = kv.data.from_csv(data / "tasks/tiles/train.csv", group_column="tile")
    groups = find([tiles.source(i) for i in range(len(tiles))]), np.asarray(tiles.groups)
    found, true = (np.triu(x[:, None] == x, 1) for x in groups)
    print(f"tiles: {found.sum()} pairs joined, {true.sum()} pairs of one tile, {(found & true).sum()} both")


def real(data: Path) -> None:
    print_tiles(data, groups_of)
    for name in ("cifar10", "clothing", "solar", "blood"):
        images, labels = cifar(data) if name == "cifar10" else task(data, name)
        print_joined(name, groups_of(images), labels)


def features(data: Path) -> None:
    model = kv.DINOv2S14(include_top=False, pooling="token", resize="squash")

    def find(images: Any) -> np.ndarray:
        dataset, digests = kv.data.unlabelled(images), np.arange(len(images)) + 2**32 * len(images)
        found = model.predict(kv.prepare(model, images), batch_size=16, verbose=0)
        return duplicate_groups(digests, signatures_of(dataset, digests), found)

    print_tiles(data, find)
    paths, labels = task(data, "clothing")
    originals, kinds = photos(paths), len(ALTERATIONS)
    planted = [alter(x) for x in originals[::50] for alter in ALTERATIONS.values()]
    for name, groups in (
        ("alone", groups_of(originals + planted)),
        ("with features", find(originals + planted)),
    ):
        print_joined(f"clothing, {name}", groups[: len(paths)], labels)
        counts = (groups[len(paths) :].reshape(-1, kinds) == groups[: len(paths) : 50, None]).sum(axis=0)
        print("copies of six photos:", dict(zip(ALTERATIONS, counts.tolist(), strict=True)))


def copies(data: Path) -> None:
    originals, others = photos(sorted(data.glob("imagenet/*.JPEG"))), cifar(data)[0]
    count = len(originals)
    for name, alter in ALTERATIONS.items():
        # The others lie between them, since images that follow each other are always compared.
        both = (groups_of([*originals, *others[:n], *map(alter, originals)]) for n in (0, 5000))
        print(
            f"{name}, alone and among 5,000:", *(np.sum(x[:count] == x[-count:]) for x in both), "of", count
        )


def clips(data: Path) -> None:
    scenes, random = photos(sorted(data.glob("imagenet/*.JPEG"))[:20]), np.random.default_rng(0)
    for name, places in CLIPS.items():
        frames = [cut(x, *at, *at + 0.5).resize((64, 64)) for x in scenes for at in places]
        grainy = (np.array(frames) + random.normal(0, 5, (len(frames), 64, 64, 1))).clip(0, 255)
        groups = groups_of(grainy.astype(np.uint8)).reshape(20, -1)
        print(f"{name}: {np.sum(np.ptp(groups, axis=1) == 0)} of 20 whole, {groups.max() + 1} groups")


def seconds(data: Path) -> None:
    rolled = np.concatenate([np.roll(cifar(data)[0], k, axis=(1, 2)) for k in (5, 11, 16, 21, 27)])
    for images in (rolled[:10_000], rolled[:, :, ::-1]):
        for _ in range(2):
            start = time.process_time()
            groups_of(images)
            print(f"{len(images)} images: {time.process_time() - start:.1f} CPU seconds")


if __name__ == "__main__":
    parts = {x.__name__: x for x in (real, features, copies, clips, seconds)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["KERAS_VIT_CACHE"]:
        for part in args.parts:
            parts[part](args.data)
