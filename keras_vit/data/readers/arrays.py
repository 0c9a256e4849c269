"""Data sets from images and labels in memory, and data sets without labels."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np

from keras_vit._utils.options import option
from keras_vit._utils.tensors import to_numpy
from keras_vit._utils.text import escaped
from keras_vit.data.any_images import iter_images
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.depth import ScaleCheck
from keras_vit.data.labels import LARGEST_VALUE, LabelCollector, SparseLabels, check_class_names
from keras_vit.data.readers.options import check_regression
from keras_vit.data.readers.own_splits import left_out
from keras_vit.data.splits import split_if_asked
from keras_vit.data.stores import FileStore, MemoryStore, Store


def _for_numbers() -> str:
    return f"To predict numbers, pass {option('regression', True)}."


@overload
def from_arrays(images: Any, labels: Any, *, validation: None = None, **options: Any) -> Dataset: ...
@overload
def from_arrays(
    images: Any, labels: Any, *, validation: float, **options: Any
) -> tuple[Dataset, Dataset]: ...
def from_arrays(  # type: ignore[misc]
    images: Any,
    labels: Any,
    *,
    validation: float | None = None,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    multi_label: bool | None = None,
    groups: Any = None,
    regression: bool = False,
) -> Dataset | tuple[Dataset, Dataset]:
    """Make a data set of images and labels that are in memory.

    Args:
        images: (images, height, width[, channels]) of 0..255, which may be memory-mapped and is not copied,
            or a list of arrays, PIL images or paths of any sizes.
        labels: One index or name per image, a collection of them per image, or an (images, classes) matrix of
            zeros and ones.
        validation: A fraction to hold out.
        seed: The same seed holds out the same images.
        class_names: The classes in order, such as a trained model's. By default, the labels found, sorted.
        multi_label: `None` decides by whether every image has exactly one label.
        groups: A name or number for each image. No split divides the images that share one.
        regression: `labels` are numbers to predict, (images,) or (images, columns), and `class_names` name
            the columns. An image with a NaN is left out.

    Returns:
        A `Dataset` or, with `validation`, the training and the validation `Dataset`.

    Example:

    ```python
    images, labels = np.random.randint(256, size=(20, 32, 32, 3), dtype="uint8"), [0, 1] * 10
    train, val = kv.data.from_arrays(images, labels, class_names=["cat", "dog"], validation=0.2)
    ```
    """
    store = _store_of(images)
    check_regression(regression, multi_label)
    if regression:
        return split_if_asked(_with_values(store, labels, class_names, groups), validation, seed)
    sparse, names = _read_labels(labels, class_names)
    if len(sparse) != len(store):
        raise ValueError(
            f"There are {len(store):,} images but {len(sparse):,} labels; pass one entry per image."
        )
    irregular = np.flatnonzero(sparse.sizes() != 1)
    if multi_label is False and irregular.size:
        raise ValueError(
            f"Image {irregular[0]} has {sparse.sizes()[irregular[0]]} labels although "
            f"{option('multi_label', False)}; give it exactly one, or pass {option('multi_label', True)}."
        )
    dataset = Dataset(store, sparse, names, multi_label=bool(multi_label or irregular.size))
    return split_if_asked(dataset.with_groups(groups), validation, seed)


def unlabelled(images: Any, class_names: Sequence[str] = ()) -> Dataset:
    """Make a data set without labels, for distillation or masked pre-training.

    Args:
        images: A path, a folder, an open file, a PIL image, an array or tensor (one image or a batch), a
            `Dataset`, or an iterable of those.
        class_names: The classes of the model that it will train, if that has any.

    Returns:
        A `Dataset` whose targets are all zero.

    Example:

    ```python
    pool = kv.data.unlabelled("photos/", ["cat", "dog"])
    ```
    """
    names = check_class_names(class_names)
    if isinstance(images, Dataset):
        none = SparseLabels.none(len(images))
        return images._replace(
            labels=none, values=None, class_names=names, multi_label=False, labelled=False, origin=""
        )
    store: Store
    if isinstance(images, str | os.PathLike):
        if not os.path.exists(os.path.expanduser(images)):
            raise FileNotFoundError(f"{escaped(os.fspath(images))} does not exist; pass a folder of images.")
        root = os.path.join(path, "") if os.path.isdir(path := os.path.expanduser(images)) else ""
        store = FileStore(root, (str(path).removeprefix(root) for path, _ in iter_images(images)))
    elif len(getattr(images, "shape", ())) == 4:
        store = _store_of(images)
    else:
        store = MemoryStore(_listed(image for _, image in iter_images(images)))
    return Dataset(store, SparseLabels.none(len(store)), names, labelled=False)


def _store_of(images: Any) -> MemoryStore:
    if isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable):
        raise ValueError(
            f"images must be an array or a list of images, not a {type(images).__name__}; for a folder, use "
            "from_folder."
        )
    if len(getattr(images, "shape", ())) > 1:
        images = to_numpy(images)
        if images.ndim not in (3, 4) or not images.size:
            raise ValueError(f"images has the shape {images.shape}; pass (images, height, width, channels).")
    else:
        images = _listed(images)
    scale = ScaleCheck()
    for image in images[:: max(len(images) // scale.ENOUGH, 1)]:
        scale.add(image)
    scale.finish()
    return MemoryStore(images)


def _listed(images: Iterable[Any]) -> list[Any]:
    def kept(image: Any) -> Any:
        if hasattr(image, "read"):  # An open file cannot be read again each epoch, nor by two workers.
            return image.read()
        return to_numpy(image) if hasattr(image, "shape") and not isinstance(image, str) else image

    if not (listed := list(map(kept, images))):
        raise ValueError("images is empty; a data set needs at least one image.")
    return listed


def _with_values(store: Store, labels: Any, class_names: Sequence[str] | None, groups: Any) -> Dataset:
    try:
        values = np.array(to_numpy(labels) if hasattr(labels, "shape") else labels, np.float64)
    except (ValueError, TypeError) as error:
        raise ValueError(f"labels must be numbers, since {option('regression', True)} ({error}).") from error
    if values.shape[:1] != (len(store),) or values.ndim > 2 or not values.size:
        raise ValueError(
            f"labels has the shape {values.shape}; pass a row for each of {len(store):,} images."
        )
    values = values.reshape(len(store), -1)
    names = check_class_names(range(values.shape[1]) if class_names is None else class_names)
    if not len(set(names)) == len(names) == values.shape[1]:
        raise ValueError(f"class_names must name each of the {values.shape[1]} columns of labels once.")
    if (empty := np.isnan(values).any(axis=1)).all() or (abs(values) > LARGEST_VALUE).any():
        raise ValueError(f"labels must be numbers within ±{LARGEST_VALUE:g}; NaN leaves an image out.")
    note = left_out("labels", "images without a label", [store.name(int(i)) for i in np.flatnonzero(empty)])
    origin = note and f"arrays{note}"
    dataset = Dataset(store, SparseLabels.none(len(store)), names, origin=origin, values=values)
    return dataset.with_groups(groups).subset(~empty)


def _read_labels(labels: Any, class_names: Sequence[str] | None) -> tuple[SparseLabels, tuple[str, ...]]:
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise ValueError(
            f"labels={labels!r} must have one entry per image; without labels, use unlabelled()."
        )
    labels = to_numpy(labels) if hasattr(labels, "shape") else list(labels)
    if (matrix := _as_matrix(labels, class_names)) is not None:
        names = check_class_names(range(matrix.shape[1]) if class_names is None else class_names)
        if len(names) != matrix.shape[1]:
            raise ValueError(
                f"labels is a matrix with {matrix.shape[1]} columns but there are {len(names)} class names; "
                "give one column per class or, for lists of class indices, pass sets."
            )
        return SparseLabels.of_sizes(np.count_nonzero(matrix, axis=1), np.nonzero(matrix)[1]), names
    collector = LabelCollector()
    for position, entry in enumerate(labels.tolist() if isinstance(labels, np.ndarray) else labels):
        entry = to_numpy(entry).tolist() if hasattr(entry, "shape") else entry
        several = isinstance(entry, Iterable) and not isinstance(entry, str | bytes)
        collector.add([_one_label(x, position) for x in (entry if several else [entry])], f"Image {position}")
    return collector.finish(class_names)


def _as_matrix(labels: Any, class_names: Sequence[str] | None) -> np.ndarray | None:
    """`labels` as a matrix of zeros and ones, if that is what it is."""
    try:
        matrix = np.asarray(labels)
    except ValueError:  # rows of different lengths
        return None
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not matrix.size:
        return None
    # One column holds class indices, as in keras.datasets, unless there is only one class.
    if matrix.shape[1] == 1 and (class_names is None or len(class_names) != 1):
        return None
    if ((matrix == 0) | (matrix == 1)).all():
        return matrix
    # Lists of indices never repeat one, so a repeat is a matrix with a stray value.
    ordered = np.sort(matrix, axis=1)
    if (ordered[:, 1:] == ordered[:, :-1]).any():
        stray = matrix[(matrix != 0) & (matrix != 1)][0]
        raise ValueError(
            f"labels is a matrix that holds {stray}; a label matrix takes only 0 and 1. {_for_numbers()}"
        )
    return None


def _one_label(label: Any, position: int) -> str | int:
    if isinstance(label, str | bytes):
        return label.decode() if isinstance(label, bytes) else str(label)
    if isinstance(label, numbers.Real) and float(label).is_integer():
        return int(float(label))
    raise ValueError(
        f"Image {position} has the label {label!r}; a label is a class name or a whole number. "
        + _for_numbers()
    )
