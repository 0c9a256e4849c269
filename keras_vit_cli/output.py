"""Tables, CSV and JSON on standard output."""

from __future__ import annotations

import argparse
import io
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def printable(text: object) -> str:
    """`text` as one line, with control characters and whatever the terminal cannot encode escaped."""
    from keras_vit._utils.text import escaped

    encoding = sys.stdout.encoding or "utf-8"
    return escaped(text).encode(encoding, "backslashreplace").decode(encoding)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_result(result: Any, as_json: bool) -> None:
    """A result that prints as a table, and has `to_dict`."""
    if as_json:
        print_json(result.to_dict())
    else:
        print("\n".join(map(printable, str(result).split("\n"))))


def print_report(report: Any, page: object) -> None:
    """A `Report`'s short table, and where its page is."""
    print_result(report.summary(), as_json=False)
    shown = "mistakes" if hasattr(report, "accuracy") else "largest errors"
    print(printable(f"The report, with pictures of the {shown}, is {page}"))


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace files that this command did not write, or that have changed since",
    )


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows are printed as they come."""
    from keras_vit._utils.text import as_csv

    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A pipe's code page would lose names in other alphabets.
    for index, row in enumerate(rows):
        cells = [printable(cell) if isinstance(cell, str) else cell for cell in row]
        sys.stdout.write(as_csv([cells] if index else [header, cells]))


def print_json_list(items: Iterable[Any]) -> None:
    """One JSON list, an item a line, written as the items come."""
    opening = "[\n"
    try:
        for item in items:
            sys.stdout.write(opening + json.dumps(item, allow_nan=False))
            opening = ",\n"
    finally:
        # What came before an error is still valid JSON.
        if opening != "[\n":
            print("\n]")
    if opening == "[\n":
        print("[]")


def vector_as_json(result: Any, key: str) -> dict[str, Any]:
    values = None if result.values is None else result.values.tolist()
    return {"source": result.source, key: values, "error": result.error}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from keras_vit._utils.text import as_table

    print(as_table([header, *([printable(cell) for cell in row] for row in rows)]))
