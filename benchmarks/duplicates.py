"""What `find_duplicates` joins in real sets, which altered copies and clips it finds, and how its time grows.

python -m benchmarks.duplicates DATA, with the folder that docs/development.md describes.
"""

import io
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

import keras_vit as kv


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


def main(data: Path) -> None:
    tiles = kv.data.from_csv(data / "tasks/tiles/train.csv", group_column="tile")
    assert tiles.groups is not None
    found, true = (np.triu(x[:, None] == x, 1) for x in (kv.data.find_duplicates(tiles), tiles.groups))
    print(f"tiles: {found.sum()} pairs joined, {true.sum()} pairs of one tile, {(found & true).sum()} both")

    cifar = dict(np.load(data / "cifar10.npz"))
    sets = {"cifar10": (cifar["x_train"], cifar["y_train"])}
    for task in ("clothing", "solar", "blood"):
        paths = sorted(data.glob(f"tasks/{task}/*/*/*"))
        sets[task] = list(map(str, paths)), np.array([path.parent.name for path in paths])
    for name, (images, labels) in sets.items():
        sizes = np.bincount(groups := groups_of(images))
        mixed = np.bincount([group for group, _ in set(zip(groups, labels, strict=True))]) > 1
        print(
            f"{name}: {sizes[sizes > 1].sum()} of {len(groups)} joined, {sizes[mixed].sum()} to another "
            f"class, at most {sizes.max()} together"
        )

    photos = [Image.fromarray(kv.load_image(path)) for path in sorted(data.glob("imagenet/*.JPEG"))]
    photos, count = [ImageOps.contain(photo, (256, 256)) for photo in photos], len(photos)
    copies = {name: list(map(alter, photos)) for name, alter in ALTERATIONS.items()}
    for name, altered in copies.items():
        # The others lie between them, since images that follow each other are always compared.
        both = (groups_of([*photos, *cifar["x_train"][:others], *altered]) for others in (0, 5000))
        print(
            f"{name}, alone and among 5,000:", *(np.sum(x[:count] == x[-count:]) for x in both), "of", count
        )

    random = np.random.default_rng(0)
    for name, places in CLIPS.items():
        frames = [cut(x, *at, *at + 0.5).resize((64, 64)) for x in photos[:20] for at in places]
        grainy = (np.array(frames) + random.normal(0, 5, (len(frames), 64, 64, 1))).clip(0, 255)
        groups = groups_of(grainy.astype(np.uint8)).reshape(20, -1)
        print(f"{name}: {np.sum(np.ptp(groups, axis=1) == 0)} of 20 whole, {groups.max() + 1} groups")

    rolled = np.concatenate([np.roll(cifar["x_train"], k, axis=(1, 2)) for k in (5, 11, 16, 21, 27)])
    for images in (rolled[:10_000], rolled[:, :, ::-1]):
        for _ in range(2):
            start = time.process_time()
            groups_of(images)
            print(f"{len(images)} images: {time.process_time() - start:.1f} CPU seconds")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["KERAS_VIT_CACHE"]:
        main(Path(sys.argv[1]))
