"""Bounded, checksummed reads from a zip: both `.npz` and PyTorch files are zips."""

from __future__ import annotations

import contextlib
import io
import struct
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.errors import DAMAGED, blaming, brief

_CHUNK = limits.MIB


class _BoundedFile(io.FileIO):
    """`zipfile` fetches the whole directory in one read, whatever size the file claims for it."""

    def read(self, size: int | None = -1, /) -> bytes:
        limits.at_most("bytes of zip directory", size or 0, limits.HEADER_BYTES)
        return super().read(size)


class Archive:
    """An open zip. `sizes` gives each member's unpacked bytes, and `comment` joins all its comments."""

    def __init__(self, path: Path) -> None:
        self.path = path
        file, file_bytes = _BoundedFile(path), path.stat().st_size
        weakref.finalize(self, file.close)
        with self._guarded():
            self._zip = zipfile.ZipFile(file)
            members = self._zip.infolist()
            limits.at_most("zip members", len(members), limits.TENSORS)
            limits.check_expansion(sum(member.file_size for member in members), file_bytes)
            self.sizes = {member.filename: member.file_size for member in members}
            if len(self.sizes) != len(members):
                raise zipfile.BadZipFile("two members have one name")
            for member in members:
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile(f"{brief(member.filename)} has an unusual compression")
                if not 0 <= member.header_offset < file_bytes:
                    raise zipfile.BadZipFile(f"{brief(member.filename)} starts outside the file")
        self.comment = b"".join([self._zip.comment, *(member.comment for member in members)])
        self._streams: dict[str, IO[bytes]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        with blaming(self.path):
            try:
                yield
            # RuntimeError is how zipfile reports encryption and features it lacks.
            except (
                zipfile.BadZipFile,
                EOFError,
                RuntimeError,
                UnicodeError,
                struct.error,
                zlib.error,
            ) as error:
                raise ValueError(f"it is not a whole zip archive ({error!s:.200}). {DAMAGED}") from error

    def head(self, name: str, length: int) -> bytes:
        """At most the first `length` bytes of a member."""
        with self._guarded(), self._zip.open(name) as stream:
            return stream.read(length)

    def read(self, name: str, start: int, length: int) -> np.ndarray:
        """A range of a member, as uint8. Ranges asked for in order cost one pass, which checks the CRC."""
        data = np.empty(length, np.uint8)
        with self._lock, self._guarded():
            stream = self._streams.pop(name, None)
            if stream is None or stream.tell() > start:
                stream = self._zip.open(name)
            # Seeking would switch the checksum off.
            while (position := stream.tell()) < start + length:
                chunk = stream.read(min(_CHUNK, (start if position < start else start + length) - position))
                if not chunk:
                    raise EOFError(f"{brief(name)} ends early")
                if position >= start:
                    data[position - start : position - start + len(chunk)] = np.frombuffer(chunk, np.uint8)
            if position < self.sizes[name]:
                self._streams[name] = stream
        return data

    def verify(self) -> None:
        """Read every member against its checksum."""
        with self._guarded():
            if name := self._zip.testzip():
                raise zipfile.BadZipFile(f"{brief(name)} fails its checksum")
