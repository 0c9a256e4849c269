"""The labels that each row of a table has in its label columns."""

from __future__ import annotations

import ast
import collections
import itertools
import json
import re
from typing import Any

import numpy as np

from keras_vit._utils.options import option
from keras_vit.data.images.find import composed
from keras_vit.data.readers.table import LABELS, MISSING, NUMBERED, Table, as_flag, is_declared

# A row's labels, or `None` if it says nothing about its image.
Labels = tuple[str, ...] | None

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_QUOTED_LIST = re.compile(r"""[\[({]\s*(np\.str_\(|u)?['"].*[\])}]""", re.DOTALL)
_BRACKETED = re.compile(r"\[[^\[\]]*\]")
_OBJECT = re.compile(r"""[\[\s]*\{\s*(\}|("[^"]*"|'[^']*'|\d+)\s*:)""")
# A line break or another control character, or a spreadsheet's error.
_DAMAGED = re.compile(r"[\0-\x08\n-\x1f]|^#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)$")
_PRESENCE = re.compile(r"(?i)confidence|(is[ _-]?)?(present|presence|exists)")
_ABSENT = re.compile(r"(?i)absent|neg(ative)?")
_BOX = re.compile(r"(?i)x[ _]?(min|1)?|b?box.*")
_NAME_KEY = re.compile(
    r"(?i)(display|class|label|category|tag)?_?name|choices?|labels?|class(es)?|tags?|value|result"
)


def are_classes(table: Table, columns: list[int]) -> bool:
    """Whether each column is a class. One row of yes and no decides, and then any other is an error."""
    options, titles = table.options, [table.title(column) for column in columns]
    if not all(titles) or (len(titles) > 1 and set(titles) <= set(options.class_names or ())):
        return all(titles)
    if options.class_names and all(map(NUMBERED.fullmatch, titles)):
        return False
    if len(titles) == 1 and (is_declared(titles[0]) or not (options.multi_label or options.uncertain)):
        return False
    # Shares such as 0.2 are no names of classes either.
    return bool(table.flag_share(columns)) or (
        len(titles) > 1 and 0 < as_flag(table.cells(columns[0])[0]) < 1
    )


def flagged(table: Table, columns: list[int]) -> list[Labels]:
    cells = np.array([table.cells(column) for column in columns], object).T
    flags = np.frompyfunc(as_flag, 1, 1)(cells).astype(np.float32)
    titles, uncertain = [table.title(column) for column in columns], table.options.uncertain
    if len(set(titles)) < len(titles):
        raise ValueError(f"Two columns of {table.name} have the same header; give each class one column.")
    # Where no row is partly filled in and some say no, a blank one has not been labelled yet.
    blank = np.frompyfunc(MISSING.__contains__, 1, 1)(cells).astype(bool)
    skipped = blank.all(axis=1) & (not blank[~blank.all(axis=1)].any() and (flags[~blank] != 1).any())
    # Where there is no other way to say no, as in CelebA, -1 says it.
    allowed = (-1, 0, 1) if uncertain or not (flags[~skipped] == 0).any() else (0, 1)
    for row, column in np.argwhere(~np.isin(flags, allowed)):
        ways = " or ".join(option("uncertain", x) for x in ("negative", "positive", "skip"))
        advice = f"pass {ways} for what it means" if flags[row, column] == -1 else "write 0 or 1"
        if np.isfinite(flags[row, column]) and flags[row, column] != -1:
            advice += f", or pass {option('regression', True)} to predict numbers"
        if all(map(NUMBERED.fullmatch, titles)):
            advice += f", or pass {option('class_names')}=... if the cells are classes"
        raise ValueError(
            f"{table.where(row)} has {cells[row, column][:200]!r} under {titles[column]!r}; {advice}."
        )
    if uncertain:  # CheXpert leaves blank what a report does not mention.
        skipped = (flags == -1).any(axis=1) & (uncertain == "skip")
    present, names = flags != 0 if uncertain == "positive" else flags == 1, np.array(titles, object)
    return [None if skip else tuple(names[row]) for row, skip in zip(present, skipped, strict=True)]


def written(table: Table, columns: list[int]) -> list[Labels]:
    """The labels that are written in each row's cells. Those past the last column are further labels."""
    options, known = table.options, frozenset(table.options.class_names or ())
    cells = zip(*map(table.cells, columns), strict=True)
    rows = [(*own, *whole[table.width :]) for own, (_, whole) in zip(cells, table.rows, strict=True)]
    if not table.header and table.read.delimiter == " " and options.multi_label is False:
        rows = [(" ".join(row).strip(),) for row in rows]
    texts = {text: row for row in reversed(range(len(rows))) for text in rows[row]}
    texts = dict(sorted(texts.items(), key=lambda x: x[1]))
    lists = {text: _listed(table, text, row) for text, row in texts.items() if text not in known}
    plain = [
        x for x, parts in lists.items() if parts is None and x not in MISSING and not _BRACKETED.fullmatch(x)
    ]
    marks = options.separator and re.escape(options.separator)
    if not marks and options.multi_label is not False:
        images = table.cells(table.image)
        # Lists, or several rows or columns for an image, are reason enough for multi_label=True.
        explained = len(set(images)) < len(set(zip(images, rows, strict=True))) or max(map(len, rows)) > 1
        marks = _separators(table, columns, plain, explained or any(lists.values()))
    lists |= {text: re.split(marks, text) for text in plain if marks}

    def labels_in(text: str) -> list[str]:
        parts = lists.get(text)
        names = [composed(" ".join(part.split())) for part in ([text] if parts is None else parts)]
        # pandas gives integers back as floats, and `classify` puts ' before what looks like a formula.
        names = [x if x in known else re.sub(r"^(\d+)\.0+$|^'(?=[=+@-])", r"\1", x) for x in names]
        names = [x for x in names if x in known or x not in MISSING]
        if len(names) > 2 and set(names) <= {"0", "1"}:
            raise ValueError(
                f"{table.where(texts[text])} has zeros and ones in one cell; give each class a column."
            )
        is_whole = len(names) > 1 and options.multi_label is False and not _OBJECT.match(text)
        return [" ".join(text.split())] if is_whole else names

    split = {text: labels_in(text) for text in texts}
    joined = {row: tuple(name for text in row for name in split[text]) for row in set(rows)}
    return [joined[row] for row in rows]


def predicted(table: Table, labels: list[Labels]) -> list[Labels]:
    """`classify` writes a row for each of an image's labels, or for each of its likeliest classes."""
    images, multi_label = table.cells(table.image), table.options.multi_label
    errors, scores = (table.cells(table.header.index(x)) for x in ("error", "confidence"))
    rows_of = collections.defaultdict(list)
    for row, image in enumerate(images):
        rows_of[image].append(row)
    # The probabilities of classes that exclude each other add up to 1 at most.
    is_sure = any(sum(as_flag(scores[row]) for row in rows) > 1.01 for rows in rows_of.values())
    differ = any(len({labels[row] for row in rows}) > 1 for rows in rows_of.values())
    if multi_label is None and differ and not is_sure:
        readings = [f"{option('multi_label', True)} if so"]
        readings.append(f"{option('multi_label', False)} if only the first is")
        raise table.ambiguous("whether each of an image's rows is a label", readings)
    result: list[Labels] = [None] * len(labels)
    for rows in rows_of.values():
        read = rows[:1] if multi_label is False else rows
        names = tuple(name for row in read for name in labels[row] or ())
        result[rows[0]] = names if names or not errors[rows[0]] else None
    return result


def without_absent(table: Table, columns: list[int], labels: list[Labels]) -> list[Labels]:
    """Open Images also has a row for each label that an image was found not to have."""
    images, declared = table.cells(table.image), [c for c in table.titled(_PRESENCE) if c not in columns]
    for column in declared:
        absent = (x not in MISSING and (as_flag(x) <= 0 or _ABSENT.fullmatch(x)) for x in table.cells(column))
        labels = [() if is_absent else row for is_absent, row in zip(absent, labels, strict=True)]
    count = len(set(images))
    if not declared and not table.titled(_BOX) and len(set(zip(images, labels, strict=True))) > count:
        for column in (c for c in table.others if c not in columns and table.flag_share([c]) == 1):
            if len(set(zip(images, table.cells(column), strict=True))) > count:
                raise ValueError(
                    f"The column {table.titles([column])} of {table.name} may say which of an image's rows "
                    "hold; give it the header present if it does, and remove it if not."
                )
    return labels


def _listed(table: Table, text: str, row: int) -> list[str] | None:
    """The items of a cell that is a list as Python, JSON or NumPy writes one, which `[no defect]` is not."""
    try:
        if _OBJECT.match(text):
            return _names_in(json.loads(text))
        if _QUOTED_LIST.fullmatch(text):
            return [json.loads(x) if x[0] == '"' else ast.literal_eval(x) for x in _QUOTED.findall(text)]
    except (ValueError, SyntaxError, RecursionError):
        raise ValueError(
            f"{table.where(row)} has {text[:200]!r}, which gives no plain list of labels; write the labels "
            f"there, or pass {option('label_columns')}=... for another column."
        ) from None
    if _DAMAGED.search(text):
        raise ValueError(f"{table.where(row)} has {text[:200]!r} as a label; correct it, or close its quote.")
    by_space = table.options.separator == " " or re.fullmatch(r"[\d. ]*", text[1:-1])
    if _BRACKETED.fullmatch(text) and (by_space or " " not in text or re.search("[,;]", text)):
        return re.split("[,;| ]" if by_space else "[,;]", text[1:-1])
    return None


def _names_in(value: Any) -> list[str]:
    """The labels in a labelling tool's JSON, such as `{"choices": ["cat"]}`. Keys are never labels."""
    if isinstance(value, list):
        each = [_names_in(item) for item in value]
        are_votes = (isinstance(item, dict) and "result" in item for item in value)
        if len({frozenset(names) for names in itertools.compress(each, are_votes) if names}) > 1:
            raise ValueError("The annotators disagree.")
        return [name for names in each for name in names]
    if not isinstance(value, dict):
        return [] if value is None else [str(value)]
    inner = [value[key] for key in value if _NAME_KEY.fullmatch(key)]
    if len(inner) != 1 or (isinstance(inner[0], str) and value.get("confidence", value.get("score", 1)) != 1):
        raise ValueError("No one key names the labels for certain.")
    return _names_in(inner[0])


def _separators(table: Table, columns: list[int], cells: list[str], explained: bool) -> str:
    """The pattern between labels. Commas and spaces also occur inside names, and so need a reason."""
    multi_label, text = table.options.multi_label, "".join(cells)
    several = multi_label or bool(set(columns) & set(table.titled(LABELS)))
    if re.fullmatch(r"[\d ]*", text):
        return " "
    found = re.search("[;|]", text) or (re.search(",", text) if several else None)
    marks, explained = "," if found and found[0] == "," else "[;|]", explained or bool(found)
    names = dict.fromkeys(part.strip() for cell in cells for part in re.split(marks, cell))
    whole = {*names, *(table.options.class_names or ())}
    for mark in ", ":
        parts = {name: {x.strip() for x in name.split(mark)} - {""} for name in whole}
        count = collections.Counter(x for each in parts.values() for x in each)
        recur = {name: [count[x] > 1 for x in parts[name]] for name in names if mark in name}
        tags = {name for name, each in recur.items() if all(each) and whole & parts[name]}
        if mark == " " and multi_label and tags and not explained:
            return mark
        for name, each in recur.items():
            is_open = several and not explained and (multi_label or any(each))
            is_tags = name in tags and (multi_label or 2 * len(tags) >= len(recur))
            spaces_divide = is_open or is_tags or name.replace(" ", "").isdecimal()
            if (several or any(each)) if mark == "," else spaces_divide:
                readings = [f"{option('separator', mark)} for several"]
                readings.append(f"{option('separator', found[0] if found else ';')} for one")
                raise table.ambiguous(f"whether {name[:200]!r} is one label or several", readings)
    return marks
