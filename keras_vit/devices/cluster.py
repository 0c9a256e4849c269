"""One call that spreads training over the devices present."""

from __future__ import annotations

import contextlib
import os
import random
import sys
from dataclasses import dataclass
from typing import Any, Literal, get_args

import keras

from keras_vit._utils.checks import check_choice, whole_number
from keras_vit._utils.options import option
from keras_vit.devices import collectives, sharding

Layout = Literal["data", "sharded", "tensor"]


@dataclass(frozen=True)
class Cluster:
    """What training runs on. `str(cluster)` is a one-line report.

    Attributes:
        platform: `"cpu"`, `"gpu"` or `"tpu"`, or torch's name for another accelerator.
        devices: Devices in use, over all processes.
        replicas: Into how many parts a batch is cut; fewer than `devices` under the tensor layout.
        process: This process's index among `processes`.
    """

    backend: str
    platform: str
    layout: Layout
    devices: int
    replicas: int
    process: int
    processes: int

    @property
    def shard(self) -> tuple[int, int]:
        """(index, count): the part of each batch that this process reads."""
        count = min(self.replicas, self.processes)
        return self.process * count // self.processes, count

    def __str__(self) -> str:
        text = f"{self.backend} on {self.devices} {self.platform.upper()} device{'s' * (self.devices > 1)}"
        if self.processes > 1:
            text += f" in {self.processes} processes"
        if self.layout == "tensor":
            return f"{text}, tensor parallel in groups of {self.devices // self.replicas}"
        if self.devices > 1:
            text += ", data parallel" if self.layout == "data" else ", fully sharded"
        return text


def distribute(
    layout: Layout = "data",
    *,
    tpu: str | None = None,
    tensor_devices: int = 2,
    coordinator: str | None = None,
    process_count: int | None = None,
    process_id: int | None = None,
    verbose: bool = True,
) -> Cluster:
    """Spread training over every device that is present. Call it once, before any model is built.

    Args:
        layout: `"data"` keeps a copy of the weights on each device. `"sharded"` splits the weights and the
            optimiser's state over all devices. `"tensor"` splits each block over `tensor_devices`. TensorFlow
            has `"data"` only.
        tpu: `"local"` insists on this machine's TPU. Any other name, such as `"pod"`, joins the hosts of a
            TPU slice on JAX and goes to `TPUClusterResolver` on TensorFlow. `None` takes what is there.
        tensor_devices: How many devices share each block in the `"tensor"` layout.
        coordinator: The `host:port` of process 0, to join several JAX or torch processes. It is not needed
            under `torchrun` or with the `KERAS_DISTRIBUTION_*` variables set.
        process_count: The number of processes. Give it with `coordinator`.
        process_id: This process's index, from 0. Give it with `coordinator`.
        verbose: Print one line about the devices on stderr.

    Returns:
        A record of the `platform` and the numbers of `devices`, `replicas` and `processes`. Its `shard` is
        this process's part of each batch, for `kv.data.training_batches`.

    Example:

    ```python
    kv.training.distribute("sharded")
    model = kv.ViTH14(weights="i21k", classes=10)
    ```
    """
    check_choice("layout", layout, get_args(Layout))
    group = whole_number("tensor_devices", tensor_devices, minimum=2)
    address = (coordinator, process_count, process_id)
    if None in address and any(part is not None for part in address):
        raise ValueError("coordinator, process_count and process_id go together; give all three or none.")
    several = coordinator is not None or "KERAS_DISTRIBUTION_JOB_ADDRESSES" in os.environ
    if keras.backend.backend() == "tensorflow":
        _use_strategy(layout, tpu, several)
    else:
        _join(tpu, several, address)
        _use_mesh(layout, group, tpu)
    cluster = current()
    if verbose and cluster.process == 0:
        print(f"Training with {cluster}.{_idle_gpus(cluster)}", file=sys.stderr)
    return cluster


def current() -> Cluster:
    """The distribution in force, whether `distribute` or the caller set it."""
    backend, layout = keras.backend.backend(), _layout()
    rank = collectives.rank_and_count()
    if backend == "tensorflow":
        import tensorflow as tf

        strategy = tf.distribute.get_strategy()
        if isinstance(strategy, tf.distribute.TPUStrategy):
            platform = "tpu"
        else:
            platform = "gpu" if tf.config.get_visible_devices("GPU") else "cpu"
        replicas = strategy.num_replicas_in_sync
        return Cluster(backend, platform, "data", replicas, replicas, *rank)
    if (active := keras.distribution.distribution()) is None:
        devices = replicas = rank[1]
    else:
        mesh = active.device_mesh
        devices, replicas = mesh.devices.size, mesh.shape[mesh.axis_names.index(active.batch_dim_name)]
    return Cluster(backend, _devices()[0].split(":")[0], layout, devices, replicas, *rank)


def _layout() -> Layout:
    active = keras.distribution.distribution()
    if not isinstance(active, keras.distribution.ModelParallel):
        return "data"
    return "tensor" if len(active.device_mesh.shape) > 1 else "sharded"


def _devices() -> list[str]:
    if keras.backend.backend() == "torch":  # It drives one device from each process.
        kind = keras.ops.zeros(()).device.type.replace("cuda", "gpu")
        return [f"{kind}:{rank}" for rank in range(collectives.rank_and_count()[1])]
    import jax

    # Process by process, so that each host's devices take neighbouring rows of a batch.
    return [f"{d.platform}:{d.id}" for d in sorted(jax.devices(), key=lambda d: (d.process_index, d.id))]


def _join(tpu: str | None, several: bool, address: tuple[Any, ...]) -> None:
    if keras.backend.backend() == "torch":
        if tpu:
            raise ValueError(f"{option('tpu', tpu)} is not supported on torch; set KERAS_BACKEND=jax.")
        if several or int(os.environ.get("WORLD_SIZE", 1)) > 1:
            check_keras_distributes_torch()
            _choose_torch_gpu(address[2])
            keras.distribution.initialize(*address)
    elif several or tpu not in (None, "local"):
        import jax

        if not jax.distributed.is_initialized():
            # JAX's own handler would swallow a SIGTERM that comes before training starts.
            jax.config.update("jax_enable_preemption_service", False)
            # Without a seed Keras shares one through the CPU platform, which JAX_PLATFORMS may leave out.
            keras.utils.set_random_seed(random.randrange(2**31))
            try:
                keras.distribution.initialize(*address)
            except (RuntimeError, ValueError) as error:
                raise ValueError(
                    f"JAX could not join the other processes: {error} Call distribute before anything else "
                    "uses JAX, and run the same command on every host. For one TPU VM use "
                    f"{option('tpu', 'local')}."
                ) from error
    if collectives.rank_and_count()[1] > 1:
        # Every process must draw the same initial weights. A seed set earlier still decides this one.
        keras.utils.set_random_seed(int(collectives.gather(random.randrange(2**31))[0]))


def _choose_torch_gpu(process_id: int | None) -> None:
    """Keras takes the GPU from LOCAL_RANK, which only torchrun sets."""
    import torch

    rank = os.environ.get("KERAS_DISTRIBUTION_PROCESS_ID") if process_id is None else process_id
    if rank is not None and (gpus := torch.cuda.device_count()):
        os.environ.setdefault("LOCAL_RANK", str(int(rank) % gpus))


def own_gpu() -> contextlib.AbstractContextManager[Any]:
    """For a thread of a process under torchrun. torch starts each thread on the host's first GPU."""
    if keras.backend.backend() != "torch" or "LOCAL_RANK" not in os.environ:
        return contextlib.nullcontext()
    import torch

    return torch.cuda.device(int(os.environ["LOCAL_RANK"]) if torch.cuda.is_initialized() else -1)


def check_keras_distributes_torch() -> None:
    if keras.__version__.startswith("3.15."):
        raise ValueError(
            f"Keras {keras.__version__} does not combine the gradients of several torch processes; "
            "upgrade to Keras 3.16, or set KERAS_BACKEND=jax."
        )


def _use_mesh(layout: Layout, group: int, tpu: str | None) -> None:
    devices = _devices()
    if tpu and not devices[0].startswith("tpu"):
        raise ValueError(
            f"{option('tpu', tpu)} was given, but JAX found only {', '.join(devices)}. On a TPU VM run "
            'pip install "jax[tpu]" and leave JAX_PLATFORMS unset; elsewhere leave tpu out.'
        )
    count = len(devices)
    chosen = None
    if layout == "tensor":
        if count % group:
            raise ValueError(
                f"{option('tensor_devices', group)} does not divide the number of devices, {count}; "
                f"change it or use {option('layout', 'data')}."
            )
        shape, axes = (count // group, group), [sharding.BATCH, sharding.MODEL]
        chosen = sharding.TensorParallel(keras.distribution.DeviceMesh(shape, axes, devices))
    elif count > 1 and layout == "sharded":
        chosen = sharding.FullySharded(keras.distribution.DeviceMesh((count,), [sharding.BATCH], devices))
    elif count > 1:
        # The pipelines cut each batch themselves; Keras's own sharding refuses them.
        chosen = keras.distribution.DataParallel(devices=devices, auto_shard_dataset=False)
    keras.distribution.set_distribution(chosen)


def _use_strategy(layout: Layout, tpu: str | None, several: bool) -> None:
    import tensorflow as tf

    if layout != "data":
        raise ValueError(
            f"{option('layout', layout)} is not available on TensorFlow, where Keras cannot split weights; "
            f"use {option('layout', 'data')}, or set KERAS_BACKEND to jax or torch."
        )
    if several:
        raise ValueError(_ONE_TENSORFLOW_HOST)
    if tf.distribute.has_strategy():
        return
    if tpu or tf.config.list_physical_devices("TPU"):
        strategy = _tpu_strategy(tpu or "local")
    else:
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        if len(devices) == 1:
            return
        strategy = tf.distribute.MirroredStrategy([device.name for device in devices])
    check_one_host(strategy)
    tf.distribute.experimental_set_strategy(strategy)


def _tpu_strategy(name: str) -> Any:
    import tensorflow as tf

    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    except (ValueError, RuntimeError, tf.errors.OpError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"TensorFlow could not start the TPU {name!r} ({reason}). On a TPU VM use "
            f"{option('tpu', 'local')} with TensorFlow's TPU build; elsewhere leave tpu out."
        ) from error


_ONE_TENSORFLOW_HOST = (
    "Training on several hosts is not available on TensorFlow: Keras's fit fails under "
    "MultiWorkerMirroredStrategy, and the workers of a TPU pod cannot run a Python input pipeline. "
    "Set KERAS_BACKEND=jax, or torch for GPUs."
)


def check_one_host(strategy: Any) -> None:
    import tensorflow as tf

    workers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    if workers or getattr(strategy.extended, "num_hosts", 1) > 1:
        raise ValueError(_ONE_TENSORFLOW_HOST)


def _idle_gpus(cluster: Cluster) -> str:
    if (cluster.backend, cluster.platform, cluster.processes) == ("torch", "gpu", 1):
        import torch

        if (present := torch.cuda.device_count()) > 1:
            return f" To use all {present} GPUs, start the script with torchrun --nproc_per_node={present}."
    return ""
