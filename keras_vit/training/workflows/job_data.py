"""The training and held-out images of a `Job`."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from keras_vit import data
from keras_vit._utils.options import option
from keras_vit.data import splits
from keras_vit.data.images.find import TABLES
from keras_vit.data.readers.options import Options
from keras_vit.data.readers.own_splits import own_splits, training_part
from keras_vit.data.readers.tfds_prepare import is_prepared_folder
from keras_vit.models import describe
from keras_vit.storage.migrations import FORMER_HELD_OUT, has_labels_of

Parts = tuple[data.Dataset, data.Dataset | None]
OPTIONS = (*(x.name for x in dataclasses.fields(Options) if x.name != "scoring"), "data_dir", "split")


def reader_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `open_source` among `values`. A list may be a line of CSV, as a flag gives it."""
    options = {name: values[name] for name in OPTIONS if values.get(name) is not None}
    for name in ("label_columns", "class_names"):
        if isinstance(options.get(name), str):
            options[name] = next(csv.reader([options[name]], skipinitialspace=True))
    return options


@dataclasses.dataclass(frozen=True)
class JobData:
    """`validation` is `None` for the default, and 0 for none. `options` are those of `open_source`."""

    path: str
    validation: float | str | None
    seed: int
    options: dict[str, Any]

    def labelled(self, share: float | None, stored: Mapping[str, Any]) -> Parts:
        """`share` is held out by default. A run that has `stored` the sizes of its parts keeps those."""
        images = sum(part["images"] or 0 for part in stored.values())
        if self.validation is None and stored:
            held_out = stored["val"]["images"] if "val" in stored else 0
            for each in (share, FORMER_HELD_OUT) if held_out else (None,):
                with contextlib.suppress(ValueError):
                    train, val = self._read(each, images)
                    plain = val and val._plain_split and val._plain_split[1]
                    if held_out in (len(val or ()), len(plain or ())):
                        return train, val
        return self._read(share if self.validation is None else self.validation or None, images)

    def for_auto(self) -> Parts:
        """A fraction is held out only if it was given."""
        return self._read(self.validation or None)

    def for_teacher(self, teacher: keras.Model) -> Parts:
        """Images without labels, under the teacher's classes. A fraction of them could not be scored."""
        described = describe(teacher)
        described.check_classifier("teacher")
        names = described.class_names or [str(index) for index in range(described.classes)]
        train = training_part(data.unlabelled(self.path, names))
        train.multi_label = bool(described.multi_label)  # It decides the student's head.
        if not isinstance(self.validation, str):
            return train, None
        options: dict[str, Any] = self.options | {"class_names": names}
        return train, data.open_test_set(self.validation, **options)

    def without_labels(self, share: float, stored: Mapping[str, Any]) -> Parts:
        """A folder then needs no class folders. Only a `stored` run may hold out `share` by default."""
        if not os.path.isdir(self.path) or is_prepared_folder(self.path):
            return self.labelled(share if stored else None, stored)
        parts = self._images_alone()
        if stored and not has_labels_of(stored["train"], parts[0]):
            with contextlib.suppress(ValueError):
                if has_labels_of(stored["train"], (labelled := self.labelled(share, stored))[0]):
                    return labelled
        return parts

    def _images_alone(self) -> Parts:
        if "group_column" in self.options:
            raise ValueError(
                f"{option('group_column')} is for a label file; for a folder, pass {option('group_pattern')}."
            )

        def read(path: str) -> data.Dataset:
            images = data.unlabelled(path).with_groups(self.options.get("group_pattern"))
            return images.readable() if self.options.get("on_error") == "skip" else images

        own = own_splits(self.path)
        images = training_part(read(own.get("train", self.path)))
        chosen = splits.choose(self.validation or None, own, self.path)
        if not isinstance(chosen, str):
            return images.split(chosen, self.seed) if chosen else (images, None)
        inside = os.path.join(self.path, chosen)
        return images, read(inside if own and os.path.isdir(inside) else chosen)

    def is_also(self, other: str | None) -> bool:
        """Whether `other` names this same folder."""
        return bool(other and os.path.realpath(os.path.expanduser(other)) == os.path.realpath(self.path))

    def has_only_images(self) -> bool:
        """Whether it is a folder with neither class folders nor a file that may hold labels."""
        if not os.path.isdir(self.path):
            return False
        visible = (entry for entry in Path(self.path).iterdir() if not entry.name.startswith("."))
        return not any(entry.is_dir() or entry.suffix.lower() in (*TABLES, ".txt") for entry in visible)

    def _read(self, validation: float | str | None, stored_images: int = 0) -> Parts:
        read = functools.partial(data.open_source, self.path, validation, self.seed, **self.options)

        # `train` passes over damaged images itself. Dropping them here would change the split whenever one
        # more goes bad, so that is left for rows that name no file, and for runs that began by dropping.
        if self.options.get("on_error") == "skip":
            with contextlib.suppress(ValueError, OSError):
                train, val = read(on_error="raise")
                if not 0 < stored_images < len(train) + len(val or ()):
                    return train, val
        return read()
