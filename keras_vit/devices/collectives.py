"""Communication between a run's processes. Every process must make the same calls in the same order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_vit._utils.tensors import to_numpy

_MESSAGE_BYTES = 2000


def rank_and_count() -> tuple[int, int]:
    """This process's index, and how many there are."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.process_index(), jax.process_count()
    if keras.backend.backend() == "torch":
        import torch.distributed

        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def is_chief() -> bool:
    """Whether this is the process that prints and writes."""
    return rank_and_count()[0] == 0


def gather(value: Any) -> np.ndarray:
    """Every process's `value`, stacked to (processes, ...)."""
    value = np.asarray(value)
    count = rank_and_count()[1]
    if count == 1:
        return value[None]
    # As bytes, because neither backend carries every dtype unchanged.
    data = np.frombuffer(value.tobytes(), np.uint8).copy()
    if keras.backend.backend() == "jax":
        from jax.experimental import multihost_utils

        gathered = np.array(multihost_utils.process_allgather(data))
    else:
        import torch

        own = keras.ops.convert_to_tensor(data)
        parts = [torch.empty_like(own) for _ in range(count)]
        torch.distributed.all_gather(parts, own)
        gathered = torch.stack(parts).cpu().numpy()
    return gathered.view(value.dtype).reshape(count, *value.shape)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Wait for every process at the end of the block, and fail on all if it failed on one.

    Otherwise the others would wait for ever for a process that has met a full disk.
    """
    try:
        yield
    except Exception as error:
        _share(str(error) or type(error).__name__)
        raise
    for rank, message in enumerate(_share("")):
        if message:
            raise OSError(f"Process {rank} stopped: {message}")


def _share(text: str) -> list[str]:
    data = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    return [row.tobytes().decode(errors="ignore").strip() for row in gather(np.frombuffer(data, np.uint8))]


def saver(model: keras.Model) -> Callable[[Path], None]:
    """How the chief saves `model`, whole and loadable on one device. Every process calls this."""
    rank, count = rank_and_count()
    if count == 1:
        return model.save
    # Only one process may write, but `save` on a distributed model needs them all.
    arrays = [array for array in map(to_numpy, model.weights) if rank == 0]

    def save(path: Path) -> None:
        active = keras.distribution.distribution()
        keras.distribution.set_distribution(None)
        try:
            description = keras.saving.serialize_keras_object(model)
            description.pop("compile_config", None)
            copy = keras.saving.deserialize_keras_object(description)
            copy.set_weights(arrays)
            copy.save(path)
        finally:
            keras.distribution.set_distribution(active)

    return save


def assign(variable: keras.Variable, array: np.ndarray) -> None:
    """Set a variable to a whole value that every process has."""
    if not getattr(variable.value, "is_fully_addressable", True):
        import jax

        # Given a plain array, JAX would send it from every host to every other, to compare them.
        array = jax.make_array_from_callback(array.shape, variable.value.sharding, array.__getitem__)
    variable.assign(array)
