"""The rows of a CSV file, whatever its encoding and line ends."""

from __future__ import annotations

import codecs
import csv
import functools
import warnings
from collections.abc import Iterator

DELIMITERS = (",", ";", "\t", "|", " ")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)

# A line number and the cells on that line.
Row = tuple[int, list[str]]


def find_encoding(path: str) -> str:
    with open(path, "rb") as file:
        start = file.read(1024)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise ValueError(f"{path} is a workbook or an archive; save its table as CSV first.")
        for mark, encoding in _BYTE_ORDER_MARKS:
            if start.startswith(mark):
                return encoding
        if start.count(0) > len(start) // 4:
            return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
        if 0 in start:
            raise ValueError(f"{path} is not a text file; pass a CSV file of image paths and labels.")
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(functools.partial(file.read, 2**20), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            warnings.warn(
                f"{path} is not UTF-8, so it is read as Windows-1252; if names look wrong, save it as UTF-8 "
                "or pass encoding=.",
                stacklevel=4,
            )
            return "cp1252"
    return "utf-8"


def read_rows(path: str, encoding: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, with cells trimmed and without empty cells at the end."""
    line = 1
    try:
        with open(path, encoding=encoding, newline="") as file:
            # Files that were joined together have a byte-order mark in the middle too.
            reader = csv.reader(
                (text.lstrip("\ufeff") for text in file), delimiter=delimiter, skipinitialspace=True
            )
            for raw in reader:
                cells = [cell.strip().strip("\u200b\x1a") for cell in raw]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield line, cells
                line = reader.line_num + 1
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"Cannot read {path} as {encoding} ({error}); save it as UTF-8 or pass encoding=."
        ) from error
    except csv.Error as error:
        raise ValueError(
            f"Cannot read line {line} of {path} ({error}); look for a quote left open."
        ) from error
