"""A folder of many runs. Each result is recorded as it comes, so the same call again does only the rest."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

from keras_vit.devices import collectives
from keras_vit.storage.folder import FORMAT, MODEL, SETTINGS, RunFolder, check_format

RESULTS = "results.json"


class Ledger:
    """A context in which `result` computes or recalls. Without a `run_dir` it keeps nothing.

    Args:
        settings: JSON values that must be the same for the folder to be continued.
        keep_models: Keep the checkpoints and `model.keras` of a finished run, and not only its log.
        added: Settings that an existing folder lacks and now gets, by their dotted names.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None,
        protocol: str,
        settings: Mapping[str, Any],
        keep_models: bool = False,
        added: Collection[str] = (),
    ) -> None:
        self._folder = None if run_dir is None else RunFolder(run_dir)
        self._settings = {"run": {"protocol": protocol}, "settings": dict(settings)}
        self._keep_models, self._added = keep_models, added
        self._results: dict[str, Any] = {}

    def __enter__(self) -> Self:
        if (folder := self._folder) is None:
            return self
        try:
            with collectives.together():
                if collectives.is_chief():
                    folder.lock()
                    if not folder.exists(SETTINGS) and not folder.exists(RESULTS):
                        folder.write_settings(self._settings)
            with collectives.together():
                folder.check_settings(self._settings, may_differ=self._added)
                self._results = _read_results(folder)
            with collectives.together():
                if self._added and collectives.is_chief():
                    folder.write_settings(self._settings)
        except BaseException:
            folder.unlock()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder:
            self._folder.unlock()

    def __contains__(self, key: str) -> bool:
        return key in self._results

    def place(self, name: str) -> str | None:
        """The path of a folder inside this one."""
        if self._folder is None:
            return None
        self._folder.check_inside(name)
        return self._folder.address(name)

    def result(self, key: str, compute: Callable[[str | None], Any]) -> Any:
        """What is recorded under `key`, or else `compute(run_dir)`, which must give JSON values."""
        if key not in self._results:
            self._results[key] = json.loads(json.dumps(compute(self.place(key))))
            with collectives.together():
                if self._folder and collectives.is_chief():
                    text = json.dumps({"format": FORMAT, "results": self._results}, indent=2)
                    self._folder.write(RESULTS, f"{text}\n".encode())
                    if not self._keep_models:
                        _remove_weights(self._folder, key)
        return self._results[key]


def _read_results(folder: RunFolder) -> dict[str, Any]:
    if not folder.exists(RESULTS):
        return {}
    try:
        with folder.open(RESULTS) as file:
            stored = json.load(file)
        version = stored["format"]
        results = dict(stored["results"]) if version == FORMAT else {}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder.address(RESULTS)} is damaged ({error}); restore it, or choose another run_dir."
        ) from None
    check_format(version, folder.address(RESULTS))
    return results


def _remove_weights(folder: RunFolder, run: str) -> None:
    for name in folder.names_in(run):
        if name in (MODEL, "checkpoints"):
            folder.remove(f"{run}/{name}")
        elif folder.exists(f"{run}/{name}/{SETTINGS}"):
            _remove_weights(folder, f"{run}/{name}")
