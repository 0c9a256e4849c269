"""How long a device waits for the training loop and its input, measured with a stand-in for the device.

    KERAS_BACKEND=jax python -m benchmarks.busy_device

The loop, the decoding of JPEG files, the augmentation and the transfers are real. The step is replaced by a
wait, which holds no lock. On JAX the stand-in queues its work, as a device does. On the others the step
blocks, so all of the loop's own time counts as waiting. Exits with 1 if it waits 5% of the time or more; that
needs a pipeline with CPU to spare.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from absl import app, flags

import keras_vit as kv

# isort: split
import keras
import numpy as np
from PIL import Image

flags.DEFINE_integer("steps", 300, "After the first ten, which are not timed.", lower_bound=1)
flags.DEFINE_integer("batch_size", 8, "Photos of 500 x 375 pixels, cropped to 224.")
flags.DEFINE_integer("milliseconds", 30, "What the stand-in takes for a batch.")
flags.DEFINE_integer("processes", 0, "Worker processes of the input pipeline.")
FLAGS = flags.FLAGS

WARM_UP = 10


class Loss:
    """The result of a step that is over at `end`."""

    def __init__(self, end: float) -> None:
        self._end = end

    def is_ready(self) -> bool:
        return time.perf_counter() >= self._end

    def __float__(self) -> float:
        time.sleep(max(self._end - time.perf_counter(), 0))
        return 1.0

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.array(float(self))


class StandIn(keras.callbacks.Callback):
    """Replaces the step of the fit, and records when it was busy."""

    def __init__(self) -> None:
        super().__init__()
        self.busy: list[tuple[float, float]] = []

    def on_train_begin(self, logs: Any = None) -> None:
        backend, real = keras.backend.backend(), self.model.trainee.train_function

        def step(*arguments: Any) -> Any:
            if backend == "tensorflow" and not self.busy:  # Its metrics are built in the first step.
                real(*arguments)
            elif backend != "torch":  # There Keras has fetched the batch already.
                next(arguments[-1])
            began = max(time.perf_counter(), self.busy[-1][1] if self.busy else 0)
            self.busy.append((began, began + FLAGS.milliseconds / 1000))
            loss = Loss(self.busy[-1][1])
            return ({"loss": loss}, arguments[0]) if backend == "jax" else {"loss": float(loss)}

        self.model.trainee.train_function = step


def photos(folder: Path) -> kv.data.Dataset:
    rng, paths = np.random.default_rng(0), [folder / f"{index}.jpg" for index in range(64)]
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (24, 32, 3), "uint8")).resize((500, 375)).save(path, quality=90)
    return kv.data.from_arrays(paths, np.arange(len(paths)) % 2)


def main(_: list[str]) -> None:
    steps, device = FLAGS.steps + WARM_UP, StandIn()
    # B/16's number of variables, which the loop handles at each logged step.
    model = kv.VisionTransformer(kv.ViTConfig(width=16, heads=2, mlp_width=16, classes=2))
    recipe = kv.training.Recipe(steps=steps, batch_size=FLAGS.batch_size)
    with tempfile.TemporaryDirectory() as root:
        options: dict[str, Any] = dict(validate_every=steps, processes=FLAGS.processes, verbose=0)
        images = photos(Path(root))
        history = kv.training.train(
            model, images, None, recipe, run_dir=Path(root, "run"), callbacks=[device], **options
        )
    timed = device.busy[WARM_UP:]
    waiting = 1 - sum(end - began for began, end in timed) / (timed[-1][1] - timed[0][0])
    print(
        f"{keras.backend.backend()}: over {len(timed)} batches the device waited {waiting:.1%} of the time; "
        f"the log's input_wait is {history.history['input_wait'][0]:.1%}."
    )
    sys.exit(waiting >= 0.05)


if __name__ == "__main__":
    app.run(main)
