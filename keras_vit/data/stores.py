"""Where a data set's images are kept: random access to each, without decoding it."""

from __future__ import annotations

import array
import os
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from keras_vit.data.images.decode import name_of


class Store(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any:
        """The image in any form that `decode` takes."""

    def name(self, index: int) -> str:
        """What to call the image in messages and reports."""


class FileStore:
    """Paths under one root, packed in one buffer: millions of `str` objects take three times the memory."""

    # Whether its classes are folders that we sorted, and not in an order that was declared.
    has_guessed_order = False

    def __init__(self, root: str = "", paths: Iterable[str] = ()) -> None:
        self._root, self._absolute_root = root, os.path.abspath(root)
        self._packed, self._ends = bytearray(), array.array("q", [0])
        for path in paths:
            self.append(path)

    def append(self, path: str) -> None:
        """Add a path that is relative to the root, or absolute."""
        self._packed += os.fsencode(path)
        self._ends.append(len(self._packed))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> str:
        return os.path.join(self._absolute_root, self.relative(index))

    def name(self, index: int) -> str:
        return os.path.join(self._root, self.relative(index))

    def relative(self, index: int) -> str:
        return os.fsdecode(bytes(self._packed[self._ends[index] : self._ends[index + 1]]))


class MemoryStore:
    """A batch array, which may be memory-mapped, or a list of arrays, PIL images, paths or bytes."""

    def __init__(self, images: Any, names: Sequence[str] = ()) -> None:
        self._images, self._names = images, names

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Any:
        return self._images[index]

    def name(self, index: int) -> str:
        return self._names[index] if self._names else name_of(self[index]) or f"image {index}"
