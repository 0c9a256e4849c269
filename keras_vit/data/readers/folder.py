"""Data sets from a folder: one folder per class, or a label file that it carries."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from typing import Any, Literal, overload

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.find import is_image, refuse_archive, visible_entries, walk_images
from keras_vit.data.labels import LabelCollector, preview
from keras_vit.data.readers.csv import LabelFile
from keras_vit.data.readers.csv_splits import RowSplits
from keras_vit.data.readers.options import Options, Path, refuse_label_file_options
from keras_vit.data.readers.own_splits import has_labels, label_files, own_splits, role_of, without_repeat
from keras_vit.data.splits import choose, paired, split_if_asked
from keras_vit.data.stores import FileStore

_MASKS = re.compile(
    r"(.*[ _-])?(masks?|segmentations?|annotations?|ground[ _-]?truth|gt|labels)", re.IGNORECASE
)
_IMAGES = re.compile(r"(.*[ _-])?(images?|imgs?)", re.IGNORECASE)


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
    return read_folder(
        folder, validation, seed, Options.of(class_names=class_names, on_error=on_error, **options)
    )


def read_folder(
    folder: Path, validation: float | Path | None, seed: int, options: Options, held_out: bool = False
) -> Any:
    """`from_folder`. With `held_out`, the folder's own validation or test images come unasked."""
    own = own_splits(root := _existing(folder))
    named = os.path.expanduser(validation) if isinstance(validation, str | os.PathLike) else None
    if not any(map(label_files, own.values())) and (file := carried_file(root, options)):
        if named and os.path.isdir(named) and not any(column.rows(named) for column in file.splits):
            return paired(file.sets(None, seed), _read(_inside_repeat(named), options.for_validation()))
        return file.sets(validation, seed, held_out)
    if validation is None and len(own) > 1 and not held_out:
        other = os.path.relpath(own.get("validation") or own["test"], root).split(os.sep)[0]
        raise ValueError(
            f"{escaped(root)} holds splits rather than classes; pass {option('validation', other)} to get "
            f"both, or name one, such as {escaped(own['train'])}."
        )
    roots = [own.get("train", root)]
    if isinstance(chosen := choose(validation, own, escaped(root), held_out), str):
        roots.append(
            chosen if named is None else split_folder(root, named) or _inside_repeat(_existing(named))
        )
    if len({os.path.realpath(path) for path in roots}) < len(roots):
        raise ValueError(
            f"{escaped(roots[1])} is the training folder too; validate on another, or on a fraction."
        )
    datasets = [_read(roots[0], options, bool(own)), *(_read(x, options.for_validation()) for x in roots[1:])]
    names = {name for dataset in datasets for name in dataset.class_names}
    if options.class_names is None and len(names) == 1 and not datasets[0].origin:
        raise ValueError(
            f"{escaped(roots[0])} holds one class only; add a folder for another or, if the classes are "
            f"inside {escaped(os.path.join(roots[0], *names))}, pass that.{_hint_at_lists(root)}"
        )
    return paired(*datasets) if isinstance(chosen, str) else split_if_asked(datasets[0], chosen, seed)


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


def carried_file(root: str, options: Options) -> LabelFile | None:
    """The label file in `root`, unless the images lie in class folders and it says nothing else."""
    if not (paths := label_files(root)):
        return None
    own = own_splits(root)
    entries = visible_entries(own.get("train", root))
    has_classes = sum(map(os.path.isdir, entries)) > 1 and not any(map(is_image, entries))
    has_classes &= options == options.for_class_folders()
    try:
        if len(paths) > 1:
            raise ValueError(f"{escaped(root)} holds the label files {preview(paths)}; pass the one to read.")
        file = LabelFile(paths[0], options)
    except (ValueError, OSError) as error:
        if not has_classes:
            raise
        warnings.warn(f"The folders in {escaped(root)} are taken as the classes. {error}", stacklevel=4)
        return None
    table = file.table
    parts = [
        (found or [table.cell(row, table.image)])[0].split(os.sep) for row, found in enumerate(table.files)
    ]
    if own and options.split_column is None:  # One file for all splits, whose paths start with their folders.
        file.splits = [RowSplits(table.name, table.title(table.image), [x[0] for x in parts], chosen=True)]
    pairs = {
        (x[-2:][0] if own else x[0], labels) for x, labels in zip(parts, file.labels.of_rows, strict=True)
    }
    repeats_folders = len(pairs) == len(dict(pairs)) == len({labels for _, labels in pairs})
    return None if has_classes and repeats_folders else file


def _hint_at_lists(root: str) -> str:
    folders = [root, os.path.dirname(root)] if role_of(os.path.basename(root))[0] else [root]
    lists = [
        x.path
        for f in folders
        for x in visible_entries(f or ".")
        if x.name.lower().endswith((".csv", ".tsv", ".jsonl"))
    ]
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


def _read(root: str, options: Options, may_carry_labels: bool = True) -> Dataset:
    if may_carry_labels and (file := carried_file(root, options)):
        return file.sets(None, 0)
    refuse_label_file_options(f"the class folders in {escaped(root)}", vars(options))
    store, collector, loose, empty = FileStore(root), LabelCollector(), [], []
    folders: set[str] = set()
    masks: list[str] = []
    prefix, outside = len(os.path.join(root, "")), (os.path.join(os.path.realpath(root), ""),)
    for entry in visible_entries(root):
        if os.path.isdir(entry):
            before, where = len(store), f"The folder {escaped(entry.path)}"
            for path in walk_images(entry.path, outside):
                store.append(path := path[prefix:])
                folders.add(path.rpartition(os.sep)[0])
                if "_mask." in path and os.path.exists(os.path.join(root, path.replace("_mask.", "."))):
                    masks.append(path)
                collector.add([entry.name], where)
            if len(store) == before:
                empty.append(entry.name)
        elif entry.is_symlink() and not os.path.exists(entry):
            raise FileNotFoundError(f"{escaped(entry.path)} is a broken link; fix or remove it.")
        elif is_image(entry):
            loose.append(entry.name)
    if not len(store):
        hint = (
            "move them into a folder per class, or list their labels for from_csv"
            if loose
            else "expected <class>/<image>"
        )
        holds = "images but no class folders" if loose else "no images"
        raise ValueError(f"{escaped(root)} holds {holds}; {hint}.{_hint_at_lists(root)}")
    for names, what in (
        (empty, "folders of {} that hold no images"),
        (loose, "images of {} that are in no class folder"),
    ):
        if names:
            warnings.warn(f"Left out {what.format(escaped(root))}: {preview(names)}.", stacklevel=5)
    dataset = Dataset(store, *collector.finish(options.class_names), multi_label=bool(options.multi_label))
    _warn_of_other_layouts(root, folders, masks)
    dataset = dataset.with_groups(options.group_pattern)
    return dataset.readable() if options.on_error == "skip" else dataset


def _warn_of_other_layouts(root: str, folders: set[str], masks: list[str]) -> None:
    """Masks and splits among the `folders` of images, which a reader of class folders takes for examples."""
    inside: dict[str, set[str]] = {}
    for folder in folders:
        while folder:
            folder, name = os.path.split(folder)
            inside.setdefault(folder, set()).add(name)
    splits = []
    for folder, names in sorted(inside.items()):
        # At the top, mask/ beside no_mask/ is a class.
        if any(map(_IMAGES.fullmatch, names)) or (folder and len(names) > 1):
            masks += [os.path.join(folder, name) for name in sorted(names) if _MASKS.fullmatch(name)]
        marked = {name: role_of(name)[0] for name in sorted(names)}
        if len(set(marked.values()) - {None}) > 1 and (folder or all(marked.values())):
            if not folder and not names & folders:
                raise ValueError(
                    f"{escaped(root)} holds the splits {preview(list(marked))} rather than classes; pass one."
                )
            splits += [os.path.join(folder, name) for name, role in marked.items() if role]
    # A class's images lie in its own folder. Beside pred/ or unlabelled/, train/ holds the classes.
    nested = [name for name in sorted(inside[""] - folders) if len(inside[name]) > 1]
    splits += [name for name in nested if role_of(name)[0] and name not in splits]
    for paths, kind in ((masks, "segmentation masks"), (splits, "splits")):
        if paths:
            warnings.warn(
                f"{preview(paths)} in {escaped(root)} look like {kind}, but are read as images of a class; "
                "move them out, or list the images in a label file.",
                stacklevel=6,
            )
