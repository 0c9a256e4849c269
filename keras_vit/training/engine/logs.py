"""The log of a run: on the terminal, as `log.csv` and for TensorBoard.

A row covers the steps since the row before it. Rows travel in the checkpoints and the files are rewritten
from them, so a resumed run's log has no gap and no step twice.
"""

from __future__ import annotations

import csv
import io
import itertools
import math
import sys
import time
import warnings
from collections.abc import Mapping

import numpy as np
from tqdm import tqdm

from keras_vit._utils.extras import require
from keras_vit.storage.files import HeldOpenError
from keras_vit.storage.folder import Folder
from keras_vit.storage.run import LOG, TENSORBOARD

Row = dict[str, float]
_POSITION = ("step", "epoch")
# These are averaged over seconds, and the others over steps.
_OVER_TIME = ("images_per_second", "input_wait", "flops_utilization")


def is_validated(row: Row) -> bool:
    return "val_loss" in row


def epoch_summaries(rows: list[Row]) -> list[Row]:
    """Per epoch: training figures averaged over its steps, with its last rate and its validation figures."""
    summaries, start = [], 0.0
    for _, group in itertools.groupby(rows, key=lambda row: row["epoch"]):
        members = list(group)
        lengths = [b - a for a, b in itertools.pairwise([start, *(row["step"] for row in members)])]
        summary = {name: value for name, value in members[-1].items() if name not in _POSITION}
        for name in summary:
            if len(members) > 1 and name != "learning_rate" and all(name in row for row in members):
                weights = lengths
                if name in _OVER_TIME:
                    weights = [n / row["images_per_second"] for n, row in zip(lengths, members, strict=True)]
                summary[name] = float(np.average([row[name] for row in members], weights=weights))
        summaries.append(summary)
        start = members[-1]["step"]
    return summaries


class LogFiles:
    """Keeps `log.csv`, and TensorBoard's events if asked, equal to the rows."""

    def __init__(self, folder: Folder, tensorboard: bool) -> None:
        self._folder = folder
        self._events = _Events(folder) if tensorboard and _has_tensorboard() else None
        self._due = -math.inf

    def write(self, rows: list[Row], *, now: bool = False) -> None:
        if not now and time.monotonic() < self._due:
            return
        text = io.StringIO()
        columns = dict.fromkeys(itertools.chain(_POSITION, *rows))
        writer = csv.DictWriter(text, list(columns), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({name: v if name in _POSITION else f"{v:.7g}" for name, v in row.items()})
        if self._events:
            self._events.write(rows)
        try:
            self._folder.write(LOG, text.getvalue().encode())
            self._due = time.monotonic() + 5
        except OSError as error:
            if not isinstance(error.__cause__, HeldOpenError):
                raise
            self._due = time.monotonic() + 120  # Each try waits for the file.
            warnings.warn(
                f"{error.__cause__} to let it catch up. The run goes on; if it ends first, the same command "
                "again completes the log.",
                stacklevel=2,
            )


def complete(folder: Folder, rows: list[Row]) -> None:
    """For a finished run, whose log another program may have held open to the end."""
    if folder.exists(LOG):
        with folder.open(LOG) as file:
            written = file.read().count(b"\n") - 1
        if written < len(rows):
            LogFiles(folder, tensorboard=False).write(rows)


def _has_tensorboard() -> bool:
    try:
        require("tensorboard", "scale", "Writing logs for TensorBoard")
    except ImportError as error:
        warnings.warn(f"{error} {LOG} has the same metrics.", stacklevel=2)
        return False
    return True


class _Events:
    """TensorBoard's own writers need TensorFlow to reach a bucket, so its records are collected here."""

    def __init__(self, folder: Folder) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder = folder
        for name in folder.names_in(TENSORBOARD):  # They may hold steps that are about to be repeated.
            if name.endswith(".keras_vit"):
                folder.remove(f"{TENSORBOARD}/{name}")
        self._name = f"{TENSORBOARD}/events.out.tfevents.{time.time_ns()}.keras_vit"
        self._data = io.BytesIO()
        self._records = RecordWriter(self._data)
        self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        self._seen: set[tuple[float, str]] = set()

    def write(self, rows: list[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        for row in rows:
            if names := [n for n in row if n not in _POSITION and (row["step"], n) not in self._seen]:
                event = Event(wall_time=time.time(), step=int(row["step"]))
                for name in names:
                    event.summary.value.add(tag=name, simple_value=row[name])
                    self._seen.add((row["step"], name))
                self._records.write(event.SerializeToString())
        self._folder.grow(self._name, self._data.getvalue())


class Console:
    """Progress on stderr. `verbose`: 0 is silent, 1 a bar, 2 a line per row, `"auto"` a bar on a terminal."""

    def __init__(self, verbose: int | str, steps: int) -> None:
        self._verbose = (1 if sys.stderr.isatty() else 2) if verbose == "auto" else verbose
        self._steps = steps
        self._bar: tqdm | None = None

    @property
    def has_bar(self) -> bool:
        return self._verbose == 1

    def say(self, text: str) -> None:
        if self._verbose:
            tqdm.write(text, file=sys.stderr)

    def begin(self, step: int) -> None:
        if self.has_bar:
            self._bar = tqdm(
                total=self._steps, initial=step, unit="step", file=sys.stderr, dynamic_ncols=True
            )

    def advance(self, figures: Mapping[str, float] | None) -> None:
        if self._bar is not None:
            if figures:
                self._bar.set_postfix_str(_figures(figures), refresh=False)
            self._bar.update()

    def show(self, row: Row) -> None:
        if self._bar is None or is_validated(row):
            self.say(f"step {row['step']}/{self._steps}, epoch {row['epoch']}: {_figures(row)}")
        else:
            self._bar.set_postfix_str(_figures(row), refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _figures(row: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in row.items() if name not in _POSITION)
