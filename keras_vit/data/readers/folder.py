"""Data sets from one folder per class."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal, overload

from keras_vit.checks import check_choice
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.find import is_image, visible_entries, walk_images
from keras_vit.data.labels import LabelCollector, preview
from keras_vit.data.readers.train_val import paired, split_if_asked
from keras_vit.data.stores import FileStore

_TRAIN = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "dev")
_TEST = ("test", "testing")

Folder = str | os.PathLike[str]


@overload
def from_folder(folder: Folder, *, validation: None = None, **options: Any) -> Dataset: ...
@overload
def from_folder(folder: Folder, *, validation: float | Folder, **options: Any) -> tuple[Dataset, Dataset]: ...
def from_folder(  # type: ignore[misc]
    folder: Folder,
    *,
    validation: float | Folder | None = None,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
) -> Dataset | tuple[Dataset, Dataset]:
    """The images in `folder/<class>/`, at any depth, or (training, validation) sets.

    Args:
        validation: A fraction to hold out, or the folder that holds the validation classes: `"val"`
            for `folder/train/` and `folder/val/`.
        class_names: The classes in order, such as a trained model's. By default, the sorted folder names.
        on_error: `"skip"` decodes every file now and leaves out the unreadable ones.

    Example:
        train, val = from_folder("parts/", validation=0.2)
    """
    check_choice("on_error", on_error, ("raise", "skip"))
    root = _existing(folder)
    own = own_splits(root)
    if isinstance(validation, str | os.PathLike):
        inside = os.path.join(root, validation)
        roots = [own.get("train", root), _existing(inside if own and os.path.isdir(inside) else validation)]
    elif validation is None and len(own) > 1:
        other = os.path.basename(own.get("validation") or own["test"])
        raise ValueError(
            f"{root} holds splits rather than classes; pass validation={other!r} to get both, "
            f"or name one, such as {own['train']}."
        )
    elif "validation" in own:
        warnings.warn(
            f"Validating on {own['validation']} rather than on a fraction of {own['train']}.", stacklevel=2
        )
        roots = [own["train"], own["validation"]]
    else:
        roots = [own.get("train", root)]
    if len({os.path.realpath(path) for path in roots}) < len(roots):
        raise ValueError(f"{roots[1]} is the training folder too; validate on another, or on a fraction.")
    datasets = [_read(path, class_names) for path in roots]
    if class_names is None and len(names := {name for x in datasets for name in x.class_names}) == 1:
        raise ValueError(
            f"{roots[0]} holds one class only; add a folder for another or, "
            f"if the classes are inside {os.path.join(roots[0], *names)}, pass that."
        )
    if on_error == "skip":
        datasets = [dataset.readable() for dataset in datasets]
    if len(datasets) == 2:
        return paired(*datasets)
    assert not isinstance(validation, str | os.PathLike)
    return split_if_asked(datasets[0], validation, seed)


def own_splits(root: str) -> dict[str, str]:
    """The paths of "train", "validation" and "test" inside `root`, or nothing if it holds classes."""
    folders = {entry.name.lower(): entry.path for entry in visible_entries(root) if os.path.isdir(entry)}
    roles = {"train": _TRAIN, "validation": _VALIDATION, "test": _TEST}
    found = {role: folders[name] for role, names in roles.items() for name in names[::-1] if name in folders}
    if "train" not in found:
        return {}
    # "train" is also a vehicle: beside other classes and without a second split, it is one of them.
    if len(found) == 1 and (len(folders) > 1 or not _has_folders(found["train"])):
        return {}
    # A competition's test images come without labels.
    return {role: path for role, path in found.items() if role != "test" or _has_folders(path)}


def _has_folders(folder: str) -> bool:
    return any(os.path.isdir(entry) for entry in visible_entries(folder))


def _existing(folder: Folder) -> str:
    path = os.path.expanduser(os.fspath(folder))
    if not os.path.isdir(path):
        problem = NotADirectoryError if os.path.exists(path) else FileNotFoundError
        raise problem(f"{path} is not a folder; pass one that holds a folder of images for each class.")
    return path


def _read(root: str, class_names: Sequence[str] | None) -> Dataset:
    store, collector, loose, empty = FileStore(root), LabelCollector(), [], []
    prefix, outside = len(os.path.join(root, "")), (os.path.join(os.path.realpath(root), ""),)
    for entry in visible_entries(root):
        if os.path.isdir(entry):
            before, where = len(store), f"The folder {entry.path}"
            for path in walk_images(entry.path, outside):
                store.append(path[prefix:])
                collector.add([entry.name], where)
            if len(store) == before:
                empty.append(entry.name)
        elif entry.is_symlink() and not os.path.exists(entry):
            raise FileNotFoundError(f"{entry.path} is a link to nothing; mend or remove it.")
        elif is_image(entry):
            loose.append(entry.name)
    if not len(store):
        hint = (
            "move them into a folder per class, or list their labels for from_csv"
            if loose
            else "expected <class>/<image>"
        )
        raise ValueError(f"{root} holds {'images but no class folders' if loose else 'no images'}; {hint}.")
    if empty:
        warnings.warn(f"Left out folders of {root} that hold no images: {preview(empty)}.", stacklevel=4)
    if loose:
        warnings.warn(
            f"Left out images of {root} that are in no class folder: {preview(loose)}.", stacklevel=4
        )
    return Dataset(store, *collector.finish(class_names))
