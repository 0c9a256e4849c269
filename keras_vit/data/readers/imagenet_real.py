"""ImageNet's validation images under the reassessed labels, ReaL (Beyer et al., 2020)."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

import numpy as np

from keras_vit._utils.text import escaped
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.find import walk_images
from keras_vit.data.labels import SparseLabels
from keras_vit.data.readers import tfds
from keras_vit.data.readers.tfds_prepare import Name
from keras_vit.data.stores import FileStore
from keras_vit.labels import imagenet_wnids

_SOURCE = "https://github.com/google-research/reassessed-imagenet"
_NUMBERED = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)


def imagenet_real(
    folder: Name | None = None, labels: Name | None = None, *, data_dir: Name | None = None
) -> Dataset:
    """Read ImageNet's validation images with the ReaL labels, from TFDS or from your own copy.

    Args:
        folder: It holds `ILSVRC2012_val_00000001.JPEG` and the others, or some of them, at any depth.
        labels: The path of `real.json`. Without it and `folder`, the images come from TFDS.
        data_dir: TFDS's folder. By default, `TFDS_DATA_DIR` or `~/tensorflow_datasets`.

    Returns:
        A multi-label `Dataset`, for `evaluation.real_accuracy`.

    Example:

    ```python
    images = kv.data.imagenet_real("imagenet/val", "real.json")
    ```
    """
    if folder is None and labels is None:
        return tfds.from_tfds("imagenet2012_real", split="validation", data_dir=data_dir)
    if folder is None or labels is None or not os.path.isdir(folder := os.path.expanduser(folder)):
        raise ValueError(
            f"ReaL needs both the folder of ImageNet's validation images and real.json, from {_SOURCE}; "
            f"got {folder!r} and {labels!r}. Give neither to use TFDS's imagenet2012_real."
        )
    lists = _read_lists(Path(labels).expanduser())
    paths: dict[int, str] = {}
    for path in walk_images(os.fspath(folder)):
        match = _NUMBERED.search(os.path.basename(path))
        if not match or not 1 <= (number := int(match[1])) <= len(lists):
            raise ValueError(
                f"{escaped(path)} is not one of ILSVRC2012_val_00000001 to {len(lists):08}, the images that "
                f"{os.fspath(labels)} describes; pass the validation folder, with its original file names."
            )
        if paths.setdefault(number, path) != path:
            raise ValueError(
                escaped(f"{paths[number]} and {path} are the same validation image; remove one.")
            )
    if not paths:
        raise ValueError(f"The folder {folder} holds no images, at any depth.")
    chosen = [sorted(set(lists[number - 1])) for number in sorted(paths)]
    values = np.array([label for each in chosen for label in each], np.int32)
    return Dataset(
        FileStore(paths=(paths[number] for number in sorted(paths))),
        SparseLabels.of_sizes(np.array([len(each) for each in chosen]), values),
        imagenet_wnids(),
        multi_label=True,
    )


def _read_lists(path: Path) -> list[list[int]]:
    advice = f"download real.json again, as a raw file, from {_SOURCE}"
    try:
        lists = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}); {advice}.") from None
    for number, entry in enumerate(lists if isinstance(lists, list) and lists else [None], 1):
        if not isinstance(entry, list) or any(type(x) is not int or not 0 <= x < 1000 for x in entry):
            raise ValueError(f"Entry {number} of {path} is not a list of classes from 0 to 999; {advice}.")
    return lists
