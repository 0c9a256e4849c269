"""Finding the file that a name in a list means, although the list was written on another system."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import urllib.parse

from keras_vit._utils.options import option
from keras_vit.data.images.find import composed, masks_among, walk_images
from keras_vit.data.images.kinds import IMAGE_SUFFIXES, UNREADABLE, suffix_of

_SPLITS = {"train", "val", "valid", "validation", "test"}


class FileFinder:
    """Forgives backslashes, letter case, the form of accents and a missing extension."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._listing = functools.cache(self._list)
        self._ignores_case: bool | None = None

    def is_name(self, text: str) -> bool:
        """Whether `text` names an image, present or not."""
        return has_image_suffix(text) or bool(self.matches(text))

    def matches(self, text: str) -> list[str]:
        """The files that `text` can mean, each relative to the root or absolute."""
        slashed = text.replace("\\", "/")
        for path in dict.fromkeys([text, slashed]):
            if os.path.isfile(os.path.join(self.root, path)):
                path = os.path.normpath(path) if ".." not in path else path
                if self._ignores_case is None:
                    self._ignores_case = os.path.isfile(os.path.join(self.root, path.swapcase()))
                return [self._as_on_disk(path) if self._ignores_case else path]
        found = ["/" if slashed.startswith("/") else ""]
        for part in filter(None, slashed.split("/")):
            if part == "..":
                found = [os.path.join(above, part) for above in found]
            elif part != ".":
                listed = (self._listing(above).get(_folded(part), []) for above in found)
                found = [path for paths in listed for path in _exact(paths, part)]
        return sorted(path for path in found if os.path.isfile(os.path.join(self.root, path)))

    def _as_on_disk(self, path: str) -> str:
        """Windows and macOS open a file by any spelling, and two spellings would pass for two images."""
        above, name = os.path.split(path)
        if not name:
            return path
        above, key = self._as_on_disk(above), _folded(name)
        same = [x for x in self._listing(above).get(key, []) if _folded(os.path.basename(x)) == key]
        return same[0] if len(same) == 1 else os.path.join(above, name)

    def _list(self, folder: str) -> dict[str, list[str]]:
        listing: dict[str, list[str]] = {}
        with contextlib.suppress(OSError):
            for name in os.listdir(os.path.join(self.root, folder) or "."):
                _enter(listing, name, os.path.join(folder, name))
        return listing


class EndingFinder(FileFinder):
    """Finds a bare name, or a path or an address from another machine, by its ending, in any folder.

    With `here`, a path may also start from the working folder, as those that `classify` writes do.
    """

    def __init__(self, root: str, here: bool = False) -> None:
        super().__init__(root)
        self._here = here

    def matches(self, text: str) -> list[str]:
        index, folders = self._index
        path = text
        if re.match(r"\w+://|/data/", text):  # Label Studio serves local files as /data/local-files/?d=path.
            path = urllib.parse.unquote(re.sub(r"\?d=|[?#].*", lambda x: "/" * (x[0] == "?d="), text))
        written = [x for x in path.replace("\\", "/").split("/") if x not in ("", ".")]
        if not (parts := [_folded(x) for x in written]):
            return []
        if found := index.get("/".join(parts)) or super().matches(text):
            return _exact(found, written[-1])
        if self._here and os.path.isfile(text):
            return [os.path.abspath(text)]
        # Label Studio puts eight digits before the name of an upload.
        for name in (parts[-1], re.sub(r"^[0-9a-f]{8}-", "", parts[-1])):
            for start in range(len(parts)):
                if found := index.get("/".join([*parts[start:-1], name]), []):
                    # A missing dog/1.png is not cat/1.png, and a missing train/1.png is not test/1.png.
                    above, here = parts[start - 1] if start else "", _folded(found[0]).split(os.sep)
                    is_rival = above in folders or (above in _SPLITS and _SPLITS.intersection(here))
                    return [] if is_rival and above not in here else _exact(found, written[-1])
        return []

    @functools.cached_property
    def _index(self) -> tuple[dict[str, list[str]], set[str]]:
        """The images under every ending of their paths, and the names of the folders."""
        index: dict[str, list[str]] = {}
        top = os.path.join(self.root or ".", "")
        paths = [path[len(top) :] for path in walk_images(top, strict=False)]
        masks = masks_among(paths)
        for path in (path for path in paths if path not in masks):
            parts = path.split(os.sep)
            for start in range(len(parts)):
                _enter(index, "/".join(parts[start:]), path)
        parents = set(map(os.path.dirname, paths))
        return index, {name for parent in parents for name in _folded(parent).split(os.sep) if name}


def file_finders(path: str, root: str | os.PathLike[str] | None) -> list[FileFinder]:
    """Where the images of the list at `path` may be, in order. Competitions keep train.csv beside train/."""
    top = os.path.dirname(path) if root is None else os.path.expanduser(root)
    if not os.path.isdir(top or "."):
        raise NotADirectoryError(
            f"{option('root', top)} is not a folder; pass the one that the paths start from."
        )
    namesake = os.path.splitext(path)[0]
    inner = [FileFinder(namesake), EndingFinder(namesake)] if root is None and os.path.isdir(namesake) else []
    return [FileFinder(top), *inner, EndingFinder(top, here=root is None)]


def locate(names: list[str], finders: list[FileFinder]) -> tuple[str, list[list[str]]]:
    """A root and the matches of each name: the first finder's, unless a later one finds more, each once."""
    root, files = finders[0].root, list(map(finders[0].matches, names))
    for finder in finders[1:]:
        if isinstance(finder, EndingFinder) and not all(files):
            others = list(map(finder.matches, names))
            if all(len(found) < 2 for found in others) and others.count([]) < files.count([]):
                root, files = finder.root, others
    first: dict[str, str] = {}
    for name, found in zip(names, files, strict=True):
        if len(found) == 1 and (other := first.setdefault(found[0], name)) != name:
            a, b = (_folded(os.path.dirname(x.replace("\\", "/"))).strip("./") for x in (name, other))
            if not (a.endswith(b) or b.endswith(a)):
                raise ValueError(
                    f"{other!r} and {name!r} both end like {found[0]!r}; correct one, or put the images in "
                    "folders that tell them apart."
                )
    return root, files


def has_image_suffix(name: str) -> bool:
    return (suffix := suffix_of(name).lower()) in IMAGE_SUFFIXES or suffix in UNREADABLE


def _enter(listing: dict[str, list[str]], name: str, path: str) -> None:
    for key in (name, name.removesuffix(suffix_of(name))) if has_image_suffix(name) else (name,):
        listing.setdefault(_folded(key), []).append(path)


def _exact(paths: list[str], name: str) -> list[str]:
    """Those that are spelt like `name`, or else all. Many are ambiguous anyway, and slow to compare."""
    if not 1 < len(paths) < 16:
        return paths
    paths = [x for x in paths if suffix_of(x).lower() not in UNREADABLE] or paths
    return [x for x in paths if name in (base := os.path.basename(x), os.path.splitext(base)[0])] or paths


def _folded(name: str) -> str:
    return composed(name).casefold()
