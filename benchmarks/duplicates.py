"""What `find_duplicates` joins in real sets, which altered copies it finds, and how its time grows.

python -m benchmarks.duplicates DATA, with the folder that docs/development.md describes.
"""

import io
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

import keras_vit as kv
from keras_vit.data.duplicates import duplicate_groups, thumbnail, thumbnails


def halved_jpeg(image: Image.Image) -> Image.Image:
    image.reduce(2).save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file)


ALTERATIONS = {
    "half the size, JPEG quality 40": halved_jpeg,
    "1.4 times as bright": lambda image: ImageEnhance.Brightness(image).enhance(1.4),
    "mirrored": ImageOps.mirror,
    "5% cut from each side": lambda x: x.crop(tuple(np.tile(x.size, 2) * [0.05, 0.05, 0.95, 0.95])),
    "5% cut from the left": lambda x: x.crop((0.05 * x.width, 0, *x.size)),
}


def main(data: Path) -> None:
    tiles = kv.data.from_csv(data / "tasks/tiles/train.csv", group_column="tile")
    assert tiles.groups is not None
    found, true = (np.triu(x[:, None] == x, 1) for x in (kv.data.find_duplicates(tiles), tiles.groups))
    print(f"tiles: {found.sum()} pairs joined, {true.sum()} pairs of one tile, {(found & true).sum()} both")

    sets = {x.parent.name: kv.data.from_folder(x) for x in sorted(data.glob("tasks/*/train"))}
    sets["cifar10"] = kv.data.unlabelled(np.load(data / "cifar10.npz")["x_train"])
    small = {name: thumbnails(images) for name, images in sets.items()}
    for name, pictures in small.items():
        sizes = np.bincount(duplicate_groups(pictures))
        print(f"{name}: {sizes[sizes > 1].sum()} of {len(pictures)} joined, at most {sizes.max()} together")

    photos = [Image.fromarray(kv.load_image(path)) for path in sorted(data.glob("imagenet/*.JPEG"))]
    originals, count = list(map(thumbnail, photos)), len(photos)
    for name, alter in ALTERATIONS.items():
        pairs = originals + [thumbnail(alter(photo)) for photo in photos]
        for others in (0, len(small["cifar10"])):
            groups = duplicate_groups(np.concatenate([pairs, small["cifar10"][:others]]))
            hits = np.sum(groups[:count] == groups[count : 2 * count])
            print(f"{name}, among {others} others: {hits} of {count} found")

    turned = np.concatenate([np.roll(small["cifar10"], shift, axis=2) for shift in (0, 11, 22)])
    for count in (5000, 50_000):
        tracemalloc.start()
        start = time.process_time()
        duplicate_groups(turned[:count])
        seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{count} thumbnails: {seconds:.1f} CPU seconds, {peak / 2**20:.0f} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
