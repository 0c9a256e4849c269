"""Finding the file that a cell means, although the list was written on another system."""

from __future__ import annotations

import functools
import os

from keras_vit.data.images.find import IMAGE_SUFFIXES, composed


class FileFinder:
    """Forgives backslashes, letter case, the form of accents and a missing extension."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._listing = functools.lru_cache(maxsize=4096)(self._list)

    def matches(self, cell: str) -> list[str]:
        """The files that `cell` can mean, each relative to the root or absolute."""
        if not cell or "\0" in cell:
            return []
        for path in (cell, slashed := cell.replace("\\", "/")):
            if os.path.isfile(os.path.join(self.root, path)):
                return [os.path.normpath(path) if ".." not in path else path]
        found = ["/" if slashed.startswith("/") else ""]
        for part in filter(None, slashed.split("/")):
            if part == "..":
                found = [os.path.join(above, part) for above in found]
            elif part != ".":
                found = [os.path.join(above, name) for above in found for name in self._named(above, part)]
        return sorted(path for path in found if os.path.isfile(os.path.join(self.root, path)))

    def _named(self, folder: str, part: str) -> list[str]:
        names = self._listing(folder).get(_folded(part), [])
        exact = [name for name in names if part in (name, os.path.splitext(name)[0])]
        return exact or names

    def _list(self, folder: str) -> dict[str, list[str]]:
        try:
            names = os.listdir(os.path.join(self.root, folder) or ".")
        except OSError:
            return {}
        listing: dict[str, list[str]] = {}
        for name in names:
            listing.setdefault(_folded(name), []).append(name)
            if has_image_suffix(name):
                listing.setdefault(_folded(os.path.splitext(name)[0]), []).append(name)
        return listing


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def _folded(name: str) -> str:
    return composed(name).casefold()
