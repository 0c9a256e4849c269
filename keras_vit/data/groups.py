"""Groups of images that belong together, such as photos of one part, and that no split may divide."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_vit._utils.tensors import to_numpy
from keras_vit.data.images.find import composed


class Groups(NamedTuple):
    """Image `i` is in the group `ids[i]`, which is called `names[ids[i]]`. A lone image's name is empty."""

    ids: np.ndarray
    names: tuple[str, ...]

    @classmethod
    def named(cls, names: Iterable[str]) -> Groups:
        """From each image's group name, numbered in order of appearance."""
        seen: dict[str | int, tuple[int, str]] = {}
        ids = [seen.setdefault(folded(name) or row, (len(seen), name))[0] for row, name in enumerate(names)]
        return cls(np.array(ids, np.int64), tuple(name for _, name in seen.values()))

    def take(self, rows: Any) -> Groups:
        return Groups(self.ids[rows], self.names)

    def numbered_with(self, other: Groups) -> tuple[Groups, Groups]:
        """Both, with one number for a name that they share."""
        both = Groups.named(each.names[group] for each in (self, other) for group in each.ids)
        return both.take(slice(len(self.ids))), both.take(slice(len(self.ids), None))

    def joined(self, other: Groups) -> Groups:
        """Images that are together in either stay together, under the first of their names here."""
        links = other.ids + len(self.names)
        return Groups(components(len(self.names) + len(other.names), self.ids, links)[self.ids], self.names)


def folded(name: str) -> str:
    """Case and spacing are ignored: joining two groups costs little, and dividing one bends the score."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def read_groups(groups: Any, paths: Sequence[str], where: str = "groups") -> Groups:
    """From one value for each image, or from a pattern that is searched in their `paths`."""
    count = len(paths)
    if isinstance(groups, str | re.Pattern):
        where, names = f"The group pattern '{getattr(groups, 'pattern', groups)}'", _matches(groups, paths)
    else:
        values = to_numpy(groups) if hasattr(groups, "shape") else groups
        if not isinstance(values, Sequence | np.ndarray) or np.shape(values) != (count,):
            raise ValueError(f"groups must be a list with a name or number for each of the {count:,} images.")
        names = list(map(_name, values))
    if paths and not any(names):
        raise ValueError(f"{where} gives no image a group, such as {paths[0]!r}; correct it.")
    return Groups.named(names)


def components(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each of `count` nodes, the lowest node that the links from `left` to `right` connect it to."""
    roots = np.arange(count)
    while ((a := roots[left]) != (b := roots[right])).any():
        np.minimum.at(roots, np.maximum(a, b), np.minimum(a, b))
        while ((above := roots[roots]) != roots).any():
            roots = above
    return roots


def _matches(pattern: str | re.Pattern[str], paths: Sequence[str]) -> list[str]:
    try:
        search = re.compile(composed(pattern) if isinstance(pattern, str) else pattern).search
    except re.error as error:
        raise ValueError(
            f"The group pattern '{pattern}' is not a valid regular expression ({error}); "
            r"write one such as 'part(\d+)_', with brackets around what names the group."
        ) from None
    found = {path: search(composed(path)) for path in paths}
    # Such an image may belong to any group, and so could be scored by a model that knows its fellows.
    if missed := [path for path, match in found.items() if not match]:
        raise ValueError(
            f"The group pattern '{getattr(pattern, 'pattern', pattern)}' does not match {len(missed):,} of "
            f"{len(found):,} paths, such as {missed[0]!r}; correct it, or end it with |$ if each of those "
            "images stands alone."
        )
    return ["/".join(filter(None, x.groups() or [x[0]])) for path in paths if (x := found[path])]


def _name(value: Any) -> str:
    text = value.decode() if isinstance(value, bytes) else "" if value is None else str(value)
    # A column of integers with one gap comes back from pandas as floats and NaN.
    return "" if text in ("nan", "<NA>") else re.sub(r"^(-?\d+)\.0$", r"\1", composed(text.strip()))
