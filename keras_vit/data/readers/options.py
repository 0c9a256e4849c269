"""The options of the readers of folders and label files, checked once."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any, Literal

from keras_vit._utils.checks import Flag, check_choice, check_fields
from keras_vit._utils.options import option
from keras_vit.data.labels import check_class_names

Path = str | os.PathLike[str]
Column = str | int
# In place of a column: no splits or groups, and labels from the folders' names.
NONE, FOLDERS = "none", "folders"

LABEL_FILE_OPTIONS = (
    "root",
    "image_column",
    "label_columns",
    "separator",
    "encoding",
    "uncertain",
    "split_column",
    "group_column",
    "regression",
    "decimal",
)


@dataclasses.dataclass(frozen=True)
class Options:
    """As `from_csv` describes them. A set that is only for `scoring` may have one image of each class."""

    class_names: Sequence[str] | None = None
    multi_label: Flag | None = None
    on_error: Literal["raise", "skip"] = "raise"
    root: Path | None = None
    image_column: Column | None = None
    label_columns: Column | Sequence[Column] | None = None
    separator: str | None = None
    encoding: str | None = None
    uncertain: Literal["negative", "positive", "skip"] | None = None
    split_column: Column | None = None
    group_column: Column | None = None
    group_pattern: str | None = None
    regression: bool | None = None
    decimal: Literal[".", ","] | None = None
    scoring: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        check_regression(self.regression, self.multi_label)
        object.__setattr__(self, "regression", self.regression or None)
        if self.decimal and not self.regression:
            raise ValueError(f"{option('decimal')} is for numbers; pass {option('regression', True)} too.")
        if self.group_column is not None and self.group_pattern is not None:
            raise ValueError(
                f"{option('group_column')} and {option('group_pattern')} each say what the groups are; "
                "give only one."
            )
        if not isinstance(self.group_pattern, str | re.Pattern | None):
            raise ValueError(
                f"group_pattern must be a regular expression, not a {type(self.group_pattern).__name__}; "
                "for a list of groups, call the data set's with_groups."
            )
        if self.class_names is not None:
            object.__setattr__(self, "class_names", check_class_names(self.class_names))

    @classmethod
    def of(cls, **options: Any) -> Options:
        """From keywords, of which `None` means not given."""
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise ValueError(
                f"{option(name, given[name])} is not for a folder or a label file; leave it out."
            )
        return cls(**given)

    def for_validation(self) -> Options:
        return dataclasses.replace(
            self, scoring=True, split_column=NONE if self.split_column == NONE else None
        )

    def for_class_folders(self) -> Options:
        unset: dict[str, Any] = dict.fromkeys(LABEL_FILE_OPTIONS)
        return dataclasses.replace(self, **unset)


def check_regression(regression: bool | None, multi_label: bool | None) -> None:
    check_choice("regression", regression, (None, True, False))
    if regression and multi_label:
        raise ValueError(
            f"{option('regression', True)} reads numbers and {option('multi_label', True)} classes; give one."
        )


def refuse_label_file_options(source: str, options: dict[str, Any]) -> None:
    for name in LABEL_FILE_OPTIONS:
        if options.get(name) not in (None, NONE, FOLDERS, [FOLDERS]):
            raise ValueError(
                f"{option(name, options[name])} is for a label file, not for {source}; leave it out."
            )
