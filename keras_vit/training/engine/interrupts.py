"""Holding back Ctrl-C and SIGTERM until the model is in a state to be saved and used."""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# A launcher passes on the Ctrl-C that the terminal has already sent to every process.
_SAME_PRESS_SECONDS = 1.0


class Interrupts:
    """Keeps the exception that a signal would have raised, for the loop to raise between two batches.

    Args:
        saving: The run has a folder, so it ends the update in hand and saves, unless Ctrl-C comes again.
    """

    def __init__(self, saving: bool) -> None:
        self._saving = saving
        self.pending: BaseException | None = None
        self._presses, self._pressed_at = 0, -math.inf

    def raise_if_urgent(self) -> None:
        if self.pending and (not self._saving or self._presses > 1):
            raise self.pending

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in signal.valid_signals():
                    handler = previous = signal.getsignal(number)
                    if number == signal.SIGTERM and self._saving:
                        handler = _terminate
                    if callable(handler):
                        restore.callback(signal.signal, number, previous or signal.SIG_DFL)
                        signal.signal(number, functools.partial(self._handle, handler))
            yield

    def _handle(self, handler: Callable[..., Any], *arguments: Any) -> None:
        try:
            handler(*arguments)
        except SystemExit as error:
            self.pending = error
        except KeyboardInterrupt as error:
            self.pending = self.pending or error
            if time.monotonic() - self._pressed_at > _SAME_PRESS_SECONDS:
                self._presses, self._pressed_at = self._presses + 1, time.monotonic()
            if self._presses > 2:  # Something hangs.
                raise


def _terminate(*_: Any) -> None:
    raise terminated()


def terminated() -> SystemExit:
    return SystemExit(128 + signal.SIGTERM)
