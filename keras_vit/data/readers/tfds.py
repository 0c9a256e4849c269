"""Data sets from TensorFlow Datasets, with the paper's splits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from keras_vit._utils.options import option
from keras_vit.data.dataset import Dataset
from keras_vit.data.labels import check_class_names, preview
from keras_vit.data.readers.tfds_prepare import Name, open_builder
from keras_vit.data.readers.tfds_records import RecordStore
from keras_vit.data.splits import split_if_asked

# The percentage of "train" that the learning-rate sweep trains on, and the split that is scored.
PAPER_SPLITS = {
    "imagenet2012": (99, "validation"),
    "cifar10": (98, "test"),
    "cifar100": (98, "test"),
    "oxford_iiit_pet": (90, "test"),
    "oxford_flowers102": (90, "test"),
}


@overload
def from_tfds(name: Name, *, validation: None = None, **options: Any) -> Dataset: ...
@overload
def from_tfds(name: Name, *, validation: float | str, **options: Any) -> tuple[Dataset, Dataset]: ...
def from_tfds(  # type: ignore[misc]
    name: Name,
    *,
    split: str = "train",
    validation: float | str | None = None,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    data_dir: Name | None = None,
    image_key: str | None = None,
    label_key: str | None = None,
    download: bool = True,
) -> Dataset | tuple[Dataset, Dataset]:
    """Read one split of a TensorFlow Datasets data set, in ArrayRecord or TFRecord files.

    Args:
        name: A TFDS name, or the folder of a prepared version, which holds `dataset_info.json`.
        split: Any TFDS split, such as `"train[:10%]"`. `"test"` is the one the paper scores on.
        validation: A fraction to hold out, another split, or `"sweep"` for the end of `"train"` on which the
            paper chooses its learning rate.
        seed: The same seed holds out the same images.
        class_names: TFDS's names in another order, or other names for its classes in its order.
        data_dir: TFDS's folder. By default, `TFDS_DATA_DIR` or `~/tensorflow_datasets`.
        image_key: The feature that holds the images, if it is not the supervised pair's.
        label_key: The same for the labels.
        download: Whether to download and prepare the data set if `data_dir` lacks it.

    Returns:
        A `Dataset` or, with `validation`, the training and the validation `Dataset`.

    Example:

    ```python
    train, test = kv.data.from_tfds("cifar10", validation="test")
    ```
    """
    builder = open_builder(name, data_dir, download)
    splits = _split_names(builder.info.name, split, validation if isinstance(validation, str) else None)
    datasets = [_read(builder, text, image_key, label_key, class_names) for text in splits]
    if isinstance(validation, str):
        return datasets[0], datasets[1]
    return split_if_asked(datasets[0], validation, seed)


def own_validation_split(builder: Any) -> str | None:
    """The split to validate on when none is named."""
    if builder.info.name in PAPER_SPLITS:
        return "test"
    return next((name for name in ("validation", "test") if name in builder.info.splits), None)


def _split_names(name: str, split: str, validation: str | None) -> list[str]:
    percent, test = PAPER_SPLITS.get(name, (None, "test"))
    if validation != "sweep":
        return [test if text == "test" else text for text in (split, validation) if text is not None]
    if percent is None or split != "train":
        raise ValueError(
            f'{option("validation", "sweep")} divides the split "train" of {preview(list(PAPER_SPLITS))}; '
            f"for {split!r} of {name!r}, pass a fraction, or "
            f"{option('split', 'train[:90%]')} and {option('validation', 'train[90%:]')}."
        )
    return [f"train[:{percent}%]", f"train[{percent}%:]"]


def files_of(builder: Any, split: str) -> tuple[str, Sequence[Any], str]:
    """The first arguments of a `RecordStore`: the split's title, file instructions and file format."""
    info, title = builder.info, f"{builder.info.name}/{split}"
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in ("array_record", "tfrecord"):
        raise ValueError(
            f'{builder.data_dir} holds {file_format} files; prepare it with file_format="array_record".'
        )
    try:
        parts = info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        raise ValueError(
            f"{info.name!r} has no split {split!r}; use {preview(list(info.splits))} or a slice of one."
        ) from error
    if not parts:
        raise ValueError(f"{title} holds no images; use a larger slice.")
    return title, parts, file_format


def _read(
    builder: Any, split: str, image_key: str | None, label_key: str | None, class_names: Sequence[str] | None
) -> Dataset:
    import tensorflow_datasets as tfds

    info, (title, parts, file_format) = builder.info, files_of(builder, split)
    features = {key: (feature, depth) for key, feature, depth in leaves(info.features)}
    images = [
        key
        for key, (feature, depth) in features.items()
        if isinstance(feature, tfds.features.Image) and not depth and np.dtype(feature.np_dtype).kind == "u"
    ]
    classes = [key for key, (feature, _) in features.items() if isinstance(feature, tfds.features.ClassLabel)]
    pair = info.supervised_keys or (None, None)
    image_key = _chosen("image_key", image_key, pair[0], images, title)
    label_key = _chosen("label_key", label_key, pair[1], classes, title)

    store = RecordStore(title, parts, file_format, image_key, label_key)
    feature, depth = features[label_key]
    check_range(store, feature.num_classes)
    dataset = Dataset(store, store.labels, feature.names, multi_label=depth > 0)
    if class_names is None:
        return dataset
    names = check_class_names(class_names)
    # TFDS calls ImageNet's classes by WordNet id, and a checkpoint calls them in English.
    if len(names) == len(feature.names) and set(names).isdisjoint(feature.names):
        return Dataset(store, store.labels, names, multi_label=depth > 0)
    return dataset.with_classes(names)


def leaves(feature: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, Any, int]]:
    """Each feature with its key in a record and the number of sequences around it."""
    import tensorflow_datasets as tfds

    if isinstance(feature, tfds.features.Sequence):
        yield from leaves(feature.feature, key, depth + 1)
    elif isinstance(feature, tfds.features.FeaturesDict):
        for name, inner in feature.items():
            yield from leaves(inner, f"{key}/{name}".lstrip("/"), depth)
    else:
        yield key, feature, depth


def _chosen(argument: str, given: str | None, supervised: Any, candidates: list[str], title: str) -> str:
    usual = argument.removesuffix("_key")
    guesses = [supervised, usual, f"{usual}s", *(candidates if len(candidates) == 1 else [])]
    for key in guesses if given is None else [given]:
        if key in candidates:
            return key
    options = (
        f"pass one of {preview(candidates)}" if candidates else f"it has no {usual} feature that can be read"
    )
    raise ValueError(f"{argument}={given!r} picks no {usual} feature of {title}; {options}.")


def check_range(store: RecordStore, classes: int) -> None:
    labels = store.labels
    outside = np.flatnonzero((labels.values < 0) | (labels.values >= classes))
    if outside.size:
        raise ValueError(
            f"{store.name(int(labels.owners()[outside[0]]))} has the label {labels.values[outside[0]]}, "
            f"but the classes are numbered 0 to {classes - 1}; use a split published with its labels."
        )
