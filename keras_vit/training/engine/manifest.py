"""What a run folder records about the model, the recipe and the data, and whether a call may continue it."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_vit._utils.text import as_csv, no_formula
from keras_vit.data import Dataset
from keras_vit.data.source import Source
from keras_vit.models.graph import fingerprint
from keras_vit.models.graph.lookup import find_metadata
from keras_vit.models.graph.stock import is_as_built
from keras_vit.storage import migrations
from keras_vit.storage.run import IMAGES, MODEL, SPLIT, Run, as_npz
from keras_vit.training.engine.checkpoints import Checkpoints, Plan
from keras_vit.training.engine.origin import Origin
from keras_vit.training.engine.trainee import Trainee

# The digests still identify a larger data set, whose list would run to many megabytes.
_MAX_LISTED_IMAGES = 200_000
_BATCHING = ("batch_size", "accumulate", "steps_per_epoch", "recipe.batch_size", "recipe.accumulate")


@dataclasses.dataclass
class Manifest:
    """Everything that decides the trained weights.

    Attributes:
        choices: The recipe, the seed and the like.
        skipping: Whether unreadable images are skipped.
    """

    run: Run
    trainee: Trainee
    sources: Mapping[str, Source]
    choices: Mapping[str, Any]
    skipping: bool = False

    @functools.cached_property
    def origin(self) -> Origin:
        return Origin.of(self.trainee.model, self.run.address(""))

    def take_folder(self, checkpoints: Checkpoints, plan: Plan) -> str | None:
        """Record the run, and return the checkpoint that it continues from. Another run is refused."""
        run, teacher = self.run, self.trainee.teacher
        settings = plain(self.choices) | {
            "model": described(self.trainee.view),
            "teacher": teacher and fingerprint.weights_hash(teacher.weights),
            "data": {name: source.identity() for name, source in self.sources.items()},
        }
        own = {"backend": keras.backend.backend(), **dataclasses.asdict(plan)}
        digests = {name: source.digests() for name, source in self.sources.items()}
        if latest := checkpoints.newest():
            header = checkpoints.header(latest)
            if problem := self._conflict(checkpoints, header, own | settings, digests):
                run.refuse(problem)
                latest = None
        elif run.exists(MODEL):
            run.refuse(
                f"{run.address(MODEL)} exists, with no checkpoint to continue from, and would be overwritten."
            )
        stored = run.images()
        if not latest:
            run.begin(settings, own)
        if stored.keys() != digests.keys() or not all(np.array_equal(stored[x], digests[x]) for x in digests):
            run.store(IMAGES, as_npz(digests))
        if latest:  # After the digests, which the new settings promise.
            run.begin(settings, own)
        else:
            store_split(run, {name: source.dataset for name, source in self.sources.items()})
        return latest

    def _conflict(
        self,
        checkpoints: Checkpoints,
        header: dict[str, Any],
        wanted: dict[str, Any],
        digests: dict[str, Any],
    ) -> str:
        run, trainee, finished = self.run, self.trainee, header["progress"]["finished"]
        data = {name: source.dataset for name, source in self.sources.items()}
        stored = run.record["run"] | migrations.with_new_hashes(
            run.record, wanted, data=data, teacher=trainee.teacher
        )
        old, size = checkpoints.plan_out_of_memory(), wanted["batch_size"]
        smaller = (
            old and size < old.batch_size and size * wanted["accumulate"] <= old.batch_size * old.accumulate
        )
        # The recipe's own steps or epochs must still be the same.
        free = (*_BATCHING, *["steps"] * (wanted["steps"] > old.steps)) if old and smaller else ()
        if not stored["model"].get("class_names"):  # The run itself may have named the classes since.
            free = (*free, "model.class_names")
        if problem := run.differences(stored, wanted, *free):
            return problem
        if not checkpoints.fits(header):
            return (
                f"{run} holds a run of another model or optimiser, whose variables differ in shape or type."
            )
        began = header["progress"]["origin"]
        if not (
            self.origin.matches(began, strictly=finished and not run.is_inner)
            or migrations.began_with(began, trainee.compiled, self.origin.is_partly_random)
        ):
            return f"{run} holds a run that began from other weights than those given now."
        before, mending = run.images(), self.skipping or checkpoints.met_unreadable_image()
        for name in digests.keys() & before.keys():
            if problem := self.sources[name].compare(before[name], digests[name], finished, mending):
                return f"{run} holds a run on other data: {problem}"
        if run.record["files"].get(IMAGES, "") is None and before.keys() != digests.keys():
            return f"{run.address(IMAGES)} is missing or damaged, so the run's images cannot be recognised."
        if old and smaller:
            warnings.warn(
                f"The run in {run} ran out of memory with batches of {old.batch_size}, and continues from "
                f"its checkpoint with batches of {size}. It will not equal a run that had those from its "
                "start.",
                stacklevel=2,
            )
        return ""


def described(model: keras.Model) -> dict[str, Any]:
    """JSON values for all of a model but its weights and where they came from."""
    values: dict[str, Any] = {"trainable_parameters": sum(np.prod(v.shape) for v in model.trainable_weights)}
    if metadata := find_metadata(model):
        values |= migrations.upgrade("model", metadata.to_dict(), model.name)
        del values["provenance"]
    values["own_layers"], values["code"] = fingerprint.own_classes(model), fingerprint.code_hash(model)
    # Where the config says it all, Keras's own arguments are left out, since they change with its releases.
    values["layers"] = None if is_as_built(model) and not values["code"] else fingerprint.layers_hash(model)
    return plain(values)


def store_split(run: Run, parts: Mapping[str, Dataset | None]) -> None:
    """`split.csv`, which says in which split each image was."""
    listed = {name: part for name, part in parts.items() if part}
    if 0 < sum(map(len, listed.values())) <= _MAX_LISTED_IMAGES:
        # Not `path_cell`, which escapes: each row must open its file.
        rows = ((no_formula(x.source(i), "./"), name) for name, x in listed.items() for i in range(len(x)))
        run.store(SPLIT, as_csv([("image", "split"), *rows]).encode(errors="surrogateescape"))


def plain(value: Any) -> Any:
    """`value` as JSON values."""
    if dataclasses.is_dataclass(value):
        # Rematerialisation is exact, so a run that ran out of memory may continue with it.
        names = (field.name for field in dataclasses.fields(value) if field.name != "remat")
        return {name: plain(getattr(value, name)) for name in names}
    if isinstance(value, keras.layers.Layer):
        # Names and default seeds differ from one start to the next.
        config = {key: item for key, item in value.get_config().items() if key not in ("name", "seed")}
        return {type(value).__name__: plain(config)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__name__", type(value).__name__)
