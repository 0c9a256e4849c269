"""Kill a training run with SIGKILL at random moments, restart it each time, and compare it with a whole run.

    KERAS_BACKEND=jax python -m benchmarks.reliability kill_and_resume --kills=20

The run has dropout, stochastic depth, RandAugment, mixup, accumulation and Polyak averaging. The kills take
turns: while a checkpoint is half written, somewhere in a step, and, one in six, during start-up. The last
comes while model.keras is half written. Exits with 1 unless the two saved models are equal bit for bit.
"""

import collections
import contextlib
import hashlib
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from absl import app, flags

flags.DEFINE_integer("kills", 20, "How many times to kill the run.", lower_bound=1)
flags.DEFINE_integer("seed", 0, "Of the moments.")
flags.DEFINE_string("worker", None, "Used by the benchmark itself: train in this folder.")
FLAGS = flags.FLAGS

STEPS_PER_KILL = 8
TURNS = ("checkpoint", "step", "step", "checkpoint", "step", "start-up")
HALF_WRITTEN = {"checkpoint": "checkpoints/.*.partial.npz", "model.keras": ".*staged/.model.*.keras"}


def work(folder: str) -> None:
    """Train, printing a line for each batch and at last a hash of the saved weights."""
    import keras_vit as kv

    # isort: split
    import keras
    import numpy as np

    if keras.backend.backend() == "torch":
        import torch

        torch.use_deterministic_algorithms(torch.cuda.is_available(), warn_only=True)
    keras.utils.set_random_seed(0)
    pixels = np.random.default_rng(0).integers(0, 256, (48, 16, 16, 3), dtype="uint8")
    images, held_out = kv.data.from_arrays(pixels, np.arange(48) % 3, validation=0.2)
    sizes = dict(image_size=(16, 16), patch_size=4, width=32, depth=2, heads=2, mlp_width=64, classes=3)
    config = kv.ViTConfig(dropout_rate=0.1, drop_path_rate=0.1, **sizes)  # type: ignore[arg-type]
    recipe = kv.training.Recipe(
        steps=STEPS_PER_KILL * (FLAGS.kills + 1),
        batch_size=8,
        accumulate=2,
        weight_decay=0.1,
        clip_norm=1.0,
        polyak=0.9,
        augmentation=kv.data.Augmentation(randaugment=kv.data.RandAugment(), mixup=0.5),
    )
    tick = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: print("batch", flush=True))
    tick.async_safe = True  # The steps stay unread, as in a run without callbacks.
    model = kv.VisionTransformer(config)
    kv.training.train(
        model, images, held_out, recipe, run_dir=folder, checkpoint_every=3, callbacks=[tick], verbose=0
    )
    saved = keras.saving.load_model(Path(folder, "model.keras")).get_weights()
    print(hashlib.sha256(b"".join(array.tobytes() for array in saved)).hexdigest())


@contextlib.contextmanager
def started(folder: Path) -> Iterator["subprocess.Popen[str]"]:
    """The training process, which is killed on leaving the block if it still lives."""
    # The cache spares each restart JAX's compilation.
    cache = {
        "JAX_COMPILATION_CACHE_DIR": f"{folder}_cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    # A GPU repeats itself bit for bit only when asked to.
    exact = {
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    }
    command = [sys.executable, __file__, f"--worker={folder}", f"--kills={FLAGS.kills}"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | cache | exact
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def freeze_while_writing(process: "subprocess.Popen[str]", folder: Path, pattern: str) -> None:
    while process.poll() is None:
        if any(folder.glob(pattern)):
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if any(folder.glob(pattern)):
                return
            process.send_signal(signal.SIGCONT)  # The write had just ended; wait for the next.
        time.sleep(0.0005)


def weights_hash(process: "subprocess.Popen[str]") -> str:
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"Training failed with status {process.returncode}.")
    return output.split()[-1]


def main(_: list[str]) -> None:
    if FLAGS.worker:
        work(FLAGS.worker)
        return
    rng, began, start_up = random.Random(FLAGS.seed), time.monotonic(), 0.0
    kills: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as root, started(Path(root, "whole")) as whole:
        folder = Path(root, "killed")
        for turn in range(FLAGS.kills):
            moment = "model.keras" if turn == FLAGS.kills - 1 else TURNS[turn % len(TURNS)]
            with started(folder) as process:
                assert process.stdout
                launched = time.monotonic()
                if moment == "start-up":
                    # No later than the first batch, since the last start may have been a slow one.
                    select.select([process.stdout], [], [], rng.uniform(0.5, 1) * start_up)
                else:
                    for _batch in range(rng.randint(1, STEPS_PER_KILL)):
                        process.stdout.readline()
                    start_up = time.monotonic() - launched
                    if moment in HALF_WRITTEN:
                        freeze_while_writing(process, folder, HALF_WRITTEN[moment])
                    else:
                        time.sleep(rng.uniform(0, 0.02))
            if process.returncode != -signal.SIGKILL:
                sys.exit(f"Start {turn + 1} ended by itself, with status {process.returncode}.")
            kills[moment] += 1
            saved = sorted(path.stem for path in folder.glob("checkpoints/[!.]*.npz"))
            print(f"kill {turn + 1}: {moment}; checkpoints: {', '.join(saved) or 'none'}", flush=True)
        with started(folder) as process:
            resumed, expected = weights_hash(process), weights_hash(whole)
    verdict = "equal bit for bit" if resumed == expected else "DIFFERENT"
    print(f"{kills.total()} kills {dict(kills)} in {time.monotonic() - began:.0f} s: weights {verdict}")
    sys.exit(resumed != expected)


if __name__ == "__main__":
    app.run(main)
