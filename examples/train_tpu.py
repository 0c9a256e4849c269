"""Train a Vision Transformer on the TPU, GPUs or CPU at hand. If it is killed, run it again to continue.

With no flags it fine-tunes B/16 from ImageNet-21k on CIFAR-10, as the paper does. From scratch:

    python examples/train_tpu.py --data=photos/ --model=ViTTi16 --weights=none --run_dir=gs://bucket/run

Each flag is a field or an option of `kv.training.Job`, so a new one, such as weight_decay, takes one line.
docs/runs.md has the commands for a TPU pod and for several GPUs.
"""

import os

from absl import app, flags, logging

FLAGS = flags.FLAGS
PRECISIONS = ["float32", "mixed_bfloat16", "mixed_float16"]
COLUMNS = ["image_column", "label_columns", "split_column", "group_column"]

flags.DEFINE_string("data", "cifar10", "A TFDS name, a folder of class folders, or a CSV file.")
flags.DEFINE_string("run_dir", "runs/vit", "A folder or gs:// path for the model, logs and checkpoints.")
flags.DEFINE_bool("overwrite", False, "Start afresh, even if --run_dir holds another run or others' files.")
flags.DEFINE_string("model", "ViTB16", "A variant that keras-vit models lists, or a checkpoint.")
flags.DEFINE_string("weights", None, "A tag, a checkpoint, a run folder, or none. Default: i21k, if any.")
flags.DEFINE_string("recipe", None, "The recipe. Default: finetune_cifar; from scratch, plain_s16.")
flags.DEFINE_integer("image_size", None, "Input size in pixels. Default: the recipe's.")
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
flags.DEFINE_bool("tensorboard", True, "Write TensorBoard logs.")
flags.DEFINE_integer("seed", 0, "The seed of the weights, the split and the augmentation.")
flags.DEFINE_string("tpu", None, "local for this machine's TPU, or pod. Default: the best device present.")
flags.DEFINE_enum("layout", "data", ["data", "sharded", "tensor"], "How the devices share the weights.")
flags.DEFINE_integer("tensor_devices", 2, "The devices that share each block under --layout=tensor.")
flags.DEFINE_integer("processes", None, "Input worker processes; 0 for threads. Default: by the cores.")
flags.DEFINE_string("validation", None, "What to hold out: a fraction, folder, label file, split, or none.")
flags.DEFINE_bool("multi_label", None, "An image may have any number of classes. Default: as the data shows.")
flags.DEFINE_enum("on_error", "raise", ["raise", "skip"], "Stop at an unreadable image, or skip it.")
flags.DEFINE_enum("resize", None, ["squash", "pad", "crop"], "How a photo gets the input's shape.")
flags.DEFINE_float("pixel_max", None, "White in 16-bit or float files. Default: found in the data.")
flags.DEFINE_string("split", None, "The TFDS split to train on.")
flags.DEFINE_string("data_dir", None, "TFDS's folder. Default: TFDS_DATA_DIR, or ~/tensorflow_datasets.")
for name in [*COLUMNS, "group_pattern", "class_names", "separator", "uncertain", "root", "encoding"]:
    flags.DEFINE_string(name, None, "As for keras-vit finetune; see its --help.")


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}; flags are written --name=value.")
    # The import settles the backend: that of the run to continue, or one that can use the accelerator.
    os.environ["KERAS_VIT_RUN_DIR"] = "" if FLAGS.overwrite else FLAGS.run_dir
    import keras_vit as kv

    given = {flag.name: flag.value for flag in FLAGS.get_flags_for_module(__name__)}
    from_scratch = (FLAGS.weights or "").lower() == "none"
    given["recipe"] = FLAGS.recipe or ("plain_s16" if from_scratch else "finetune_cifar")
    with kv.training.command_line(given, traceback=FLAGS.verbosity > 0):
        outcome = kv.training.Job.from_flags(given).run()
    if outcome.is_chief:
        print(outcome.result.report or "Nothing was scored.", f"The model is {outcome.model_path}", sep="\n")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # absl would show every request of a download.
    app.run(main)
