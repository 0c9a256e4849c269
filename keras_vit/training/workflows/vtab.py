"""VTAB-1k: one fine-tuning recipe on 1,000 images of each of 19 tasks."""

from __future__ import annotations

import functools
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from keras_vit._utils.checks import whole_number
from keras_vit._utils.text import as_table
from keras_vit.data import VTAB_TASKS, Dataset, from_vtab
from keras_vit.training.recipes.recipe import Recipe
from keras_vit.training.workflows import transfer
from keras_vit.training.workflows.sweeps import Runs, train_new_model

# The paper's Table 9: ViT-L/16 pre-trained on ImageNet-21k, in percent.
_NATURAL, _SPECIALIZED = (90.8, 84.1, 74.1, 99.3, 92.7, 61.0, 80.9), (82.5, 95.6, 85.2, 75.3)
_STRUCTURED = 70.3, 56.1, 41.9, 74.7, 64.9, 79.9, 30.5, 41.7
PUBLISHED = dict(zip(VTAB_TASKS, (*_NATURAL, *_SPECIALIZED, *_STRUCTURED), strict=True))


@dataclass(frozen=True)
class VtabResult:
    """The runs of each task. It prints as a table, beside the paper's L/16.

    Means are over the tasks that were run, so `overall` is the VTAB score only if `complete`: all 19 tasks,
    each scored on its whole test set.
    """

    tasks: dict[str, Runs]
    tuning: bool = False
    test_images: int | None = None

    @property
    def complete(self) -> bool:
        return set(self.tasks) == set(VTAB_TASKS) and not self.tuning and self.test_images is None

    @property
    def groups(self) -> dict[str, Runs]:
        """The mean of the natural, specialized and structured tasks, in each run."""
        return {group: self._mean(names) for group, names in self._members().items()}

    @property
    def overall(self) -> Runs:
        """The mean of the tasks, not of the groups, in each run."""
        return self._mean(list(self.tasks))

    def _members(self) -> dict[str, list[str]]:
        members: dict[str, list[str]] = {}
        for name in self.tasks:
            members.setdefault(VTAB_TASKS[name].group, []).append(name)
        return members

    def _mean(self, names: list[str]) -> Runs:
        by_run = zip(*(self.tasks[name].accuracies for name in names), strict=True)
        return Runs(tuple(map(statistics.fmean, by_run)))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        return {
            "tasks": {name: runs.to_dict() for name, runs in self.tasks.items()},
            "groups": {name: runs.to_dict() for name, runs in self.groups.items()},
            "overall": self.overall.to_dict(),
            "complete": self.complete,
            "tuning": self.tuning,
            "test_images": self.test_images,
        }

    def __str__(self) -> str:
        def row(title: str, names: list[str]) -> tuple[str, Runs, str]:
            return title, self._mean(names), f"{statistics.fmean(PUBLISHED[name] for name in names):.1f}"

        measure = "validation accuracy" if self.tuning else "accuracy"
        if self.test_images is not None:
            measure += f" on at most {self.test_images:,} images"
        rows: list[Sequence[object]] = [("task", f"{measure}, %", "paper's L/16, 21k")]
        for group, names in self._members().items():
            size = sum(task.group == group for task in VTAB_TASKS.values())
            rows += [row(f"{group}, {len(names)} of {size}", names), *(row(f"  {n}", [n]) for n in names)]
        return as_table([*rows, row(f"mean, {len(self.tasks)} of 19", list(self.tasks))])


def vtab(
    model: transfer.Start,
    tasks: Sequence[str] | None = None,
    *,
    recipe: str | Recipe = "finetune_vtab",
    runs: int = 3,
    seed: int = 0,
    tuning: bool = False,
    test_images: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    keep_models: bool = False,
    **options: Any,
) -> VtabResult:
    """Run the VTAB-1k benchmark: fine-tune a model on 1,000 images of each of 19 tasks.

    Args:
        model: A keras_vit model, which is copied with a new head for each run. Or a function from a list of
            class names to a new classifier.
        tasks: Names from `kv.data.VTAB_TASKS`; by default all. A later call may add tasks and runs to a
            `run_dir`.
        recipe: A `Recipe`, or a name from `RECIPES`.
        runs: The number of runs on each task.
        seed: The first run's seed. Each later run takes the next number.
        tuning: Train on 800 images and score on the other 200, to choose settings.
        test_images: Score only this many of each test set's first images, for a trial.
        run_dir: A folder for the results, so that the same call continues after a stop.
        data_dir: The folder of TensorFlow Datasets.
        keep_models: Keep each finished run's weights in `run_dir`.
        **options: Keyword arguments of `train`, and recipe settings such as `steps` or `image_size`.

    Returns:
        A record of the runs of the `tasks`, of their three `groups` and `overall`. The last is the VTAB score
        only if `complete` is true, with all 19 tasks scored on their whole test sets. It prints as a table,
        and `to_dict()` gives JSON values.

    Example:

    ```python
    print(kv.training.vtab(kv.ViTL16(weights="i21k"), run_dir="vtab"))
    ```
    """
    names = transfer.chosen("tasks", tasks, list(VTAB_TASKS))
    seeds = range(seed, seed + whole_number("runs", runs))
    options = transfer.as_published(run_dir, recipe, options)
    settings = {"tuning": tuning, "test_images": test_images}

    def run(name: str, train: Dataset, test: Dataset, seed: int, folder: str | None) -> float:
        transfer.announce(f"VTAB task {name}, seed {seed}", options)
        make_model = functools.partial(transfer.classifier, model, train.class_names)
        test = transfer.first_images(test, test_images)
        return train_new_model(make_model, train, test, recipe, seed, folder, **options)[1]["val_accuracy"]

    model = transfer.kept_start(model, run_dir, options)
    with transfer.open_ledger(
        "vtab", model, {"recipe": recipe}, run_dir, keep_models, options, **settings
    ) as ledger:
        waiting = [name for name in names if any(f"{name}/seed_{s}" not in ledger for s in seeds)]
        data = open_tasks(waiting, tuning, data_dir)
        results = {}
        for name in names:
            one_run = functools.partial(run, name, *data.get(name, ()))
            results[name] = Runs(
                tuple(ledger.result(f"{name}/seed_{s}", functools.partial(one_run, s)) for s in seeds)
            )
    return VtabResult(results, tuning, test_images)


def open_tasks(
    names: Sequence[str], tuning: bool, data_dir: str | os.PathLike[str] | None
) -> dict[str, tuple[Dataset, Dataset]]:
    """All the data before any training, and first what may need the user's hand."""
    data = {}
    for name in sorted(names, key=lambda name: not VTAB_TASKS[name].manual):
        try:
            data[name] = from_vtab(name, tuning=tuning, data_dir=data_dir)
        except OSError as error:
            raise OSError(
                f"The VTAB task {name} has no data; fetch it, or leave the task out. {error}"
            ) from error
    return data
