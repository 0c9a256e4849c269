import csv
import io
import json
import os
import re
import shutil
import unicodedata
import zipfile

import pytest
from PIL import Image

from keras_vit.data import from_csv, from_folder, open_source, open_test_set, unlabelled
from tests.systems import WINDOWS, slashed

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
    "utf-32": CLEAN.encode("utf-32"),
    "spaces": rewritten(lambda _, *row: row, delimiter=" "),
    "a note of several lines": rewritten(lambda n, *row: [*row, 'one, "two"\nthree' if n else "note"]),
    "an inch mark": rewritten(lambda n, *row: [*row, "@" if n else "size"]).replace("@", 'a 5" nail'),
    "paths from the folder above": CLEAN.replace("img/", "{folder}/img/"),
    "json lines": "\n".join(
        json.dumps({"label": v[0], "file_name": k, "n": None}) for k, v in SINGLE.items()
    ),
    "json array": json.dumps([{"image": k, "label": v[0]} for k, v in SINGLE.items()], indent=2),
    "paths from windows": CLEAN.replace("img/", "C:\\Users\\ann\\"),
    "paths from a server": CLEAN.replace("img/", "/data/upload/7/0a1b2c3d-"),
    "label studio's local files": CLEAN.replace("img/", "/data/local-files/?d=img/").replace("b b", "b%20b"),
    "addresses": CLEAN.replace("img/", "https://example.org/img/").replace(".png", ".png?key=1"),
    "objects in cells": rewritten(lambda n, image, x: [image, json.dumps({"choices": [x]}) if n % 2 else x]),
    "label studio's full export": json.dumps(
        [
            {
                "id": 1,
                "data": {"image": k},
                "annotations": [{"id": 2, "result": [{"value": {"choices": v}}]}],
                "drafts": [],
            }
            for k, v in SINGLE.items()
        ]
    ),
    "vertex": "\n".join(
        json.dumps({"imageGcsUri": f"gs://bucket/{k}", "classificationAnnotation": {"displayName": v[0]}})
        for k, v in SINGLE.items()
    ),
    "open images": "ImageID,Source,LabelName,Confidence\n"
    + "".join(f"{k[4:-4]},human,{v[0]},1\n{k[4:-4]},human,fox,0\n" for k, v in SINGLE.items()),
    "bare names": CLEAN.replace("img/", ""),
}


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_files_as_people_save_them(save, variant, tmp_path):
    content = SAME_AS_CLEAN[variant]
    data = from_csv(save(content.replace("{folder}", tmp_path.name) if isinstance(content, str) else content))
    assert listed(data) == SINGLE
    assert (len(data), data.class_names, data.multi_label) == (4, ("bébé", "cat", "sea lion"), False)


def test_windows_encodings(save):
    assert listed(from_csv(save(CLEAN.encode("cp1252")))) == SINGLE
    for encoding in ("cp850", "latin-1", "utf-8-sig", "mac_roman"):
        assert listed(from_csv(save(CLEAN.encode(encoding)), encoding=encoding)) == SINGLE


@pytest.mark.parametrize(("encoding", "label"), [("cp1251", "кошка"), ("shift_jis", "ねこ"), ("gbk", "小狗")])
def test_other_alphabets_are_not_garbled(save, encoding, label):
    with pytest.raises(ValueError, match="pass encoding="):
        from_csv(path := save(f"image,label\nimg/a.png,{label}\n".encode(encoding)))
    assert from_csv(path, encoding=encoding).class_names == (label,)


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
        (table("image,tags", "cat dog", "dog", "", "cat"), dict(multi_label=True)),
        (table("image,y", "[cat dog]", "[dog]", "[]", "[cat]"), dict(separator=" ")),
        (table("image,y", '"[cat, dog]"', "[dog]", "[]", "[cat]"), {}),
        (table("image,y", "['cat' 'dog']", "\"('dog',)\"", "[]", "{'cat'}"), {}),
        (table("image,dog,cat", "1,1", "1,-1", "-1,-1", "-1,1"), {}),
        (table("image,dog,cat", "1.0,1.0", "1.0,-1.0", ",NaN", "0.0,1.0"), dict(uncertain="negative")),
        (table("image,dog,cat", "-1.0,1.0", "1.0,", ",NaN", "0.0,-1.0"), dict(uncertain="positive")),
        ('4\ndog cat\na.png  1  1\n"b b.png" 1 -1\né.png -1 -1\nd.png -1  1', {}),
        ("\n".join(json.dumps({"file_name": k, "labels": v}) for k, v in SEVERAL.items()), {}),
        (table("image,labels", "cat,dog", "dog", "", "cat"), {}),
        (table("", "cat,dog", "dog", "", "cat"), dict(multi_label=True)),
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
        ("image,label\n", "is empty"),
        (table("image,label", "cat", "#REF!"), "Line 3 .*'#REF!' as a label"),
        (b"PK\x03\x04", "save its table as CSV"),
        ("image\nimg/a.png", "no column beside"),
        (table("image,label", "", ""), "No row .* has a label"),
        (table("image,label", "cat", "dog,old"), "Line 3 .* 3 cells where 2"),
        (table("image,label", "cat", '"dog', "cat"), "line 3 .* close its quote"),
        (
            table("image,colour,kind", "red,cat", "tan,dog"),
            "starts 'image,colour,kind'.*=.colour. .*'red'.*=.kind. .*'cat'",
        ),
        (table("", "red,cat", "tan,dog"), "label_columns"),
        (table("image,label", '"cat,dog"', "dog"), "'cat,dog' is one label or several"),
        (table("image,cat,dog", "1,0", "0,1", "1,1", "0,2"), "Line 5 .* '2' under 'dog'"),
        (table("image,label,note", "cat,ok", 'dog,"blurry', "cat,ok"), "line 3 .* close its quote"),
        (table("image,label,note", 'cat,"', 'dog,"', "cat,ok"), "line 2 .* close its quote"),
        ('"Pets\n' + CLEAN, "line 1 .* close its quote"),
        ('note,image,label\n"x,img/a,cat\n"y,img/d,dog\nz,img/é,cat', "line 2 .* close its quote"),
        (table("image,cat,dog", "1,", "-1,1"), "Line 3 .* '-1' under 'cat'.*uncertain="),
        (table("image,cat,dog", "0.9,0.1", "0.2,0.8"), "which columns hold the labels"),
        (table("image,button,label,zip", "1,1,0", "0,0,1"), "label_columns"),
        (table("image,Fold,Hole,Stain", "1,1,0", "1,0,0", "0,0,1"), "label_columns"),
        (table("image,label", "[0 1 0]", "[1 0 0]"), "zeros and ones"),
        ('{"file_name": "img/a.png", "label": 1}\n{"file', "Line 2 .* not a JSON object"),
        (table("image,label", '"{""cat"": 1, ""dog"": 0}"'), "Line 2 .* no plain list of labels"),
        (table("image,label", "{'cat': 1}"), "no plain list of labels"),
        ('{"image": "img/a.png", "labels": [{"name": "cat", "score": 0.1}]}', "no plain list of labels"),
        (table("image,label,Teil", "cat,train", "dog,test", "cat,maybe"), "split_column=.Teil. if so"),
        (table("image,label,Teil", "cat,UNASSIGNED", "dog,TEST"), "split_column=.Teil. if so"),
        (table("image,tags", "cat;dog", '"cat,fox"'), "'cat,fox' is one label or several"),
        ('<?xml version="1.0"?>\n<annotations/>', "is XML"),
        ('{"images": [{"file_name": "img/a.png"}], "categories": []}', "not a JSON object for one image"),
        (table("image,label,valid", "cat,1", "dog,0"), "split_column=.valid. if so"),
        ('{"img/a.png": "cat"}', "not a JSON object for one image"),
        (table("image,label,split", "cat,0", "dog,1", "cat,2"), "write train, val or test"),
        (bytes(range(256)), "is not text"),
        (CLEAN + "img/a.png,dog", "Lines 2 and 6 .* different labels"),
        (CLEAN + "img/z.png,dog", r"Line 6 .*img/z\.png"),
        (CLEAN + "Total,4", "Line 6 .*Total"),
        ("img/z,cat\nimg/a,cat\nimg/d,dog", "Line 1 .*img/z"),
        (CLEAN.replace(".png", "2.png"), "pass root"),
        (CLEAN.replace("img/", "/x/") + "/y/a.png,cat", "both end like"),
        ("left,right,label\nimg/a.png,img/d.png,cat", "image_column"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(save, content, message):
    with pytest.raises((ValueError, OSError), match=message):
        from_csv(save(content))


def test_on_a_disk_that_ignores_case_two_spellings_are_one_image(save, tmp_path, monkeypatch):
    files = {str(each).lower() for each in tmp_path.rglob("*.png")}
    path, is_file = save("image,label\nimg/a.png,cat\nimg/d.png,cat\nIMG/A.png,dog"), os.path.isfile
    monkeypatch.setattr(os.path, "isfile", lambda x: os.fspath(x).lower() in files or is_file(x))
    assert listed(from_csv(path, multi_label=True)) == {"img/a.png": ["cat", "dog"], "img/d.png": ["cat"]}


def test_two_files_that_fit_one_name_are_not_guessed_between(save, tmp_path):
    os.link(tmp_path / "img/d.png", tmp_path / "img/a.jpg")
    with pytest.raises(ValueError, match=r"could be 'img\W+a\.jpg', 'img\W+a\.png'"):
        from_csv(save(CLEAN.replace(".png", "")))


def test_labels_are_checked_against_given_classes(save):
    with pytest.raises(ValueError, match=r"Line 3 of .* has the label 2, but the 2 classes"):
        from_csv(save(table("image,label", "1", "2")), class_names=["cat", "dog"])


@pytest.mark.parametrize("other", ["Sea Lion", "sea_lion", "sea lion.", "\uff53ea lion"])
def test_labels_that_look_alike_are_one_class(save, other):
    path = save(table("image,label", "sea lion", other, "sea lion", "cat"))
    assert from_csv(path).labels.tolist() == [1, 1, 1, 0] and from_csv(path).class_names == (
        "cat",
        "sea lion",
    )
    assert from_csv(path, class_names=["Sea lion", "CAT"]).labels.tolist() == [0, 0, 0, 1]
    assert len(from_csv(path, class_names=["cat", "sea lion", other]).class_counts().nonzero()[0]) == 3


def test_signs_and_single_letters_tell_classes_apart(save):
    assert len(from_csv(save(table("image,label", "A", "a", "A-", "A+"))).class_names) == 4


def test_two_files_may_spell_a_class_differently(save):
    second = save("image,label\nimg/é.png,Dog\nimg/d.png,Cat", "second.csv")
    train, val = from_csv(save(table("image,label", "cat", "dog")), validation=second)
    assert (train.class_names, val.labels.tolist()) == (("cat", "dog"), [1, 0])


@pytest.mark.parametrize("blank", ["", "N/A"])
def test_rows_without_a_label_are_left_out_and_counted(save, blank):
    with pytest.warns(UserWarning, match=r"without a label .*\(2\)"):
        data = from_csv(save(table("image,label", "cat", blank, "dog") + "\nimg/gone.png,"))
    assert listed(data) == {FILES[0]: ["cat"], FILES[2]: ["dog"]} and "without a label (2)" in data.summary()


def test_what_classify_writes_is_a_label_file(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    header = "image,rank,prediction,confidence,error"
    top_two = table(header, "1,'+ve,0.9,", "1,1,0,") + "\nimg/a.png,2,1,0.1,"
    with pytest.raises(ValueError, match="multi_label=False if only the first is"):
        from_csv(path := save(top_two, "out/a.csv"))
    assert listed(from_csv(path, multi_label=False)) == {FILES[0]: ["+ve"], FILES[1]: ["1"]}
    several = table(header, "1,cat,0.9,", "1,dog,0.8,", ",,,", "1,cat,0.7,")
    several += "\nimg/a.png,2,dog,0.6,\nimg/z.png,,,,damaged"
    with pytest.warns(UserWarning, match=r"without a label .*z\.png"):
        assert listed(from_csv(save(several, "out/a.csv"))) == SEVERAL


def test_rows_for_absent_labels_are_never_labels(save):
    rows = [f"{k},{name},{name in v:d}" for k, v in SEVERAL.items() for name in ("cat", "dog")]
    assert listed(from_csv(save("\n".join(["image,label,Confidence", *rows])), multi_label=True)) == SEVERAL
    for header in ("image,label,answer", ""):
        with pytest.raises(ValueError, match="may say which of an image's rows hold"):
            from_csv(save("\n".join([header, *rows])), multi_label=True, label_columns=1)
    with pytest.raises(ValueError, match="every label for every image"):
        from_csv(save("\n".join(["image,label,answer", *(f"{x}!" for x in rows)])), multi_label=True)


def test_an_opendocument_workbook_is_read_unless_rows_are_merged(save, tmp_path):
    pytest.importorskip("python_calamine")
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = [("image", "label"), *zip(FILES, "abab", strict=True)]
    table = "".join(f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in rows)

    def read(span):
        cells = table.replace("-cell ", f'-cell table:number-rows-spanned="{span}" ', 1)
        with zipfile.ZipFile(path := tmp_path / "labels.ODS", "w") as book:
            book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            book.writestr("content.xml", f'<table:table table:name="Pets">{cells}</table:table>')
        return list(listed(open_source(path)[0]).values())

    assert read(1) == [["a"], ["b"], ["a"], ["b"]]
    with pytest.raises(ValueError, match="merged over rows"):
        read(12)


def test_a_workbook(save, tmp_path):
    pytest.importorskip("python_calamine")
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me", "first"])
    sheet = book.create_sheet()
    for row in [["Pets"], [], ["image", "label"], *zip(FILES, [7, None, 2.0, "cat"], strict=True)]:
        sheet.append(row)
    sheet.merge_cells("B4:B5")
    book.save(path := tmp_path / "labels.xlsx")
    assert list(listed(open_source(path)[0]).values()) == [["7"], ["7"], ["2"], ["cat"]]
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(ValueError, match="could each list the images"):
        from_csv(path)
    with pytest.raises(ValueError, match="as a workbook"):
        from_csv(save(CLEAN, "text.xlsx"))


def test_parquet_with_paths_and_with_the_images_inside(save, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"path": FILES, "tags": list(SEVERAL.values())}), tmp_path / "a.parquet")
    assert listed(from_csv(tmp_path / "a.parquet")) == SEVERAL
    info = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["dog", "cat"]}}}})}
    (folder := tmp_path / "set/data").mkdir(parents=True)
    shards = {"train-0-of-2": {0: 1}, "train-1-of-2": {1: 0}, "validation-0": {2: 1, 3: 0}, "test-0": {0: -1}}
    for name, labels in shards.items():
        images = [{"bytes": (tmp_path / FILES[x]).read_bytes(), "path": None} for x in labels]
        rows = arrow.table({"image": images, "label": list(labels.values())}, metadata=info)
        parquet.write_table(rows, folder / f"{name}.parquet")
    train, val = open_source(folder.parent)
    assert train.class_names == ("dog", "cat") and listed(train) == {FILES[0]: ["cat"], FILES[1]: ["dog"]}
    assert (
        listed(val)
        == listed(from_csv(folder / "validation-0.parquet"))
        == {FILES[2]: ["cat"], FILES[3]: ["dog"]}
    )
    with pytest.raises(ValueError, match="as Parquet"):
        from_csv(save(CLEAN, "text.parquet"))


def test_missing_files_can_be_skipped(save):
    with pytest.warns(UserWarning, match=r"Skipped 1 of 5 images: .*z\.png"):
        assert listed(from_csv(save(CLEAN + "img/z.png,cat"), on_error="skip")) == SINGLE


def test_a_second_file_validates_under_the_same_classes(save):
    train_file = save(table("image,label", "dog", "cat;dog"))
    with pytest.warns(UserWarning, match="validation set has no image of 'cat'"):
        train, val = open_source(train_file, save("image,label\nimg/d.png,dog", "val.csv"))
    assert val.class_names == train.class_names and val.multi_label and val.targets([0]).tolist() == [[0, 1]]


def test_a_column_that_marks_the_split_is_no_class(save):
    data = from_csv(save(table("image,cat,dog,is_valid", "1,0,0", "0,1,0", "0,1,1")))
    assert listed(data) == {FILES[0]: ["cat"], FILES[1]: ["dog"]} and data.class_names == ("cat", "dog")


def test_numbers_parted_by_spaces_are_several_labels(save):
    data = from_csv(save("Id,Target\nimg/a.png,16 0\nimg/d.png,7\n"))
    assert listed(data) == {"img/a.png": ["0", "16"], "img/d.png": ["7"]}


@pytest.mark.parametrize("header", ["tags", "label"])
def test_tags_with_spaces_need_a_separator(save, header):
    path = save(table(f"image,{header}", "cat dog", "dog", "cat"))
    with pytest.raises(ValueError, match=r"'cat dog' is one label or several.*separator=. . for several"):
        from_csv(path)
    assert from_csv(path, separator=" ").class_names == ("cat", "dog")
    assert from_csv(path, separator=";").class_names == ("cat", "cat dog", "dog")
    assert from_csv(path, multi_label=False).class_names == from_csv(path, separator=";").class_names


def test_names_with_spaces_stay_whole_where_rows_explain_multi_label(save):
    data = from_csv(save(CLEAN + "img/a.png,sea lion"), multi_label=True)
    assert listed(data) == SINGLE | {"img/a.png": ["cat", "sea lion"]}


@pytest.mark.parametrize("multi_label", [None, True, False])
def test_words_in_brackets_are_one_label(save, multi_label):
    data = from_csv(save(table("image,label", "[no defect]", "crack")), multi_label=multi_label)
    assert data.class_names == ("[no defect]", "crack")


@pytest.mark.parametrize("label", ["a;b", "a|b", "a, b", "1 2", "[a, b]"])
def test_multi_label_false_never_splits(save, label):
    assert label in from_csv(save(table("image,labels", f'"{label}"', "3")), multi_label=False).class_names


@pytest.mark.parametrize(
    "header", ["crack,knot,split", "Fold,Hole,Stain", "button,label,zip", "class_0,class_1,other"]
)
def test_a_column_that_may_be_no_class_is_asked_about(save, header):
    path, names = save(table(f"filename,{header}", "1,0,0", "0,1,0", "0,0,1")), header.split(",")
    with pytest.raises(ValueError, match=re.escape(f"label_columns={names} if each is a class")):
        from_csv(path)
    data = from_csv(path, label_columns=names)
    assert (data.class_names, data.labels.tolist()) == (tuple(names), [0, 1, 2])


@pytest.mark.parametrize(
    ("header", "cells"), [("label", "01"), ("label,blurry", ["0,1", "1,0", "1,0", "0,1"])]
)
def test_a_column_called_label_holds_the_labels_in_a_one_hot_pair(save, header, cells):
    assert from_csv(save(table(f"image,{header}", *cells))).class_names == ("0", "1")


@pytest.mark.parametrize("no", ["0", "-1"])
def test_a_blank_row_among_filled_ones_is_not_labelled_yet(save, no):
    with pytest.warns(UserWarning, match=r"without a label .*\(1\): 'img/b b.png'"):
        data = from_csv(save(table("image,cat,dog", "1,1", ",", f"{no},{no}")))
    assert listed(data) == {FILES[0]: ["cat", "dog"], FILES[2]: []}
    assert "1 images of none of the classes" in data.summary()


def test_a_blank_under_a_plural_header_of_single_labels_is_asked_about(save):
    with pytest.raises(ValueError, match=r"multi_label=True if it has none.*multi_label=False to leave"):
        from_csv(path := save(table("image,labels", "cat", "", "dog")))
    assert len(from_csv(path, multi_label=True)) == 3
    with pytest.warns(UserWarning, match="without a label"):
        assert len(from_csv(path, multi_label=False)) == 2


def test_vertex_lists_labels_after_the_split_and_the_image(save):
    rows = zip(["training"] * 3 + ["test"], SEVERAL.items(), strict=True)
    path = save("\n".join(",".join([split, f"gs://bucket/{k}", *v]) for split, (k, v) in rows))
    with pytest.raises(ValueError, match="multi_label=True if each cell after the image"):
        from_csv(path)
    assert listed(from_csv(path, multi_label=True)) | {FILES[3]: ["cat"]} == SEVERAL


def test_roboflows_classes_may_have_any_name(save):
    path = save(table("filename,Unlabeled,label,test", "0,1,0", "0,0,1", "0,1,1", "1,0,0"), "_classes.csv")
    with pytest.warns(UserWarning, match="without a label"):
        assert list(listed(from_csv(path)).values()) == [["label"], ["test"], ["label", "test"]]


def test_valid_need_not_mean_validation(save, tmp_path):
    numbered(tmp_path / "valid", [1])
    numbered(tmp_path / "invalid", [2])
    assert shades(open_source(save("image,label,status\n1,a,valid\n2,b,valid"))[0]) == {1: "a", 2: "b"}


def test_uncertain_rows_can_be_left_out_and_one_column_can_be_a_class(save):
    path = save(table("image,age,dog,cat", "3,1,", "4,-1,1", "5,,1"))
    with pytest.warns(UserWarning, match="without a label"):
        data = from_csv(path, label_columns=["dog", "cat"], uncertain="skip")
    assert listed(data) == {FILES[0]: ["dog"], FILES[2]: ["cat"]}
    assert from_csv(path, label_columns="2", uncertain="positive").targets([0, 1, 2]).tolist() == [
        [1],
        [1],
        [0],
    ]


def numbered(folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.new("L", (2, 2), number).save(folder / f"{number}.png")


def shades(data):
    return {int(data.image(i)[0, 0, 0]): data.class_names[data.labels[i]] for i in range(len(data))}


@pytest.mark.parametrize("header", ["id,fname,label", ",image,label", ",Datei,Tier", "image_id,path,label"])
def test_row_numbers_are_not_taken_for_images(save, tmp_path, header):
    numbered(tmp_path, range(10))
    assert shades(from_csv(save(f"{header}\n0,7.png,cat\n1,3.png,dog\n2,7.png,cat"))) == {7: "cat", 3: "dog"}


@pytest.mark.parametrize(
    "content", ["id,Datei,label\n0,7.png,cat", "id,Datei,label\n0,gone.png,cat", "7,1\n8,0\n9,1"]
)
def test_two_readings_of_numbers_are_an_error(save, tmp_path, content):
    numbered(tmp_path, range(10))
    with pytest.raises(ValueError, match="image_column="):
        from_csv(save(content))


def test_one_class_for_each_image_is_an_error_unless_it_is_meant(save, tmp_path):
    numbered(tmp_path, range(20))
    path = save("image,text\n" + "".join(f"{i}.png,photo{i % 18}\n" for i in range(20)))
    with pytest.raises(ValueError, match=r"18 classes for 20 images under 'text'.*label_columns="):
        from_csv(path)
    assert len(from_csv(path, class_names=open_test_set(path).class_names)) == 20


@pytest.mark.parametrize(
    "folders", [("part_1", "part_2"), ("a/images", "b/images"), (".", "x"), ("all", "x")]
)
def test_bare_names_may_lie_in_several_folders_if_each_is_unique(save, tmp_path, folders):
    numbered(tmp_path / folders[0], [1, 2])
    numbered(tmp_path / folders[1], [3])
    path = save("image_id,label\n1,cat\n2,dog\n3,cat", "all.csv")
    assert shades(from_csv(path)) == shades(from_csv(path, root=tmp_path)) == {1: "cat", 2: "dog", 3: "cat"}
    numbered(tmp_path / "other/deep", [3])
    with pytest.raises((ValueError, OSError), match=r"Line 4 .* '3', which"):
        from_csv(path)


def test_a_missing_training_image_is_not_taken_from_the_test_folder(save, tmp_path):
    numbered(tmp_path / "train", [1, 2])
    numbered(tmp_path / "test", [1, 2, 3])
    with pytest.raises(FileNotFoundError, match="Line 4"):
        from_csv(save("id,label\n1,cat\n2,dog\n3,cat", "train.csv"))


def test_an_ending_is_not_taken_from_another_class_or_from_the_masks(save, tmp_path):
    for folder, numbers in {"images/cat": [1, 2], "images/dog": [3], "masks": [1, 2, 3]}.items():
        numbered(tmp_path / folder, numbers)
    assert slashed(from_csv(save("image,label\n1.png,cat\n3.png,dog")).source(0)).endswith("images/cat/1.png")
    with pytest.raises(FileNotFoundError, match="Line 3"):
        from_csv(save("image,label\n/srv/cat/1.png,cat\n/srv/dog/2.png,dog"))


def test_a_row_that_names_a_dicom_file_says_how_to_convert_it(save, tmp_path):
    (tmp_path / "scan.dcm").touch()
    for name in ("scan.dcm", "scan"):
        with pytest.raises(ValueError, match="convert such DICOM files"):
            from_csv(save(f"{CLEAN}{name},cat"), on_error="skip")


def test_a_split_column(save, tmp_path):
    numbered(tmp_path, range(8))
    splits = ["train"] * 4 + ["Valid"] * 2 + ["test"] * 2
    rows = [f"{i}.png,{'ab'[i % 2]},{split},{i // 4}" for i, split in enumerate(splits)]
    path = save("\n".join(["image,label,split,fold", *rows]))

    def numbers(*sets):
        return [sorted(shades(data)) for data in sets]

    assert len(from_csv(path, split_column="none")) == 8
    assert numbers(from_csv(path), from_csv(path, split_column="split")) == [[0, 1, 2, 3]] * 2
    for pair in (from_csv(path, validation="val"), open_source(path, 0.5), open_source(path, path)):
        assert numbers(*pair) == [[0, 1, 2, 3], [4, 5]]
    assert numbers(*from_csv(path, validation="test")) == [[0, 1, 2, 3], [6, 7]]
    assert numbers(open_test_set(path, "test"), open_test_set(path)) == [[6, 7], [4, 5]]
    assert numbers(*from_csv(path, split_column="fold", validation=0)) == [[4, 5], [0, 1, 2, 3]]
    with pytest.raises(ValueError, match=r"its splits are .*'test', 'train', 'valid'"):
        from_csv(path, split_column="split", validation="other")
    with pytest.raises(ValueError, match="pass validation="):
        from_csv(path, split_column="fold")
    # Test rows need no labels, and a fraction never draws on them.
    path = save("\n".join(["image,label,split,fold", *rows[:4], "6.png,,test,1"]))
    assert open_source(path)[1] is None
    train, val = numbers(*open_source(path, 0.5))
    assert sorted(train + val) == [0, 1, 2, 3]


def test_a_column_of_yes_and_no_can_mark_the_split(save, tmp_path):
    numbered(tmp_path, range(3))
    path = save("name,label,is_valid\n0.png,a,False\n1.png,a,True\n2.png,a,False")
    assert [list(shades(x)) for x in open_source(path, split_column="is_valid")] == [[0, 2], [1]]


def test_the_summary_says_what_was_read(save):
    data = from_csv(path := save(CLEAN))
    assert data.subset([0, 1, 3]).summary() == (
        f"3 images in 3 classes: 'bébé' 0, 'cat' 2, 'sea lion' 1; from {path}, "
        "images in column 'image', labels in 'label'"
    )


@pytest.mark.parametrize("format", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("read", [from_csv, from_folder, open_source, open_test_set, unlabelled])
def test_an_archive_is_called_one(save, tmp_path, read, format):
    with pytest.raises(ValueError, match="is an archive; unpack it"):
        read(shutil.make_archive(tmp_path / "photos", format, tmp_path, "img"))


@pytest.mark.parametrize(
    "content",
    [
        "",
        "image,a\x1b,b\nimg/a.png,x1,y1",
        CLEAN + "z\x1b[2J.png,cat",
        CLEAN + "img/a.png,\x1b",
        "a\x1b.png,cat",
    ],
)
def test_control_characters_stay_text(save, content):
    with pytest.raises((ValueError, OSError)) as caught:
        from_csv(save(content, "a\x9b2J.csv" if WINDOWS else "a\x1b[2J\n.csv"))
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("header", "kept", "held_out"),
    [
        ("image,label,train_test", "train", "test"),
        ("image,label,official split", "", "test"),
        ("image,label,Usage", "Training", "PublicTest"),
        ("image,label,is_training_image", "1", "0"),
        ("image,label,is_train,is_val,is_test", "1,0,0", "0,1,0"),
        ("image,label,test", "no", "yes"),
        ("image,Tier,Teil", "TRAIN", "val"),
        ("", "train", "test"),
    ],
)
def test_a_declared_split_is_obeyed(save, header, kept, held_out):
    path = save(table(header, f"a,{kept}", f"b,{held_out}", f"b,{kept}", f"a,{held_out}"))
    assert [list(listed(x)) for x in open_source(path)] == [FILES[::2], FILES[1::2]]
    assert list(listed(from_csv(path, label_columns=1))) == FILES[::2]


def test_the_folders_in_a_files_paths_declare_splits(save, tmp_path):
    numbered(tmp_path / "x/train/a", [1, 2])
    numbered(tmp_path / "x/test/a", [3, 4])
    content = "image,label\n1,cat\n2,dog\n3,cat\n4,dog"
    assert [list(shades(x)) for x in open_source(save(content))] == [[1, 2], [3, 4]]
    assert len(from_csv(save(content, "train.csv"))) == 4


def test_a_lone_column_of_splits_is_obeyed_beside_class_folders(save, tmp_path):
    numbered(tmp_path / "a", [1, 2])
    numbered(tmp_path / "b", [3, 4])
    path = save("image,Teil\n1,train\n2,test\n3,train\n4,test", "bird_classes.csv")
    assert list(map(shades, open_source(path, label_columns="folders"))) == [
        {1: "a", 3: "b"},
        {2: "a", 4: "b"},
    ]


def test_rows_of_no_known_split_are_left_out_and_counted(save):
    with pytest.warns(UserWarning, match=r"no known split .*\(1\): 'extra'"):
        assert len(from_csv(save(table("image,label,split", "a,train", "b,train", "a,extra")))) == 2


def test_a_file_of_test_rows_is_read_but_not_trained_on(save):
    path = save(table("image,label,split", "a,test", "b,test"))
    assert len(from_csv(path)) == len(open_test_set(path)) == 2
    with pytest.raises(ValueError, match=r"split_column=.none."):
        open_source(path)


@pytest.mark.parametrize("header", ["group", "Patient", "subject", "patient_id", "PatientID", "lesion_id"])
def test_a_column_of_groups_is_obeyed(save, header):
    path = save(table(f"image,defect,{header}", "a,p", "b,p", "a,q", "b,q"))
    assert from_csv(path).groups.tolist() == [0, 0, 1, 1]
    assert [len(set(x.groups)) for x in open_source(path, 0.5)] == [1, 1]
    assert from_csv(path, group_column="none").groups is None
    assert from_csv(save(table(f"image,{header}", "p", "q"))).class_names == ("p", "q")
    with pytest.raises(ValueError, match=r"group_column=.none."):
        open_source(save(table(f"image,defect,{header}", "a,p", "a,p", "b,q", "b,q")))


def test_findings_among_other_columns_are_offered(save):
    cells = ["Male,61,1.0,-1.0", "Female,35,,1.0", "Male,48,0.0,", "Male,70,1.0,0.0"]
    rows = map(",".join, zip(FILES, cells, strict=True))
    path = save("\n".join(["Path,Sex,Age,cat,dog", *rows]))
    with pytest.raises(ValueError, match=r"label_columns=\['cat', 'dog'\] if each is a class"):
        from_csv(path, uncertain="positive")
    assert listed(from_csv(path, label_columns=["cat", "dog"], uncertain="positive")) == SEVERAL


def test_words_after_the_image_in_a_bare_list_are_one_name_or_tags_as_asked(save):
    path = save("img/a.png Boeing 707\nimg/d.png A300\n")
    with pytest.raises(ValueError, match=r"multi_label=True if each.*multi_label=False if they are one"):
        from_csv(path)
    assert from_csv(path, multi_label=False).class_names == ("A300", "Boeing 707")
    assert sorted(from_csv(path, multi_label=True).class_names) == ["707", "A300", "Boeing"]


def test_a_fold_that_could_be_a_second_class_is_refused(save):
    with pytest.raises(ValueError, match=r"label_columns=\['Fold', 'crack'\] if each is a class"):
        from_csv(save("image,Fold,crack\nimg/a.png,1,1\nimg/d.png,0,0\nimg/é.png,1,0\n"))
