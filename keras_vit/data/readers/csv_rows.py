"""A label file's text, and its rows as CSV or JSON Lines."""

from __future__ import annotations

import csv
import io
import json
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import charset_normalizer

from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.images.find import refuse_archive
from keras_vit.data.images.locate import FileFinder

# A line number and the cells on that line.
Row = tuple[int, list[str]]

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# Only the first characters are judged as prose, since rows of codes look like noise in any encoding.
_DETECTION: dict[str, Any] = dict(
    cp_isolation=_ENCODINGS, steps=1, chunk_size=16, threshold=99, preemptive_behaviour=False
)


def read_text(path: str, encoding: str | None) -> str:
    refuse_archive(path)
    with open(path, "rb") as file:
        data = file.read()
    advice = f"save its table as CSV in UTF-8, or pass {option('encoding')}=..."
    try:
        text = data.decode(encoding) if encoding else charset_normalizer.from_bytes(data, **_DETECTION).best()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"Cannot read {escaped(path)} as {encoding!r} ({error}); {advice}") from error
    if text is None or "\0" in str(text):
        raise ValueError(f"{escaped(path)} is not text in {encoding or 'UTF-8 or UTF-16'}; {advice}")
    if getattr(text, "encoding", None) == "cp1252":
        warnings.warn(f"{escaped(path)} is read as Windows-1252; if names look wrong, {advice}", stacklevel=5)
    # Files that were joined together have a byte-order mark in the middle too.
    return str(text).replace("\ufeff", "")


def csv_rows(name: str, text: str, delimiter: str, finder: FileFinder | None = None) -> Iterator[Row]:
    """The rows that hold anything. A quoted cell may span lines, unless they are rows that name images."""
    line, reader = 1, csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            pieces = (x for c in raw if "\n" in c and delimiter in c for x in re.split(f"[\n{delimiter}]", c))
            if finder and reader.line_num > line and any(finder.is_name(x.strip(' "')) for x in pieces):
                raise csv.Error("a cell takes in other rows")
            cells = [sys.intern(x.strip().strip("\u200b\x1a")) for x in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Cannot read line {line} of {name} ({error}); close its quote.") from error


def json_rows(name: str, text: str) -> Iterator[Row]:
    """JSON Lines, under a header of their keys."""
    records = []
    for line, written in enumerate(io.StringIO(text, newline=None), 1):
        try:
            records += [(line, {**json.loads(written)})] if written.strip() else []
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"Line {line} of {name} is not a JSON object; write one per line.") from None
    yield 0, (keys := list(dict.fromkeys(key for _, record in records for key in record)))
    for line, record in records:
        values = (record.get(key, "") for key in keys)
        yield line, [x.strip() if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in values]
