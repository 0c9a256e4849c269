"""Small training jobs for the tests of the loop."""

import contextlib
import csv
import dataclasses
import functools
import itertools
import signal
import types

import keras
import numpy as np
from PIL import Image

from keras_vit import data
from keras_vit._utils.tensors import to_numpy
from keras_vit.data.learned import Learning
from keras_vit.models.surgery import with_head
from keras_vit.storage.run import Run
from keras_vit.training import fine_tune
from keras_vit.training.engine.best_epoch import BestEpoch
from keras_vit.training.engine.checkpoints import Plan
from keras_vit.training.engine.fit import fit
from keras_vit.training.engine.loop import Monitoring
from keras_vit.training.engine.manifest import Manifest
from keras_vit.training.engine.trainee import Trainee
from keras_vit.training.optim.optimizers import AdamW, LossScaling
from keras_vit.training.optim.schedules import WarmupDecay
from tests.tiny import LATER, TINY_EFFICIENTNET, TINY_VIT, pixels, randomized

ONE_BLOCK = dataclasses.replace(TINY_VIT, depth=1)
BATCH_NORMED = dataclasses.replace(TINY_EFFICIENTNET, stages=1, depth_factor=2)
EVERY_OPTION = dataclasses.replace(
    LATER["dinov3"], depth=1, swiglu=True, pooling="token_avg", embedding_norm=True, projection_width=24
)


def run(model, batches, *, steps, steps_per_epoch, batch_size, accumulate=1, run_dir=None, **options):
    """`fit` for a model that is compiled already, on any batches."""
    start, settings = options.pop("on_fresh_start", lambda: None), options.pop("settings", {})
    feed = types.SimpleNamespace(
        batches=lambda flips, **position: batches(**position),
        validation=options.pop("validation", None),
        score_seen=False,
        begin=lambda _: None,
        prepare=lambda *_: start(),
        learning=Learning(model, None),
    )
    peak = options.pop("peak_images_per_second", None)
    trainee = Trainee(model, model, model, options.pop("best", BestEpoch([])), peak_images_per_second=peak)
    plan, overwrite = Plan(steps, steps_per_epoch, batch_size, accumulate), options.pop("overwrite", False)
    with Run.at(run_dir, "train", overwrite) as folder:
        return fit(
            trainee, feed, plan, Monitoring(**options), folder and Manifest(folder, trainee, {}, settings)
        )


def images(count, seed):
    return data.from_arrays(pixels((16, 16), count, seed=seed).astype("uint8"), np.arange(count) % 5)


def vit(dropout=0.0, depth=1, scaled=False):
    """Clipping, decay, a schedule, accumulation and averaging are all on."""
    keras.utils.set_random_seed(0)
    config = dataclasses.replace(ONE_BLOCK, depth=depth, dropout_rate=dropout, drop_path_rate=dropout)
    return compiled(randomized(config, classifier_activation=None), scaled)


def compiled(model, scaled=False):
    # A key's bias has no true gradient, and Adam's usual epsilon would blow its rounding noise up to a step.
    options = dict(epsilon=1e-3, weight_decay=0.1, clip_norm=0.5, accumulate=2, polyak=0.7)
    optimizer = AdamW(WarmupDecay(1e-2, 8, 2, start_rate=2e-3), **options)
    model.compile(
        LossScaling(optimizer) if scaled else optimizer,
        keras.losses.CategoricalCrossentropy(from_logits=True),
        weighted_metrics=["accuracy"],
    )
    return model


def train_vit(model, **options):
    """Seven steps in epochs of three, with augmentation, validated on nine images."""
    augmentation = data.Augmentation(randaugment=data.RandAugment(), mixup=0.5)
    spec = data.InputSpec.of(model)
    defaults = dict(
        batches=functools.partial(
            data.training_batches, images(24, 1), spec, batch_size=4, augmentation=augmentation
        ),
        validation=functools.partial(data.evaluation_batches, images(9, 2), spec, batch_size=4),
        steps=7,
        steps_per_epoch=3,
        batch_size=4,
        accumulate=2,
        verbose=0,
    )
    return run(model, **defaults | options)


def later_family():
    """The later families' options in one model, after a step."""
    model = compiled(randomized(EVERY_OPTION, classifier_activation=None))
    train_vit(model, steps=1, validation=None)
    return model


def batch_normed():
    """An EfficientNet after its statistics were measured for the probe, and after two recomputed steps."""
    model = with_head(randomized(dataclasses.replace(BATCH_NORMED, depth_factor=1)), 5)
    fine_tune(model, images(24, 1), steps=2, batch_size=8, remat=True, polyak=0.5, verbose=0, workers=0)
    return model


def linear(optimizer=None, width=3):
    """The quickest model to compile, for tests that are about the folder."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(width, kernel_initializer="zeros")])
    model.compile(optimizer or keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    return model


def rows_at(step):
    x = np.random.default_rng(step).normal(size=(4, 4)).astype("float32")
    return x, x[:, :1] * 2, np.ones(4, "float32")


def train_linear(model=None, batch=rows_at, **options):
    model = model or linear()
    defaults = dict(steps=6, steps_per_epoch=4, batch_size=4, checkpoint_every=2, verbose=0)
    history = run(
        model, lambda start_step, shard: map(batch, itertools.count(start_step)), **defaults | options
    )
    return model, history


def after_batches(count, action):
    """A callback that calls `action` at the end of the `count`th batch of this start."""
    seen = itertools.count(1)
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: next(seen) == count and action()
    )


def terminate():
    signal.raise_signal(signal.SIGTERM)


def weights(model):
    return np.concatenate([to_numpy(variable).ravel() for variable in model.weights])


def log_of(folder):
    with open(folder / "log.csv") as file:
        return [{name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file)]


def write_photos(folder):
    """Two classes of ten photos each."""
    for index, image in enumerate(pixels((40, 40), 20).astype("uint8")):
        path = folder / ("cat", "dog")[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


@contextlib.contextmanager
def torch_operations():
    """The names of the operations that torch dispatches in this thread."""
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    with Recorder():
        yield seen
