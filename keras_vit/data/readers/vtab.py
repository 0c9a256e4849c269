"""The 19 tasks of VTAB-1k (Zhai et al., 2019): their TFDS sources, splits and labels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from keras_vit._utils.checks import check_choice
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.decode import load_image
from keras_vit.data.readers import tfds
from keras_vit.data.readers.tfds_prepare import Name, open_builder
from keras_vit.data.readers.tfds_records import RecordStore

TRAIN_IMAGES, VALIDATION_IMAGES = 800, 200

# A split, and the percentages of it at which the part begins and ends.
Part = tuple[str, int, int]


@dataclass(frozen=True)
class Task:
    """One task. `rule` gets the `features` of a record as flat arrays; without one, the first is the label.

    Attributes:
        parts: The training, validation and test images.
        class_names: Of a derived label.
        manual: The data needs a manual download.
        binary_pixels: The images are stored as 0 and 1.
    """

    group: str
    source: str
    parts: tuple[Part, Part, Part]
    features: tuple[str, ...] = ("label",)
    rule: Callable[..., int] | None = None
    class_names: tuple[str, ...] = ()
    manual: bool = False
    binary_pixels: bool = False


def object_count(sizes: np.ndarray) -> int:
    """CLEVR's scenes hold 3 to 10 objects."""
    return len(sizes) - 3


def closest_object(pixel_coords: np.ndarray) -> int:
    return _thresholds_below(pixel_coords.reshape(-1, 3)[:, 2].min(), (8, 8.5, 9, 9.5, 10))


def closest_vehicle(types: np.ndarray, locations: np.ndarray) -> int:
    """KITTI's first three types are car, van and truck."""
    return _thresholds_below(locations.reshape(-1, 3)[types < 3, 2].min(initial=1000), (8, 20, 999))


def position_bin(x: np.ndarray) -> int:
    return int(x[0] // 2)


def orientation_bin(orientation: np.ndarray) -> int:
    return int(orientation[0] // 2.5)


def _thresholds_below(value: float, thresholds: Sequence[float]) -> int:
    return sum(bool(threshold < value) for threshold in thresholds)


def _cut(first: int, second: int = 100, test: str = "test") -> tuple[Part, Part, Part]:
    return (
        ("train", 0, first),
        ("train", first, second),
        (test, 0, 100) if second == 100 else ("train", second, 100),
    )


_OWN = ("train", 0, 100), ("validation", 0, 100), ("test", 0, 100)
_NORB = ("train", 0, 100), ("test", 0, 50), ("test", 50, 100)
_BINS = tuple(f"bin {index}" for index in range(16))
_COUNTS = tuple(f"{count} objects" for count in range(3, 11))
_DEPTHS = ("to 8", "8 to 8.5", "8.5 to 9", "9 to 9.5", "9.5 to 10", "over 10")
_METRES = ("to 8 m", "8 to 20 m", "over 20 m", "no vehicle")
_clevr = functools.partial(Task, "structured", "clevr", _cut(90, test="validation"))
_dsprites = functools.partial(Task, "structured", "dsprites", _cut(80, 90), binary_pixels=True)

VTAB_TASKS: Mapping[str, Task] = MappingProxyType(
    {
        "caltech101": Task("natural", "caltech101", _cut(90)),
        "cifar100": Task("natural", "cifar100", _cut(90)),
        "dtd": Task("natural", "dtd", _OWN),
        "flowers102": Task("natural", "oxford_flowers102", _OWN),
        "pets": Task("natural", "oxford_iiit_pet", _cut(80)),
        "sun397": Task("natural", "sun397/tfds", _OWN),
        "svhn": Task("natural", "svhn_cropped", _cut(90)),
        "camelyon": Task("specialized", "patch_camelyon", _OWN),
        "eurosat": Task("specialized", "eurosat/rgb", _cut(60, 80)),
        "resisc45": Task("specialized", "resisc45", _cut(60, 80), manual=True),
        "retinopathy": Task("specialized", "diabetic_retinopathy_detection/btgraham-300", _OWN, manual=True),
        "clevr_count": _clevr(("objects/size",), object_count, _COUNTS),
        "clevr_distance": _clevr(("objects/pixel_coords",), closest_object, _DEPTHS),
        "dmlab": Task("structured", "dmlab", _OWN),
        "dsprites_location": _dsprites(("label_x_position",), position_bin, _BINS),
        "dsprites_orientation": _dsprites(("label_orientation",), orientation_bin, _BINS),
        "kitti_distance": Task(
            "structured", "kitti", _OWN, ("objects/type", "objects/location"), closest_vehicle, _METRES
        ),
        "smallnorb_azimuth": Task("structured", "smallnorb", _NORB, ("label_azimuth",)),
        "smallnorb_elevation": Task("structured", "smallnorb", _NORB, ("label_elevation",)),
    }
)


def from_vtab(
    task: str, *, tuning: bool = False, data_dir: Name | None = None, download: bool = True
) -> tuple[Dataset, Dataset]:
    """Read one of the 19 tasks of VTAB-1k.

    Args:
        task: A key of `VTAB_TASKS`.
        tuning: Whether to divide the training images for choosing settings, and leave out the test set.
        data_dir: TFDS's folder. By default, `TFDS_DATA_DIR` or `~/tensorflow_datasets`.
        download: Whether to download and prepare the data set if `data_dir` lacks it.

    Returns:
        Two `Dataset`s: the 1,000 training images and the test set or, with `tuning`, 800 and 200 images.

    Example:

    ```python
    train, test = kv.data.from_vtab("clevr_count")
    ```
    """
    check_choice("task", task, tuple(VTAB_TASKS))
    builder = open_builder(VTAB_TASKS[task].source, data_dir, download)
    limits = TRAIN_IMAGES, VALIDATION_IMAGES, None
    train, val, test = (_slice(builder, p, n) for p, n in zip(VTAB_TASKS[task].parts, limits, strict=True))
    first, second = (train, val) if tuning else (f"{train}+{val}", test)
    return _read(task, builder, first), _read(task, builder, second)


def _slice(builder: Any, part: Part, limit: int | None) -> str:
    split, *percentages = part
    if split not in builder.info.splits:
        raise ValueError(f"{builder.data_dir} lacks the split {split!r}; prepare the data set again.")
    # VTAB rounds down, where TFDS's own percentages round to the nearest.
    start, end = (builder.info.splits[split].num_examples * percent // 100 for percent in percentages)
    return f"{split}[{start}:{end if limit is None else min(end, start + limit)}]"


def _read(name: str, builder: Any, split: str) -> Dataset:
    task = VTAB_TASKS[name]
    features = {key: feature for key, feature, _ in tfds.leaves(builder.info.features)}
    if missing := [key for key in ("image", *task.features) if key not in features]:
        raise ValueError(f"{builder.data_dir} lacks the feature {missing[0]!r}; prepare the data set again.")
    label = (f"vtab/{name}", functools.partial(_derive, task)) if task.rule else (task.features[0], None)
    store = (_BinaryStore if task.binary_pixels else RecordStore)(
        *tfds.files_of(builder, split), "image", *label
    )
    names = task.class_names or features[task.features[0]].names
    tfds.check_range(store, len(names))
    return Dataset(store, store.labels, names)


def _derive(task: Task, record: Any) -> list[int]:
    assert task.rule
    values = (record[key].float_list.value or record[key].int64_list.value for key in task.features)
    return [task.rule(*(np.array(list(each)) for each in values))]


class _BinaryStore(RecordStore):
    def __getitem__(self, index: int) -> Any:
        return load_image(self.signature(index)) * np.uint8(255)

    def signature(self, index: int) -> bytes:
        return super().__getitem__(index)
