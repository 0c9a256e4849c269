"""Locks on a disk or in a bucket. None outlives its process for long, however that ended."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import filelock

from keras_vit._utils.options import option

# A lease is rewritten this often, and counts as abandoned after standing still for _MISSED_BEATS of them.
BEAT_SECONDS = 10.0
_MISSED_BEATS = 4


class InUseError(OSError):
    """Another process holds the lock."""


def _in_use(folder: str, holder: str = "") -> OSError:
    return InUseError(
        f"Another run{holder} is using {folder}. Wait for it, stop it, or choose another {option('run_dir')}."
    )


class LocalLock:
    """A lock of the operating system, which frees it when the process dies."""

    def __init__(self, path: str, folder: str) -> None:
        self._lock = filelock.FileLock(path)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise _in_use(folder) from None

    def confirm(self) -> None:
        """Nothing can take this lock away."""

    def release(self) -> None:
        self._lock.release()


class _LeaseFile:
    def __init__(self, store: Any, path: str, folder: str) -> None:
        self._store, self._path, self._folder = store, path, folder
        self._name = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n"

    def check_free(self) -> None:
        """Watch the file until it goes, and raise if its holder shows itself. An abandoned one is removed."""
        if (seen := self._read()) is not None:
            for _ in range(10 * _MISSED_BEATS):
                time.sleep(BEAT_SECONDS / 10)
                if (now := self._read()) is None:
                    break
                if now != seen:
                    raise self._taken(now)
            else:
                with contextlib.suppress(Exception):  # A reader may lack the right to.
                    self._store.rm_file(self._path)

    def _taken(self, text: str) -> OSError:
        holder = text.partition("\n")[0]
        return _in_use(self._folder, f" ({holder})")

    def _read(self) -> str | None:
        self._store.invalidate_cache()
        try:
            return self._store.cat_file(self._path).decode(errors="replace")
        except FileNotFoundError:
            return None
        except Exception as error:  # Each store's client has errors of its own.
            raise self._unreachable(error) from error

    def _write(self, beat: int) -> None:
        try:
            self._store.pipe_file(self._path, f"{self._name}{beat}\n".encode())
        except Exception as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: Exception) -> OSError:
        return OSError(
            f"{self._folder} cannot be used ({type(error).__name__}: {error}). "
            "Check that the bucket exists and that this machine may read and write it."
        )


class Lease(_LeaseFile):
    """The lock for an object store: a file that its holder keeps changing. No clocks are compared."""

    def __init__(self, store: Any, path: str, folder: str) -> None:
        super().__init__(store, path, folder)
        self.check_free()
        self._write(0)
        # Of two runs that start together, the later writer wins and the other sees that here.
        time.sleep(BEAT_SECONDS / 10)
        self.confirm()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def confirm(self) -> None:
        """Raise if another run took over, as it may while this one is suspended."""
        text = self._read()
        if text and not text.startswith(self._name):
            raise self._taken(text)

    def release(self) -> None:
        self._done.set()
        self._thread.join()
        with contextlib.suppress(Exception):  # A lease left behind expires.
            self.confirm()
            self._store.rm_file(self._path)

    def _beat(self) -> None:
        beat = 0
        while not self._done.wait(BEAT_SECONDS):
            beat += 1
            # A failed beat is tried again; a lost lease stops the run at its next write.
            with contextlib.suppress(OSError):
                self.confirm()
                self._write(beat)


def run_once(
    work: Callable[[], None], done: Callable[[], bool], path: str, task: str, store: Any = None
) -> None:
    """Of all processes that call this, one does the `work`, and the others wait until it is `done`.

    `path` is the lock: local, or in the fsspec `store`. If its holder dies, another takes over. Where no
    lock can be written, the work is done without one. `task` ends "Waiting for another process to".
    """
    with contextlib.ExitStack() as held:
        for attempt in itertools.count():
            try:
                if store:
                    # Not even `done` is asked meanwhile, since a bucket shows a folder file by file.
                    _LeaseFile(store, path, path).check_free()
                if done():
                    return
                if not store:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                held.callback((Lease(store, path, path) if store else LocalLock(path, path)).release)
            except InUseError:
                if not attempt:
                    print(f"Waiting for another process to {task}.", file=sys.stderr, flush=True)
                time.sleep(BEAT_SECONDS / 50)
                continue
            except (OSError, NotImplementedError):
                pass
            break
        if not done():
            work()
