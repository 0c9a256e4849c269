"""The first step in reading a label file: a library turns it into rows of text."""

from __future__ import annotations

import csv
import io
import itertools
import json
import os
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import charset_normalizer

from keras_vit._utils.extras import require
from keras_vit._utils.options import option
from keras_vit._utils.text import escaped
from keras_vit.data.images.find import WORKBOOKS, refuse_archive
from keras_vit.data.images.locate import has_image_suffix

# A line number and the cells on that line.
Row = tuple[int, list[str]]

SAMPLE = 200
IMAGE_HEADER = re.compile(
    r"(?i)[# ]*(image|img|photo|picture|file|f(?=name|path)|(?=path))[ _.-]?(file)?[ _.-]?"
    r"(name|path|index)?s?"
)
ID_HEADER = re.compile(r"(?i)[# ]*((image|img|photo|picture|file)[ _.-]?)?id|name")
_HEADER = re.compile(f"{IMAGE_HEADER.pattern}|{ID_HEADER.pattern[4:]}|labels?|class|tags")
MAX_PARQUET_BYTES = 8 * 2**30
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# Only the first characters are judged as prose, since rows of codes look like noise in any encoding.
_DETECTION: dict[str, Any] = dict(
    cp_isolation=_ENCODINGS, steps=1, chunk_size=16, threshold=99, preemptive_behaviour=False
)
# A word without one plain letter, as Cyrillic or Chinese looks in a Western encoding.
_GARBLED = re.compile(r"(?<![^\0-@])[^\0-\x7f]{2,}(?![^\0-@])")


@dataclass
class Rows:
    """`header` is there if the format declares one. Parquet may also hold `images`, and name its classes."""

    rows: list[Row]
    header: list[str] = field(default_factory=list)
    delimiter: str = ""
    images: dict[str, list[bytes]] = field(default_factory=dict)
    classes: dict[str, list[str]] = field(default_factory=dict)


def read_rows(paths: Sequence[str], encoding: str | None) -> Rows:
    """Only Parquet comes in several files."""
    path, name = paths[0], escaped(paths[0])
    if path.lower().endswith(".parquet"):
        return _parquet(paths)
    if path.lower().endswith(WORKBOOKS):
        return _workbook(path)
    refuse_archive(path)
    with open(path, "rb") as file:
        data = file.read()
    advice = f"save its table as CSV in UTF-8, or pass {option('encoding')}=..."
    try:
        read = data.decode(encoding) if encoding else charset_normalizer.from_bytes(data, **_DETECTION).best()
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"Cannot read {name} as {encoding!r} ({error}); {advice}") from error
    # Files that were joined together have a byte-order mark in the middle too.
    if read is None or "\0" in (text := str(read).replace("\ufeff", "")):
        raise ValueError(f"{name} is not text in {encoding or 'UTF-8 or UTF-16'}; {advice}")
    if getattr(read, "encoding", "") == "cp1252" and (word := _GARBLED.search(text)):
        raise ValueError(
            f"{name} is not UTF-8, and as Windows-1252 it has the word {word[0][:20]!r}; {advice}"
        )
    if re.match(r'[\s\[]*\{\s*"', text) or path.lower().endswith((".json", ".jsonl")):
        return _json(name, text)
    if re.match(r"\s*<(\?xml|annotations?>)", text):
        raise ValueError(f"{name} is XML; export the labels as a table, or as a folder for each class.")
    # Line by line, so that a stray quote cannot hide the delimiter.
    lines = list(itertools.islice(filter(str.strip, io.StringIO(text, newline=None)), SAMPLE))
    delimiter = max(",;\t| ", key=lambda d: _merit(d, [x for n in lines for x in _csv(name, n[:99_999], d)]))
    return Rows(list(_csv(name, text, delimiter)), delimiter=delimiter)


def _merit(delimiter: str, rows: list[Row]) -> tuple[bool, bool, bool, int]:
    """A delimiter lays file names or a header bare, and divides many rows. Spaces also divide titles."""
    divided = [cells for _, cells in rows if len(cells) > 1]
    files = sum(any(has_image_suffix(x) and not re.search("[,;\t|]", x) for x in row) for row in divided)
    has_header = any(_HEADER.fullmatch(x) for row in divided[:9] for x in row)
    return 2 * files > len(rows), bool(divided) and delimiter != " ", has_header, len(divided)


def _csv(name: str, text: str, delimiter: str) -> Iterator[Row]:
    line, reader = 1, csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for values in reader:
            # A cell that may have swallowed rows keeps the line breaks that show it.
            if cells := _cells(values):
                pairs = zip(values, cells, strict=False)
                yield line, [raw if "\n" in raw and delimiter in raw else cell for raw, cell in pairs]
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Cannot read line {line} of {name} ({error}); close its quote.") from error


def _cells(values: Any) -> list[str]:
    """Each value as text, and a list or an object as JSON, without the empty cells at the end."""

    def text(value: Any) -> str:
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, bool | float):
            return str(value).lower().removesuffix(".0")
        return "" if value is None else str(value)

    cells = [sys.intern((x if isinstance(x, str) else text(x)).strip().strip("\u200b\x1a")) for x in values]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _records(records: list[tuple[int, dict[str, Any]]]) -> Rows:
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    return Rows([(n, cells) for n, record in records if (cells := _cells(map(record.get, keys)))], keys)


def _json(name: str, text: str) -> Rows:
    records, line = [], 1
    try:
        is_array = text.lstrip().startswith("[")
        for line, item in enumerate(json.loads(text) if is_array else io.StringIO(text, newline=None), 1):
            value: Any = item if is_array else json.loads(item.strip() or "{}")
            record = {**value}
            if any(map(has_image_suffix, record)) or {"images", "categories"} <= record.keys():
                raise ValueError("It holds all the images, as its keys or as COCO does.")
            # Label Studio keeps the image one level down, and Vertex AI the split.
            for key in ("data", "dataItemResourceLabels"):
                if isinstance(record.get(key), dict):
                    record |= {f"{key}.{inner}": x for inner, x in record.pop(key).items()}
            records.append((line, record))
    except (ValueError, TypeError, RecursionError) as error:
        cause = f" ({error.msg})" if isinstance(error, json.JSONDecodeError) else ""
        raise ValueError(
            f"Line {max(line, getattr(error, 'lineno', 1))} of {name} is not a JSON object for one image"
            f"{cause}; write one on each line, or one array of them. COCO's format is not read."
        ) from None
    return _records(records)


def _refuse_merged_rows(path: str) -> None:
    with zipfile.ZipFile(path) as book:
        if re.search(rb'number-rows-spanned="(?!1")', book.read("content.xml")):
            raise ValueError(f"{escaped(path)} has cells that are merged over rows; save it as .xlsx.")


def _workbook(path: str) -> Rows:
    calamine, sheets = require("python_calamine", "excel", f"Reading {escaped(path)}"), {}
    is_ods = path.lower().endswith(".ods")  # calamine does not tell its merged cells.
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            if is_ods:
                _refuse_merged_rows(path)
            for name in book.sheet_names:
                sheet = book.get_sheet_by_name(name, load_merged_cells=not is_ods)
                grid = sheet.to_python(skip_empty_area=False)
                # A label that is merged over several rows is stored in the first alone.
                for (top, left), (bottom, _) in () if is_ods else sheet.merged_cell_ranges:
                    for row in (row for row in grid[top + 1 : bottom + 1] if left < len(row)):
                        row[left] = grid[top][left]
                sheets[name] = [(n, cells) for n, row in enumerate(grid, 1) if (cells := _cells(row))]
    except calamine.CalamineError as error:
        raise ValueError(f"Cannot read {escaped(path)} as a workbook ({error}); save it as CSV.") from error
    tables = [
        name for name, rows in sheets.items() if any(has_image_suffix(x) for _, row in rows for x in row)
    ]
    if len(tables := tables or [name for name, rows in sheets.items() if rows]) > 1:
        raise ValueError(
            f"The sheets {tables} of {escaped(path)} could each list the images; save each as a file, or "
            "join them and add a column called split."
        )
    return Rows(sheets[tables[0]] if tables else [])


def _parquet(paths: Sequence[str]) -> Rows:
    """A Hugging Face set has encoded images in its cells, and a split in the name of each file."""
    parquet = require("pyarrow.parquet", "parquet", f"Reading the Parquet file {escaped(paths[0])}")
    if sum(map(os.path.getsize, paths)) > MAX_PARQUET_BYTES:
        raise ValueError(
            f"The Parquet set of {escaped(paths[0])} is over {MAX_PARQUET_BYTES >> 30} GiB, and would be "
            "held in memory; write its images to class folders."
        )
    records: list[dict[str, Any]] = []
    for path in paths:
        try:
            with parquet.ParquetFile(path) as file:
                info = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
                shard = re.sub(r"-\d.*", "", os.path.basename(path)[: -len(".parquet")])
                shard = os.path.basename(os.path.dirname(path)) if shard.isdecimal() else shard
                extra = {"shard": shard} if len(paths) > 1 else {}
                records += (x | extra for batch in file.iter_batches(256) for x in batch.to_pylist())
        except (ValueError, OSError) as error:
            raise ValueError(f"Cannot read {escaped(path)} as Parquet ({error}); fetch it again.") from error
    features = {
        k: x[0] if isinstance(x, list) else x for k, x in info.get("info", {}).get("features", {}).items()
    }
    classes = {key: names for key, x in features.items() if (names := x.get("feature", x).get("names"))}
    named = {key: dict(enumerate(names)) | {-1: None} for key, names in classes.items()}
    images: dict[str, list[bytes]] = {}
    for row, record in enumerate(records):
        for key, value in record.items():
            if isinstance(value, dict) and "bytes" in value:
                value = record[key] = value["bytes"] or value.get("path")
            if isinstance(value, bytes):
                images[key] = images.get(key) or [b""] * len(records)
                images[key][row], record[key] = value, f"row {row + 1}"
            elif key in named:
                record[key] = [named[key].get(x, x) for x in (value if isinstance(value, list) else [value])]
    return replace(_records(list(enumerate(records, 1))), images=images, classes=classes)
