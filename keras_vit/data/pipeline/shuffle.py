"""Which images make up the batch of each step."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np


class EpochOrder:
    """An endless stream of positions below `length`, shuffled anew each epoch and readable at any point.

    grain's own shuffle (0.2.19) takes milliseconds per index on small sets, and drops an element
    when the length is one more than a large power of four.
    """

    def __init__(self, length: int, seed: int) -> None:
        self._length, self._seed = length, seed
        self._recent: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochOrder, (self._length, self._seed)

    def at(self, step: int, rows: np.ndarray, batch_size: int, repeats: int = 1) -> np.ndarray:
        """The images in `rows` of a batch. Repeats are spread out, so that mixing pairs different images."""
        distinct = -(-batch_size // repeats)
        epochs, places = np.divmod(step * distinct + rows % distinct, self._length)
        images = np.empty(len(rows), np.int64)
        for epoch in np.unique(epochs):
            images[epochs == epoch] = self._permutation(int(epoch))[places[epochs == epoch]]
        return images

    def _permutation(self, epoch: int) -> np.ndarray:
        with self._lock:
            if epoch not in self._recent:
                # Workers on either side of an epoch's end need two.
                if len(self._recent) == 2:
                    del self._recent[next(iter(self._recent))]
                self._recent[epoch] = np.arange(self._length, dtype=np.uint32)
                np.random.default_rng([self._seed, epoch]).shuffle(self._recent[epoch])
            return self._recent[epoch]
