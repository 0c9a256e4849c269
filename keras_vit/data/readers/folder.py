"""Data sets from a folder: one folder per class, or a label file that it carries."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.find import (
    TABLES,
    is_image,
    masks_among,
    refuse_archive,
    visible_entries,
    walk_images,
)
from keras_vit.data.labels import LabelCollector, preview, spellings
from keras_vit.data.readers.csv import LabelFile
from keras_vit.data.readers.options import NONE, Options, Path, refuse_label_file_options
from keras_vit.data.readers.own_splits import (
    RowSplits,
    has_labels,
    label_files,
    left_out,
    matched,
    own_splits,
    role_of,
    splits_in_paths,
    without_repeat,
)
from keras_vit.data.splits import choose
from keras_vit.data.stores import FileStore

_HELD_OUT = ("val", "validation", "test", "testing", "holdout")


@overload
def from_folder(folder: Path, *, validation: None = None, **options: Any) -> Dataset: ...
@overload
def from_folder(folder: Path, *, validation: float | Path, **options: Any) -> tuple[Dataset, Dataset]: ...
def from_folder(  # type: ignore[misc]
    folder: Path,
    *,
    validation: float | Path | None = None,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    **options: Any,
) -> Dataset | tuple[Dataset, Dataset]:
    r"""Read the images in `folder/<class>/`, at any depth.

    A folder that carries a `metadata.csv`, `metadata.jsonl` or `_classes.csv` is labelled by that file.
    Folders such as `val/` and `test/`, at any depth, are never part of the training set.

    Args:
        folder: It holds a folder for each class, or splits such as `train/` and `val/`.
        validation: A fraction to hold out, or the folder that holds the validation classes: `"val"` for
            `folder/train/` and `folder/val/`.
        seed: The same seed holds out the same images.
        class_names: The classes in order, such as a trained model's. By default, the labels found, sorted.
        on_error: `"skip"` decodes every image now and leaves out the missing and the unreadable.
        **options: `group_pattern` and `multi_label` as in `from_csv`, and its other options for a folder that
            carries a label file.

    Returns:
        A `Dataset` or, with `validation`, the training and the validation `Dataset`.

    Example:

    ```python
    train, val = kv.data.from_folder("parts/", validation=0.2)
    # Keep files such as part7_front.jpg and part7_back.jpg in the same split.
    train, val = kv.data.from_folder("parts/", validation=0.2, group_pattern=r"part(\d+)_")
    ```
    """
    checked = Options.of(class_names=class_names, on_error=on_error, **options)
    return read_folder(folder, validation, seed, checked)


def read_folder(
    folder: Path, validation: float | Path | None, seed: int, options: Options, held_out: bool = False
) -> Any:
    """`from_folder`. With `held_out`, the folder's own validation or test images come unasked."""
    own = own_splits(root := unwrapped(_existing(folder)))
    named = os.path.expanduser(validation) if isinstance(validation, str | os.PathLike) else None
    file = None if any(map(label_files, own.values())) else carried_file(root, options)
    if file or not own:
        source = file or ClassFolders(root, options)
        if not named or source.splits.rows(named, may_be_none=True) or (file and not os.path.isdir(named)):
            return _checked(source.sets(validation, seed, held_out), source)
        train, other = source.sets(None, seed), _inside_repeat(_existing(named))
    else:
        if validation is None and len(own) > 1 and not held_out:
            other = os.path.relpath(own.get("validation") or own["test"], root).split(os.sep)[0]
            raise ValueError(
                f"{escaped(root)} holds splits rather than classes; pass {option('validation', other)} to "
                f"get both, or name one, such as {escaped(own['train'])}."
            )
        source = listing(own["train"], options)
        if not isinstance(chosen := choose(validation, own, escaped(root), held_out), str):
            return _checked(source.sets(chosen, seed, held_out), source)
        train = source.sets(None, seed)
        other = chosen if named is None else split_folder(root, named) or _inside_repeat(_existing(named))
    if os.path.realpath(other) == os.path.realpath(root if file else own.get("train", root)):
        raise ValueError(
            f"{escaped(other)} is the training folder too; validate on another, or on a fraction."
        )
    val = listing(other, options.for_validation()).sets(None, seed)
    return _checked(matched(train, val), source)


def _checked(sets: Any, source: LabelFile | ClassFolders) -> Any:
    names = (sets[0] if isinstance(sets, tuple) else sets).class_names
    if isinstance(source, ClassFolders) and source.options.class_names is None and len(names) == 1:
        raise ValueError(
            f"{escaped(source.root)} holds one class only; add a folder for another or, if the classes are "
            f"inside {escaped(os.path.join(source.root, names[0]))}, pass that.{_hint_at_lists(source.root)}"
        )
    return sets


def unwrapped(root: str) -> str:
    """The folder of splits that lies alone inside `root`, at any depth, or else `root`."""
    inner = root
    while not own_splits(inner):
        entries = [x for x in visible_entries(inner) if os.path.isdir(x) or is_image(x)]
        if len(entries) != 1 or not entries[0].is_dir(follow_symlinks=False) or label_files(inner):
            return root
        inner = entries[0].path
    return inner


def _inside_repeat(folder: str) -> str:
    """`seg_test/seg_test` for `seg_test`, unless that is a lone class."""
    inner = without_repeat(folder)
    return inner if role_of(os.path.basename(inner))[0] and has_labels(inner) else folder


def split_folder(root: str, name: str) -> str | None:
    """The folder of the split `name` in a folder of splits, where "val" also finds `valid/`."""
    own, (role, rest) = own_splits(root), role_of(name)
    if own and os.path.isdir(inside := os.path.join(root, name)):
        return without_repeat(inside)
    return own.get(role) if role and not rest and not os.path.isdir(name) else None


def listing(root: str, options: Options) -> LabelFile | ClassFolders:
    return carried_file(root, options) or ClassFolders(root, options)


def carried_file(root: str, options: Options) -> LabelFile | None:
    """The label file or Parquet set in `root`, unless it says no more than the class folders do."""
    if not (paths := label_files(root)):
        patterns = ("*.parquet", os.path.join("*", "*.parquet"))
        shards = sorted(x for each in patterns for x in glob.glob(os.path.join(glob.escape(root), each)))
        return LabelFile(shards, options) if shards and not any(walk_images(root)) else None
    if len(paths) > 1:
        raise ValueError(f"{escaped(root)} holds the label files {preview(paths)}; pass the one to read.")
    entries = visible_entries(own_splits(root).get("train", root))
    has_classes = sum(map(os.path.isdir, entries)) > 1 and not any(map(is_image, entries))
    file = LabelFile(paths, options, has_classes and options == options.for_class_folders())
    says_more = file.group or file.table.splits or not has_classes
    return None if file.by_folder and not says_more else file


def _hint_at_lists(root: str) -> str:
    folders = [root, os.path.dirname(root)] if role_of(os.path.basename(root))[0] else [root]
    lists = [x.path for f in folders for x in visible_entries(f or ".") if x.name.lower().endswith(TABLES)]
    return f" If the labels are in a file, pass that: {preview(lists)}." if lists else ""


def _existing(folder: Path) -> str:
    path = os.path.expanduser(os.fspath(folder))
    if not os.path.isdir(path):
        refuse_archive(path)
        problem = NotADirectoryError if os.path.exists(path) else FileNotFoundError
        raise problem(
            f"{escaped(path)} is not a folder; pass one that holds a folder of images for each class."
        )
    return path


class ClassFolders:
    """The images in `root/<class>/`, and the splits that folders inside or beside the classes declare."""

    def __init__(self, root: str, options: Options) -> None:
        refuse_label_file_options(f"the class folders in {escaped(root)}", vars(options))
        self.root, self.options, entries = root, options, visible_entries(root)
        for entry in (x for x in entries if x.is_symlink() and not os.path.exists(x) and not is_image(x)):
            raise FileNotFoundError(f"{escaped(entry.path)} is a broken link; fix or remove it.")
        prefix, store, parents = len(os.path.join(root, "")), FileStore(root), []
        found = [path[prefix:] for path in walk_images(root)]
        masks, loose = masks_among(found), [path for path in found if os.sep not in path]
        for path in (path for path in found if os.sep in path and path not in masks):
            store.append(path)
            parents.append(sys.intern(os.path.dirname(path)))
        if not parents:
            holds = "no images; expected <class>/<image>"
            if loose:
                holds = "images but no class folders; move them into a folder per class, or list their labels"
            raise ValueError(f"{escaped(root)} holds {holds}.{_hint_at_lists(root)}")
        classes, splits = self._read_folders(set(parents))
        spelt = spellings((classes[x] for x in parents), options.class_names or ())
        collector = LabelCollector()
        where = {parent: f"The folder {escaped(os.path.join(root, parent))}" for parent in classes}
        for parent in parents:
            collector.add([spelt[classes[parent]]], where[parent])
        empty = {x.name for x in entries if os.path.isdir(x)} - {path.split(os.sep)[0] for path in found}
        left_out(escaped(root), "folders that hold no images", sorted(empty))
        notes = left_out(escaped(root), "images that are in no class folder", loose)
        notes += left_out(escaped(root), "segmentation masks", sorted(masks))
        labels, names = collector.finish(options.class_names)
        origin, store.has_guessed_order = notes and escaped(root) + notes, not options.class_names
        self._all = Dataset(store, labels, names, multi_label=bool(options.multi_label), origin=origin)
        self.splits = RowSplits(escaped(root), [splits.get(x, "") for x in parents], [True] * len(parents))

    def _read_folders(self, parents: set[str]) -> tuple[dict[str, str], dict[str, str]]:
        """The class and any split of each folder that holds images."""
        options, parts = self.options, {parent: parent.split(os.sep) for parent in sorted(parents)}
        inside: dict[str, set[str]] = {each[0]: set() for each in parts.values()}
        for top, *below in parts.values():
            inside[top].update(below[:1])
        marked = [x for x in inside if role_of(x)[0] and x not in (options.class_names or ())]
        beside = [x for x in marked if inside[x] & (inside.keys() - marked)]  # cat/, dog/, test/cat/
        for top in (x for x in marked if x not in beside):
            others = [inside[x] for x in inside if x != top]
            holds_classes = (
                top not in parents and len(inside[top]) > 1 and all(not x or x & inside[top] for x in others)
            )
            if holds_classes or (top.lower() in _HELD_OUT and len(others) > 1 and not options.scoring):
                raise ValueError(
                    f"{escaped(os.path.join(self.root, top))} could be a split or a class, beside "
                    f"{preview(sorted(inside.keys() - {top}))}; pass one folder that holds only classes, or "
                    f"{option('class_names')}=... if these are the classes."
                )
        classes = {x: each[each[0] in beside and len(each) > 1] for x, each in parts.items()}
        below = [os.sep.join(each if each[0] in beside else each[1:]) for each in parts.values()]
        splits = [] if options.split_column == NONE else splits_in_paths(below)
        inner = {
            (x[0], x[x.index(split) + 1])
            for x, split in zip(parts.values(), splits, strict=False)
            if split in x[1:-1]
        }
        shared = [x for x in {name for _, name in inner} if all((top, x) in inner for top in inside)]
        if len(shared) > 1 and options.class_names is None:  # site1/train/cat/, site2/train/dog/
            raise ValueError(
                f"The classes in {escaped(self.root)} could be {preview(sorted(inside))} or "
                f"{preview(sorted(shared))}; pass {option('class_names')}=... for the first, or one of those "
                "folders for the second."
            )
        return classes, dict(zip(parts, splits, strict=False))

    def sets(self, validation: float | Path | None, seed: int, held_out: bool = False) -> Any:
        train, val, fraction = self.splits.choose(validation, held_out, self.options.scoring)
        return matched(self.dataset(train), fraction if val is None else self.dataset(val), seed)

    def dataset(self, rows: Sequence[int]) -> Dataset:
        data = self._all if len(rows) == len(self._all) else self._all.subset(rows)
        if note := self.splits.note(rows):
            data.origin = (data.origin or escaped(self.root)) + note
        if data.multi_label:  # An image that lies in two class folders has both labels.
            first: dict[int, int] = {}
            labels, digests = data._labels.values, data._digests().tolist()
            owners = np.array([first.setdefault(x, row) if x else row for row, x in enumerate(digests)])
            owners = np.where(labels == labels[owners], np.arange(len(data)), owners)
            kept, images = np.unique(owners, return_inverse=True)
            data = data.subset(kept)._replace(labels=data._labels.merged(images))
        data = data.with_groups(self.options.group_pattern)
        return data.readable() if self.options.on_error == "skip" else data
