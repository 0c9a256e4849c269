"""`Job`: a training run as a command line describes it, and the one way from there to a trained model."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any, Literal

import keras

from keras_vit._utils.accelerators import why_on_cpu
from keras_vit._utils.checks import check_choice, height_and_width, whole_number
from keras_vit._utils.options import option
from keras_vit._utils.text import counted, escaped
from keras_vit.config import VARIANTS, Config, as_vit, variant_of
from keras_vit.data import VTAB_TASKS, Dataset, RandAugment, splits
from keras_vit.devices import cluster, collectives
from keras_vit.loading import load_pretrained
from keras_vit.models import cost, metadata_of
from keras_vit.models.graph.lookup import find_metadata
from keras_vit.storage.migrations import kept_split
from keras_vit.storage.run import MODEL, Run
from keras_vit.training.engine import train as engine
from keras_vit.training.engine.continuing import continued, stored_recipe
from keras_vit.training.objectives.pseudo_labels import with_pseudo_labels
from keras_vit.training.recipes.presets import get_recipe, usual_settings
from keras_vit.training.recipes.recipe import Recipe
from keras_vit.training.workflows import defaults, job_data, named_model, plan, table2, transfer, vtab
from keras_vit.training.workflows.fine_tune import fine_tune, leaves_it_to_auto, suits_auto
from keras_vit.training.workflows.named_model import NamedModel, head_for
from keras_vit.training.workflows.noisy_student import NOISE, noisy_student

# The options that go to every workflow as they are, and those that each has of its own.
_SHARED = (
    "class_weights",
    "checkpoint_every",
    "tensorboard",
    "processes",
    "on_error",
    "callbacks",
    "score_seen",
    "unknown",
)
_OF_SUITES = ("data_dir", "runs", "test_images", "keep_models")
_OWN = {
    "train": ("cache_dir",),
    "noisy_student": ("rounds", "threshold", "soft", "balance", "per_class", "labelled_share"),
    "vtab": (*_OF_SUITES, "tasks", "tuning"),
    "table2": (*_OF_SUITES, "columns", "row"),
}
_DEVICES = ("layout", "tpu", "tensor_devices")
# One folder has one setting for all of a suite's runs, so it is that of the recipe that needs most memory.
_SUITES = {"vtab": "finetune_vtab", "table2": "finetune_imagenet_polyak"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """A training run as a command line describes it. The commands and `examples/train_tpu.py` fill one in.

    `run` checks the run folder, reads the data, builds the model, fits the recipe to the devices, and trains.

    Args:
        run_dir: The run folder. The same job continues a stopped run.
        data: A folder, a label file or a TFDS name. The suites read their own.
        model: The name of a variant, a run folder, a checkpoint or a Hugging Face Hub id. By default it is
            `"ViTB16"`, and for `"auto"` the list `"ViTB16,DINOv2S14"`, if the image size suits both.
        weights: For a variant: a tag, a checkpoint, or `"none"`. By default `"i21k"`, or else its first tag.
        recipe: A name from `RECIPES`, or `"auto"`. By default it is that of `fine_tune`, or the suite's.
        workflow: `"train"`, `"noisy_student"`, `"vtab"` or `"table2"`.
        validation: As for `kv.data.open_source`, or 0 for none. By default the data's own split is held out,
            or else the recipe's `held_out` share.
        teacher: The run folder or checkpoint of a classifier to distil from.
        unlabelled: A folder of more images, which the teacher labels.
        seed: The seed of the split, the batches and new weights.
        overwrite: Start afresh, even if `run_dir` holds another run or others' files.
        quiet: Say nothing about the plan or the progress.
        options: By name: any field of `Recipe`; the options of `kv.data.open_source`, `distribute` and the
            workflow; and `resize`, `pixel_max`, `key`, `heads` and `pooling` for the model.

    Example:

    ```python
    job = kv.training.Job(data="parts/", run_dir="run", model="ViTS16", options={"epochs": 2})
    print(job.run().model_path)
    ```
    """

    run_dir: str
    data: str | None = None
    model: str | None = None
    weights: str | None = None
    recipe: str | None = None
    workflow: Literal["train", "noisy_student", "vtab", "table2"] = "train"
    validation: float | str | None = None
    teacher: str | None = None
    unlabelled: str | None = None
    seed: int = 0
    overwrite: bool = False
    quiet: bool = False
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("workflow", self.workflow, tuple(_OWN))
        whole_number("seed", self.seed, minimum=0)
        if (self.data is None) != (self.workflow in _SUITES):
            raise ValueError(f"A suite reads its own data and every other job needs some; got {self.data!r}.")
        if self.unlabelled and self.workflow == "train" and not self.teacher:
            raise ValueError(
                f"{option('unlabelled')} needs a {option('teacher')} to label the images; keras-vit "
                "noisy_student trains one."
            )

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], /, **options: Any) -> Job:
        """Make a job of the values of a program's flags.

        Args:
            flags: Fields and options by name. `None` means not given, and `validation` is the text as typed.
            **options: More options, in which `None` is a value.

        Returns:
            A `Job`.
        """
        given = {name: value for name, value in flags.items() if value is not None}
        if text := given.pop("validation", None):
            given["validation"] = splits.from_flag(str(text), given["data"], given.get("split_column"))
        own = {field.name: given.pop(field.name) for field in dataclasses.fields(cls) if field.name in given}
        return cls(**own, options=given | options)

    def run(self) -> Outcome:
        """Do the job. Every process calls this.

        Returns:
            A record of the workflow's `result`, the `recipe`, the `train` and `val` images, the `model_path`,
            and whether this process `is_chief`, the one that reports.
        """
        return _Runner(self).run()


@dataclasses.dataclass(frozen=True)
class Outcome:
    model_path: str
    result: Any
    train: Dataset | None = None
    val: Dataset | None = None
    recipe: Recipe | None = None
    is_chief: bool = dataclasses.field(default_factory=collectives.is_chief)


def _default_model(job: Job, is_auto: bool) -> str:
    size = height_and_width("image_size", job.options.get("image_size") or 224)
    fits = not any(side % as_vit(VARIANTS["DINOv2S14"]).patch_size for side in size)
    both = is_auto and fits and not (job.weights or job.options.get("from_text"))
    return "ViTB16,DINOv2S14" if both else "ViTB16"


def _default_recipe(job: Job, settings: Mapping[str, Any]) -> str:
    return _SUITES.get(job.workflow) or ("quick" if settings.get("probe", True) else "quick_zero_head")


def _settings(job: Job) -> dict[str, Any]:
    """The options that change the recipe. The image size also changes the model."""
    others = {*_SHARED, *_OWN[job.workflow], *_DEVICES, *job_data.OPTIONS, *named_model.FIELDS}
    settings = {name: x for name, x in job.options.items() if name not in others or name == "image_size"}
    if not isinstance(policy := settings.get("randaugment"), RandAugment | None):
        if not isinstance(policy, tuple | list) or len(policy) not in (2, 3):
            raise ValueError(
                f"{option('randaugment', policy)} must be LAYERS,MAGNITUDE, such as 2,15, or none."
            )
        settings["randaugment"] = RandAugment(*policy)
    return settings


class _Runner:
    """Whatever can be refused is refused before a download, and before anything is written."""

    def __init__(self, job: Job) -> None:
        self.job, self.settings = job, _settings(job)
        self.name = job.recipe or _default_recipe(job, self.settings)
        self.is_auto = job.workflow == "train" and (job.recipe == "auto" or self._leaves_it_to_auto())
        self.recipe = get_recipe("quick" if self.is_auto else self.name, **self.settings)
        model = job.model or _default_model(job, self.is_auto)
        self.models = NamedModel.among({**job.options, "model": model, "weights": job.weights}).each()
        if not self.is_auto and (len(self.models) > 1 or job.options.get("cache_dir")):
            raise ValueError(
                f"Several models, and a {option('cache_dir')}, are for {option('recipe', 'auto')}; add it, "
                "or name one model."
            )
        if job.options.get("regression") and (job.teacher or job.workflow != "train"):
            other = option("teacher") if job.teacher else job.workflow
            raise ValueError(f"{other} is for classes, and cannot go with {option('regression', True)}.")
        if self.is_auto and job.unlabelled:
            raise ValueError(
                f"{option('recipe', 'auto')} takes no {option('unlabelled')} images; give its run as "
                f"{option('teacher')} to a second."
            )
        path = os.path.expanduser(job.data or "")
        self.data = job_data.JobData(path, job.validation, job.seed, job_data.reader_options(job.options))
        self.folder = Run(job.run_dir, "auto" if self.is_auto else job.workflow, job.overwrite)
        self.outcome = functools.partial(Outcome, os.path.join(job.run_dir, MODEL))
        self.continued = continued(job.run_dir, job.overwrite)
        self.options = self._given(*_SHARED, *_OWN[job.workflow])
        self.options |= {"run_dir": job.run_dir, "seed": job.seed, "overwrite": job.overwrite}
        self.options |= {"verbose": 0 if job.quiet else "auto"}

    def _leaves_it_to_auto(self) -> bool:
        job, named = self.job, {*job_data.OPTIONS, *named_model.FIELDS}
        options = {name: value for name, value in job.options.items() if name not in named}
        options |= {"run_dir": job.run_dir, "overwrite": job.overwrite}
        return not (job.recipe or job.teacher or job.unlabelled) and leaves_it_to_auto(options)

    def run(self) -> Outcome:
        job = self.job
        # Both must come before a model is built.
        if job.options.get("layout") or job.options.get("tpu"):
            cluster.distribute(**self._given(*_DEVICES), verbose=not job.quiet)
        keras.utils.set_random_seed(job.seed)
        self.folder.check()
        if job.teacher:
            self.options["teacher"] = load_pretrained(job.teacher)
        return self._auto() if self.is_auto else self._suite() if job.workflow in _SUITES else self._train()

    def _train(self) -> Outcome:
        job, teacher = self.job, self.options.get("teacher")
        train, val = kept_split(self.continued, *self._open_data())
        self._say(f"Training on {train.summary()}.")
        self._say("Nothing is held out." if val is None else f"Holding out {val.summary()}.")
        # Without labels there is no probe, and a zero head needs its higher rate.
        name = self.name if job.recipe or train.labelled else "quick_zero_head"
        noise = {x: self.settings[x] for x in NOISE if x in self.settings and job.workflow == "noisy_student"}
        settings = usual_settings(name, train) | {x: y for x, y in self.settings.items() if x not in noise}
        head = head_for(train) if self.recipe.objective == "labels" else {"include_top": False}
        model = self.models[0].open(get_recipe(name, self.models[0].variant, **settings), **head)
        recipe = get_recipe(name, variant_of(metadata_of(model).config), **settings)
        model = recipe.adapt(model)
        recipe = self._for_device(recipe, metadata_of(model).config, len(train))
        if job.workflow == "train" and job.unlabelled and not self.data.is_also(job.unlabelled):
            how: dict[str, Any] = {"cache_dir": self.folder.place("labels"), "verbose": self._talks}
            how |= self._given("on_error")
            labelled, train = len(train), with_pseudo_labels(train, job.unlabelled, teacher, **how)
            self._say(f"The teacher labelled {counted(len(train) - labelled, 'more image')}.")
        for line in plan.lines(recipe, len(train), model, stored_recipe(self.continued) is not None):
            self._say(line)
        if processes := self.options["processes"]:
            self._say(f"{processes} worker processes prepare the images.")
        if collectives.is_chief():
            plan.warn_if_too_long(recipe, len(train))
        if job.workflow == "train":
            result: Any = engine.train(model, train, val, recipe, **self.options)
        else:
            result = noisy_student(model, train, job.unlabelled, val, recipe, **self.options, **noise)
        return self.outcome(result, train, val, recipe)

    def _open_data(self) -> job_data.Parts:
        job, stored = self.job, self.continued.settings if self.continued else {}
        if job.workflow == "train" and job.unlabelled and stored and not stored.get("teacher"):
            self.folder.refuse(f"{self.folder} holds a run that had no teacher.")
        if self.recipe.objective != "labels":
            return self.data.without_labels(self.recipe.held_out, stored.get("data", {}))
        if (
            job.workflow == "train"
            and job.teacher
            and (self.data.is_also(job.unlabelled) or self.data.has_only_images())
        ):
            return self.data.for_teacher(self.options["teacher"])
        return self.data.labelled(self.recipe.held_out, stored.get("data", {}))

    def _auto(self) -> Outcome:
        train, val = self.data.for_auto()
        first, *others = self.models
        models = [first.open(**head_for(train))]
        is_asked_for = self.job.recipe or (others and self.job.model)
        if not (is_asked_for or suits_auto(models[0], train, val)):
            self.folder = Run(self.job.run_dir, "train", self.job.overwrite)
            return self._train()
        models += [each.open(**head_for(train)) for each in others]
        self._say(f"Training on {train.summary()}.")
        self._say("Scoring by cross-validation." if val is None else f"Scoring on {val.summary()}.")
        # The models were built at their size.
        settings = {name: value for name, value in self.settings.items() if name != "image_size"}
        if settings.get("epochs") or settings.get("steps"):
            largest = max((metadata_of(model).config for model in models), key=lambda x: cost(x).macs)
            settings |= defaults.chosen(self._for_device(self.recipe, largest, len(train)))
        return self.outcome(fine_tune(models, train, val, "auto", **self.options, **settings), train, val)

    def _suite(self) -> Outcome:
        is_vtab = self.job.workflow == "vtab"
        for name, choices in {
            "tasks": VTAB_TASKS,
            "columns": table2.COLUMNS,
            "row": table2.PUBLISHED,
        }.items():
            transfer.chosen(name, self.options.get(name), list(choices))
        config = metadata_of(model := self.models[0].open()).config
        recipe = get_recipe(self.name, variant_of(config), **self.settings)
        settings = self.settings | defaults.chosen(self._for_device(recipe, recipe.configure(config), 1000))
        suite = functools.partial(vtab.vtab, recipe=self.name) if is_vtab else table2.table2
        return self.outcome(suite(model, **self.options, **settings))

    def _for_device(self, recipe: Recipe, config: Config, images: int) -> Recipe:
        if (where := cluster.current()).platform == "cpu":
            self._say(why_on_cpu(where.backend))
        self.options.setdefault("processes", defaults.processes(recipe, images))
        teacher = find_metadata(self.options["teacher"]) if self.job.teacher else None
        stored = stored_recipe(continued(self.job.run_dir, self.job.overwrite, fine_tuning=True))
        return defaults.for_device(recipe, config, self.settings, stored, teacher.config if teacher else None)

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: self.job.options[name] for name in names if name in self.job.options}

    @property
    def _talks(self) -> bool:
        return not self.job.quiet and collectives.is_chief()

    def _say(self, text: str) -> None:
        if self._talks:
            print(escaped(text), file=sys.stderr)
