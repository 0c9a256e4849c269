"""Carrying out one run of a study."""

from __future__ import annotations

import dataclasses
import math
import os
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

import keras_vit as kv
from benchmarks.studies.tables import Run
from keras_vit.config import Config
from keras_vit.data import Dataset
from keras_vit.data.readers.any_source import open_train_and_test
from keras_vit.models.constructors import construct
from keras_vit.training.workflows.memory import trained_parts

# isort: split
import keras


@dataclass(frozen=True)
class Data:
    """The images to pre-train on, with a held-out part if they have one, and those to transfer to."""

    upstream: Dataset
    upstream_test: Dataset | None
    train: Dataset
    test: Dataset


def read(source: str, validation: float | None = None) -> tuple[Dataset, Dataset | None]:
    """An .npz of {x,y}_{train,test}, or anything that `keras-vit pretrain` takes."""
    if not source.endswith(".npz"):
        return open_train_and_test(source, validation)
    with np.load(source) as arrays:
        names = arrays.get("class_names")
        train, test = (
            kv.data.from_arrays(arrays[f"x_{part}"], arrays[f"y_{part}"], class_names=names)
            for part in ("train", "test")
        )
    return train, test


def carry_out(run: Run, data: Data, seed: int, folder: str | None) -> dict[str, Any]:
    """The run's `accuracy` after transfer, and what its pre-training had and took."""
    began = time.process_time()
    keras.utils.set_random_seed(seed)
    result: dict[str, Any] = {"images": 0, "flops": 0, "upstream_accuracy": None}

    def train(
        model: keras.Model, images: Dataset, val: Dataset | None, recipe: Any, name: str, **options: Any
    ) -> Any:
        run_dir = folder and os.path.join(folder, name)
        return kv.training.train(
            model, images, val, recipe, run_dir=run_dir, seed=seed, verbose=0, **options
        ).history

    if (recipe := run.pretraining) is None:
        assert run.fine_tuning
        model = _build(run.fine_tuning.configure(run.config), data.train)
    else:
        # With one seed, each fraction holds the smaller ones.
        order = np.random.default_rng(seed).permutation(len(data.upstream))
        images = data.upstream.subset(np.sort(order[: math.ceil(run.fraction * len(order))]))
        steps = recipe.total_steps(len(data.upstream))
        model = _build(recipe.configure(run.config), data.upstream)
        probe = (
            []
            if run.fine_tuning
            else [kv.evaluation.FewShotCallback(data.train, data.test, [run.shots], batch_size=128)]
        )
        every = math.ceil(steps / run.evaluations)
        history = train(
            model,
            images,
            data.upstream_test,
            recipe.replace(steps=steps),
            "pretraining",
            callbacks=probe,
            validate_every=every,
        )
        result |= {
            "images": len(images),
            "flops": sum(
                kv.models.cost(part).training_flops(steps * recipe.batch_size)
                for part in trained_parts(kv.metadata_of(model).config, recipe)
            ),
            "pretraining_cpu_seconds": round(time.process_time() - began, 1),
            "upstream_accuracy": history.get("val_accuracy", [None])[-1],
        }
        if probe:
            result["accuracy"] = max(history[f"few_shot_{run.shots}"])  # The paper's early stopping.
        elif run.fine_tuning:
            model = run.fine_tuning.adapt(kv.with_head(model, data.train.class_names))

    if (recipe := run.fine_tuning) is not None:
        every = recipe.total_steps(len(data.train))
        result["accuracy"] = train(model, data.train, data.test, recipe, "fine_tuning", validate_every=every)[
            "val_accuracy"
        ][-1]
    return result | {"cpu_seconds": round(time.process_time() - began, 1)}


def _build(config: Config, images: Dataset) -> keras.Model:
    config = dataclasses.replace(config, classes=len(images.class_names), multi_label=images.multi_label)
    return construct(kv.models.Checkpoint(config, {}))
