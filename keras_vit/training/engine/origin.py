"""Whether a model has the weights that a stored run began with.

A script without a seed draws other initial values at each start, and must still be able to continue its run.
So there are two hashes: one of every weight, and one of those that were not drawn at random.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib

import keras
import numpy as np

from keras_vit._utils.own_code import is_own
from keras_vit._utils.tensors import to_numpy
from keras_vit.layers.base import Composite
from keras_vit.layers.initializers import is_as_drawn
from keras_vit.models.graph.fingerprint import weights_hash
from keras_vit.models.graph.lookup import find_layers

_ALL_RANDOM = "random"
# Training changes a model in place, and a notebook's cell may then be run again with that model.
_LEFT_BY_A_RUN: dict[tuple[str, str], Origin] = {}


@dataclasses.dataclass(frozen=True)
class Origin:
    exact: str
    given: str
    is_partly_random: bool

    @classmethod
    def of(cls, model: keras.Model, run: str) -> Origin:
        """Every process calls this. `run` is the address of the run's folder."""
        ours = {
            id(v) for layer in find_layers(model, Composite) if not is_own(type(layer)) for v in layer.weights
        }
        every, drawn = hashlib.sha256(), 0
        hashes: dict[str, list[bytes]] = collections.defaultdict(list)
        trained, size = set(), 0
        for variable in model.weights:
            array = np.ascontiguousarray(to_numpy(variable))
            every.update(own := hashlib.sha256(array.tobytes()).digest())
            size += array.size
            if is_as_drawn(array):
                drawn += array.size
                continue
            # Keras's layers do not tell what they drew, but only training makes a bias or a norm uneven.
            hashes[layer := "" if id(variable) in ours else variable.path.rpartition("/")[0]].append(own)
            if not layer or (array.ndim == 1 and (array != array[:1]).any()):
                trained.add(layer)
        if 2 * drawn > size:  # Even the rest may be random, such as positions that were resized.
            trained.discard("")
        kept = b"".join(each for layer in hashes if layer in trained for each in hashes[layer])
        given = hashlib.sha256(kept).hexdigest() if kept else _ALL_RANDOM
        found = cls(every.hexdigest(), given, bool(drawn or hashes.keys() - trained))
        return _LEFT_BY_A_RUN.get((run, found.exact), found)

    def matches(self, stored: list[str], strictly: bool) -> bool:
        """`strictly`, one random start does not stand for another."""
        return self.exact in stored or (self.given in stored and not (strictly and self.given == _ALL_RANDOM))

    def pass_on(self, model: keras.Model, run: str) -> None:
        """`model` began as this, and has been trained by the run at that address."""
        _LEFT_BY_A_RUN[run, weights_hash(model.weights)] = self
