"""The device memory that the script and the training commands expect each size of model to need.

    python benchmarks/training_memory.py

Nothing is run or built: the figures are counted from the configs, and err upwards.
"""

import dataclasses

from absl import app, flags

import keras_vit as kv
from keras_vit.training.workflows.memory import footprint

flags.DEFINE_list("models", "ViTTi16,ViTS16,ViTB16,ViTB16@384,ViTL16,ViTH14", "Variants, or variant@size.")
FLAGS = flags.FLAGS


def main(_: list[str]) -> None:
    plain = kv.training.Recipe(steps=1, optimizer="momentum")
    half = plain.replace(precision="mixed_bfloat16")
    print(
        "| Model | Size | Momentum, GB | AdamW, GB | Per image, MB | In bfloat16, MB | And with remat, MB |"
    )
    print("|---|---|---|---|---|---|---|")
    for entry in FLAGS.models:
        name, _at, size = entry.partition("@")
        config = dataclasses.replace(kv.config.VARIANTS[name], image_size=(int(size or 224),) * 2)
        fixed = [
            f"{footprint(config, each).fixed / 1e9:.2f}" for each in (half, half.replace(optimizer="adamw"))
        ]
        images = [
            f"{footprint(config, each).per_image / 1e6:.0f}"
            for each in (plain, half, half.replace(remat=True))
        ]
        print("|", " | ".join([name, size or "224", *fixed, *images]), "|")


if __name__ == "__main__":
    app.run(main)
