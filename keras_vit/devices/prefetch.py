"""Fetching batches and sending them to the device ahead of the step, without ever blocking on the device."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import keras
import numpy as np

from keras_vit.devices import collectives

Batches = Generator[Any, None, None]

_BATCHES_AHEAD = 2
# One step runs while the next is queued. More would only delay a checkpoint that a signal asks for.
_STEPS_IN_FLIGHT = 2
_POLL_SECONDS = 0.001


class Prefetcher:
    """Iterates over `open_batches()`, which a thread reads ahead.

    Args:
        check: Called now and then while waiting; it may raise to end the wait.

    Attributes:
        waited: The seconds so far in which the device had no work and the next batch was not ready.
    """

    def __init__(self, open_batches: Callable[[], Batches], check: Callable[[], None] = lambda: None) -> None:
        self._open_batches, self._check = open_batches, check
        self._device = {"jax": _JaxDevice, "torch": _TorchDevice}.get(keras.backend.backend(), _Device)()
        self._readers: list[_Reader] = []
        self._running: collections.deque[Callable[[], bool]] = collections.deque()
        self.waited = 0.0

    def __iter__(self) -> Iterator[Any]:
        self._readers.append(reader := _Reader(self._open_batches(), self._device.send))
        while True:
            if error := self._wait(reader, reader.taken, lambda: False):
                raise error
            if reader.taken == reader.made:
                return
            yield self._device.receive(reader.take())

    def dispatched(self, outputs: Any) -> None:
        """Note a step that the device has been given, by what it will return."""
        if is_done := self._device.watch(outputs):
            self._running.append(is_done)

    def wait_for(self, number: int, give_up: Callable[[], bool]) -> BaseException | None:
        """Wait until batch `number` is ready and the device has room, or return why it never will be."""
        reader = self._readers[-1]
        if isinstance(self._device, _JaxDevice):
            # On an accelerator Keras holds that batch already, and takes the next before it runs the step.
            number = max(number, reader.taken)
        return self._wait(reader, number, give_up)

    def _wait(self, reader: _Reader, number: int, give_up: Callable[[], bool]) -> BaseException | None:
        while True:
            while self._running and self._running[0]():
                self._running.popleft()
            settled = reader.is_settled(number)
            if (settled and len(self._running) < _STEPS_IN_FLIGHT) or give_up():
                return reader.error if reader.made <= number else None
            self._check()
            began = time.monotonic()
            if settled:
                time.sleep(_POLL_SECONDS)
            else:
                reader.wait_for(number, _POLL_SECONDS if self._running else 0.05)
            if not self._running:
                self.waited += time.monotonic() - began

    def close(self) -> None:
        for reader in self._readers:
            reader.close()


class _Reader:
    """One pass over the batches, in a thread."""

    def __init__(self, batches: Batches, send: Callable[[Any], Any]) -> None:
        self.made = self.taken = 0
        self.error: BaseException | None = None
        self._ready: collections.deque[Any] = collections.deque()
        self._ended = self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._read, args=(batches, send), daemon=True)
        self._thread.start()

    def _read(self, batches: Batches, send: Callable[[Any], Any]) -> None:
        try:
            for batch in map(send, batches):
                with self._changed:
                    self._ready.append(batch)
                    self.made += 1
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._closed or len(self._ready) < _BATCHES_AHEAD)
                if self._closed:
                    break
        except BaseException as error:
            self.error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()
            batches.close()

    def is_settled(self, number: int) -> bool:
        return self._ended or self.made > number

    def wait_for(self, number: int, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_settled(number), seconds)

    def take(self) -> Any:
        with self._changed:
            self.taken += 1
            self._changed.notify_all()
            return self._ready.popleft()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(timeout=10)  # A read that hangs must not hold up the end of the program.
        self._ready.clear()


class _Device:
    """TensorFlow's, which copies each batch itself."""

    def send(self, batch: Any) -> Any:
        """Start the copy. This runs in the reading thread."""
        return batch

    def receive(self, sent: Any) -> Any:
        return sent

    def watch(self, outputs: Any) -> Callable[[], bool] | None:
        """A test, which never blocks, of whether the step that gives `outputs` is over."""
        return None


class _JaxDevice(_Device):
    def __init__(self) -> None:
        self._distribution = keras.distribution.distribution()  # Keras keeps it for each thread.
        self._alone = collectives.rank_and_count()[1] == 1

    def send(self, batch: Any) -> Any:
        # On several hosts Keras accepts only the local part, which it sends one batch ahead itself.
        return _map_arrays(self._put, batch) if self._alone else batch

    def _put(self, array: np.ndarray) -> Any:
        import jax

        active = self._distribution
        return jax.device_put(array, active and active.get_data_layout(array.shape).backend_layout)

    def watch(self, outputs: Any) -> Callable[[], bool] | None:
        return next(
            (leaf.is_ready for leaf in keras.tree.flatten(outputs) if hasattr(leaf, "is_ready")), None
        )


class _TorchDevice(_Device):
    """A copy from pageable memory would wait for every queued kernel, so it goes pinned, on a side stream."""

    def __init__(self) -> None:
        import torch

        self._place = keras.ops.zeros(()).device
        self._is_cuda = self._place.type == "cuda"
        # Under a split layout Keras takes batches from the host.
        split = isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)
        self._stream = torch.cuda.Stream(self._place) if self._is_cuda and not split else None

    def send(self, batch: Any) -> Any:
        import torch

        def put(array: np.ndarray) -> Any:
            own = torch.from_numpy(np.require(array, requirements=["C", "W"]))
            return own.pin_memory().to(self._place, non_blocking=True)

        if self._stream is None:
            return batch
        with torch.cuda.device(self._place), torch.cuda.stream(self._stream):
            return _map_arrays(put, batch), self._stream.record_event()

    def receive(self, sent: Any) -> Any:
        import torch

        if self._stream is None:
            return sent
        batch, copied = sent
        stream = torch.cuda.current_stream(self._place)
        stream.wait_event(copied)
        for leaf in keras.tree.flatten(batch):
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                leaf.record_stream(stream)  # Or its memory could be reused while the step reads it.
        return batch

    def watch(self, outputs: Any) -> Callable[[], bool] | None:
        import torch

        return torch.cuda.current_stream(self._place).record_event().query if self._is_cuda else None


def _map_arrays(function: Callable[[np.ndarray], Any], batch: Any) -> Any:
    """Other types are left to Keras, which has its own rules for them."""

    def one(leaf: Any) -> Any:
        is_plain = isinstance(leaf, np.ndarray) and leaf.dtype in (np.uint8, np.int32, np.float32)
        return function(leaf) if is_plain else leaf

    return keras.tree.map_structure(one, batch)
