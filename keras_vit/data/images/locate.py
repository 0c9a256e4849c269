"""Finding the file that a name in a list means, although the list was written on another system."""

from __future__ import annotations

import contextlib
import functools
import os

from keras_vit._utils.options import option
from keras_vit.data.images.find import IMAGE_SUFFIXES, composed, is_image, visible_entries, walk_images


class FileFinder:
    """Forgives backslashes, letter case, the form of accents and a missing extension.

    If `deep`, a bare name may lie in any folder under the root, and a path may start one folder down.
    """

    def __init__(self, root: str, deep: bool = False) -> None:
        self.root, self.deep = root, deep
        self._listing = functools.lru_cache(maxsize=4096)(self._list)
        # CheXpert's paths start with the folder that its list lies in.
        self._own_name = os.path.basename(os.path.abspath(root)) + "/"

    def is_name(self, text: str) -> bool:
        """Whether `text` names an image, present or not."""
        return has_image_suffix(text) or bool(self.matches(text))

    def matches(self, text: str) -> list[str]:
        """The files that `text` can mean, each relative to the root or absolute."""
        slashed = text.replace("\\", "/")
        if self.deep and (paths := self._index.get(_folded(name := slashed.removeprefix("./")))):
            return _exact(paths, os.path.basename(name))
        for path in dict.fromkeys([text, slashed]):
            if os.path.isfile(os.path.join(self.root, path)):
                return [os.path.normpath(path) if ".." not in path else path]
        found = ["/" if slashed.startswith("/") else ""]
        for part in filter(None, slashed.split("/")):
            if part == "..":
                found = [os.path.join(above, part) for above in found]
            elif part != ".":
                found = [
                    x for above in found for x in _exact(self._listing(above).get(_folded(part), []), part)
                ]
        found = sorted(path for path in found if os.path.isfile(os.path.join(self.root, path)))
        return found or (
            self.matches(slashed[len(self._own_name) :]) if slashed.startswith(self._own_name) else []
        )

    def _list(self, folder: str) -> dict[str, list[str]]:
        listing: dict[str, list[str]] = {}
        with contextlib.suppress(OSError):
            for name in os.listdir(os.path.join(self.root, folder) or "."):
                _enter(listing, name, os.path.join(folder, name))
        return listing

    @functools.cached_property
    def _index(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        top = os.path.join(self.root or ".", "")
        for entry in visible_entries(top):
            if is_image(entry):
                _enter(index, entry.name, entry.name)
            with contextlib.suppress(OSError):  # A file, or a folder that we may not read.
                for found in walk_images(entry.path, (os.path.join(os.path.realpath(top), ""),)):
                    path = found[len(top) :]
                    for name in {os.path.basename(path), path.split(os.sep, 1)[1].replace(os.sep, "/")}:
                        _enter(index, name, path)
        return index


def file_finders(path: str, root: str | os.PathLike[str] | None) -> list[FileFinder]:
    """Where the images of the list at `path` may be, in order. Competitions keep train.csv beside train/."""
    top = os.path.dirname(path) if root is None else os.path.expanduser(root)
    if not os.path.isdir(top or "."):
        raise NotADirectoryError(
            f"{option('root', top)} is not a folder; pass the one that the paths start from."
        )
    namesake = os.path.splitext(path)[0]
    inner = (
        [FileFinder(namesake), FileFinder(namesake, True)] if root is None and os.path.isdir(namesake) else []
    )
    return [FileFinder(top), *inner, FileFinder(top, True)]


def locate(names: list[str], finders: list[FileFinder]) -> tuple[str, list[list[str]]]:
    """A root and the matches of each name: the first finder's, unless a later one finds more, each once."""
    root, files = finders[0].root, list(map(finders[0].matches, names))
    for finder in finders[1:]:
        if finder.deep and not all(files):
            others = list(map(finder.matches, names))
            if all(len(found) < 2 for found in others) and others.count([]) < files.count([]):
                root, files = finder.root, others
    return root, files


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def _enter(listing: dict[str, list[str]], name: str, path: str) -> None:
    for key in (name, os.path.splitext(name)[0]) if has_image_suffix(name) else (name,):
        listing.setdefault(_folded(key), []).append(path)


def _exact(paths: list[str], name: str) -> list[str]:
    """Those that are spelt like `name`, or else all. Many are ambiguous anyway, and slow to compare."""
    if not 1 < len(paths) < 16:
        return paths
    return [x for x in paths if name in (base := os.path.basename(x), os.path.splitext(base)[0])] or paths


def _folded(name: str) -> str:
    return composed(name).casefold()
