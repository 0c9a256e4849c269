"""The splits that a label file declares in one of its columns."""

from __future__ import annotations

import numbers
import re
import warnings
from collections.abc import Sequence

from keras_vit._utils.options import option
from keras_vit.data.labels import preview
from keras_vit.data.readers.csv_table import Table
from keras_vit.data.readers.options import Column, Path
from keras_vit.data.readers.own_splits import role_of
from keras_vit.data.splits import choose

SPLIT_HEADER = re.compile(r"is[ _-]?(train|training|val|valid|validation|test)|split|k?fold", re.IGNORECASE)
# These may also hold labels.
_OTHER_SPLIT_HEADER = re.compile(
    r"(.*[ _-]|data)?(set|split|subset|partition|usage|phase)([ _-].*)?|train.*(test|val).*|is[ _-]train.*",
    re.IGNORECASE,
)
YES, NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}


class RowSplits:
    """The split of each row of a label file: a name such as "val", or a fold's number.

    Only a column that is `chosen` takes effect unasked.
    """

    def __init__(self, file: str, header: str, values: Sequence[str], chosen: bool) -> None:
        self._where, self._header, self.chosen = f"The column {header!r} of {file}", header, chosen
        names = {x: re.sub(r"\.0+$", "", x) for x in set(values)}
        # fastai's is_valid marks the rows of one split.
        if (marked := role_of(header)[0]) and {x.lower() for x in names.values()} <= YES | NO:
            other = "test" if marked == "train" else "train"
            names = {x: marked if name.lower() in YES else other for x, name in names.items()}
        self._values = [names[x].lower() for x in values]
        self._roles = {name.lower(): role_of(name)[0] for name in sorted(names.values())}

    def values(self) -> str:
        return preview(sorted(self._roles), limit=12)

    def rows(self, split: str) -> list[int]:
        """The rows with that value or, if there are none, with one that means the same."""
        role, rest = role_of(split)
        same = {x for x in self._roles if x == split.lower()} or {
            x for x in self._roles if role and not rest and self._roles[x] == role
        }
        return [row for row, value in enumerate(self._values) if value in same]

    def training_rows(self, held_out: Sequence[int] = ()) -> list[int]:
        """Those marked for training or, among folds, all that are not held out."""
        taken, by_name = set(held_out), "train" in self._roles.values()
        free = [row for row in range(len(self._values)) if row not in taken]
        rows = [row for row in free if self._roles[self._values[row]] == ("train" if by_name else None)]
        if not rows or not (by_name or taken or any(self._roles.values())):
            raise ValueError(
                f"{self._where} leaves no rows marked for training among {self.values()}; "
                f"pass {option('validation')}=... with the value of the rows to hold out."
            )
        unknown = sorted({self._values[row] for row in free if not self._roles[self._values[row]]})
        if by_name and unknown:
            warnings.warn(
                f"{self._where} also has {preview(unknown)}; those rows are left out.", stacklevel=5
            )
        elif len(unknown) > 1 and "fold" not in self._header.lower():
            warnings.warn(
                f"{self._where} has {preview(unknown)}, which are all trained on; pass "
                f"{option('validation')}=... with one of them to hold it out.",
                stacklevel=5,
            )
        return rows

    def warn_if_mixed(self, drawing_validation: bool) -> None:
        held_out = ("test", "validation") if drawing_validation else ("test",)
        roles = set(self._roles.values())
        if roles & set(held_out) and roles - {"test", "validation"}:
            marked = sorted(name for name, role in self._roles.items() if role in held_out)
            warnings.warn(
                f"{self._where} marks rows as {preview(marked)}, but they are read with the rest and would "
                f"be trained on; pass {option('split_column', self._header)} to keep them apart.",
                stacklevel=5,
            )


def split_columns(table: Table, wanted: Column | None, labels: list[int]) -> list[RowSplits]:
    """The column that was asked for, or else those that are titled like one of splits."""
    patterns = (SPLIT_HEADER, _OTHER_SPLIT_HEADER)
    columns = [c for c in range(table.width) if any(x.fullmatch(table.title(c)) for x in patterns)]
    columns = (
        sorted(set(columns) - set(labels)) if wanted is None else [table.position("split_column", wanted)]
    )
    return [RowSplits(table.name, table.title(c), table.cells(c), wanted is not None) for c in columns]


def rows_of(file: str, columns: list[RowSplits], split: str) -> tuple[RowSplits, list[int]]:
    """The one column that has the value `split`, and the rows where it does."""
    having = [(column, rows) for column in columns if (rows := column.rows(split))]
    if len(having) != 1:
        found = f"; its splits are {columns[0].values()}" if len(columns) == 1 else ""
        raise ValueError(
            f"{split!r} is no file, and {len(having) or 'no'} columns of {file} mark it as a split{found}; "
            f"correct it, or pass {option('split_column')}=... for the column that does."
        )
    return having[0]


def choose_rows(
    file: str, columns: list[RowSplits], validation: float | Path | None, held_out: bool
) -> tuple[list[int] | None, list[int] | None, float | None]:
    """The rows to train on (`None` for all), and the rows or else the fraction to validate on."""
    chosen = next((column for column in columns if column.chosen), None)
    if chosen and isinstance(validation, numbers.Real) and float(validation).is_integer():
        validation = f"{validation:.0f}"  # The number of a fold.
    own = {role: role for role in ("validation", "test") if chosen and chosen.rows(role)}
    if isinstance(fraction := choose(validation, own, file, held_out), str):
        column, rows = rows_of(file, columns, fraction)
        return column.training_rows(rows), rows, None
    for column in () if chosen else columns:
        column.warn_if_mixed(fraction is not None)
    return chosen.training_rows() if chosen else None, None, fraction
