"""`Feed`: the batches of a run, its validation, and the probe that comes first."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import keras
import numpy as np

from keras_vit import data, layers
from keras_vit._utils.checks import Whole, check_fields, whole_number
from keras_vit._utils.options import option
from keras_vit.data import learned
from keras_vit.data.learned import Learning
from keras_vit.data.source import DatasetSource, Source
from keras_vit.data.streams import Stream
from keras_vit.devices import cluster, collectives
from keras_vit.evaluation.scoring import score
from keras_vit.models import ModelDescription
from keras_vit.models.graph.lookup import has_layer
from keras_vit.probes import head, novelty
from keras_vit.training.engine import batch_statistics
from keras_vit.training.engine.checkpoints import Plan, Progress
from keras_vit.training.engine.result import AnyReport, report_on
from keras_vit.training.engine.trainee import Trainee
from keras_vit.training.engine.validation import as_it_would_be_saved, metrics_of
from keras_vit.training.recipes.recipe import Recipe

_STEPS_WITHOUT_EPOCHS, _MOST_SCORED_AT_ONCE = 1000, 64


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a data set's images are decoded."""

    workers: int | None
    processes: Whole
    on_error: Literal["raise", "skip"]
    uint8: bool

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass
class Feed:
    """The batches of a run. Each depends on its number alone, so a checkpoint needs no position."""

    sources: Mapping[str, Source]
    described: ModelDescription
    recipe: Recipe
    reading: Reading
    seed: int
    class_weights: Any
    talks: bool
    learning: Learning
    score_seen: bool

    def __post_init__(self) -> None:
        self.seed = whole_number("seed", self.seed, minimum=0)
        self.train, self.val = self.sources["train"], self.sources.get("val")
        self.scored = self.val
        self._probe: head.Probe | None = None
        self.batch_size = self.recipe.batch_size // self.recipe.accumulate
        if self.class_weights is None:
            return
        if self.recipe.objective != "labels":
            raise ValueError(f"This recipe uses no labels; leave out {option('class_weights')}.")
        if not self.train.dataset:
            raise ValueError(
                f"{option('class_weights')} needs a keras_vit data set; let train give (images, labels, "
                "weights)."
            )
        self.train.dataset.sample_weights(self.class_weights)  # Fails now, and not after the probe.

    def plan(self, validate_every: int | None) -> Plan:
        recipe, images = self.recipe, self.train.count
        if validate_every is None:
            validate_every = math.ceil(images / recipe.batch_size) if images else _STEPS_WITHOUT_EPOCHS
        steps_per_epoch = whole_number("validate_every", validate_every)
        return Plan(recipe.total_steps(images or 0), steps_per_epoch, self.batch_size, recipe.accumulate)

    def batches(self, start_step: int, shard: tuple[int, int], flips: bool = False) -> Iterable[Any]:
        """`flips` decides where the recipe does not."""
        augmentation = self.recipe.augmentation
        if augmentation.flip is None:
            augmentation = dataclasses.replace(augmentation, flip=flips)
        own = {"augmentation": augmentation, "seed": self.seed, "class_weights": self.class_weights}
        return self.train.training_batches(
            batch_size=self.batch_size, start_step=start_step, shard=shard, **own, **vars(self.reading)
        )

    def begin(self, progress: Progress) -> None:
        """Choose the validation images, as the run did when it began. Every process calls this."""
        if (val := self.val) and val.dataset and self.has_labels and not progress.scores_seen:
            learned.refuse_if_none(self._new, val.dataset)
            self.scored = DatasetSource(val.dataset.subset(self._new), val.spec, val.name)

    @functools.cached_property
    def _new(self) -> np.ndarray:
        """A mask of the validation images that are new to the model."""
        assert self.val and self.val.dataset
        new = learned.new_among(self.learning.seen, self.val.dataset)
        if new.any() and not new.all():
            self._say(
                f"{(~new).sum():,} of the {len(new):,} validation images are left out of the score: the "
                "model learns from them, or from their twins or groups."
            )
        return new

    @property
    def has_labels(self) -> bool:
        return self.recipe.objective == "labels"

    @property
    def validation(self) -> Callable[..., Iterable[Any]] | None:
        """`validation(shard=)` gives the batches to evaluate after each epoch."""
        return self._validation if self.val else None

    def _validation(self, shard: tuple[int, int]) -> Iterable[Any]:
        size, replicas, val = self.batch_size, cluster.current().replicas, self.scored
        assert val is not None
        if val.dataset:
            size = min(size, math.ceil(len(val.dataset) / replicas) * replicas)
        return val.evaluation_batches(batch_size=size, pad=True, shard=shard, **vars(self.reading))

    def report(self, model: keras.Model) -> AnyReport | None:
        """On the validation images. Those of a pipeline are each process's own, so they need one process."""
        if not (val := self.val) or not self.has_labels:
            return None
        if isinstance(val, Stream):
            alone = collectives.rank_and_count()[1] == 1
            return score(model, val.pipeline, self.batch_size) if alone else None
        assert val.dataset
        size = min(self.batch_size, _MOST_SCORED_AT_ONCE)
        new = np.ones(len(val.dataset), bool) if self.score_seen else self._new
        return report_on(model, val.dataset, new, self.reading.on_error, size) if new.any() else None

    def prepare(self, trainee: Trainee, progress: Progress) -> None:
        """What comes before a new run's first step: checks of the images, the probe, and what it decides."""
        train, val, recipe, view = self.train, self.scored, self.recipe, trainee.view
        if val and val.dataset and self.reading.on_error == "raise":
            data.check_readable(val.dataset, train.spec)
        # Without labels, or with a teacher's for the very pixels, mirroring can spoil nothing.
        progress.flips = not (self.has_labels and train.labelled)
        if progress.flips:
            return
        steps, heads = recipe.total_steps(train.count or 0), head.head_layers(view)
        starts_head = recipe.probe and head.has_new_head(view)
        asks_flips = bool(steps and heads and train.dataset and recipe.augmentation.flip is None)
        if not (steps or starts_head) and (head.has_new_head(view) or not heads):
            raise ValueError(
                f"The run has no steps and no probe, so it would train nothing. Give it {option('epochs')}; "
                f"the probe needs {option('probe', True)}, and a keras_vit head or a final Dense."
            )
        if not (starts_head or asks_flips):
            return
        if starts_head and steps:
            batch_statistics.measure(view, self.batches, self.batch_size)
        images = recipe.probe_images if starts_head else head.MIRRORED_IMAGES
        probe = head.Probe.of(view, self._images_of(train, images), images, self.batch_size, self.talks)
        self._probe = None if steps else probe
        if asks_flips:
            progress.flips = bool(collectives.gather(probe.survives_mirroring())[0])
            if not progress.flips:
                self._say("The images are not flipped, since mirroring changes the probe's answers.")
        if starts_head:
            probe.start_head(self.class_weights)
            if trainee.scaled:
                trainee.scaled.load()
            if steps and val:
                with as_it_would_be_saved(trainee.compiled, has_trained=False):
                    batches = self._validation(cluster.current().shard)
                    progress.probe = metrics_of(trainee.compiled, batches, lambda: False)
                trainee.best.remember()

    def learn_what_is_familiar(self, model: keras.Model, has_trained: bool) -> None:
        """So that the trained model can call other images unknown. Every process calls this."""
        is_regression = self.train.dataset and self.train.dataset.regression
        if is_regression or not (self.has_labels and head.head_layers(model)):
            return
        images, size = self.recipe.probe_images, min(self.batch_size, _MOST_SCORED_AT_ONCE)
        if not has_trained and self._probe and not has_layer(model, layers.Standardization):
            novelty.learn_from_probe(model, self._probe)
        elif self.train.labelled or self.train.dataset:
            train = head.sample(self._images_of(self.train, images or novelty.SAMPLE), novelty.SAMPLE, images)
            val = self._images_of(self.scored, novelty.SAMPLE) if self.scored else None
            val = val and head.sample(val, novelty.SAMPLE)
            novelty.learn(model, train, val, size, has_trained=has_trained, talk=self.talks)

    def _images_of(self, source: Source, count: int | None) -> data.Dataset:
        names = self.described.class_names or map(str, range(self.described.classes))
        return source.for_probe(count, names, bool(source.multi_label or self.described.multi_label))

    def _say(self, text: str) -> None:
        if self.talks:
            print(text, file=sys.stderr)
