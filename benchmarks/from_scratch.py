"""Train a small ViT from scratch on CIFAR-10, on labels or on masked patches, and score it on the test rows.

python benchmarks/from_scratch.py --data=cifar10.npz
python benchmarks/from_scratch.py --data=cifar10.npz --masked_patches
"""

import time

import numpy as np
from absl import app, flags

import keras_vit as kv
from keras_vit.models.graph.lookup import named_weights
from keras_vit.training.objectives.masked_patches import patch_colours

# isort: split
import keras

DATA = flags.DEFINE_string("data", None, "An .npz of x_train, y_train, x_test and y_test.", required=True)
MASKED = flags.DEFINE_bool("masked_patches", False, "Predict the colours of masked patches, not the labels.")
EPOCHS = flags.DEFINE_integer("epochs", None, "By default the recipe's, or 2 for masked patches.")
SEED = flags.DEFINE_integer("seed", 0, "Of the initial weights and the batches.")

# 36 patches of a 30-pixel crop, taken at random in training and from the centre in testing.
CONFIG = kv.ViTConfig(
    image_size=(30, 30), patch_size=5, width=96, depth=4, heads=3, mlp_width=192, classes=10
)
PREPROCESSING = kv.Preprocessing(crop_fraction=30 / 32)


def initialise_for_a_short_run(model: keras.Model, images: np.ndarray) -> None:
    """Start from what a ViT otherwise spends its first epochs on. No label is used."""
    weights, config = named_weights(model), kv.metadata_of(model).config
    assert isinstance(config, kv.ViTConfig)
    # Brightness and colour hold nearly all of a patch's variance; whitening lets its edges count too.
    side = config.patch_size
    patches = images[:, 14 : 14 + side, 14 : 14 + side].reshape(len(images), -1) / 127.5 - 1
    variances, directions = np.linalg.eigh(np.cov(patches.T))
    whitening = directions / np.sqrt(variances + 0.005) @ directions.T
    kernel = weights["patch_embedding/kernel"]
    kernel.assign((whitening @ kernel.numpy().reshape(-1, config.width)).reshape(kernel.shape))
    # With keys like queries and sine-cosine positions, patches first attend to their neighbours.
    for block in range(config.depth):
        query, key = (weights[f"block_{block}/attention/{name}/kernel"] for name in ("query", "key"))
        key.assign(0.8 * query.numpy() + 0.6 * key.numpy())


def main(_: list[str]) -> None:
    began, began_cpu = time.perf_counter(), time.process_time()
    arrays = np.load(DATA.value)
    train, test = (kv.data.from_arrays(arrays[f"x_{p}"], arrays[f"y_{p}"]) for p in ("train", "test"))
    recipe = kv.training.get_recipe("small_images")
    if MASKED.value:
        recipe = recipe.replace(objective="masked_patches", epochs=2)
    if EPOCHS.value is not None:
        recipe = recipe.replace(epochs=EPOCHS.value)

    keras.utils.set_random_seed(SEED.value)
    model = kv.VisionTransformer(recipe.configure(CONFIG), preprocessing=PREPROCESSING)
    if not MASKED.value:
        initialise_for_a_short_run(model, arrays["x_train"])
    history = kv.training.train(model, train, test, recipe, seed=SEED.value, verbose=2).history

    minutes, cpu_minutes = (time.perf_counter() - began) / 60, (time.process_time() - began_cpu) / 60
    print(f"{model.count_params():,} parameters, {len(train):,} images, {recipe.epochs} epochs")
    print(f"{minutes:.1f} minutes, {cpu_minutes:.1f} of CPU")
    print(f"accuracy on {len(test):,} test images: {history['val_accuracy'][-1]:.1%}")
    if MASKED.value:
        colours = patch_colours(kv.prepare(model, arrays["x_test"]), CONFIG.patch_size)
        counts = np.bincount(keras.ops.convert_to_numpy(colours).ravel())
        commonest = counts.max() / counts.sum()
        print(f"always naming the commonest colour: {commonest:.1%}")
        print(f"that, and reading the tenth of the patches that stay: {0.1 + 0.9 * commonest:.1%}")


if __name__ == "__main__":
    app.run(main)
