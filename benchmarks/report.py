"""The time and size of a report of made-up predictions, and what its heat maps cost and are worth.

    python -m benchmarks.report size heat --data=FOLDER

FOLDER holds cifar10.npz, and imagenet/ with photos named <class index>_*.JPEG.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import keras_vit as kv
from keras_vit.inspection.heat_maps import direct_effects


def size(folder: Path) -> None:
    photos, random = np.load(folder / "cifar10.npz")["x_train"], np.random.default_rng(0)
    for count in (5000, 50_000):
        # Half are mistakes, and each photo is there up to three times.
        labels, images = np.arange(count) % 10, photos[np.arange(count) % (count * 2 // 5)]
        scores = kv.inference.api.probabilities(
            1.5 * np.eye(10)[labels] + random.normal(size=(count, 10)), False
        )
        with tempfile.TemporaryDirectory() as out:
            start = time.process_time()
            kv.evaluation.Report.from_probabilities(scores, kv.data.from_arrays(images, labels)).save(out)
            sizes = {path.name: f"{path.stat().st_size / 1e6:.2f} MB" for path in Path(out).iterdir()}
            print(f"{count:,} images: {time.process_time() - start:.1f} s of CPU, {sizes}", flush=True)


def heat(folder: Path) -> None:
    model, paths = kv.ViTB16(), sorted((folder / "imagenet").iterdir())[10::30]
    classes, images = [int(path.name.split("_")[0]) for path in paths], kv.prepare(model, paths)
    method, maps, times = direct_effects(model), [], [time.process_time()]
    for image, weights in zip(images, np.eye(1000, dtype="float32")[classes] - 0.001, strict=True):
        maps.append(method(image[None], weights))
        times.append(time.process_time())
    print(
        f"The first map took {times[1] - times[0]:.1f} s of CPU, the others {np.diff(times)[1:].mean():.2f}."
    )
    for name, grids in (
        ("hottest", np.array(maps)),
        ("random", np.random.default_rng(0).random((8, 14, 14))),
    ):
        hidden = (grids >= np.quantile(grids, 0.8, axis=(1, 2), keepdims=True)).repeat(16, 1).repeat(16, 2)
        scores = model.predict_on_batch(np.where(hidden[..., None], np.float32(127.5), images))
        print(f"Without the {name} fifth, the true class averages {scores[range(8), classes].mean():.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=("size", "heat"))
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    for part in arguments.parts:
        {"size": size, "heat": heat}[part](arguments.data)
