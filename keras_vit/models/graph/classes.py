"""Matching a data set's classes to a model's outputs."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from keras_vit._utils.options import option
from keras_vit.labels import imagenet_names, imagenet_wnids

# Only heads for ImageNet-21k and its like are larger.
_MOST_CLASSES_OF_A_TASK = 10_000


def match_classes(data_names: Sequence[str], model_names: Sequence[str] | None, classes: int) -> np.ndarray:
    """The output for each of the data's classes: by name, by WordNet id, or else by number."""
    data_names, model_names = tuple(data_names), tuple(model_names or ())
    indices, is_imagenet = tuple(map(str, range(classes))), _is_imagenet(model_names)
    if len(data_names) == classes and (
        model_names in ((), data_names) or (is_imagenet and _is_imagenet(data_names))
    ):
        return np.arange(classes)
    # ImageNet's folders, and TFDS, name its classes by WordNet id, and its models by words.
    for spelling in (model_names, *((imagenet_wnids(), imagenet_names()) if is_imagenet else ())):
        if set(data_names) <= set(spelling):
            return _positions(data_names, spelling)
    if len(data_names) == classes and indices in (data_names, model_names):
        if shared := set(data_names) & set(model_names):
            raise ValueError(
                f"{min(shared)!r} names a class of both the model and the data, but their other classes "
                "differ, so neither names nor positions can be trusted. Read the data with the model's "
                f"{option('class_names')}."
            )
        return np.arange(classes)
    # Numbers are positions, unless the model's own names are numbers.
    if set(data_names) <= set(indices) and not set(model_names) & set(indices):
        columns = _positions(data_names, indices)
        _check_numbers(columns, classes)
        return columns
    if not model_names:
        raise ValueError(
            f"The data has {len(data_names)} classes and the model {classes}, with no names to match; give "
            "the data the model's classes, in its order or by number."
        )
    known = set(model_names).union(imagenet_wnids() if is_imagenet else ())
    unknown = [name for name in data_names if name not in known] or data_names
    raise ValueError(
        f"The model does not know the class {unknown[0]!r} ({len(unknown)} of the data's {len(data_names)} "
        f"are unknown); its own classes begin with {', '.join(map(repr, model_names[:3]))}. Rename the "
        "classes, or fine-tune on them."
    )


def same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two lists name the same classes in one order, by the rules of `match_classes`."""
    try:
        return len(first) == len(second) and np.array_equal(
            match_classes(first, second, len(second)), range(len(second))
        )
    except ValueError:
        return False


def _is_imagenet(names: tuple[str, ...]) -> bool:
    # By first word, since checkpoints differ in the synonyms: most call two classes just "crane".
    return len(names) == 1000 and (names == imagenet_wnids() or _lemmas(names) == _lemmas(imagenet_names()))


def _lemmas(names: Sequence[str]) -> list[str]:
    return [name.split(",")[0].strip().replace("_", " ") for name in names]


def _positions(names: tuple[str, ...], spelling: tuple[str, ...]) -> np.ndarray:
    counts, column = collections.Counter(spelling), {name: index for index, name in enumerate(spelling)}
    if twice := [name for name in names if counts[name] > 1]:
        raise ValueError(
            f"The model has {counts[twice[0]]} classes called {twice[0]!r}, and the data's could be either; "
            "name the data's classes by number or, for ImageNet, by WordNet id."
        )
    return np.array([column[name] for name in names], np.int64)


def _check_numbers(columns: np.ndarray, classes: int) -> None:
    """Low numbers are far more likely another task's classes than a large head's first ones."""
    last = columns.max()
    if classes > _MOST_CLASSES_OF_A_TASK and last <= 1000:
        raise ValueError(
            f"The data's classes are only numbered, up to {last}, and the model has {classes:,}, whose "
            "numbers mean other things. Take a model fine-tuned on these classes, such as "
            f"{option('weights', 'imagenet')}; if the numbers are this head's, give the data "
            f"{option('class_names')} for all of them."
        )
    if len(columns) == last + 1 and (len(columns) <= classes // 2 or len(columns) == 1000):
        raise ValueError(
            f"The data's classes are only numbered, 0 to {last}, and the model has {classes:,}, so they may "
            "belong to another task. Name them, or fine-tune on them; if the numbers are this model's, give "
            f"the data {option('class_names')} for all of them."
        )
