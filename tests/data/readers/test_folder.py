import functools
import json
import os
import shutil
import sys
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from keras_vit.data import (
    ImageError,
    InputSpec,
    evaluation_batches,
    from_folder,
    open_source,
    open_test_set,
    unlabelled,
)
from keras_vit.data.leaks import Seen
from keras_vit.training.workflows.job_data import JobData
from tests.systems import WINDOWS, needs_links, not_on_windows, slashed

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("error")]

CLEAN = ["cat/1.png", "cat/2.png", "dog/1.png", "dog/2.png"]


def write(root, names):
    for name in names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32(os.fsencode(path)))
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).save(path, "PNG")
    return root


def listed(data, root):
    names = (slashed(os.path.relpath(data.source(i), root)) for i in range(len(data)))
    return {name: data.class_names[label] for name, label in zip(names, data.labels, strict=True)}


def by_folder(names, level=0):
    return {name: name.split("/")[level] for name in names}


def test_hidden_and_foreign_files_change_nothing(tmp_path):
    clean = from_folder(write(tmp_path, CLEAN))
    write(tmp_path, [".ipynb_checkpoints/a.png", "__MACOSX/cat/1.png", "cat/._1.png", "cat/@eaDir/1.png"])
    write(tmp_path, ["dog/.ipynb_checkpoints/1-checkpoint.png", ".DS_Store"])
    for name in ("README.txt", "cat/Thumbs.db", "dog/1.xml"):
        (tmp_path / name).write_text("not an image")
    if not WINDOWS:
        os.mkfifo(tmp_path / "cat" / "pipe.png")
    data = from_folder(tmp_path)
    assert listed(data, tmp_path) == by_folder(CLEAN)
    assert data.class_names == ("cat", "dog") and data.fingerprint() == clean.fingerprint()


def test_any_extension_nesting_and_alphabet(tmp_path):
    names = [
        "猫/A.JPG",
        "猫/2024/may/b.jpeg",
        "собака/no extension",
        "собака/c.png.download",
        "собака/\udcff.png" if sys.platform == "linux" else "собака/😀.png",
    ]
    data = from_folder(write(tmp_path, names))
    assert listed(data, tmp_path) == by_folder(names)
    assert all(data.image(index).shape == (4, 4, 3) for index in range(5))


def test_accents_from_macos_match_typed_ones(tmp_path):
    write(tmp_path, [unicodedata.normalize("NFD", "café/1.png"), "thé/1.png"])
    assert from_folder(tmp_path).class_names == ("café", "thé")
    assert from_folder(tmp_path, class_names=["thé", "café"]).labels.tolist() == [1, 0]


@needs_links
def test_links_are_followed_but_not_in_circles(tmp_path):
    root = write(tmp_path / "data", ["cat/1.png"])
    write(tmp_path, ["elsewhere/1.png", "single.png"])
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    (root / "cat/2.png").symlink_to(tmp_path / "single.png")
    for name, target in (("self", root / "cat"), ("up", root), ("above", tmp_path)):
        (root / "cat" / name).symlink_to(target)
    assert listed(from_folder(root), root) == by_folder(["cat/1.png", "cat/2.png", "dog/1.png"])
    (root / "bird").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match="bird is a broken link"):
        from_folder(root)


def test_empty_classes_and_loose_images_are_reported(tmp_path):
    write(tmp_path, [*CLEAN, "loose.png"])
    (tmp_path / "bird").mkdir()
    with (
        pytest.warns(UserWarning, match=r"no images .*'bird'"),
        pytest.warns(UserWarning, match="'loose.png'"),
    ):
        data = from_folder(tmp_path)
    assert listed(data, tmp_path) == by_folder(CLEAN) and data.class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("train", "val"),
        ("Training", "Validation"),
        ("train", "test"),
        ("training_set", "test_set"),
        ("seg_train", "seg_test"),
        ("TrainData", "Validation Images"),
        ("train2017", "val2017"),
        ("trainset", "testset"),
        ("train_augmented", "test"),
    ],
)
def test_a_folders_own_split(tmp_path, first, second):
    names = [[f"{split}/{name}" for name in CLEAN] for split in (first, second)]
    write(tmp_path, names[0] + names[1])
    for pair in (from_folder(tmp_path, validation=second), open_source(tmp_path)):
        assert [listed(side, tmp_path) for side in pair] == [by_folder(side, 1) for side in names]
    with pytest.raises(ValueError, match=f"splits rather than classes; pass validation=.{second}."):
        from_folder(tmp_path)


def test_a_fraction_yields_to_val_but_never_touches_test(tmp_path):
    write(tmp_path, [f"{split}/{name}" for split in ("train", "test") for name in CLEAN])
    assert all("/train/" in slashed(side.source(0)) and len(side) == 2 for side in open_source(tmp_path, 0.5))
    write(tmp_path / "val", CLEAN)
    assert "/val/" in slashed(from_folder(tmp_path, validation=0.5)[1].source(0))
    assert "/val/" in slashed(open_source(tmp_path, 0.5)[1].source(0))


def test_a_test_folder_without_labels_is_no_split(tmp_path):
    write(tmp_path, [*(f"train/{name}" for name in CLEAN), "test/1.png"])
    train, val = open_source(tmp_path)
    assert (train.class_names, val) == (("cat", "dog"), None)


def test_train_can_be_a_vehicle(tmp_path):
    assert from_folder(write(tmp_path, ["train/a/1.png", "bus/1.png"])).class_names == ("bus", "train")


def test_a_class_missing_from_one_side_shifts_no_label(tmp_path):
    write(tmp_path, ["train/b/1.png", "train/c/1.png", "val/a/1.png", "val/c/1.png"])
    with (
        pytest.warns(match="training set has no image of 'a'"),
        pytest.warns(match="validation set has no.*'b'"),
    ):
        train, val = open_source(tmp_path)
    assert train.class_names == val.class_names == ("a", "b", "c")
    assert (train.labels.tolist(), val.labels.tolist()) == ([1, 2], [0, 2])


def test_two_sets_without_a_class_in_common_are_refused(tmp_path):
    write(tmp_path, ["train/cat/1.png", "train/dog/1.png", "val/0/1.png", "val/1/1.png"])
    with pytest.raises(ValueError, match="give both sets the same names"):
        open_source(tmp_path)


def test_copies_on_both_sides_are_known(tmp_path):
    write(tmp_path, [f"{split}/{name}" for split in ("train", "val") for name in CLEAN])
    shutil.copy(tmp_path / "train/dog/1.png", tmp_path / "val/dog/copy.png")
    train, val = open_source(tmp_path)
    assert listed(val.subset(Seen.of(train).covers(val)), tmp_path) == {"val/dog/copy.png": "dog"}


def test_given_classes_fix_the_order_and_are_checked(tmp_path):
    write(tmp_path, CLEAN)
    assert from_folder(tmp_path, class_names=["dog", "bird", "cat"]).labels.tolist() == [2, 2, 0, 0]
    with pytest.raises(ValueError, match="dog has the label 'dog', which is not among"):
        from_folder(tmp_path, class_names=["cat", "bird"])


@needs_links
def test_unreadable_files_are_named_or_skipped_and_counted(tmp_path):
    write(tmp_path, CLEAN)
    (tmp_path / "cat/cut.png").write_bytes((tmp_path / "cat/1.png").read_bytes()[:60])
    (tmp_path / "dog/gone.png").symlink_to(tmp_path / "nothing")
    with pytest.raises(ImageError, match=r"cut\.png"):
        list(evaluation_batches(from_folder(tmp_path), InputSpec(4), batch_size=8))
    with pytest.warns(UserWarning, match=r"Skipped 2 of 6 images: .*cut\.png.*gone\.png"):
        assert listed(from_folder(tmp_path, on_error="skip"), tmp_path) == by_folder(CLEAN)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no images"),
        (["1.png"], "no class folders"),
        (["zip/cat/1.png", "zip/dog/1.png"], "inside .*zip"),
    ],
)
def test_folders_of_another_shape_are_explained(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        from_folder(write(tmp_path, names))


def test_a_missing_source_is_named(tmp_path):
    for read in (from_folder, open_source, open_test_set, unlabelled):
        with pytest.raises(FileNotFoundError, match="nothing"):
            read(tmp_path / "nothing")


def test_moving_the_folder_or_the_program_changes_nothing(tmp_path, monkeypatch):
    shutil.copytree(write(tmp_path / "a", CLEAN), tmp_path / "b")
    monkeypatch.chdir(tmp_path)
    data, pool = from_folder("a"), unlabelled("a")
    monkeypatch.chdir("a")
    assert slashed(data.source(0)) == "a/cat/1.png" and (data.image(0) == pool.image(0)).all()
    assert data.fingerprint() == from_folder(tmp_path / "b").fingerprint()


def test_splits_unpacked_into_folders_of_their_own_name(tmp_path):
    write(tmp_path, [f"{x}/{x}/{name}" for x in ("seg_train", "seg_test") for name in CLEAN])
    write(tmp_path, ["seg_pred/seg_pred/1.png"])
    for train, test in (open_source(tmp_path), from_folder(tmp_path, validation="seg_test")):
        assert train.class_names == ("cat", "dog") and (len(train), len(test)) == (4, 4)
    assert "seg_test" in open_test_set(tmp_path, "test").source(0)


def test_classes_may_be_named_like_splits_but_splits_are_never_classes(tmp_path):
    names = ("bullet_train", "cat", "test_tube")
    assert from_folder(write(tmp_path / "a", [f"{name}/1.png" for name in names])).class_names == names
    for splits in (("val", "test"), ("train_a", "train_b", "test")):
        with pytest.raises(ValueError, match="pass one"):
            from_folder(write(tmp_path / splits[0], [f"{x}/{name}" for x in splits for name in CLEAN]))


@pytest.mark.parametrize(
    "names",
    [
        ["ill/images/1.png", "ill/masks/1.png", "well/images/1.png"],
        ["ill/1.png", "masks/ill/1.png", "well/1.png"],
        ["ill/1.jpg", "ill/mask/1.png", "well/1.png"],
        ["nut/train/good/1.png", "nut/ground_truth/cut/1.png", "pill/train/good/1.png"],
        ["ill/1.png", "ill/1_mask.png", "well/1.png"],
    ],
)
def test_masks_are_left_out_and_counted(tmp_path, names):
    with pytest.warns(UserWarning, match=r"segmentation masks .*\(1\)"):
        data = from_folder(write(tmp_path, names))
    assert listed(data, tmp_path) == by_folder(names[::2]) and "masks (1)" in data.summary()


@pytest.mark.parametrize("name", ["scan.dcm", "IM0001", "brain.nii.gz", "photo.CR2"])
def test_images_that_cannot_be_read_are_an_error_until_converted(tmp_path, name):
    (write(tmp_path, CLEAN) / "cat" / name).write_bytes(bytes(128) + b"DICM")
    for read in (from_folder, unlabelled, functools.partial(open_source, on_error="skip")):
        with pytest.raises(ValueError, match=f"{name} is an image .* convert such"):
            read(tmp_path)
    assert len(from_folder(write(tmp_path, [f"cat/{name.split('.')[0]}.png"]))) == 5


def test_an_image_in_two_class_folders_has_both_labels(tmp_path):
    shutil.copy(write(tmp_path, CLEAN) / "cat/2.png", tmp_path / "dog/3.png")
    assert from_folder(tmp_path, multi_label=True).targets(slice(None)).tolist() == [
        [1, 0],
        [1, 1],
        [0, 1],
        [0, 1],
    ]


@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        ("{}/train", "{}/test"),
        ("{}/2024/seg_train/x", "{}/2024/seg_val/x"),
        ("{}", "{}/val"),
        ("{}", "test/{}"),
        ("zip/data/train/{}", "zip/data/test/{}"),
    ],
)
def test_splits_are_obeyed_at_any_depth(tmp_path, kept, held_out):
    sides = [{f"{x.format(name)}/{i}.png": name for name in "ab" for i in "12"} for x in (kept, held_out)]
    write(tmp_path, sides[0] | sides[1])
    assert [listed(x, tmp_path) for x in open_source(tmp_path)] == sides
    assert listed(open_test_set(tmp_path), tmp_path) == sides[1]
    assert listed(open_test_set(tmp_path, "test" if "test" in held_out else "val"), tmp_path) == sides[1]
    assert listed(open_source(tmp_path, 0.5)[0], tmp_path).keys() <= sides[0].keys()
    pool = JobData(str(tmp_path), None, 0, {}).without_labels(0, {})[0]
    assert {slashed(os.path.relpath(pool.source(i), tmp_path)) for i in range(len(pool))} == sides[0].keys()


def test_folders_on_both_sides_of_the_splits_could_be_the_classes(tmp_path):
    write(tmp_path, [f"{site}/{split}/{x}" for site in "ab" for split in ("train", "test") for x in CLEAN])
    with pytest.raises(ValueError, match="could be 'a', 'b' or 'cat', 'dog'"):
        open_source(tmp_path)
    assert [len(x) for x in open_source(tmp_path, class_names=["a", "b"])] == [8, 8]


def test_class_folders_may_be_spelt_differently_in_two_splits(tmp_path):
    train, val = open_source(
        write(tmp_path, ["train/cat/1.png", "train/dog/1.png", "val/Cat/1.png", "val/DOG/1.png"])
    )
    assert (train.class_names, val.labels.tolist()) == (("cat", "dog"), [0, 1])


def test_a_mask_can_be_a_class(tmp_path):
    assert len(from_folder(write(tmp_path, ["mask/1.png", "no_mask/1.png"])).class_names) == 2
    assert len(from_folder(write(tmp_path, ["ann/with_mask/1.png", "ann/no_mask/1.png"]))) == 4


def carry(folder, name, labels):
    """Images, and the label file that Hugging Face or Roboflow would write for them."""
    write(folder, labels)
    lines = {
        "metadata.csv": ["file_name,label", *(f"{k},{v}" for k, v in labels.items())],
        "metadata.jsonl": [json.dumps({"file_name": k, "label": v}) for k, v in labels.items()],
        "_classes.csv": ["filename, a, b", *(f"{k}, {v == 'a':d}, {v == 'b':d}" for k, v in labels.items())],
    }
    (folder / name).write_text("\n".join(lines[name]))
    return folder


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "_classes.csv"])
def test_folders_that_carry_their_labels(tmp_path, name):
    train, test = {"1.png": "b", "x/2.png": "a"}, {"1.png": "a", "2.png": "b"}
    carry(tmp_path / "train", name, train)
    assert listed(from_folder(tmp_path), tmp_path / "train") == train
    carry(tmp_path / "test", name, test)
    for pair in (open_source(tmp_path), from_folder(tmp_path / "train", validation=tmp_path / "test")):
        assert [listed(pair[0], tmp_path / "train"), listed(pair[1], tmp_path / "test")] == [train, test]
    assert listed(open_test_set(tmp_path), tmp_path / "test") == test


def test_one_label_file_for_all_splits(tmp_path):
    labels = {"train/1.png": "a", "train/2.png": "b", "test/1.png": "b", "test/2.png": "a"}
    train, test = open_source(carry(tmp_path, "metadata.csv", labels))
    assert listed(train, tmp_path) | listed(test, tmp_path) == labels and "test" in test.source(0)[-11:]


def test_a_label_file_decides_unless_it_only_repeats_the_class_folders(tmp_path):
    clean = from_folder(write(tmp_path, CLEAN)).fingerprint()
    assert (
        from_folder(carry(tmp_path, "metadata.csv", dict(zip(CLEAN, "1100", strict=True)))).fingerprint()
        == clean
    )
    labels = dict(zip(CLEAN, "abab", strict=True))
    assert listed(from_folder(carry(tmp_path, "metadata.csv", labels)), tmp_path) == labels
    (tmp_path / "metadata.csv").write_text("file_name,site\ncat/1.png,x\ndog/1.png,x")
    with pytest.raises(ValueError, match=r"Cannot tell which columns.*label_columns=.folders."):
        from_folder(tmp_path)
    assert from_folder(tmp_path, label_columns="folders").fingerprint() == clean
    assert from_folder(tmp_path, label_columns="site").class_names == ("x",)
    (tmp_path / "metadata.csv").write_text("file_name,text\ncat/1.png,a cat asleep")
    assert from_folder(tmp_path).fingerprint() == clean
    (tmp_path / "metadata.csv").write_text("\n".join(["file_name,patient", *(f"{x},{x[4]}" for x in CLEAN)]))
    data = from_folder(tmp_path)
    assert listed(data, tmp_path) == by_folder(CLEAN) and data.groups.tolist() == [0, 1, 0, 1]


def test_what_does_not_fit_a_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"label_columns=.dx. is for a label file"):
        open_source(write(tmp_path / "classes", CLEAN), label_columns="dx")
    for name in ("metadata.csv", "metadata.jsonl"):
        carry(tmp_path / "two", name, {"1.png": "a"})
    with pytest.raises(ValueError, match="pass the one to read"):
        open_source(tmp_path / "two")
    (write(tmp_path / "kaggle", ["train_images/1.png", "test_images/1.png"]) / "train.csv").touch()
    with pytest.raises(ValueError, match=r"If the labels are in a file, pass that: .*train\.csv"):
        open_source(tmp_path / "kaggle")


@not_on_windows("file names with control characters")
def test_control_characters_in_folder_names_stay_text(tmp_path):
    with pytest.raises(ValueError) as caught:
        from_folder(write(tmp_path / "\x1b[2J", ["a\n/1.png"]), class_names=["b"])
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    "pair", ["trainval test", "train_val test", "TrainVal Test", "trn tst", "Train Validate"]
)
def test_rarer_names_of_splits(tmp_path, pair):
    write(tmp_path, [f"{split}/{name}" for split in pair.split() for name in CLEAN])
    for data, split in zip(open_source(tmp_path), pair.split(), strict=True):
        assert listed(data, tmp_path / split) == by_folder(CLEAN)


def test_a_validation_folder_unpacked_into_its_own_name(tmp_path):
    write(tmp_path, [f"{split}/{split}/{name}" for split in ("seg_train", "seg_test") for name in CLEAN])
    _, val = from_folder(tmp_path / "seg_train", validation=tmp_path / "seg_test")
    assert listed(val, tmp_path / "seg_test/seg_test") == by_folder(CLEAN)


@pytest.mark.parametrize("names", [[*(f"train/{x}" for x in CLEAN), "predict/1.png"], [*CLEAN, "test/1.png"]])
def test_a_folder_that_could_be_a_split_or_a_class_is_refused(tmp_path, names):
    with pytest.raises(ValueError, match=r"could be a split or a class.*class_names="):
        from_folder(write(tmp_path, names))
    assert listed(
        from_folder(tmp_path, class_names=sorted({x.split("/")[0] for x in names})), tmp_path
    ) == by_folder(names)


def test_validation_may_start_with_a_tilde(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    write(tmp_path / "folders", CLEAN)
    carry(tmp_path / "carried", "metadata.csv", {"1.png": "cat", "2.png": "dog"})
    assert [len(x) for x in open_source("~/folders", "~/carried/metadata.csv")] == [4, 2]
    assert [len(x) for x in from_folder("~/carried", validation="~/folders")] == [2, 4]
