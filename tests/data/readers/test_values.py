import json

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv

pytestmark = pytest.mark.one_backend


@pytest.fixture
def table(tmp_path):
    for name in "abcd":
        Image.new("RGB", (4, 4)).save(tmp_path / f"{name}.png")

    def write(text, name="labels.csv"):
        (tmp_path / name).write_text(text.replace(" / ", "\n"), encoding="utf-8")
        return tmp_path / name

    return write


def column(*cells, delimiter=","):
    rows = [("image", "price"), *((f"{name}.png", f'"{x}"') for name, x in zip("abcd", cells, strict=False))]
    return " / ".join(map(delimiter.join, rows))


@pytest.mark.parametrize(
    ("cells", "delimiter", "options", "expected"),
    [
        (("1.5", "-2", "3e-4", ".5"), ",", {}, [1.5, -2, 3e-4, 0.5]),
        (("1,5", "\u22122,25", "7"), ";", {}, [1.5, -2.25, 7]),
        (("1,5", "1,234"), ",", {}, [1.5, 1.234]),
        (("0,125", "1,234"), ";", {}, [0.125, 1.234]),
        (("1.234", "2.500"), ",", {}, [1.234, 2.5]),
        (("1,234,567", "250,000"), ",", {}, [1234567, 250000]),
        (("1.234,5", "250.000"), ";", {}, [1234.5, 250000]),
        (("1\u202f234,5", "12'000"), ";", {}, [1234.5, 12000]),
        (("1,234", "7"), ";", {"decimal": ","}, [1.234, 7]),
        (("1,234", "7"), ";", {"decimal": "."}, [1234, 7]),
    ],
)
def test_numbers_as_people_write_them(table, cells, delimiter, options, expected):
    data = kv.data.from_csv(table(column(*cells, delimiter=delimiter)), regression=True, **options)
    assert data.class_names == ("price",) and data.values[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (column("1,234", "7"), 'decimal="," if it is a fraction; or decimal="."'),
        (column("1,234", "0.5"), "decimal="),
        (column("1.234", "0,5"), "decimal="),
        (column("250.000", "7", delimiter=";"), 'decimal="." if it is a fraction'),
        (column("1.5", "2.5", "3,5"), "Line 4 .* '3,5' under 'price'.* decimal mark"),
        (column("1", "2", "$3"), "Line 4 .* not a plain number"),
        (column("1", "2", "inf"), "Line 4 .* not a plain number"),
        ("image,price,x / a.png,$5,1 / b.png,7 EUR,2", "Line 2 .* under 'price'.* not a plain number"),
        ("image,house,price / a.png,1,5.5 / b.png,1,5.5 / c.png,2,7", 'group_column="house" if it does'),
        (column("1", "1e999"), "Line 3 .* too large"),
        ("image,price / a.png,1,5 / b.png,2", "Line 2 .* put quotes"),
        ("a.png,1,5 / b.png,2,5", "which columns hold the numbers"),
        ("image,label / a.png,cat / b.png,dog", "which columns hold the numbers"),
        ("image,price / a.png,1 / b.png,2 / a.png,3", "Lines 2 and 4 .* different labels; leave it one\\.$"),
    ],
)
def test_what_is_no_certain_number_is_refused(table, text, message):
    with pytest.raises(ValueError, match=message):
        kv.data.from_csv(table(text), regression=True)


def test_several_columns_with_groups_splits_and_empty_cells(table):
    path = table(
        "part_id,image,x,y,note,patient,split / 1,a.png,1,10,,7,train / 2,b.png,2,,ok,8,train / "
        "3,c.png,3,30,,7,train / 4,d.png,4,40,,9,test"
    )
    with pytest.warns(UserWarning, match=r"without a label .*\(1\): 'b.png'"):
        train, val = kv.data.open_source(path, regression=True)
    assert train.class_names == ("x", "y") and train.values.tolist() == [[1, 10], [3, 30]]
    assert "'y' from 10 to 30" in train.summary() and "without a label (1)" in train.summary()
    assert train.groups[0] == train.groups[1] and val.targets([0]).tolist() == [[4, 40]]
    test = kv.data.open_test_set(path, regression=True, class_names=["y", "x"])
    assert test.values.tolist() == [[40, 4]]
    with pytest.raises(ValueError, match="no column 'z'; pass label_columns"):
        kv.data.open_test_set(path, regression=True, class_names=["z"])


def test_a_format_s_own_numbers_need_no_decimal_mark(table):
    rows = [{"image": "a.png", "mm": 1.234}, {"image": "b.png", "mm": "2,5"}, {"image": "c.png", "mm": 1e-7}]
    path = table(json.dumps(rows), "labels.json")
    assert kv.data.from_csv(path, regression=True).values[:, 0].tolist() == [1.234, 2.5, 1e-7]


@pytest.mark.parametrize(
    "text",
    [column("1", "2.5", "1"), column("1,5", "2", delimiter=";"), "image,x,y / a.png,0.5,1 / b.png,1,0"],
)
def test_fractions_are_refused_as_classes(table, text):
    with pytest.raises(ValueError, match="regression=True"):
        kv.data.from_csv(table(text))


def test_fractions_may_be_named_as_classes_and_folders_hold_no_numbers(table, tmp_path):
    assert kv.data.from_csv(table(column("1.1", "1.2")), class_names=["1.1", "1.2"]).labels.tolist() == [0, 1]
    with pytest.raises(ValueError, match="regression=True is for a label file"):
        kv.data.open_source(tmp_path, regression=True)


def test_arrays_keep_values_with_their_images_and_split_each_range():
    rng = np.random.default_rng(0)
    values = rng.permutation(201).astype(float)
    images = np.broadcast_to(values.astype("uint8")[:, None, None, None], (201, 4, 4, 3))
    with pytest.raises(ValueError, match="regression=True"):
        kv.data.from_arrays(images, values + 0.5)
    with pytest.warns(UserWarning, match="without a label"):
        data = kv.data.from_arrays(images, np.where(values == 200, np.nan, values), regression=True)
    val = data.split(0.2, group_duplicates=False)[1]
    assert [val.image(i)[0, 0, 0] for i in range(len(val))] == val.values[:, 0].tolist()
    assert np.bincount(val.values[:, 0].astype(int) // 40).tolist() == [8] * 5
    assert data.fingerprint() != data._with_values(data.values + 1e-9, ["0"]).fingerprint()
    assert not kv.data.unlabelled(data).regression
