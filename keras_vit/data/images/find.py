"""Finding the images under a folder, in an order that is the same on every machine."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence

from keras_vit._utils.text import escaped
from keras_vit.data.images.kinds import HEIF_BRANDS, IMAGE_SUFFIXES, UNREADABLE, suffix_of
from keras_vit.storage.files import archive_kind

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", *WORKBOOKS)
_MASKS = re.compile(
    r"(?i)(?!(no|non|with|without)[ _-])(.*[ _-])?"
    r"(masks?|segmentations?|annotations?|ground[ _-]?truth|gt|labels)"
)
_MASK_ENDING = re.compile(r"(?i)[ _.-](mask|seg|segmentation|gt)([ _-]?\d+)?$")
_IMAGES = re.compile(r"(?i)(.*[ _-])?(images?|imgs?)")
# Left by archivers, file servers and Windows; some hold thumbnails.
_SYSTEM_FOLDERS = frozenset(
    ["__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"]
)


def composed(name: str) -> str:
    """One spelling for accented letters, which macOS stores as letter plus accent."""
    # Under an ASCII locale, Python hands over a UTF-8 file name as escaped bytes.
    return unicodedata.normalize(
        "NFC", name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    )


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without hidden files and system folders."""
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name not in _SYSTEM_FOLDERS]
    return sorted(kept, key=lambda entry: (composed(entry.name), entry.name))


def walk_images(folder: str, outside: tuple[str, ...] = (), strict: bool = True) -> Iterator[str]:
    """Paths of the images at any depth. Links are followed, unless they lead back up or to `outside`.

    An image in a format that we cannot read is an error if `strict`, unless it has been converted.
    """
    real = os.path.join(os.path.realpath(folder), "")
    if any(above.startswith(real) for above in outside):
        return
    entries = visible_entries(folder) if strict or os.access(folder, os.R_OK | os.X_OK) else []
    images = {entry.name for entry in entries if is_image(entry)}
    stems = {os.path.splitext(name)[0] for name in images}
    for entry in entries:
        if entry.name in images:
            yield entry.path
        elif os.path.isdir(entry):
            yield from walk_images(entry.path, (*outside, real), strict)
        elif stems.isdisjoint({entry.name, entry.name.removesuffix(suffix_of(entry.name))}):
            if strict:
                refuse_unreadable([entry.path])
            elif _converter(entry.path):
                yield entry.path


def is_image(entry: os.DirEntry[str]) -> bool:
    """Whether a file is named like an image, and so must be one, or else starts like one."""
    is_file = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
    if suffix_of(entry.name).lower() in IMAGE_SUFFIXES:
        # A broken link is kept so that it gets reported.
        return is_file or not os.path.exists(entry)
    # TIFF is left out: camera raw files start the same way and would be read as their thumbnails.
    header = _start_of(entry.path) if is_file else b""
    return (
        header.startswith((b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a"))
        or (header[:4], header[8:12]) == (b"RIFF", b"WEBP")
        or (header[4:8] == b"ftyp" and header[8:12] in (b"avif", *HEIF_BRANDS))
    )


def refuse_unreadable(paths: Sequence[str]) -> None:
    for path in paths:
        if how := _converter(path):
            raise ValueError(
                f"{escaped(path)} is an image in a format that cannot be read; convert such {how}, to PNG or "
                "TIFF files of the same names."
            )


def _converter(path: str) -> str | None:
    if (suffix := suffix_of(path).lower()) in IMAGE_SUFFIXES or suffix in UNREADABLE:
        return UNREADABLE.get(suffix)
    may_be_dicom = os.path.basename(path) != "DICOMDIR" and os.path.isfile(path)
    return UNREADABLE[".dcm"] if may_be_dicom and _start_of(path)[128:] == b"DICM" else None


def masks_among(paths: Sequence[str]) -> set[str]:
    """Those in `masks/` beside `images/`, or named like the mask of another image of their top folder."""
    above: dict[str, set[tuple[str, ...]]] = {}
    for parent in set(map(os.path.dirname, paths)):
        above[parent] = set(itertools.accumulate((name,) for name in parent.split(os.sep)))
    folders = set().union(*above.values())
    with_images = {folder[:-1] for folder in folders if _IMAGES.fullmatch(folder[-1])}
    # At the top, mask/ beside no_mask/ is a class, unless it repeats the classes.
    repeating = {folder[:1] for folder in folders if len(folder) == 2 and folder[1:] in folders}
    named = {folder for folder in folders if _MASKS.fullmatch(folder[-1])}
    sure = {x for x in named if x[:-1] in with_images or x in repeating}

    def under(tops: set[tuple[str, ...]]) -> set[str]:
        return {parent for parent, own in above.items() if not own.isdisjoint(tops)}

    def key(path: str) -> tuple[str, str]:
        return path.partition(os.sep)[0], _MASK_ENDING.sub("", os.path.splitext(os.path.basename(path))[0])

    certain, likely = under(sure), under({x for x in named if len(x) > 1})
    suspects = {x for x in paths if os.path.dirname(x) in likely or _MASK_ENDING.search(x.rpartition(".")[0])}
    photos = {key(path) for path in paths if path not in suspects} if suspects else set()
    in_folders = {x for x in paths if os.path.dirname(x) in certain} if certain else set()
    return in_folders | {x for x in suspects if key(x) in photos}


def refuse_archive(path: str) -> None:
    """Raise a `ValueError` if data was given as an archive, or as a workbook, which is one too."""
    if not os.path.isfile(path):
        return
    with open(path, "rb") as file:
        if not archive_kind(file.read(262)):
            return
    if path.lower().endswith(WORKBOOKS):
        raise ValueError(f"{escaped(path)} is a workbook; read it as a label file, with from_csv.")
    if path.lower().endswith((".numbers", ".csv")):
        raise ValueError(f"{escaped(path)} is a workbook; save its table as CSV first.")
    if path.lower().endswith(".npz"):
        raise ValueError(f"{escaped(path)} is an archive of arrays; load it and pass them to from_arrays.")
    raise ValueError(f"{escaped(path)} is an archive; unpack it and pass the folder or label file in it.")


def _start_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(132)
    except OSError:
        return b""
