"""Where a data set's images are kept: random access to each, without decoding it."""

from __future__ import annotations

import array
import os
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from keras_vit._utils.tensors import to_numpy
from keras_vit.data.images.decode import is_encoded, name_of


class Store(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any:
        """The image in any form that `decode` takes."""

    def name(self, index: int) -> str:
        """What to call the image in messages and reports."""

    def signature(self, index: int) -> bytes:
        """Bytes that change with the image but not with the place of the data set."""


class FileStore:
    """Paths under one root, packed in one buffer: millions of `str` objects take three times the memory."""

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

    def signature(self, index: int) -> bytes:
        size = os.path.getsize(self[index]) if os.path.exists(self[index]) else None
        return os.fsencode(f"{os.path.basename(self[index])}:{size}")

    def relative(self, index: int) -> str:
        return os.fsdecode(bytes(self._packed[self._ends[index] : self._ends[index + 1]]))


class MemoryStore:
    """A batch array, which may be memory-mapped, or a list of arrays, PIL images, paths or bytes."""

    def __init__(self, images: Any) -> None:
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Any:
        return self._images[index]

    def name(self, index: int) -> str:
        return name_of(self[index]) or f"image {index}"

    def signature(self, index: int) -> bytes:
        image = self[index]
        if isinstance(image, bytes | bytearray):
            return bytes(image)
        if is_encoded(image):
            return FileStore(paths=[os.fsdecode(image)]).signature(0)
        return np.ascontiguousarray(to_numpy(image)).tobytes()
