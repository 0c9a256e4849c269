"""How a cell becomes labels: one name, several with a separator, or a yes or no."""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Collection

from keras_vit.data.images.find import composed

# What pandas, R and spreadsheets write for an empty cell.
_MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"])
# A column of integers with one gap comes back from pandas as floats.
_WHOLE_FLOAT = re.compile(r"(\d+)\.0+")
_FLAG_WORDS = dict.fromkeys(["true", "yes", "y", "x"], True) | dict.fromkeys(["false", "no", "n", ""], False)


def as_flag(cell: str) -> bool | None:
    """What a cell in a class's own column says, or `None` if it is neither yes nor no."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return _FLAG_WORDS.get(cell.lower())


def find_separators(path: str, cells: Collection[str], several_expected: bool, known: Collection[str]) -> str:
    """The characters that part the labels in these distinct cells.

    Semicolons and bars always do, and so do spaces between numbers. Commas and other spaces also occur
    inside names, so they need evidence.
    """
    cells = [cell for cell in cells if cell not in known and not _is_list(cell)]
    if found := "".join(mark for mark in ";|" if any(mark in cell for cell in cells)):
        return found
    if any(" " in cell for cell in cells) and all(re.fullmatch(r"[\d ]*", cell) for cell in cells):
        return " "
    with_comma = [cell for cell in cells if "," in cell]
    if with_comma and several_expected:
        return ","
    parts = collections.Counter(part.strip() for cell in [*cells, *known] for part in set(cell.split(",")))
    for cell in with_comma:
        if any(parts[part.strip()] > 1 for part in cell.split(",")):
            raise ValueError(
                f"{cell!r} in {path} could be one label or several; for several, give the column the title "
                '"labels" or pass multi_label=True, and for one pass multi_label=False.'
            )
    if several_expected:
        for cell in cells:
            if " " in cell and any(parts[word] for word in cell.split()):
                raise ValueError(
                    f"{cell!r} in {path} could be one label or several; part labels with semicolons, "
                    'or pass separator=" " for several and separator=";" for one.'
                )
    return ""


def labels_in(cell: str, separators: list[str], known: Collection[str]) -> list[str]:
    if cell in known:
        return [cell]
    if _is_list(cell):
        parts = _list_items(cell)
    else:
        parts = re.split("|".join(map(re.escape, separators)), cell) if separators else [cell]
    names = (composed(" ".join(part.split())) for part in parts)
    return [_tidy(name, known) for name in names if name in known or name not in _MISSING]


def _tidy(name: str, known: Collection[str]) -> str:
    whole = _WHOLE_FLOAT.fullmatch(name)
    return whole[1] if whole and name not in known else name


def _is_list(cell: str) -> bool:
    """Whether the cell is a Python or JSON list, as pandas writes a column of lists."""
    return cell.startswith("[") and cell.endswith("]")


def _list_items(cell: str) -> list[str]:
    # NumPy prints arrays without commas, which Python would join into one string.
    quoted = re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", cell)
    try:
        return [ast.literal_eval(text) for text in quoted] or re.split(
            "[,;]" if re.search("[,;]", cell) else " ", cell[1:-1]
        )
    except SyntaxError:
        return [text[1:-1] for text in quoted]
