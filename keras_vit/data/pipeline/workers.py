"""grain's worker processes, made safe for scripts without a `__main__` guard and for signals."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker
from types import ModuleType
from typing import Any

import grain
from PIL import Image, ImageFile

from keras_vit._utils.options import option
from keras_vit.data.pipeline import worker_main

# A worker's results that may be on their way at once: in its hand, in two queues and between those.
_IN_FLIGHT = 4
_START_LOCK = threading.Lock()


def in_threads(make: Callable[[int], Any], count: int, threads: int, ahead: int = 0) -> grain.IterDataset:
    """`make(0)` to `make(count - 1)`, in order. Without threads, the caller makes each when it asks."""
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads and max(threads, ahead) + 1)
    return grain.MapDataset.range(count).map(make).to_iter_dataset(options)


class InProcesses(grain.IterDataset):
    """`in_threads` in each of several processes, which take turns. `item_bytes` is the size of a result."""

    def __init__(
        self, make: Callable[[int], Any], count: int, processes: int, threads: int, item_bytes: int
    ) -> None:
        super().__init__()
        self.make, self.count, self.processes, self.threads = make, count, processes, threads
        self.item_bytes = item_bytes

    def __iter__(self) -> grain.DatasetIterator:
        return _Turns(self)

    def start(self, numbers: range) -> grain.DatasetIterator:
        """One process, which is running when this returns."""
        if hasattr(signal, "pthread_sigmask"):
            # The process inherits this thread's mask, which protects it until its script runs.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        made = in_threads(
            functools.partial(_after_greeting, self.make, numbers), len(numbers) + 1, self.threads
        )
        # Writing to shared memory that is full kills a process, and Docker's default is 64 MB.
        needed = 2 * _IN_FLIGHT * self.processes * self.item_bytes
        roomy = not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free > needed
        # Windows frees shared memory with its last handle, which the worker closes before we open ours.
        shares = roomy and sys.platform != "win32"
        options = grain.experimental.DatasetOptions(min_shm_size=2**16 if shares else sys.maxsize)
        worker = iter(
            grain.experimental.WithOptionsIterDataset(made, options).mp_prefetch(
                grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=1),
                functools.partial(_follow_parent, Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
            )
        )
        next(worker)
        return worker


class _Turns(grain.DatasetIterator):
    def __init__(self, source: InProcesses) -> None:
        super().__init__()
        self._source = source
        self._workers: list[grain.DatasetIterator] = []
        self.set_state({"next_index": 0})

    def __next__(self) -> Any:
        if self._next >= self._source.count:
            self._stop()
            raise StopIteration
        if not self._workers:
            raise ValueError("These batches are closed; call iter() on the data set again.")
        try:
            item = next(self._workers[(self._next - self._first) % len(self._workers)])
        except RuntimeError as error:
            if "terminated unexpectedly" not in str(error):
                raise
            raise RuntimeError(
                "A worker process of the input pipeline died, most often for lack of memory; "
                f"use fewer processes, or {option('processes', 0)} for threads."
            ) from error
        self._next += 1
        return item

    def get_state(self) -> dict[str, Any]:
        return {"next_index": self._next}

    def set_state(self, state: dict[str, Any]) -> None:
        self._stop()
        self._first = self._next = state["next_index"]
        left, processes = range(self._first, self._source.count), self._source.processes
        shares = [left[turn::processes] for turn in range(min(processes, len(left)))]
        if os.name == "posix":
            resource_tracker.ensure_running()  # Starting it later would unblock the signals.
        with _START_LOCK, _own_script(), ThreadPoolExecutor(processes) as pool:
            self._workers = list(pool.map(self._source.start, shares))

    def close(self) -> None:
        super().close()
        self._stop()

    def _stop(self) -> None:
        # Side by side, since each may take a second.
        workers, self._workers = self._workers, []
        if sys.is_finalizing():
            return  # grain has already ended them.
        closing = [threading.Thread(target=worker.close) for worker in workers]
        with contextlib.suppress(RuntimeError):  # No thread starts once Python has begun to exit.
            for thread in closing:
                thread.start()
            for thread in closing:
                thread.join()


@contextlib.contextmanager
def _own_script() -> Iterator[None]:
    """A spawned process first runs its parent's script again, so show it `worker_main` as that script."""
    users = sys.modules["__main__"]
    ours = ModuleType("__main__")
    vars(ours).update(vars(users), __spec__=None, __file__=worker_main.__file__)
    sys.modules["__main__"] = ours
    try:
        yield
    finally:
        sys.modules["__main__"] = users


def _after_greeting(make: Callable[[int], Any], numbers: range, position: int) -> Any:
    return make(numbers[position - 1]) if position else "ready"


def _follow_parent(max_pixels: int | None, load_truncated: bool, *_: int) -> None:
    """Take over the parent's settings of Pillow, and end with the parent, even after `kill -9`."""
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = max_pixels, load_truncated
    parent = multiprocessing.parent_process()
    assert parent

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
