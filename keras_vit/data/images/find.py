"""Finding the images under a folder, in an order that is the same on every machine."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator

from keras_vit._utils.text import escaped
from keras_vit.data.images.decode import HEIF_BRANDS
from keras_vit.storage.files import archive_kind

IMAGE_SUFFIXES = frozenset(
    [
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
        *(".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif"),
    ]
)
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


def walk_images(folder: str, outside: tuple[str, ...] = ()) -> Iterator[str]:
    """Paths of the images at any depth. Links are followed, unless they lead back up or to `outside`."""
    real = os.path.join(os.path.realpath(folder), "")
    if any(above.startswith(real) for above in outside):
        return
    for entry in visible_entries(folder):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from walk_images(entry.path, (*outside, real))
        elif is_image(entry):
            yield entry.path


def is_image(entry: os.DirEntry[str]) -> bool:
    """Whether a file is named like an image, and so must be one, or else starts like one."""
    is_file = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
    if os.path.splitext(entry.name)[1].lower() in IMAGE_SUFFIXES:
        # A broken link is kept so that it gets reported.
        return is_file or not os.path.exists(entry)
    return is_file and _starts_like_image(entry.path)


def refuse_archive(path: str) -> None:
    """Raise a `ValueError` if data was given as an archive, or as a workbook, which is one too."""
    if not os.path.isfile(path):
        return
    with open(path, "rb") as file:
        if not archive_kind(file.read(262)):
            return
    if path.lower().endswith((".xlsx", ".xlsm", ".ods", ".numbers", ".csv")):
        raise ValueError(f"{escaped(path)} is a workbook; save its table as CSV first.")
    if path.lower().endswith(".npz"):
        raise ValueError(f"{escaped(path)} is an archive of arrays; load it and pass them to from_arrays.")
    raise ValueError(f"{escaped(path)} is an archive; unpack it and pass the folder or label file in it.")


def _starts_like_image(path: str) -> bool:
    # TIFF is left out: camera raw files start the same way and would be read as their thumbnails.
    try:
        with open(path, "rb") as file:
            header = file.read(12)
    except OSError:
        return False
    return (
        header.startswith((b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a"))
        or (header[:4], header[8:]) == (b"RIFF", b"WEBP")
        or (header[4:8] == b"ftyp" and header[8:] in (b"avif", *HEIF_BRANDS))
    )
