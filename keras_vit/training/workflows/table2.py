"""A row of the paper's Table 2: a pre-trained model fine-tuned on each data set, by the paper's protocol."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_vit import data
from keras_vit._utils.checks import check_choice, whole_number
from keras_vit._utils.text import as_table
from keras_vit.config import VARIANTS, variant_of
from keras_vit.evaluation import real
from keras_vit.models.graph.lookup import find_metadata
from keras_vit.training.workflows import transfer
from keras_vit.training.workflows.sweeps import Runs, sweep, train_new_model
from keras_vit.training.workflows.vtab import open_tasks, vtab

COLUMNS = ("imagenet", "real", "cifar10", "cifar100", "pets", "flowers", "vtab")

# Top-1 in percent, in the order of the columns. The two B rows are from Table 5.
PUBLISHED: dict[str, tuple[float, ...]] = {
    "H/14-JFT": (88.55, 90.72, 99.50, 94.55, 97.56, 99.68, 77.63),
    "L/16-JFT": (87.76, 90.54, 99.42, 93.90, 97.32, 99.74, 76.28),
    "L/16-21k": (85.30, 88.62, 99.15, 93.25, 94.67, 99.61, 72.72),
    "BiT-L": (87.54, 90.54, 99.37, 93.51, 96.62, 99.63, 76.29),
    "NoisyStudent": (88.4, 90.55),
    "B/16-21k": (83.97, 88.35, 98.95, 91.67, 94.43, 99.38),
    "B/32-21k": (81.28, 86.63, 98.79, 91.97, 93.02, 99.11),
}
_ROW_OF_VARIANT = {"ViTH14": "H/14-JFT", "BiTR152x4": "BiT-L", "ViTB16": "B/16-21k", "ViTB32": "B/32-21k"}
_ROW_OF_VARIANT |= {name: "NoisyStudent" for name in VARIANTS if name.startswith("EfficientNet")}
_SOURCES = {
    "imagenet": "imagenet2012",
    "cifar10": "cifar10",
    "cifar100": "cifar100",
    "pets": "oxford_iiit_pet",
    "flowers": "oxford_flowers102",
}


@dataclass(frozen=True)
class TableRow:
    """The runs of each column and the rate they used. It prints beside the paper's row `published`."""

    columns: dict[str, Runs]
    rates: dict[str, float]
    published: str

    @property
    def _paper(self) -> dict[str, float]:
        return dict(zip(COLUMNS, PUBLISHED[self.published], strict=False))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values; accuracies, the paper's too, are from 0 to 1."""
        paper = {name: round(percent / 100, 4) for name, percent in self._paper.items()}
        columns = {
            name: runs.to_dict() | {"learning_rate": self.rates.get(name), "published": paper.get(name)}
            for name, runs in self.columns.items()
        }
        return {"published_row": self.published, "columns": columns}

    def __str__(self) -> str:
        paper = {name: f"{percent:.2f}" for name, percent in self._paper.items()}
        rows: dict[str, dict[str, Any]] = {"this model": self.columns}
        rows |= {f"paper, {self.published}": paper, "learning rate": self.rates}
        cells = [(title, *(row.get(name, "-") for name in self.columns)) for title, row in rows.items()]
        return as_table([("top-1, %", *self.columns), *cells])


def table2(
    model: transfer.Start,
    columns: Sequence[str] | None = None,
    *,
    row: str | None = None,
    runs: int = 3,
    seed: int = 0,
    test_images: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    keep_models: bool = False,
    **options: Any,
) -> TableRow:
    """Measure a row of the paper's Table 2: a pretrained model's accuracy after fine-tuning on each data set.

    For each data set the learning rate is chosen on held-out images. The model is then fine-tuned `runs`
    times on all training images.

    Args:
        model: A keras_vit model, which is copied with a new head for each run. Or a function from a list of
            class names to a new classifier.
        columns: Some of `"imagenet"`, `"real"`, `"cifar10"`, `"cifar100"`, `"pets"`, `"flowers"` and
            `"vtab"`; by default all. `"real"` scores the models of `"imagenet"`, and `"vtab"` has no sweep.
        row: The paper's row to compare with: `"H/14-JFT"`, `"L/16-JFT"`, `"L/16-21k"`, `"BiT-L"`,
            `"NoisyStudent"`, `"B/16-21k"` or `"B/32-21k"`. By default it is the model's own, or else
            `"L/16-21k"`. The two B rows also keep ImageNet at 384 pixels, without averaging of weights.
        runs: The number of runs on each data set.
        seed: The first run's seed. Each later run takes the next number.
        test_images: Score only this many of each test set's first images, for a trial.
        run_dir: A folder for the results, so that the same call continues after a stop.
        data_dir: The folder of TensorFlow Datasets.
        keep_models: Keep each finished run's weights in `run_dir`.
        **options: Keyword arguments of `train`, and recipe settings. A `learning_rate` replaces the sweeps.

    Returns:
        A record of each column's runs (`columns`) and learning rate (`rates`). It prints as a table beside
        the paper's row, and `to_dict()` gives JSON values.

    Example:

    ```python
    print(kv.training.table2(kv.ViTL16(weights="i21k"), ["pets", "flowers"], run_dir="table2"))
    ```
    """
    names = transfer.chosen("columns", columns, COLUMNS)
    row = row or _row_of(model)
    check_choice("row", row, tuple(PUBLISHED))
    seeds = range(seed, seed + whole_number("runs", runs))
    recipes = {name: f"finetune_{name.rstrip('01')}" for name in _SOURCES}
    if not row.startswith("B/"):  # Table 5 stays at 384 px, without averaging.
        recipes["imagenet"] = "finetune_imagenet_polyak"
    given, options = options, transfer.as_published(run_dir, "finetune_cifar", options)
    trained = [name for name in _SOURCES if name in names or (name == "imagenet" and "real" in names)]

    def make_model(name: str) -> Any:
        return functools.partial(transfer.classifier, model, sets[name][0].class_names)

    def choose_rate(name: str, folder: str | None) -> float:
        transfer.announce(f"{name}: the sweep", options)
        train, held_out = data.from_tfds(_SOURCES[name], validation="sweep", data_dir=data_dir)
        found = sweep(make_model(name), train, recipes[name], held_out=held_out, run_dir=folder, **options)
        return found.best_rate

    def run(name: str, seed: int, folder: str | None) -> dict[str, float]:
        transfer.announce(f"{name}: seed {seed}", options)
        train, test = sets[name][0], transfer.first_images(sets[name][1], test_images)
        settings = options | {"learning_rate": rates[name]}
        tuned, figures = train_new_model(
            make_model(name), train, test, recipes[name], seed, folder, **settings
        )
        scores = {name: figures["val_accuracy"]}
        if name == "imagenet":
            scores["real"] = real.share_among_labels(tuned, reassessed, 64, together=True)
        return scores

    rates: dict[str, float] = {}
    results: dict[str, Runs] = {}
    model = transfer.kept_start(model, run_dir, options)
    with transfer.open_ledger(
        "table2", model, recipes, run_dir, keep_models, options, test_images=test_images
    ) as ledger:
        # All data first, so that a missing download does not stop the third day of training.
        waiting = [name for name in trained if any(f"{name}/seed_{s}" not in ledger for s in seeds)]
        sets = {
            name: data.from_tfds(_SOURCES[name], validation="test", data_dir=data_dir) for name in waiting
        }
        if "imagenet" in waiting:
            reassessed = transfer.first_images(data.imagenet_real(data_dir=data_dir), test_images)
            reassessed = real.labelled_images(reassessed)
        if "vtab" in names and waiting:
            open_tasks(list(data.VTAB_TASKS), False, data_dir)

        for name in trained:
            rates[name] = options.get("learning_rate") or ledger.result(
                f"{name}/sweep", functools.partial(choose_rate, name)
            )
            scores = [ledger.result(f"{name}/seed_{s}", functools.partial(run, name, s)) for s in seeds]
            results |= {key: Runs(tuple(each[key] for each in scores)) for key in scores[0]}
        if "vtab" in names:
            shared: dict[str, Any] = dict(
                runs=runs, seed=seed, test_images=test_images, keep_models=keep_models
            )
            results["vtab"] = vtab(
                model, run_dir=ledger.place("vtab"), data_dir=data_dir, **shared, **given
            ).overall
    return TableRow({name: results[name] for name in COLUMNS if name in names}, rates, row)


def _row_of(model: transfer.Start) -> str:
    ours = find_metadata(model) if isinstance(model, keras.Model) else None
    variant = variant_of(ours.config) if ours else None
    return _ROW_OF_VARIANT.get(variant or "", "L/16-21k")
