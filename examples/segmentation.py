"""A `keras.applications` script ported: the backbone under a segmentation head, trained by a plain `fit`.

python examples/segmentation.py --out=segmenter.keras

It learns to find a disc in noise; put your images and masks in place of `discs`.
"""

import numpy as np
from absl import app, flags, logging

import keras_vit as kv

# isort: split
import keras  # After keras_vit, which picks an installed backend.

WEIGHTS = flags.DEFINE_string("weights", "google/vit-base-patch16-224-in21k", "A hub id or a checkpoint.")
OUT = flags.DEFINE_string("out", "segmenter.keras", "Where to save the model.")
EPOCHS = flags.DEFINE_integer("epochs", 4, "Passes over 32 images.")
HEIGHT, WIDTH = 64, 96


def discs(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """0..255 images, and the class of each pixel."""
    rng, (rows, columns) = np.random.default_rng(seed), np.indices((HEIGHT, WIDTH))
    y, x = (rng.uniform(16, side - 16, (count, 1, 1)) for side in (HEIGHT, WIDTH))
    masks = np.hypot(rows - y, columns - x) < 24
    images = rng.uniform(0, 90, (count, HEIGHT, WIDTH, 3)) + masks[..., None] * [160, 0, 0]
    return images.astype("float32"), masks.astype("int32")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # absl would show every request of a download.
    # Was: keras.applications.ResNet50(include_top=False, input_shape=(HEIGHT, WIDTH, 3))
    backbone = kv.load_pretrained(WEIGHTS.value, include_top=False, input_shape=(HEIGHT, WIDTH, 3))
    backbone.trainable = False

    images = keras.Input((HEIGHT, WIDTH, 3))
    grid = backbone(
        kv.preprocess_input(images)
    )  # (batch, rows, columns, width); kv.with_features gives several
    logits = keras.layers.Conv2D(2, 1, kernel_initializer="zeros")(grid)
    upsample = keras.layers.UpSampling2D(HEIGHT // grid.shape[1], interpolation="bilinear")
    model = keras.Model(images, upsample(logits))

    overlap = keras.metrics.IoU(2, target_class_ids=[1], sparse_y_pred=False)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=keras.optimizers.Adam(0.03), loss=loss, metrics=[overlap])
    model.fit(*discs(32, seed=0), batch_size=8, epochs=EPOCHS.value)
    model.save(OUT.value)
    _, score = keras.saving.load_model(OUT.value).evaluate(*discs(8, seed=1), verbose=0)
    print(f"IoU of the discs: {score:.2f}")


if __name__ == "__main__":
    app.run(main)
