"""A table in any accepted spelling, with any extra columns, gives the same pairs or an error."""

import csv
import io
import json
import os
import random
import re

import pytest
from PIL import Image

from keras_vit.data import from_csv
from keras_vit.storage.migrations import data_hash

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("ignore")]

IMAGES = 30
NAMES = ["cat", "sea lion", "bébé", "Größe", "split", "Fold", "label", "no_defect", "men's"]
IMAGE_HEADERS = ["image", "file_name", "fname", "Path", "Image Index", "filepath"]
# The images are numbered, so most of these name files by chance.
EXTRAS = {
    "": lambda rng, row: row,
    "id": lambda rng, row: row,
    "image_id": lambda rng, row: row,
    "age": lambda rng, row: rng.randrange(IMAGES),
    "mask": lambda rng, row: f"masks/m{rng.randrange(IMAGES)}.png",
    "blurry": lambda rng, row: rng.randrange(2),
    "weight": lambda rng, row: f"{rng.randrange(9)},{rng.randrange(9)}",
    "kfold": lambda rng, row: row % 5,
    "url": lambda rng, row: f"https://example.org/{row}.jpg",
    "notes": lambda rng, row: rng.choice(["", "ok", 'a 5" nail', "one, two; three", "two\nlines", "#1"]),
    "empty": lambda rng, row: "",
}


def write_images(folder):
    for prefix in ("img/", "masks/m"):
        (folder / prefix.split("/")[0]).mkdir(exist_ok=True)
        for number in range(IMAGES):
            Image.new("L", (1, 1)).save(folder / f"{prefix}{number}.png")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("tables"))


def label_cells(rng, labels, names, declared):
    """The headers, each row's cells, and the options that this spelling of the labels needs."""
    several = any(len(each) != 1 for each in labels)
    # Unless an option says otherwise, a column called "label" holds the labels.
    if rng.random() < 0.35 and (declared or "label" not in names):
        yes, no = rng.choice([("1", "0"), ("1.0", ""), ("TRUE", "FALSE"), ("x", ""), ("1", "-1")])
        cells = [[yes if name in each else no for name in names] for each in labels]
        return names, cells, dict(label_columns=names) if declared else {}
    if not several:
        return [rng.choice(["label", "Class", "target"] + ["Tier"] * (not declared))], labels, {}
    join = rng.choice([";".join, " | ".join, ", ".join, repr, json.dumps])
    return [rng.choice(["labels", "Tags"])], [[join(each)] for each in labels], {}


def random_table(rng, declared):
    """The bytes of a file, its options and its pairs. If `declared`, headers or options leave no doubt."""
    names = rng.sample(NAMES, rng.randint(3, 4))
    numbers = rng.sample(range(IMAGES), rng.randint(8, 20))
    counts = rng.choice([[1], [0, 1, 2, 2]])
    labels = [[name] for name in names]
    labels += [rng.sample(names, rng.choice(counts)) for _ in numbers[len(names) :]]
    headers, cells, options = label_cells(rng, labels, names, declared)
    columns = list(zip(headers, zip(*cells, strict=True), strict=True))

    spelling = rng.choice(["img/{}.png", "{}.png", "{}", ".\\IMG\\{}.PNG", "img/{}"])
    # Bare numbers under an unknown header yield to a column called id.
    header = rng.choice(IMAGE_HEADERS + ["Datei", "name"] * (not declared and spelling != "{}"))
    columns.append((header, [spelling.format(number) for number in numbers]))
    # Among columns of classes, no reader could tell one more of 0 and 1 from a class.
    extras = [x for x in EXTRAS if x != "blurry" or len(headers) == 1 or declared]
    for extra in rng.sample(extras, rng.randint(0, 4)):
        columns.append((extra, [EXTRAS[extra](rng, row) for row in range(len(numbers))]))
    rng.shuffle(columns)
    columns.sort(key=lambda column: bool(column[0]))  # pandas's index comes first.
    rows = [list(row) for row in zip(*([header, *cells] for header, cells in columns), strict=True)]
    rows += rng.sample(rows[1:], rng.randint(0, 2))

    if rng.random() < 0.15:
        text = "\n".join(json.dumps(dict(zip(rows[0], row, strict=True))) for row in rows[1:])
        return text.encode(), options, dict(zip(numbers, map(set, labels), strict=True))
    buffer = io.StringIO()
    quoting, end = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n"])
    csv.writer(buffer, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator=end).writerows(rows)
    text = rng.choice(["", "", "Parts, May 2024\n\n", "# exported\n"]) + buffer.getvalue()
    if not declared and rng.random() < 0.3:
        # A quote that somebody typed at the start of a cell or two.
        for _ in range(rng.randint(1, 2)):
            text = text.replace("ok", '"ok', 1) if '"ok' not in text else '"ok'.join(text.rsplit("ok", 1))
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
    return text.encode(encoding), options, dict(zip(numbers, map(set, labels), strict=True))


def pairs(data):
    assert all(os.path.basename(os.path.dirname(data.source(i))) == "img" for i in range(len(data)))
    return {
        int(os.path.basename(data.source(i))[:-4]): {
            n for n, on in zip(data.class_names, row, strict=True) if on
        }
        for i, row in enumerate(data.targets(range(len(data))))
    }


@pytest.mark.parametrize("seed", range(4))
def test_a_table_that_declares_its_columns_gives_its_pairs(folder, seed):
    rng, path = random.Random(seed), folder / "table.csv"
    for _ in range(100):
        content, options, expected = random_table(rng, declared=True)
        path.write_bytes(content)
        assert pairs(from_csv(path, **options)) == expected, content


@pytest.mark.parametrize("seed", range(4))
def test_any_table_gives_its_pairs_or_an_error(folder, seed):
    rng, path, read = random.Random(seed), folder / "table.csv", 0
    for _ in range(150):
        content, options, expected = random_table(rng, declared=False)
        path.write_bytes(content)
        try:
            data = from_csv(path, **options)
        except (ValueError, FileNotFoundError):
            continue
        assert pairs(data) == expected, content
        read += 1
    assert read > 60


WORDS = ["cat", "dog", "cat dog", "cat;dog", "cat,dog", "sea lion"]
COLUMNS = {
    "label": [["0", "1"], ["0", "1", "2"], WORDS],
    "tags": [WORDS, ["1", "2", "1 2", "1;2"]],
    "Tier": [["cat", "dog", "train"]],
    "label1": [["0", "1", "2"], ["cat", "dog"]],
    "label2": [["0", "1", "2"]],
    **{name: [["0", "1"]] for name in ("blurry", "dark", "test", "is_valid")},
    **{name: [["0", "1"], ["0", "1", "2", "3"]] for name in ("fold", "age", "id", "group")},
    "split": [["train", "train", "val"], ["0", "1"]],
    "Teil": [["train", "test", "other"]],
    "notes": [["", "ok"]],
}


@pytest.mark.parametrize("seed", range(3))
def test_more_rows_never_change_what_a_column_means(folder, seed):
    """Of the first two rows, the first three and so on, all that are read agree on those that they share."""
    rng, path, compared = random.Random(seed), folder / "table.csv", 0
    for _ in range(150):
        values = {name: rng.choice(COLUMNS[name]) for name in rng.sample(list(COLUMNS), rng.randint(1, 3))}
        rows = [[f"img/{i}.png", *map(rng.choice, values.values())] for i in range(8)]
        header, options = [["image", *values]] * (rng.random() < 0.9), rng.choice([{}, {"multi_label": True}])
        known = {}
        for count in range(2, 9):
            with path.open("w", newline="") as file:
                csv.writer(file).writerows(header + rows[:count])
            try:
                data = from_csv(path, **options)
            except ValueError:
                continue
            compared += bool(known)
            now = {**pairs(data), "columns": re.search(r"labels in (('[^']*'|\d+)(, |$))+", data.origin)[0]}
            now["columns"] = now["columns"].rstrip(", ")
            assert all(known.setdefault(key, x) == x for key, x in now.items()), (path.read_text(), options)
    assert compared > 200


@pytest.mark.parametrize(
    ("content", "options", "fingerprint"),
    [
        ("image,label\n7,b\n3,a\n9,b\n7,b\n4,a", {}, "690dbd44 3a4a93e3"),
        ("image,labels\n7,b;a\n3,a\n9,\n4,a;b", {}, "a4c6c730 8a401693"),
        ("image,b,a\n7,1,1\n3,0,1\n9,1,0\n4,0,0", {}, "8fcd745e 199ad561"),
        ("image,label\n7,b c\n7,a\n9,b c\n4,a", dict(multi_label=True), "85039177 20787361"),
    ],
)
def test_stored_runs_still_recognise_their_data(tmp_path, content, options, fingerprint):
    """The hashes are those that the first release gives."""
    for number in range(10):
        (tmp_path / f"{number}.png").write_bytes(bytes(number))
    (tmp_path / "labels.csv").write_text(content)
    sides = from_csv(tmp_path / "labels.csv", validation=0.5, **options)
    assert " ".join(data_hash(side)[0][:8] for side in sides) == fingerprint
