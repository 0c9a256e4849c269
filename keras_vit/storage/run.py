"""`Run`: the one way to open a run folder. It knows the folder's kind, its settings and its own files.

`settings.json` lists those files. A result, such as the model, is listed with its hash, so one that someone
has changed since is no longer ours. A result that gives way to another goes to `earlier/`, never away.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

import keras
import numpy as np

from keras_vit._utils.options import option
from keras_vit.devices import collectives
from keras_vit.storage.folder import Folder
from keras_vit.storage.migrations import LaterFormat, stamped, upgrade

MODEL, SETTINGS, IMAGES, RESULTS = "model.keras", "settings.json", "images.npz", "results.json"
LOG, SPLIT, ROUNDS, REPORT = "log.csv", "split.csv", "rounds.json", "report.json"
CHECKPOINTS, TENSORBOARD, EARLIER, FINE_TUNING = "checkpoints", "tensorboard", "earlier", "fine_tuning"
LEARNED, EVALUATION = "learned.npz", "evaluation"
REPORT_FILES = (REPORT, "predictions.csv", "report.html")

# By kind: the results, which `publish` writes, and the files that are rewritten as the run goes.
_FILES: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "train": ((MODEL, LEARNED), (LOG, SPLIT, IMAGES)),
    "auto": ((MODEL, LEARNED, *REPORT_FILES), (SPLIT,)),
    "noisy_student": ((MODEL, LEARNED, ROUNDS), ()),
}
_BESIDE_THE_MODEL = (*REPORT_FILES, ROUNDS, LEARNED)
_OF_A_SUITE = (), (RESULTS,)
_IN_FOLDERS = {
    CHECKPOINTS: re.compile(r"(\d+|final)\.(npz|orbax.*)|(out_of_memory|unreadable)\.json"),
    TENSORBOARD: re.compile(r"events\..*\.keras_vit"),
}
_STAGED = ".keras_vit_staged"

RunDir = str | os.PathLike[str]


class OtherRun(ValueError):
    """The folder holds work that this run may not replace."""


class Inner(str):
    """The path of a run that is one step of a larger one."""


class Run(Folder):
    """A context that holds the folder's lock. Every process makes the same calls, and the chief writes.

    Args:
        kind: `"train"`, `"auto"`, `"noisy_student"`, or the name of a suite.
        overwrite: Where the run would be refused, move what is in its way to `earlier/` instead.

    Attributes:
        record: `settings.json`, with its `kind`, `run`, `settings` and `files`; empty if no run wrote one.
    """

    def __init__(self, run_dir: RunDir, kind: str = "train", overwrite: bool = False) -> None:
        super().__init__(run_dir)
        self.kind, self.overwrite, self.is_inner = kind, overwrite, isinstance(run_dir, Inner)
        self._results, self._working = _FILES.get(kind, _OF_A_SUITE)
        self.record: dict[str, Any] = {}

    @classmethod
    def at(cls, run_dir: RunDir | None, kind: str, overwrite: bool) -> contextlib.AbstractContextManager:
        """The run, or a context that gives `None` if no files are kept."""
        return contextlib.nullcontext() if run_dir is None else cls(run_dir, kind, overwrite)

    def __enter__(self) -> Self:
        try:
            with self._writing() as chief:
                if chief:
                    for name in (*_IN_FOLDERS, EARLIER, *self._results, *self._working):
                        self.check_inside(name)  # Now, and not after training.
                    self.lock()
                    self._finish_publishing()
                    for name in ("", CHECKPOINTS):
                        self.remove_partial_files(name)
            while obstacle := self._obstacle():
                self.refuse(*obstacle)
        except BaseException:
            self.unlock()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.unlock()

    def check(self) -> None:
        """Refuse, with nothing locked or written, a folder of another kind or with others' files."""
        self.read()
        if not (self.overwrite or self.exists(_STAGED)) and (obstacle := self._obstacle()):
            self.refuse(*obstacle)

    def expect_report(self) -> None:
        """The run will publish one, so others' files under those names are in its way."""
        self._results = (*self._results, *REPORT_FILES)
        while obstacle := self._obstacle():
            self.refuse(*obstacle)

    def read(self) -> Self:
        """Fill `record`. It needs no lock and no other process."""
        try:
            with self.open(SETTINGS) as file:
                record = upgrade("run", json.load(file), self.address(SETTINGS))
            self.record = record if {"kind", "run", "settings", "files"} <= set(record) else {}
        except LaterFormat:
            raise
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
            self.record = {}
        return self

    @property
    def settings(self) -> dict[str, Any]:
        return self.record.get("settings", {})

    @property
    def has_work(self) -> bool:
        """Whether the folder is taken. The settings of a single run that has saved nothing bind no one."""
        if self.record.get("kind") not in ("train", "auto"):
            return bool(self.record)
        return self._is_listed(MODEL) or bool(self._inside(CHECKPOINTS))

    def inner_runs(self) -> list[Run]:
        """The runs of a sweep, of several seeds, of Noisy Student, or of `auto`'s fine-tuning."""
        names = [name for name in self.names_in("") if name.startswith(("rate_", "seed_", "round_"))]
        if self.record.get("kind") == "auto":
            names = [
                f"{FINE_TUNING}/{x}/{step}" for x in self.names_in(FINE_TUNING) for step in ("trial", "final")
            ]
        return [run for name in names if (run := Run(self.place(name)).read()).record]

    def place(self, name: str) -> Inner:
        """The `run_dir` for one step of this run."""
        self.check_inside(name)
        return Inner(self.address(name))

    def refuse(self, problem: str, names: Collection[str] = ()) -> None:
        """Raise; or with `overwrite`, move `names`, by default the whole run, to `earlier/`."""
        if not self.overwrite:
            raise OtherRun(
                f"{problem} Choose another {option('run_dir')}, or pass {option('overwrite', True)} to move "
                f"{'it' if names else 'that run'} to {self.address(EARLIER)}."
            )
        with self._writing() as chief:
            target = self._next_earlier()
            # The settings go last, so that a kill leaves every file with its owner.
            for name in names or [*self._own_files(), SETTINGS] if chief else ():
                for file in self.files_in(name):
                    self.move(file, f"{target}/{file}")
                if self.exists(name):  # The empty folders of sharded weights.
                    self.remove(name)

    def differences(self, stored: Mapping[str, Any], wanted: Mapping[str, Any], *ignored: str) -> str:
        """A sentence that names each setting that differs; empty if none does."""
        changes = "; ".join(text for name, text in _differences(stored, wanted) if name not in ignored)
        return changes and f"{self} holds a run with other settings, which it needs to continue: {changes}."

    def begin(self, settings: Mapping[str, Any], run: Mapping[str, Any] | None = None) -> None:
        """Record these settings, and with them that the working files are ours."""
        kept = self.record["files"] if self.record.get("kind") == self.kind else {}
        values = {"run": dict(run or {}), "settings": settings, "files": kept | dict.fromkeys(self._working)}
        if self.record != (record := {"kind": self.kind, **values}):
            with self._writing() as chief:
                if chief:
                    for name in self.record.get("files", {}).keys() - {*kept, *self._working}:
                        if name in (LOG, SPLIT, IMAGES):  # Of a start of another kind that saved nothing.
                            self.remove(name)
                    self.write(SETTINGS, _as_json(record))

    def store(self, name: str, content: bytes) -> None:
        """Write one of the working files."""
        with collectives.together():
            if collectives.is_chief():
                self.write(name, content)

    def publish(self, model: keras.Model, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> None:
        """Store the model, its other files and their settings, all or none. Those before go to `earlier/`.

        Everything is written to a hidden folder first, the settings last. From then on the next run can
        finish the change, and at no moment does a model lie beside another model's report.
        """
        save = collectives.saver(model)
        with self._writing() as chief:
            if not chief:
                return
            try:
                target = self._next_earlier()
                if before := list(filter(self._is_own, (MODEL, *_BESIDE_THE_MODEL))):
                    for name in (*before, SETTINGS):
                        self.copy(name, f"{_STAGED}/{target}/{name}")
                hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
                with self.writing(f"{_STAGED}/{MODEL}") as path:
                    save(path)
                    with open(path, "rb") as file:
                        hashes[MODEL] = hashlib.file_digest(file, "sha256").hexdigest()
                for name, content in files.items():
                    self.write(f"{_STAGED}/{name}", content)
                record = {"kind": self.kind, "run": self.record["run"], "settings": settings}
                record["files"] = dict.fromkeys(self._working) | hashes
                self.write(f"{_STAGED}/{SETTINGS}", _as_json(record))
            finally:
                self._finish_publishing()

    @property
    def is_complete(self) -> bool:
        """Whether all that was published is there. A store may hold the first half of a model."""
        published = (name for name, stored in self.record.get("files", {}).items() if stored)
        if not all(map(self.exists, (MODEL, *published))):
            return False
        with self.open(MODEL) as file:
            return zipfile.is_zipfile(file)

    def read_weights(self, model: keras.Model) -> None:
        """Give `model` the weights of `model.keras`."""
        with tempfile.TemporaryDirectory() as staging:
            path = self._path(MODEL) if self.is_local else os.path.join(staging, MODEL)
            if not self.is_local:
                self._store.get_file(self._path(MODEL), path)
            model.load_weights(path)

    def images(self) -> dict[str, np.ndarray]:
        """The digests of the images that the run has read, by split; empty if there is no sound record."""
        try:
            with self.open(IMAGES) as file, np.load(file) as arrays:
                return dict(arrays)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return {}

    def discard(self, *, keep_log: bool = False) -> None:
        """Delete an inner run that has served its purpose. What others put or changed there stays."""
        for name in self._own_files():
            if not keep_log or name in (MODEL, LEARNED) or name.startswith(CHECKPOINTS):
                self.remove(name)
        for name in () if keep_log or not self.record else (".lock", SETTINGS):
            self.remove(name)
        for name in (*_IN_FOLDERS, ""):
            self.remove_if_empty(name)

    def _obstacle(self) -> tuple[str, list[str]] | None:
        """Why this run may not write here, and the files that are in its way if it is not the whole run."""
        if not self.record and self._inside(CHECKPOINTS):
            problem = f"is missing or damaged, so no run can be matched to {CHECKPOINTS}/."
            in_the_way = [*self._inside(CHECKPOINTS), *filter(self.exists, [SETTINGS])]
            return f"{self.address(SETTINGS)} {problem}", in_the_way
        if (kind := self.record.get("kind", self.kind)) != self.kind and self.has_work:
            return f'{self} holds a run of the kind "{kind}", and this one is "{self.kind}".', []
        wanted = [*self._results, *self._working, *[SETTINGS] * (not self.record)]
        if foreign := [name for name in wanted if self.exists(name) and not self._is_own(name)]:
            cause = "was changed since the run wrote it" if self._is_listed(foreign[0]) else "exists"
            return f"{self.address(foreign[0])} {cause}, and would be overwritten.", foreign
        return None

    def _is_listed(self, name: str) -> bool:
        return name in self.record.get("files", ()) and self.exists(name)

    def _is_own(self, name: str) -> bool:
        if not self._is_listed(name):
            return False
        if (stored := self.record["files"][name]) is None:
            return True
        with self.open(name) as file:
            return bool(hashlib.file_digest(file, "sha256").hexdigest() == stored)  # type: ignore[call-overload]

    def _own_files(self) -> list[str]:
        # Only names of ours, whatever a folder from elsewhere lists.
        names = (*_BESIDE_THE_MODEL, MODEL, RESULTS, LOG, SPLIT, IMAGES)
        inside = [*self._inside(CHECKPOINTS), *self._inside(TENSORBOARD)] if self.record else []
        return [*filter(self._is_own, names), *inside]

    def _inside(self, folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in self.names_in(folder) if _IN_FOLDERS[folder].fullmatch(name)]

    def _next_earlier(self) -> str:
        return f"{EARLIER}/{self._last_earlier() + 1}"

    def _last_earlier(self) -> int:
        return max(map(int, filter(str.isdecimal, self.names_in(EARLIER))), default=0)

    def _finish_publishing(self) -> None:
        """Each step can be repeated. Without whole settings, nothing was promised, and all is dropped."""
        if not self.exists(_STAGED):
            return
        if new := Run(self.address(_STAGED)).read().record:
            names = [name.removeprefix(f"{_STAGED}/") for name in self.files_in(_STAGED)]
            for name in (name for name in names if name.startswith(f"{EARLIER}/")):
                self.move(f"{_STAGED}/{name}", name)
            self.read()
            if MODEL in names:
                self._put_evaluation_away()
            for name in _BESIDE_THE_MODEL:
                if name in names or (name not in new["files"] and self._is_own(name)):
                    self.remove(name)
            for name in (name for name in (MODEL, *_BESIDE_THE_MODEL, SETTINGS) if name in names):
                self.move(f"{_STAGED}/{name}", name)
        self.remove(_STAGED)

    def _put_evaluation_away(self) -> None:
        """What `evaluate` said of the model before goes where that model went."""
        last = self._last_earlier()
        for name in (f"{EVALUATION}/{each}" for each in REPORT_FILES):
            if last and self.exists(name) and not self.exists(target := f"{EARLIER}/{last}/{name}"):
                self.move(name, target)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[bool]:
        """Yield whether this process is the one to write. Afterwards, all must see the same folder."""
        collectives.gather(0)  # No process is still reading.
        with collectives.together():
            yield collectives.is_chief()
        with collectives.together():
            view = json.dumps([self.read().record, self._inside(CHECKPOINTS)])
        if len(set(collectives.gather(zlib.crc32(view.encode())))) > 1:
            raise ValueError(
                f"The processes see different contents in {self}. Every host must reach the same "
                f"{option('run_dir')}: use a gs:// path or a shared disk."
            )


def as_npz(arrays: Mapping[str, Any]) -> bytes:
    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue()


def _as_json(record: dict[str, Any]) -> bytes:
    return (json.dumps(stamped("run", record), indent=2) + "\n").encode()


def _differences(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        yield name, f"{name} was {old!r:.80} and is now {new!r:.80}"
