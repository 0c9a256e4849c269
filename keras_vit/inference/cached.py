"""A model's outputs for a data set, of which the cache spares the images that it has seen."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import PIL

from keras_vit.data import Dataset, InputSpec
from keras_vit.data.reading import content_digests
from keras_vit.devices import collectives
from keras_vit.inference.loop import iter_outputs
from keras_vit.models.graph.fingerprint import fingerprint
from keras_vit.storage.cache import Cache, Folder

# Raise this when the same file and `InputSpec` come to give other pixels.
_DECODER_VERSION = 1


def outputs_of(
    model: keras.Model,
    view: keras.Model,
    name: str,
    data: Dataset,
    batch_size: int,
    folder: Folder | None,
    **how: Any,
) -> Iterator[tuple[int, np.ndarray]]:
    """`cached_outputs` of the view of `model` that `name` stands for. Without a `folder`, nothing is kept."""
    spec = InputSpec.of(model)
    if folder is not None:
        how |= {"model_key": f"{fingerprint(model)} {name}", "digests": content_digests(data)}
        return cached_outputs(view, spec, data, batch_size, folder=folder, **how)
    outputs = enumerate(iter_outputs(view, spec, data, batch_size, **how))
    return ((position, output.values) for position, output in outputs if output.values is not None)


def cached_outputs(
    model: keras.Model,
    spec: InputSpec,
    data: Dataset,
    batch_size: int,
    *,
    folder: Folder | None,
    model_key: str,
    digests: Sequence[bytes],
    together: bool = False,
    **how: Any,
) -> Generator[tuple[int, np.ndarray]]:
    """The position and the float32 vector of each readable image, in any order. Copies are run once.

    Args:
        folder: That of the `Cache`.
        model_key: All that decides what `model` makes of its input.
        digests: From `reading.content_digests`.
        how: Like `together`, for `iter_outputs`.
    """
    first: dict[bytes, int] = {}
    copies = collections.defaultdict(list)
    for position, key in enumerate(digests):
        if first.setdefault(key, position) != position:
            copies[key].append(position)
    missing = np.ones(len(data), bool)

    def rows(key: bytes, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        for position in (first[key], *copies.get(key, ())):
            missing[position] = False
            yield position, values

    with Cache(folder, repr((model_key, spec, _DECODER_VERSION, PIL.__version__))) as cache:
        for key, stored in cache.get(first):
            yield from rows(key, np.frombuffer(stored, "<f4"))
        missing[list(itertools.chain(*copies.values()))] = False
        # Hosts may see different files, and all must run the same batches.
        positions = np.flatnonzero(collectives.gather(missing).any(axis=0) if together else missing)
        keys, saves = [digests[i] for i in positions.tolist()], not together or collectives.is_chief()
        uncached = data.subset(positions)
        outputs = iter_outputs(model, spec, uncached, batch_size, together=together, digests=keys, **how)
        # Not to the loop's end, where it would count the skipped images among the uncached ones alone.
        for key, output in zip(keys, outputs, strict=False):
            if output.values is not None:
                if saves:
                    cache.put(key, output.values.astype("<f4").tobytes())
                yield from rows(key, output.values)
