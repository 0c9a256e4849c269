"""Train a Vision Transformer on the TPU, GPUs or CPU at hand. If it is killed, run it again to continue.

With no flags it fine-tunes B/16 from ImageNet-21k on CIFAR-10, as the paper does. From scratch:

    python examples/train_tpu.py --data=photos/ --model=ViTTi16 --weights=none --run_dir=gs://bucket/run

docs/commands.md has the commands for a TPU pod and for several GPUs.
"""

# ruff: noqa: E402
import math
import sys
import time

from absl import app, flags, logging

from keras_vit_cli import backends, data_flags, messages, plan

FLAGS = flags.FLAGS
flags.DEFINE_string("run_dir", "runs/vit", "A folder or gs:// path for the model, logs and checkpoints.")
# The backend is settled before Keras is imported: the run's own, or one that can use the accelerator.
backends.prefer_for_training(backends.run_dir_among(FLAGS.read_flags_from_files(sys.argv[1:])) or "runs/vit")

import keras_vit as kv  # Before keras, so that it can pick the backend.
from keras_vit.training.engine import continuing
from keras_vit.training.workflows import defaults, memory

# isort: split
import keras
import numpy as np

# Distillation needs a teacher, which keras-vit pretrain takes.
RECIPES = [name for name in kv.training.RECIPES if name != "deit_distilled"]
PRECISIONS = ["float32", "mixed_bfloat16", "mixed_float16"]

flags.DEFINE_string("data", "cifar10", "A TFDS name, a folder of class folders, or a CSV file.")
flags.DEFINE_enum("model", "ViTB16", list(kv.config.VARIANTS), "The architecture.")
flags.DEFINE_string("weights", "i21k", "Weights to start from: a tag, a checkpoint, a run folder, or none.")
flags.DEFINE_enum("recipe", None, RECIPES, "The recipe. Default: finetune_cifar; from scratch, plain_s16.")
flags.DEFINE_integer("image_size", None, "Input size in pixels. Default: the recipe's.", lower_bound=1)
flags.DEFINE_integer("batch_size", None, "Images per step, over all devices. Default: the recipe's.")
flags.DEFINE_integer("steps", None, "The number of updates. Default: the recipe's.")
flags.DEFINE_integer("epochs", None, "Passes over the training images, in place of --steps.")
flags.DEFINE_integer("warmup_steps", None, "The length of the warm-up. Default: the recipe's.")
flags.DEFINE_float("learning_rate", None, "The peak learning rate. Default: the recipe's.")
flags.DEFINE_integer("accumulate", None, "Cut a step into this many batches. Default: the fewest that fit.")
flags.DEFINE_enum("precision", None, PRECISIONS, "Dtype policy. Default: mixed_bfloat16 where supported.")
flags.DEFINE_bool("tf32", None, "Let float32 products use TF32. Default: if the GPU has it.")
flags.DEFINE_bool("remat", None, "Recompute each block in the backward pass, to save memory.")
flags.DEFINE_integer("checkpoint_every", None, "Steps between checkpoints. Default: every five minutes.")
flags.DEFINE_integer("seed", 0, "The seed of the weights, the split and the augmentation.", lower_bound=0)
flags.DEFINE_string("tpu", None, "local for this machine's TPU, or pod. Default: the best device present.")
flags.DEFINE_enum("layout", "data", ["data", "sharded", "tensor"], "How the devices share the weights.")
flags.DEFINE_integer("tensor_devices", 2, "The devices that share each block under --layout=tensor.")
flags.DEFINE_integer("processes", None, "Input worker processes; 0 for threads. Default: by the cores.")

flags.DEFINE_string("validation", None, "What to hold out: a fraction, folder, label file, split, or none.")
flags.DEFINE_string("split", None, "The TFDS split to train on.")
flags.DEFINE_bool("multi_label", None, "An image may have any number of classes. Default: as the data shows.")
flags.DEFINE_enum("on_error", "raise", ["raise", "skip"], "Stop at an unreadable image, or skip it.")
flags.DEFINE_integer("pixel_max", None, "The value that is white in 16-bit files, such as 4095.")
for option, text in data_flags.TEXT_OPTIONS.items():
    flags.DEFINE_string(option, None, f"{text[0].upper()}{text[1:]}.")

OVERRIDES = (
    *("image_size", "batch_size", "steps", "epochs", "warmup_steps", "learning_rate"),
    *("accumulate", "precision", "tf32", "remat"),
)


def small_enough(batch_size: int, replicas: int, pixels: int) -> int:
    """The fewest batches per step that give a device no more than 8 images of 384 px, or as many pixels."""
    return memory.fewest_batches(batch_size, replicas, 8 * 384**2 // pixels)


def cpu_warning(config: kv.config.Config, recipe: kv.training.Recipe) -> str:
    matrix, start = np.ones((2048, 2048), "float32"), time.perf_counter()
    matrix @ matrix
    flops_per_second = 2 * 2048**3 / (time.perf_counter() - start)
    seconds = kv.models.cost(config).training_flops(recipe.batch_size) / flops_per_second
    # The data is not open yet, and may be a download.
    steps = recipe.total_steps(10_000)
    why, hours = backends.why_on_cpu(keras.backend.backend()), steps * seconds / 3600
    if hours < 0.1:
        return why
    length = f"{steps:,} steps" if recipe.epochs is None else f"{recipe.epochs} epochs of 10,000 images"
    return (
        f"{why}\nAt this CPU's best, a step takes about {seconds:,.1f} seconds, and {length} {hours:,.1f} "
        "hours. For less, try --model=ViTTi16 --recipe=quick --steps=100, or lower --image_size or "
        "--batch_size."
    )


def train() -> None:
    # First: it decides where weights live.
    cluster = kv.training.distribute(FLAGS.layout, tpu=FLAGS.tpu, tensor_devices=FLAGS.tensor_devices)
    chief = cluster.process == 0
    keras.utils.set_random_seed(FLAGS.seed)

    weights = None if FLAGS.weights.lower() == "none" else FLAGS.weights
    name = FLAGS.recipe or ("finetune_cifar" if weights else "plain_s16")
    overrides = {flag: FLAGS[flag].value for flag in OVERRIDES if FLAGS[flag].value is not None}
    recipe = kv.training.get_recipe(name, FLAGS.model, **overrides)
    config = recipe.configure(kv.config.VARIANTS[FLAGS.model])
    if cluster.platform == "cpu" and chief:
        print(cpu_warning(config, recipe), file=sys.stderr)

    validation = data_flags.validation(FLAGS.validation) if FLAGS.validation else recipe.held_out
    images, held_out = data_flags.open_for_training(FLAGS.flag_values_dict() | {"validation": validation})
    if chief:
        plan.say_data(images, held_out)
        plan.warn_if_too_long(recipe, len(images))
    model = kv.applications.CONSTRUCTORS[FLAGS.model](
        weights=weights,
        input_shape=(*config.image_size, 3) if recipe.image_size else None,
        classes=images.class_names,
        classifier_activation="sigmoid" if images.multi_label else "auto",
        pixel_max=FLAGS.pixel_max,
    )
    model = recipe.adapt(model)

    config, stored = kv.metadata_of(model).config, continuing.stored_recipe(FLAGS.run_dir)
    if FLAGS.accumulate is None:  # This stays for a CPU, and for a device that does not tell its memory.
        pixels = math.prod(config.image_size)
        recipe = recipe.replace(accumulate=small_enough(recipe.batch_size, cluster.replicas, pixels))
    recipe = defaults.for_device(recipe, config, given=overrides, stored=stored, fastest_precision=True)
    processes = kv.data.default_processes() if FLAGS.processes is None else FLAGS.processes
    if chief:
        plan.say_recipe(recipe, len(images), model, FLAGS.run_dir, processes)

    kv.training.train(
        model,
        images,
        held_out,
        recipe,
        run_dir=FLAGS.run_dir,
        seed=FLAGS.seed,
        checkpoint_every=FLAGS.checkpoint_every,
        tensorboard=True,
        processes=processes,
        on_error=FLAGS.on_error,
    )
    if chief:
        print(messages.one_line(f"The model is {FLAGS.run_dir.rstrip('/')}/model.keras"))


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}; flags are written --name=value.")
    if FLAGS.verbosity < 1:
        logging.set_verbosity(logging.WARNING)  # absl would show every request of a download.
    wording = messages.Wording(set(FLAGS), off="--no")
    try:
        with wording.for_warnings("warning: "), wording.for_options():
            train()
    except KeyboardInterrupt:
        messages.say("Interrupted; the same command continues from the last checkpoint.")
        sys.exit(130)
    except Exception as error:
        if (line := wording.error(error)) is None or FLAGS.verbosity > 0:
            raise
        sys.exit(f"error: {line}")


if __name__ == "__main__":
    app.run(main)
