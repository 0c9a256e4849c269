"""A data set: images that are read on demand, and their labels."""

from __future__ import annotations

import functools
import numbers
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_vit._utils.checks import whole_number
from keras_vit._utils.options import option
from keras_vit.data.duplicates import duplicate_groups, remembered, signatures_of
from keras_vit.data.groups import Groups, read_groups
from keras_vit.data.identity import digests_of, hash_of
from keras_vit.data.images.decode import ImageError, decode, to_array
from keras_vit.data.images.find import composed
from keras_vit.data.labels import SparseLabels, check_class_names, match_columns, preview
from keras_vit.data.reading import unreadable
from keras_vit.data.stores import FileStore, MemoryStore, Store
from keras_vit.data.stratify import deal_groups, held_out

_SAMPLED_RECORDS = 1024


class Dataset:
    """Images that are read on demand, with their labels and any groups.

    `from_folder`, `from_csv`, `from_arrays` and `from_tfds` make one; the arguments are for such readers.
    Methods that return a data set share the images and leave this one as it is.

    Args:
        store: Where the images are kept.
        labels: The class indices of each image.
        class_names: One name per class, in the order of the targets. It is an attribute, like the next two.
        multi_label: Whether an image may have any number of classes.
        labelled: False for the result of `unlabelled`, whose targets are all zero.
        rows: The place of each image in `store`; by default, all in order.
        origin: The label file and the columns that were read, or nothing. It is an attribute too.
        groups: The group of each image; see `with_groups`.
        values: For regression, the numbers to predict, float64 (images, columns). It is an attribute, and
            `class_names` then names the columns.

    Example:

    ```python
    parts = kv.data.from_folder("parts/")
    print(parts.summary(), parts.source(0), parts.image(0).shape)
    train, val = parts.split(0.2, seed=0)
    ```
    """

    values: np.ndarray | None = None
    _groups: Groups | None = None
    # Of a split that near-duplicates changed: both sides as they would have been without that.
    _plain_split: tuple[Dataset, Dataset] | None = None
    # The images that the teacher of any pseudo-labels learned from.
    _taught_by: Any = None

    def __init__(
        self,
        store: Store,
        labels: SparseLabels,
        class_names: Sequence[str],
        *,
        multi_label: bool = False,
        labelled: bool = True,
        rows: np.ndarray | None = None,
        origin: str = "",
        groups: Groups | None = None,
        values: np.ndarray | None = None,
    ) -> None:
        self._store, self._labels, self._rows, self._groups = store, labels, rows, groups
        self.class_names = tuple(class_names)
        self.multi_label = multi_label
        self.labelled = labelled
        self.origin = origin
        self.values = values

    def __len__(self) -> int:
        return len(self._labels)

    def __repr__(self) -> str:
        if self.regression:
            return f"<Dataset of {len(self):,} images with values of {preview(self.class_names)}>"
        kind = "unlabelled" if not self.labelled else "multi-label" if self.multi_label else "single-label"
        return f"<Dataset of {len(self):,} images in {len(self.class_names):,} classes, {kind}>"

    def summary(self) -> str:
        """One line on what was read: images, classes with their counts, and a label file's columns."""
        images = f"{len(self):,} images"
        if self.groups is not None:
            images += f" ({len(np.unique(self.groups)):,} groups)"
        if not self.labelled:
            return f"{images} without labels"
        if self.values is not None and len(self):
            columns = zip(self.class_names[:10], self.values.T, strict=False)
            ranges = ", ".join(f"{name!r} from {x.min():.7g} to {x.max():.7g}" for name, x in columns)
            return f"{images} with {ranges}{self.origin and f'; from {self.origin}'}"
        shown = zip(self.class_names[:10], self.class_counts(), strict=False)
        counts = [f"{name!r} {count:,}" for name, count in shown]
        if more := len(self.class_names) - len(counts):
            counts[-1] += f" and {more:,} more"
        kind, origin = ", multi-label" * self.multi_label, self.origin and f"; from {self.origin}"
        return f"{images} in {len(self.class_names):,} classes{kind}: {', '.join(counts)}{origin}"

    @property
    def regression(self) -> bool:
        """Whether the labels are `values`, and not classes."""
        return self.values is not None

    @property
    def store(self) -> Store:
        """Where the images are kept."""
        return self._store

    def source(self, index: int) -> str:
        """The image's path, or another name if it has none."""
        return self._store.name(self._row(index))

    def raw(self, index: int) -> Any:
        """The image as it is stored (a path, bytes or an array), for `prepare_image`."""
        return self._store[self._row(index)]

    def image(self, index: int, *, pixel_max: float | None = None) -> np.ndarray:
        """Decode one image.

        Args:
            index: Its position.
            pixel_max: The value that is white in a picture of more than 8 bits, such as 4095 for 12 bits.

        Returns:
            The upright image at full size: uint8 RGB (height, width, 3), or the stored array.
        """
        raw = self.raw(index)
        if isinstance(raw, np.ndarray):
            return raw
        return np.array(to_array(decode(raw, name=self.source(index), pixel_max=pixel_max)))

    @property
    def labels(self) -> np.ndarray:
        """The class index of each image, (images,)."""
        if self.multi_label or self.regression or not self.labelled:
            raise ValueError(f"{self!r} has no single label per image; use targets(indices).")
        return self._labels.values.astype(np.int64)

    @property
    def groups(self) -> np.ndarray | None:
        """Each image's group as an index into `group_names`, (images,), or `None`. Subsets keep it."""
        return None if self._groups is None else self._groups.ids

    @property
    def group_names(self) -> tuple[str, ...]:
        """The name of each group. It is empty for an image that was given none, and so is alone."""
        return () if self._groups is None else self._groups.names

    def targets(self, indices: Any) -> np.ndarray:
        """Expand some images' labels.

        Args:
            indices: Positions, a slice, or a mask with one entry per image.

        Returns:
            One-hot or multi-hot rows, or a regression's values: float32 (len(indices), classes).
        """
        if self.values is not None:
            return self.values[self._positions(indices)].astype(np.float32)
        chosen = self._labels.take(self._positions(indices))
        targets = np.zeros((len(chosen), len(self.class_names)), np.float32)
        targets[chosen.owners(), chosen.values] = 1
        return targets

    def class_counts(self) -> np.ndarray:
        """The number of images in each class, (classes,)."""
        return np.bincount(self._labels.values, minlength=len(self.class_names))

    def label_counts(self) -> np.ndarray:
        """The number of classes of each image, (images,)."""
        return self._labels.sizes()

    def sample_weights(self, class_weights: Any = "balanced") -> np.ndarray:
        """Weigh the images by their classes.

        Args:
            class_weights: One value per class, a dict by name or index (others get 1), or `"balanced"`:
                inversely proportional to the class's count, and scaled so that the images average 1.

        Returns:
            Each image's weight, float32 (images,): the mean weight of its classes, or 1 if it has none.
        """
        if self.regression:
            raise ValueError(f"A regression has no classes to weigh; leave out {option('class_weights')}.")
        balanced = isinstance(class_weights, str) and class_weights == "balanced"
        per_class = 1 / self.class_counts().clip(1) if balanced else self._per_class(class_weights)
        labels, sizes = self._labels, self._labels.sizes()
        weights = np.bincount(labels.owners(), per_class[labels.values], len(self)) / sizes.clip(1)
        if balanced and sizes.any():
            weights /= weights[sizes > 0].mean()
        return np.where(sizes > 0, weights, 1).astype(np.float32)

    def subset(self, indices: Any) -> Dataset:
        """Take some of the images.

        Args:
            indices: Positions, a slice, or a mask with one entry per image.

        Returns:
            A `Dataset` of those images in that order, with the same classes and groups.
        """
        positions = self._positions(indices)
        rows = positions if self._rows is None else self._rows[positions]
        groups = self._groups and self._groups.take(positions)
        values = None if self.values is None else self.values[positions]
        return self._replace(rows=rows, labels=self._labels.take(positions), groups=groups, values=values)

    def with_groups(self, groups: Any, *, keep: bool = False) -> Dataset:
        r"""The same images in groups that no split or fold divides, such as the photos of one part.

        Args:
            groups: A name or number for each image, or `None` for no groups. Or a regular expression
                that is searched in each path below the folder that was read, with `/` between folders;
                what its brackets match, or else all of it, names the group.
            keep: Whether images that share a group now also stay together.

        Returns:
            A `Dataset`. An image whose value is empty is a group of its own.

        Example:

        ```python
        parts = kv.data.from_folder("parts/").with_groups(r"part(\d+)_")
        ```
        """
        old = self._groups if keep else None
        if groups is None:
            return self._replace(groups=old)
        name = self._store.relative if isinstance(self._store, FileStore) else self._store.name
        new = read_groups(groups, [name(self._row(i)).replace(os.sep, "/") for i in range(len(self))])
        return self._replace(groups=old.joined(new) if old else new)

    def with_classes(self, class_names: Sequence[str]) -> Dataset:
        """Put the same images and labels under another list of classes, matched by name.

        Args:
            class_names: The classes in order. They must include all that have images. Of a regression, its
                columns in another order.

        Returns:
            A `Dataset`.
        """
        names, counts = check_class_names(class_names), self.class_counts()
        if self.values is not None:
            return self._with_values(self.values[:, match_columns(self.class_names, names)], names)
        index_of = {composed(name): index for index, name in enumerate(names)}
        mapping = np.array([index_of.get(composed(name), -1) for name in self.class_names], np.int32)
        if lost := [self.class_names[index] for index in np.flatnonzero((mapping < 0) & (counts > 0))]:
            raise ValueError(
                f"The images of {preview(lost)} have no class among {preview(names)}; add their classes to "
                "that list."
            )
        # ImageNet has two classes called "crane", which matching by name would merge.
        values = self._labels.values if names == self.class_names else mapping[self._labels.values]
        result = self._replace(labels=SparseLabels(self._labels.offsets, values), class_names=names)
        result._plain_split = self._plain_split
        return result

    def split(
        self, validation: float, seed: int = 0, *, group_duplicates: bool = True
    ) -> tuple[Dataset, Dataset]:
        """Hold out a share of each class, without dividing a group or a set of near-duplicates.

        Args:
            validation: The fraction. At least one image or group of each class goes to each side, if it has
                two.
            seed: The same seed holds out the same images.
            group_duplicates: False treats every image as distinct, and reads none.

        Returns:
            The training and the validation `Dataset`.
        """
        if not isinstance(validation, numbers.Real) or not 0 < validation < 1:
            raise ValueError(
                f"{option('validation', validation)} must be a fraction above 0 and below 1, such as 0.2."
            )
        seed, groups = whole_number("seed", seed, minimum=0), self._together(group_duplicates)
        mask = held_out(self._strata(), validation, seed, groups)
        unit = "images" if self.groups is None else "groups"
        if groups is not self.groups:
            unit = f"different {unit} (near-duplicates count as one)"
        if not mask.any():
            raise ValueError(
                f"{self!r} has too few {unit} per class to hold any out; add more, or do not split."
            )
        train, val = self.subset(~mask), self.subset(mask)
        if groups is not self.groups:
            plain = held_out(self._strata(), validation, seed, self.groups)
            train._plain_split = val._plain_split = self.subset(~plain), self.subset(plain)
        if (unscored := np.flatnonzero((val.class_counts() == 0) & (train.class_counts() > 0))).size:
            names = preview([self.class_names[index] for index in unscored])
            warnings.warn(
                f"Too few {unit} to validate on in these classes, so all go to training: {names}.",
                stacklevel=2,
            )
        return train, val

    def folds(self, count: int = 5, seed: int = 0, *, group_duplicates: bool = True) -> np.ndarray:
        """Stratified folds for cross-validation, which never divide a group or a set of near-duplicates.

        Args:
            count: The number of folds. With fewer groups than that, each group is a fold.
            seed: The same seed gives the same folds.
            group_duplicates: As for `split`.

        Returns:
            Each image's fold, counted from 0: int64 (images,).

        Example:

        ```python
        parts = kv.data.from_folder("parts/")
        folds = parts.folds(5)
        train, val = parts.subset(folds != 0), parts.subset(folds == 0)
        ```
        """
        count, seed = whole_number("count", count, minimum=2), whole_number("seed", seed, minimum=0)
        if (groups := self._together(group_duplicates)) is None:
            groups = np.arange(len(self))
        if (count := min(count, len(np.unique(groups)))) < 2:
            raise ValueError(
                f"{self!r} is a single group or set of near-duplicates, and cross-validation needs at least "
                "two; add other images."
            )
        return deal_groups(self._strata(), groups, np.full(count, 1 / count), seed)

    def readable(self, channels: int | None = None) -> Dataset:
        """Decode every image once and drop those that fail, with a warning that counts and names them.

        Args:
            channels: Those of the model that will take the images. By default any number will do.

        Returns:
            A `Dataset` of the others.
        """
        problems = unreadable(self, channels=channels)
        if not problems:
            return self
        first = next(iter(problems.values()))
        if len(problems) == len(self):
            raise ImageError(f"None of the {len(self):,} images is readable. {first}")
        names = preview([self.source(index) for index in problems])
        warnings.warn(f"Skipped {len(problems):,} of {len(self):,} images: {names}. {first}", stacklevel=2)
        return self.subset(np.delete(np.arange(len(self)), list(problems)))

    def fingerprint(self) -> str:
        """Hash the classes, the labels and the content of the images, in their order.

        Returns:
            Hexadecimal digits, which stay the same if the data set is moved, renamed or given groups.
        """
        return hash_of(self._labels_hash(), self._digests())

    @property
    def _is_remote(self) -> bool:
        # A subclass may take its images from anywhere.
        return type(self) is Dataset and getattr(self._store, "remote", False)

    def _parts(self) -> tuple[Dataset, Dataset | None]:
        """The images that came with their labels, and any that a teacher labelled."""
        return self, None

    def _labels_hash(self) -> str:
        labels = (values.astype("<i8") for values in (self._labels.offsets, self._labels.values))
        kind = self.class_names, self.multi_label, self.labelled
        return hash_of(*kind, *labels if self.values is None else [self.values.astype("<f8").ravel()])

    def _with_values(self, values: np.ndarray, names: Sequence[str]) -> Dataset:
        return self._replace(labels=SparseLabels.none(len(self)), class_names=names, values=values)

    def _strata(self) -> SparseLabels:
        """What a split keeps in proportion: the classes, or up to five ranges of the first column."""
        if self.values is None:
            return self._labels
        count = min((len(self) if self.groups is None else len(np.unique(self.groups))) // 25, 5) or 1
        cuts = np.quantile(self.values[:, 0], np.arange(1, count) / count)
        ranges = np.unique(np.searchsorted(cuts, self.values[:, 0]), return_inverse=True)[1]
        return SparseLabels(np.arange(len(self) + 1), ranges)

    def _digests(self) -> np.ndarray:
        # Nobody edits single records of TFDS's files, and reading them all from a bucket would take hours.
        whole = isinstance(self._store, FileStore | MemoryStore)
        positions = range(0, len(self), 1 if whole else len(self) // _SAMPLED_RECORDS + 1)
        return digests_of(self.raw, positions, are_files=isinstance(self._store, FileStore))

    def _all_digests(self) -> np.ndarray:
        """Also of every record. Those are read once, and then known by the sample."""
        if len(sample := self._digests()) == len(self):
            return sample
        read = functools.partial(digests_of, self.raw, range(len(self)), are_files=False)
        return remembered(read, "digests", sample, self._labels_hash(), self._rows).view(np.uint64)

    def _duplicates(self, digests: np.ndarray) -> np.ndarray:
        return remembered(lambda: duplicate_groups(digests, signatures_of(self, digests)), "groups", digests)

    def _together(self, duplicates: bool) -> np.ndarray | None:
        """`groups`, joined by any near-duplicates."""
        # One picture under every label is a placeholder, from which nothing can be learned or leak.
        if not duplicates or len(np.unique(digests := self._all_digests())) <= 1:
            return self.groups
        if (found := self._duplicates(digests)).max() + 1 == len(self):
            return self.groups
        return found if self._groups is None else self._groups.joined(Groups(found, ("",) * len(self))).ids

    def _replace(self, **changes: Any) -> Dataset:
        kept: dict[str, Any] = {"labels": self._labels, "rows": self._rows, "groups": self._groups}
        for name in ("class_names", "multi_label", "labelled", "origin", "values"):
            kept[name] = getattr(self, name)
        return Dataset(self._store, **kept | changes)

    def _row(self, index: int) -> int:
        position = range(len(self))[index]
        return position if self._rows is None else int(self._rows[position])

    def _positions(self, indices: Any) -> np.ndarray:
        if isinstance(indices, slice):
            return np.arange(*indices.indices(len(self)))
        positions = np.asarray(indices)
        if positions.dtype == bool and positions.shape == (len(self),):
            return np.flatnonzero(positions)
        if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise ValueError(
                "indices must be a list of positions, a slice, or a mask with one entry per image."
            )
        positions = positions.astype(np.int64)
        if (outside := positions[(positions < -len(self)) | (positions >= len(self))]).size:
            raise IndexError(f"Position {outside[0]} is outside {self!r}.")
        return np.where(positions < 0, positions + len(self), positions)

    def _per_class(self, class_weights: Any) -> np.ndarray:
        names, classes = self.class_names, len(self.class_names)
        if isinstance(class_weights, dict):
            if unknown := [key for key in class_weights if key not in names and key not in range(classes)]:
                raise ValueError(
                    f"{option('class_weights')} names {preview(unknown)}, not among {preview(names)}."
                )
            class_weights = [class_weights.get(n, class_weights.get(i, 1)) for i, n in enumerate(names)]
        values = np.asarray(class_weights)
        has_one_each = values.dtype.kind in "iuf" and values.shape == (classes,)
        if not (has_one_each and (np.isfinite(values) & (values >= 0)).all()):
            raise ValueError(
                f'{option("class_weights", class_weights)} must be "balanced", a dict, '
                f"or {classes} numbers of at least 0."
            )
        return values.astype(np.float64)
