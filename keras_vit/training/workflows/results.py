"""A folder of many runs. Each result is recorded as it comes, so the same call again does only the rest."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_vit._utils.options import option
from keras_vit.devices import collectives
from keras_vit.storage import migrations
from keras_vit.storage.run import EARLIER, RESULTS, SETTINGS, Run, RunDir


class Ledger:
    """`result` computes or recalls. Without a run it keeps nothing.

    Args:
        keep_models: Keep the checkpoints and `model.keras` of a finished run, and not only its log.
    """

    def __init__(self, run: Run | None, keep_models: bool = False) -> None:
        self._run, self._keep_models = run, keep_models
        self._results = _read_results(run) if run and run.exists(RESULTS) else {}

    @classmethod
    @contextlib.contextmanager
    def at(
        cls,
        run_dir: RunDir | None,
        kind: str,
        settings: dict[str, Any],
        keep_models: bool = False,
        overwrite: bool = False,
        added: Sequence[str] = (),
        **hashed: Any,
    ) -> Iterator[Ledger]:
        """The ledger of a folder that began with these `settings`.

        Args:
            added: Settings that the folder lacks and now gets, by their dotted names.
            hashed: What the settings' hashes are of.
        """
        with Run.at(run_dir, kind, overwrite) as run:
            if run:
                stored = migrations.with_new_hashes(run.record, settings, **hashed) if run.record else {}
                if run.has_work and (problem := run.differences(stored, settings, *added)):
                    run.refuse(problem)
                run.begin(settings)
            yield cls(run, keep_models)

    def __contains__(self, key: str) -> bool:
        return key in self._results

    def place(self, name: str) -> str | None:
        """The path of a folder inside this one."""
        return self._run.place(name) if self._run else None

    def result(self, key: str, compute: Callable[[str | None], Any]) -> Any:
        """What is recorded under `key`, or else `compute(run_dir)`, which must give JSON values."""
        if key not in self._results:
            self._results[key] = json.loads(json.dumps(compute(self.place(key))))
            if self._run:
                text = json.dumps(migrations.stamped("results", {"results": self._results}), indent=2)
                self._run.store(RESULTS, f"{text}\n".encode())
                with collectives.together():
                    if collectives.is_chief() and not self._keep_models:
                        _discard_weights(Run(self._run.place(key)))
        return self._results[key]


def _read_results(run: Run) -> dict[str, Any]:
    try:
        with run.open(RESULTS) as file:
            return dict(migrations.upgrade("results", json.load(file), run.address(RESULTS))["results"])
    except migrations.LaterFormat:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{run.address(RESULTS)} is damaged ({error}); restore it, or choose another {option('run_dir')}."
        ) from None


def _discard_weights(run: Run) -> None:
    run.read().discard(keep_log=True)
    for name in run.names_in(""):
        if name != EARLIER and run.is_folder(name) and run.exists(f"{name}/{SETTINGS}"):
            _discard_weights(Run(run.place(name)))
