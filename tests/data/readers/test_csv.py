import csv
import io
import os
import unicodedata

import pytest
from PIL import Image

from keras_vit.data import from_csv, open_source

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("error")]

FILES = ["img/a.png", "img/b b.png", "img/é.png", "img/d.png"]
SINGLE = dict(zip(FILES, [["cat"], ["sea lion"], ["bébé"], ["cat"]], strict=True))
SEVERAL = dict(zip(FILES, [["cat", "dog"], ["dog"], [], ["cat"]], strict=True))
CLEAN = "image,label\nimg/a.png,cat\nimg/b b.png,sea lion\nimg/é.png,bébé\nimg/d.png,cat\n"


@pytest.fixture
def save(tmp_path):
    (tmp_path / "img").mkdir()
    for shade, name in enumerate(FILES):
        Image.new("L", (2, 2), shade).save(tmp_path / name)

    def save(content, name="labels.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def listed(data):
    """Each image, known by its pixels, with its sorted labels."""
    return {
        FILES[data.image(i)[0, 0, 0]]: sorted(n for n, on in zip(data.class_names, row, strict=True) if on)
        for i, row in enumerate(data.targets(range(len(data))))
    }


def rewritten(change, **dialect):
    text = io.StringIO()
    rows = enumerate(csv.reader(io.StringIO(CLEAN)))
    csv.writer(text, **dialect).writerows(change(number, *row) for number, row in rows)
    return text.getvalue()


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padded": CLEAN.replace(",", " , "),
    "quoted": rewritten(lambda _, *row: row, quoting=csv.QUOTE_ALL),
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,\n\n"),
    "empty columns": rewritten(lambda _, *row: ["", *row, "", ""]),
    "title": "Pets, by Ann\nMay,\n\n" + CLEAN,
    "title and no header": "Pets\n" + CLEAN.split("\n", 1)[1],
    "no header": CLEAN.split("\n", 1)[1],
    "comments": "# labels\n" + CLEAN + "# end\n",
    "joined to itself": CLEAN + "\ufeff" + CLEAN,
    "other titles": CLEAN.replace("image,label", "Datei,Tier"),
    "columns swapped": rewritten(lambda _, image, label: [label, image]),
    "pandas index": rewritten(lambda number, *row: [number - 1 if number else "", *row]),
    "other columns": rewritten(
        lambda n, image, label: [n or "id", image, n % 2 if n else "ok", label.replace("label", "LABEL")]
    ),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "letter case": CLEAN.replace("img/a.png", "IMG/A.PNG").replace("é.png", "É.png"),
    "accents from macos": unicodedata.normalize("NFD", CLEAN),
    "no extensions": CLEAN.replace(".png", ""),
    "bare names": CLEAN.replace("img/", ""),
}


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_files_as_people_save_them(save, variant):
    data = from_csv(save(SAME_AS_CLEAN[variant]))
    assert listed(data) == SINGLE
    assert (len(data), data.class_names, data.multi_label) == (4, ("bébé", "cat", "sea lion"), False)


def test_windows_encodings(save):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert listed(from_csv(save(CLEAN.encode("cp1252")))) == SINGLE
    assert listed(from_csv(save(CLEAN.encode("cp850")), encoding="cp850")) == SINGLE


def test_absolute_paths_and_another_root(save, tmp_path):
    assert listed(from_csv(save(CLEAN.replace("img/", f"{tmp_path}/img/")))) == SINGLE
    (tmp_path / "lists").mkdir()
    assert listed(from_csv(save(CLEAN, "lists/a.csv"), root=tmp_path)) == SINGLE
    assert listed(from_csv(save(CLEAN.replace("img/", "..\\IMG\\"), "lists/b.csv"))) == SINGLE


def table(header, *cells):
    return "\n".join(
        [*([header] if header else []), *(f"{n},{c}" for n, c in zip(FILES, cells, strict=False))]
    )


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (table("image,label", "cat;dog", "dog", "", "cat"), {}),
        (table("image,label", "dog | cat", "dog", "NaN", "cat|"), {}),
        (table("image,labels", '"cat, dog"', "dog", "", "cat"), {}),
        (table("image,label", '"cat,dog"', "dog", "", "cat"), dict(multi_label=True)),
        (table("image,tags", "cat dog", "dog", "", "cat"), dict(separator=" ")),
        (table("image,labels", "cat,dog", "dog", "", "cat"), {}),
        (table("", "cat,dog", "dog", "", "cat"), {}),
        (table("image,y", "\"['cat', 'dog']\"", "['dog']", "[]", "['cat']"), {}),
        (table("image,label1,label2", "cat,dog", "dog,", ",", ",cat"), {}),
        (table("image,dog,cat", "1,1", "1,0", "0,0", "0,1"), {}),
        (table("image,dog,cat", "TRUE,x", "1.00E+00,", "no,0", ",yes"), {}),
        (table("image,dog,age,cat", "1,3,1", "1,4,0", "0,5,0", "0,6,1"), dict(label_columns=["cat", "Dog"])),
        (table("image,label", "cat", "dog", "", "cat") + "\nIMG/a.png,dog", dict(multi_label=True)),
    ],
)
def test_several_labels(save, content, options):
    data = from_csv(save(content), **options)
    assert listed(data) == SEVERAL and data.multi_label and len(data) == 4


def test_single_labels_in_other_forms(save):
    assert from_csv(save(table("image,dog,cat", "0,1", "1,0"))).labels.tolist() == [1, 0]
    assert from_csv(save(table("image,label", "10", "2.0"))).class_names == ("2", "10")
    assert from_csv(save("img/a.png 1\nimg/d.png 0"), class_names=["x", "y"]).labels.tolist() == [1, 0]
    assert from_csv(save(table("image,label", '"tench, Tinca"', "hen"))).class_names == (
        "hen",
        "tench, Tinca",
    )
    red_and_green = save(table("image,label", '"apple, red"', '"apple, green"'))
    assert from_csv(red_and_green, multi_label=False).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (b"PK\x03\x04", "save its table as CSV"),
        ("image\nimg/a.png", "no column beside"),
        (table("image,label", "", ""), "No row .* has a label"),
        (table("image,label", "cat", "", "dog"), "Line 3 .* has no labels"),
        (table("image,label", "cat", "N/A", "dog"), "Line 3 .* has no labels"),
        (table("image,label", "cat", "dog,old"), "Line 3 .* 3 cells where 2"),
        (table("image,label", "cat", '"dog', "cat"), "line 3 .* close its quote"),
        (table("image,colour,kind", "red,cat", "tan,dog"), "'colour', 'kind'.*label_columns"),
        (table("", "red,cat", "tan,dog"), "label_columns"),
        (table("image,label", '"cat,dog"', "dog"), "'cat,dog' .* one label or several"),
        (table("image,tags", "cat dog", "dog"), "'cat dog' .* separator"),
        (table("image,cat,dog", "1,0", "0,1", "1,1", "0,2"), "Line 5 .* '2' under 'dog'"),
        (CLEAN + "img/a.png,dog", "Lines 2 and 6 .* different labels"),
        (CLEAN + "img/z.png,dog", r"Line 6 .*img/z\.png"),
        (CLEAN + "Total,4", "Line 6 .*Total"),
        ("img/z,cat\nimg/a,cat\nimg/d,dog", "Line 1 .*img/z"),
        (CLEAN.replace("img/", "C:\\Users\\ann\\"), "pass root"),
        ("left,right,label\nimg/a.png,img/d.png,cat", "image_column"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(save, content, message):
    with pytest.raises((ValueError, OSError), match=message):
        from_csv(save(content))


def test_two_files_that_fit_one_name_are_not_guessed_between(save, tmp_path):
    os.link(tmp_path / "img/d.png", tmp_path / "img/a.jpg")
    with pytest.raises(ValueError, match=r"could be 'img/a\.jpg', 'img/a\.png'"):
        from_csv(save(CLEAN.replace(".png", "")))


def test_labels_are_checked_against_given_classes(save):
    with pytest.raises(ValueError, match=r"Line 3 of .* has the label 2, but the 2 classes"):
        from_csv(save(table("image,label", "1", "2")), class_names=["cat", "dog"])


@pytest.mark.parametrize("other", ["Sea Lion", "sea_lion", "sea lion.", "\uff53ea lion"])
def test_labels_that_look_alike_are_pointed_out(save, other):
    with pytest.warns(UserWarning, match="count as two classes"):
        from_csv(save(table("image,label", "sea lion", other)))


def test_missing_files_can_be_skipped(save):
    with pytest.warns(UserWarning, match=r"Skipped 1 of 5 images: .*z\.png"):
        assert listed(from_csv(save(CLEAN + "img/z.png,cat"), on_error="skip")) == SINGLE


def test_a_second_file_validates_under_the_same_classes(save):
    train_file = save(table("image,label", "dog", "cat;dog"))
    with pytest.warns(UserWarning, match="validation set has no image of 'cat'"):
        train, val = open_source(train_file, save("image,label\nimg/d.png,dog", "val.csv"))
    assert val.class_names == train.class_names and val.multi_label and val.targets([0]).tolist() == [[0, 1]]


def test_a_column_that_marks_the_split_is_no_class(save):
    data = from_csv(save("image,cat,dog,is_valid\nimg/a.png,1,0,1\nimg/d.png,0,1,0\n"))
    assert listed(data) == {"img/a.png": ["cat"], "img/d.png": ["dog"]}


def test_numbers_parted_by_spaces_are_several_labels(save):
    data = from_csv(save("Id,Target\nimg/a.png,16 0\nimg/d.png,7\n"))
    assert listed(data) == {"img/a.png": ["0", "16"], "img/d.png": ["7"]}
