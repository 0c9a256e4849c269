"""One process of a distributed set-up: `python -m tests.training.worker LAYOUTS FLAGS...`.

Starting one is slow, so it does everything for each layout, and leaves what it saw in the current folder.
"""

import contextlib
import dataclasses
import gc
import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np

from keras_vit import config, inference
from keras_vit._utils.tensors import to_numpy
from keras_vit.devices import cluster, collectives, seeds
from keras_vit.training import feeding
from tests.tiny import TINY_BIT, pixels, randomized
from tests.training import jobs
from tests.training.launch import SCRIPT

BACKEND = keras.backend.backend()
# With kernels far larger than the activations, torch moves the activations and leaves partial sums.
WIDE = dataclasses.replace(jobs.ONE_BLOCK, width=256, patch_size=8, pooling="map")


class Forced(keras.layers.Layer):
    """A model that is in training, or not, whatever its caller says."""

    def __init__(self, model, forced):
        super().__init__()
        self.model, self.forced = model, forced

    def call(self, images):
        return self.model(images, training=self.forced)

    def compute_output_shape(self, _):
        return self.model.output_shape


def local_shape(variable):
    """The part of a variable that one device holds."""
    value = variable.value
    if BACKEND == "jax":
        return list(value.addressable_shards[0].data.shape)
    return list((value.to_local() if hasattr(value, "to_local") else value).shape)


def outcome(action):
    try:
        action()
    except (ValueError, OSError, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def interrupted(model, folder, **options):
    """Send SIGTERM to the last process alone, after four steps, and then forget everything."""
    rank, count = collectives.rank_and_count()
    start = [np.array(to_numpy(variable)) for variable in model.weights]
    stop = jobs.after_batches(8, jobs.terminate if rank == count - 1 else lambda: None)
    result = outcome(lambda: jobs.train_vit(model, run_dir=folder, callbacks=[stop], **options))
    for variable in [*model.variables, *model.optimizer.variables]:
        collectives.assign(variable, np.ones(variable.shape, variable.dtype))
    for variable, value in zip(model.weights, start, strict=True):  # Other weights would be another run.
        collectives.assign(variable, value)
    return result


def train(layout):
    seen = {"report": str(cluster.distribute(layout))}
    model = jobs.vit()
    seen["sigterm"] = interrupted(model, layout)
    seen["saved"] = sorted(path.name for path in Path(layout, "checkpoints").iterdir())
    with collectives.together():
        if collectives.is_chief():
            shutil.copytree(layout, f"{layout}_stopped")
    seen["history"] = jobs.train_vit(model, run_dir=layout).history
    if BACKEND == "tensorflow":
        iterator = sys.modules["tensorflow"].distribute.DistributedIterator
        seen["iterators"] = sum(issubclass(type(thing), iterator) for thing in gc.get_objects())
    seen["weights"] = jobs.weights(model).tolist()
    seen["shapes"] = {v.path: local_shape(v) for v in [*model.weights, *model.optimizer.variables]}
    seen["predictions"] = feeding.predict(model, pixels((16, 16), 9), batch_size=3).tolist()
    if collectives.rank_and_count()[1] == 1:
        seen["classified"] = [result.top[0][2] for result in inference.classify(model, pixels((16, 16), 9))]
    seen["odd_batch"] = outcome(lambda: jobs.train_vit(model, batch_size=3))
    return seen


def quiet_steps():
    """Without a callback on every batch: which steps talk to the other processes, and where SIGTERM saves."""
    rank, count = collectives.rank_and_count()
    batch, talking = [0], set()

    class Counter(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_begin(self, *_, **__):
            batch[0] += 1
            if batch[0] == 5 and rank == count - 1:
                jobs.terminate()

    def watched(owner, name):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: talking.add(batch[0]) or real(*a, **k))

    with contextlib.ExitStack() as patches:
        patches.enter_context(watched(collectives, "gather"))
        if BACKEND == "torch":
            patches.enter_context(watched(sys.modules["torch.distributed"], "all_reduce"))
        options = dict(steps=12, steps_per_epoch=4, checkpoint_every=None, callbacks=[Counter()])
        patches.enter_context(mock.patch("keras_vit.training.engine.loop.AGREE_SECONDS", 1e9))
        stop = outcome(lambda: jobs.train_linear(run_dir="quiet", **options))
    return {"stop": stop, "talking": sorted(talking), "saved": os.listdir("quiet/checkpoints")}


def dropout():
    """Under data parallelism: each replica's seed, and a resumed run beside a whole one."""

    def model():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Flatten(), keras.layers.Dropout(0.5, seed=1), keras.layers.Dense(5)]
        return jobs.compiled(
            keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Rescaling(1 / 255), *layers])
        )

    whole, resumed = model(), model()
    jobs.train_vit(whole)
    interrupted(resumed, "dropout")
    jobs.train_vit(resumed, run_dir="dropout")
    (state,) = seeds.seed_states(whole)
    if BACKEND == "tensorflow":
        states = [copy.numpy() for copy in whole.distribute_strategy.experimental_local_results(state.value)]
    else:
        states = collectives.gather(state.numpy())
    return {
        "equal": bool((jobs.weights(whole) == jobs.weights(resumed)).all()),
        "seeds": np.array(states).tolist(),
    }


def refusals(early):
    rank, count = collectives.rank_and_count()
    seen = {}
    if early:
        seen["built_early"] = outcome(lambda: jobs.train_linear(early))
    if count > 1:
        seen["own_folders"] = outcome(lambda: jobs.train_linear(run_dir=f"folder_{rank}"))
        Path("a_file").touch()
        seen["chief_fails"] = outcome(lambda: jobs.train_linear(run_dir="a_file/run"))
    if BACKEND == "torch":
        seen["convolutions"] = outcome(lambda: jobs.train_vit(jobs.compiled(randomized(TINY_BIT))))
    if BACKEND == "tensorflow":
        for option, value in dict(global_clipnorm=1.0, gradient_accumulation_steps=2).items():
            model = jobs.linear(keras.optimizers.SGD(**{option: value}))
            seen[option] = outcome(lambda model=model: jobs.train_linear(model))
    return seen


def script(*flags):
    """Run examples/train_tpu.py, with a Ti/16 of one block so that it compiles quickly."""
    config.VARIANTS["ViTTi16"] = dataclasses.replace(config.VARIANTS["ViTTi16"], depth=1)
    sys.argv = ["train_tpu.py", *flags]
    runpy.run_path(str(SCRIPT), run_name="__main__")


def main(layouts, flags):
    if BACKEND == "tensorflow":
        import tensorflow as tf

        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    # Several JAX processes must join before they build anything.
    early = None if "KERAS_DISTRIBUTION_JOB_ADDRESSES" in os.environ else jobs.linear()
    seen = {}
    for layout in layouts:
        seen[layout] = train(layout)
        if layout == "data":
            seen["batch_normed"] = jobs.weights(jobs.batch_normed()).tolist()
        if layout == "data" and BACKEND != "jax":
            seen["dropout"] = dropout()
        if layout == "data" and collectives.rank_and_count()[1] > 1:
            seen["quiet"] = quiet_steps()
        if layout == "tensor":
            later = jobs.later_family()
            gate = local_shape(later.get_layer("block_0").mlp.gate.kernel)
            seen[layout]["later"] = {"weights": jobs.weights(later).tolist(), "gate": gate}
        if layout != "data" and BACKEND == "torch":
            scaled = jobs.vit(scaled=True)
            jobs.train_vit(scaled)
            seen[layout]["scaled"] = jobs.weights(scaled).tolist()
            wide = randomized(dataclasses.replace(WIDE, attention_dropout_rate=1e-9))
            images = keras.Input((16, 16, 3))
            for name, training in (("wide", False), ("dropping", True)):
                model = keras.Model(images, Forced(wide, training)(images))
                seen[layout][name] = feeding.predict(model, pixels((16, 16)), batch_size=2).tolist()
        if layout == ("data" if BACKEND == "tensorflow" else "sharded"):
            seen["refusals"] = refusals(early)
    Path(f"seen_{collectives.rank_and_count()[0]}.json").write_text(json.dumps(seen))
    script(*flags)


if __name__ == "__main__":
    main(sys.argv[1].split(","), sys.argv[2:])
