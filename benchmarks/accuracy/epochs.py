"""What gradient steps add to the classifier of `auto`: on all weights, by LoRA, or on the last blocks.

    python -m benchmarks.accuracy epochs --data=FOLDER [--model=ViTB16 --image_size=224 --epochs=5]

FOLDER is that of `benchmarks.paper`, whose test images are not used. Each task trains on 400 images and is
scored on 600 others. A gain's standard error is of the paired answers.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

import keras_vit as kv
from keras_vit.training.workflows.auto.tuning import LORA
from keras_vit.training.workflows.named_model import NamedModel

WAYS: dict[str, dict[str, Any]] = {
    "all weights": {},
    "LoRA": LORA,
    "last 2 blocks": {"last_blocks": 2, "optimizer": "adamw", "learning_rate": 1e-4},
}


def tasks(folder: Path) -> dict[str, kv.data.Dataset]:
    names, arrays = (folder / "vtab1k/eurosat_train.txt").read_text().split(), np.load(folder / "cifar10.npz")
    return {
        "EuroSAT": kv.data.from_arrays([folder / name for name in names[::2]], list(map(int, names[1::2]))),
        "CIFAR-10": kv.data.from_arrays(arrays["x_train"][:1000], arrays["y_train"][:1000]),
    }


def main(args: argparse.Namespace) -> None:
    for name, data in tasks(args.data).items():
        train, scored = data.subset(slice(400)), data.subset(slice(400, None))
        backbone = NamedModel(args.model, image_size=args.image_size).open(classes=data.class_names)
        start = kv.training.fine_tune(backbone, train, scored, "auto", verbose=0, score_seen=True)
        before = start.report.answers.right
        print(f"{name}: {before.mean():.1%} without steps", flush=True)
        for way, settings in WAYS.items():
            model, began = kv.with_config(start.model), time.process_time()
            how = {"epochs": args.epochs, "flip": True, "unknown": False, "verbose": 0} | settings
            kv.training.train(model, train, None, "quick", **how)
            minutes = (time.process_time() - began) / 60
            gains = 100 * (1.0 * (kv.predict(model, scored).argmax(axis=1) == scored.labels) - before)
            error = gains.std() / len(gains) ** 0.5
            print(
                f"  {way}: {gains.mean():+.1f} ± {error:.1f} points, in {minutes:.1f} CPU minutes", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="DINOv2S14")
    parser.add_argument("--image_size", type=int, default=112)
    parser.add_argument("--epochs", type=int, default=3)
    main(parser.parse_args())
