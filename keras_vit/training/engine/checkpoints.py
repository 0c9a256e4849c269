"""Checkpoints that continue a run bit for bit.

A checkpoint is `checkpoints/<step>.npz`, or `final.npz`: `progress.json` and one array per variable, by
position, since nested models repeat paths. Nothing is pickled. The archive's index comes last and holds a
checksum of each member, so a torn or damaged file is always recognised. Weights that are sharded across JAX
processes go to `<step>.orbax/` first, and the archive then holds the progress alone. So does the last
one of a run of no steps, whose weights are those of `model.keras`. Any best epoch's weights follow the state.
"""

from __future__ import annotations

import dataclasses
import json
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from keras_vit._utils.checks import Count, Whole, check_fields
from keras_vit._utils.extras import require
from keras_vit._utils.options import option
from keras_vit._utils.tensors import spans_hosts, to_numpy
from keras_vit.data import ImageError
from keras_vit.devices import collectives, device
from keras_vit.storage.migrations import stamped, upgrade
from keras_vit.storage.run import CHECKPOINTS, Run
from keras_vit.training.engine.best_epoch import BestEpoch
from keras_vit.training.optim.optimizers import inner_optimizer

_FINAL = "final"
_PROGRESS = "progress.json"
# Why the run stopped, which decides what may change until its next checkpoint.
_OUT_OF_MEMORY, _UNREADABLE = "out_of_memory.json", "unreadable.json"
# Sets a variable to the array at a position of a checkpoint.
_Reader = Callable[[int, keras.Variable], None]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The length of a run. A step is one update, from `accumulate` batches of `batch_size` images."""

    steps: Whole
    steps_per_epoch: Count
    batch_size: Count
    accumulate: Count

    def __post_init__(self) -> None:
        check_fields(self)

    def ends_epoch(self, step: int) -> bool:
        return step % self.steps_per_epoch == 0 or step == self.steps


@dataclasses.dataclass
class Progress:
    """Where a run stands. The data position follows from `step`.

    Attributes:
        seed: For random numbers that live outside the model's variables.
        rows: The log so far.
        origin: The hashes of the weights that the run was started with; see `origin.py`.
        flips: Whether the images are mirrored, where the recipe leaves that open.
        probe: The probe's validation metrics while it may still win. In a finished run it has won.
        scores_seen: Whether validation takes images that the model learns from. It may choose the best epoch.
    """

    seed: int
    step: int = 0
    finished: bool = False
    rows: list[dict[str, float]] = dataclasses.field(default_factory=list)
    origin: list[str] = dataclasses.field(default_factory=list)
    flips: bool = False
    probe: dict[str, float] | None = None
    scores_seen: bool = False


def state_of(model: keras.Model) -> list[keras.Variable]:
    """Weights, dropout seeds and the optimiser's variables."""
    return [*model.variables, *model.optimizer.variables]


class Checkpoints:
    """Saves and restores one model in one folder, keeping the last two. Every process calls each method."""

    def __init__(self, folder: Run, model: keras.Model, plan: Plan, best: BestEpoch) -> None:
        self._folder, self._model, self._plan, self._best = folder, model, plan, best
        self._last: str | None = None
        self._before_last: str | None = None
        self._written = False
        self._sharded = any(map(spans_hosts, model.weights))
        if self._sharded:  # Found out now, not at the first save.
            import jax

            _orbax()
            if not jax.distributed.is_initialized():
                raise ValueError(
                    "Orbax, which saves weights sharded across hosts, needs JAX's coordinator; "
                    f"distribute it with {option('tpu', 'pod')}."
                )
            if not folder.is_local and not folder.location.startswith("gs://"):
                raise ValueError(
                    f"Orbax, which saves weights sharded across hosts, cannot write to {folder}; "
                    "use a gs:// path or a shared disk."
                )

    def newest(self) -> str | None:
        """The name of the latest sound checkpoint."""
        files = self._folder.names_in(CHECKPOINTS)
        names = [file.removesuffix(".npz") for file in files if re.fullmatch(rf"(\d+|{_FINAL})\.npz", file)]
        for name in sorted(names, key=lambda name: (name == _FINAL, len(name), name), reverse=True):
            if self._is_sound(name):
                return name
            warnings.warn(f"{self._address(name)} is damaged or incomplete, so it is skipped.", stacklevel=2)
        if names:
            self._folder.refuse(f"Every checkpoint in {self._folder.address(CHECKPOINTS)} is damaged.")
        return None

    @property
    def has_saved(self) -> bool:
        """Whether this run, at this start or an earlier one, has written a checkpoint."""
        return self._last is not None

    def note(self, error: Exception) -> None:
        """Remember an error that the user can mend only by a change. It needs no other process."""
        name = _UNREADABLE if isinstance(error, ImageError) else None
        name = _OUT_OF_MEMORY if device.is_out_of_memory(error) else name
        if name and self.has_saved and not self._folder.exists(path := f"{CHECKPOINTS}/{name}"):
            self._folder.write(path, json.dumps(dataclasses.asdict(self._plan)).encode())

    def met_unreadable_image(self) -> bool:
        return self._folder.exists(f"{CHECKPOINTS}/{_UNREADABLE}")

    def plan_out_of_memory(self) -> Plan | None:
        if not self._folder.exists(f"{CHECKPOINTS}/{_OUT_OF_MEMORY}"):
            return None
        with self._folder.open(f"{CHECKPOINTS}/{_OUT_OF_MEMORY}") as file:
            return Plan(**json.load(file))

    def _address(self, name: str, suffix: str = "npz") -> str:
        return self._folder.address(f"{CHECKPOINTS}/{name}.{suffix}")

    def _is_sound(self, name: str) -> bool:
        try:
            with self._folder.open(f"{CHECKPOINTS}/{name}.npz") as file, zipfile.ZipFile(file) as archive:
                return _PROGRESS in archive.namelist() and archive.testzip() is None
        except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
            return False

    def header(self, name: str) -> dict[str, Any]:
        with self._folder.open(f"{CHECKPOINTS}/{name}.npz") as file, zipfile.ZipFile(file) as archive:
            return upgrade("checkpoint", json.loads(archive.read(_PROGRESS)), self._address(name))

    def fits(self, header: dict[str, Any]) -> bool:
        """Whether the checkpoint has this model's and optimiser's variables."""
        return bool(header["variables"] == _describe(self._stored_variables(self._plan_of(header))))

    def _plan_of(self, header: dict[str, Any]) -> Plan:
        return Plan(**header["plan"]) if header["plan"] else self.plan_out_of_memory() or self._plan

    def restore(self, name: str) -> tuple[Progress, bool]:
        """Where the run stood, and whether the checkpoint held the model's state."""
        plan = self._plan_of(header := self.header(name))
        variables = self._stored_variables(plan)
        with self._folder.open(f"{CHECKPOINTS}/{name}.npz") as file, zipfile.ZipFile(file) as archive:
            best = [*self._best.weights] if header["best"] else []
            read = self._shard_reader(name, variables + best) if header["orbax"] else _array_reader(archive)
            # The best weights pass through the model, which lays them out on the devices.
            for position, variable in enumerate(best, len(variables)):
                read(position, variable)
            if best:
                self._best.remember()
            for position, variable in enumerate([] if header["bare"] else variables):
                read(position, variable)
        self._last = name
        progress = Progress(**header["progress"])
        if plan != self._plan:
            self._move_to_own_plan(progress, plan)
        return progress, not header["bare"]

    def _stored_variables(self, plan: Plan) -> list[keras.Variable]:
        """What to read each array into. Only a run that accumulates has sums, zero between steps."""
        variables, optimizer = state_of(self._model), inner_optimizer(self._model)
        if (plan.accumulate > 1) == (self._plan.accumulate > 1):
            return variables
        slots = sum(v.name not in ("iteration", "learning_rate") for v in optimizer.variables)
        first, moments = len(variables) - slots, optimizer._moments[0]
        if plan.accumulate == 1:
            return variables[:first] + variables[first + len(moments) :]
        # A moment has the sum's shape and comes later, so its own array replaces the sum's.
        return [*variables[:first], *moments, *variables[first:]]

    def _move_to_own_plan(self, progress: Progress, old: Plan) -> None:
        """Go on from the same share of the run, which in smaller batches may have more steps."""
        plan = self._plan

        def moved(step: float) -> int:
            return int(step) * plan.steps // max(old.steps, 1)

        progress.step = moved(progress.step)
        for row in progress.rows:
            row.update(step=moved(row["step"]), epoch=math.ceil(moved(row["step"]) / plan.steps_per_epoch))
        counter = inner_optimizer(self._model).variables[0]
        collectives.assign(counter, np.array(progress.step * plan.accumulate, counter.dtype))

    def save(self, progress: Progress, again: bool = False) -> bool:
        """Write a checkpoint, unless the step has one and `again` is off. The result says which."""
        name = _FINAL if progress.finished else f"{progress.step:08d}"
        if name == self._last and not (again and self._written):
            return False
        before = self._before_last if name == self._last else self._last
        variables = state_of(self._model)
        bare = progress.finished and not self._plan.steps and collectives.rank_and_count()[1] == 1
        values = [] if bare else [*variables, *self._best.values]
        header = {
            "orbax": self._sharded,
            "plan": dataclasses.asdict(self._plan),
            "variables": _describe(variables),
            "progress": dataclasses.asdict(progress),
            "best": bool(self._best.values),
            "bare": bare,
        }
        if self._sharded:
            self._write_shards(name, values)
        # One array at a time, so that host memory need not hold the whole state.
        arrays = map(to_numpy, [] if self._sharded else values)
        with collectives.together():
            try:
                if collectives.is_chief():
                    self._write(name, header, arrays)
            finally:
                if any(hasattr(v.value, "placements") for v in variables):
                    for _ in arrays:  # Reading a sharded torch tensor takes every process.
                        pass
            if collectives.is_chief():
                self._keep_only({name} if progress.finished else {name, before})
        self._before_last, self._last, self._written = before, name, True
        return True

    def _write(self, name: str, header: dict[str, Any], arrays: Iterable[np.ndarray]) -> None:
        with self._folder.writing(f"{CHECKPOINTS}/{name}.npz") as path, zipfile.ZipFile(path, "w") as archive:
            archive.writestr(_PROGRESS, json.dumps(stamped("checkpoint", header)))
            for position, array in enumerate(arrays):
                with archive.open(f"{position}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    def _keep_only(self, names: set[str | None]) -> None:
        # In sorted order an archive goes before its shards, so none is left pointing at nothing.
        for file in self._folder.names_in(CHECKPOINTS):
            match = re.fullmatch(rf"(\d+|{_FINAL})\.(npz|orbax.*)", file)
            if file in (_OUT_OF_MEMORY, _UNREADABLE) or (match and match[1] not in names):
                self._folder.remove(f"{CHECKPOINTS}/{file}")

    def _write_shards(self, name: str, values: list[Any]) -> None:
        tree = {str(position): getattr(each, "value", each) for position, each in enumerate(values)}
        # What a killed save left. Orbax's own `force` needs rights on the whole bucket.
        with collectives.together():
            if collectives.is_chief():
                for suffix in ("npz", "orbax"):
                    self._folder.remove(f"{CHECKPOINTS}/{name}.{suffix}")
        with _orbax().StandardCheckpointer() as checkpointer:
            checkpointer.save(self._address(name, "orbax"), tree, force=True)

    def _shard_reader(self, name: str, variables: list[keras.Variable]) -> _Reader:
        import jax

        wanted = {
            str(position): jax.ShapeDtypeStruct(v.shape, v.value.dtype, sharding=v.value.sharding)
            for position, v in enumerate(variables)
        }
        with _orbax().StandardCheckpointer() as checkpointer:
            tree = checkpointer.restore(self._address(name, "orbax"), wanted)
        return lambda position, variable: variable.assign(tree[str(position)])


def _array_reader(archive: zipfile.ZipFile) -> _Reader:
    def read(position: int, variable: keras.Variable) -> None:
        with archive.open(f"{position}.npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
        # The .npy format stores bfloat16 as plain bytes.
        collectives.assign(variable, array.view(variable.dtype) if array.dtype.kind == "V" else array)

    return read


def _describe(variables: list[keras.Variable]) -> list[Any]:
    return [[list(variable.shape), variable.dtype] for variable in variables]


def _orbax() -> Any:
    return require("orbax.checkpoint", "scale", "Saving weights that are sharded across hosts")
