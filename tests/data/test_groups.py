import re

import numpy as np
import pytest
from PIL import Image

from keras_vit.data import from_arrays, from_csv, from_folder, open_source, unlabelled
from keras_vit.data.groups import components
from keras_vit.data.leaks import Seen

pytestmark = pytest.mark.one_backend


def dataset(labels, groups=None, **options):
    images = np.broadcast_to(np.uint8(7), (len(labels), 2, 2, 3))
    return from_arrays(images, labels, groups=groups, **options)


def names(data):
    return [data.group_names[group] for group in data.groups]


def random_task(seed):
    random = np.random.default_rng(seed)
    groups = random.permutation(np.repeat(np.arange(120), random.integers(1, 9, 120)))
    if seed % 3 == 2:
        return dataset(random.random((len(groups), 4)) < [0.5, 0.3, 0.2, 0.1], groups)
    # A group is of one class, or of any.
    labels = random.choice(4, len(groups), p=[0.4, 0.3, 0.2, 0.1])
    return dataset(labels[groups] if seed % 3 else labels, groups)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Ten parts with three photos each, in a folder whose own name has digits."""
    root, rows = tmp_path_factory.mktemp("part99_"), ["image,label,part"]
    for part, shot in np.ndindex(10, 3):
        path = root / (name := f"{'ab'[part % 2]}/part{part}_{shot}.png")
        path.parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), 3 * part + shot).save(path)
        rows.append(f"{name},{'ab'[part % 2]},{part}")
    (root / "all.csv").write_text("\n".join(rows))
    return root, rows


@pytest.mark.parametrize("seed", range(9))
def test_a_split_keeps_groups_whole_and_classes_in_proportion(seed):
    data = random_task(seed)
    train, val = data.split(0.25, seed)
    assert not set(train.groups) & set(val.groups) and len(train) + len(val) == len(data)
    np.testing.assert_allclose(val.class_counts() / data.class_counts(), 0.25, atol=0.05)
    assert names(data.split(0.25, seed)[1]) == names(val) != names(data.split(0.25, seed + 1)[1])


@pytest.mark.parametrize("seed", range(9))
def test_folds_keep_groups_whole_and_classes_in_proportion(seed):
    data = random_task(seed)
    folds = data.folds(4, seed)
    assert len(set(zip(data.groups, folds, strict=True))) == 120
    shares = [data.subset(folds == fold).class_counts() / data.class_counts() for fold in range(4)]
    np.testing.assert_allclose(shares, 0.25, atol=0.08)


def test_folds_are_as_even_as_scikit_learns():
    selection = pytest.importorskip("sklearn.model_selection")
    ours, theirs = [], []
    for data in map(random_task, (0, 1, 3, 4)):
        splits = selection.StratifiedGroupKFold(5).split(data.labels, data.labels, data.groups)
        theirs += [data.subset(rows).class_counts() / data.class_counts() for _, rows in splits]
        ours += [data.subset(data.folds(5) == k).class_counts() / data.class_counts() for k in range(5)]
    assert np.std(ours) < np.std(theirs) + 0.005


def test_folds_of_few_images():
    assert np.bincount(dataset([0] * 10 + [1] * 5).folds(5)).tolist() == [3] * 5
    assert sorted(set(dataset([0, 1] * 3, list("aabbcc")).folds(5))) == [0, 1, 2]
    with pytest.raises(ValueError, match="single group"):
        dataset([0, 1], ["a", "a"]).folds()


def test_a_class_with_two_groups_is_on_both_sides_and_one_with_one_is_trained_on():
    data = dataset([0] * 6 + [1] * 4 + [2] * 2, list("aaaabbcccdee"))
    with pytest.warns(UserWarning, match="Too few groups.*'2'"):
        assert names(data.split(0.1)[1]) == list("bbd")
    with pytest.raises(ValueError, match="too few groups"):
        dataset([0, 0, 1, 1], list("aabb"), validation=0.5)


def test_groups_survive_every_derived_set_and_leave_the_fingerprint():
    data = dataset([0, 1] * 4, list("aabbccdd"))
    assert names(data.subset([7, 0]).with_classes(["1", "0"]).readable()) == ["d", "a"]
    assert len(set(unlabelled(data).split(0.25)[1].groups)) == 1
    assert data.with_groups(None).groups is None and "8 images (4 groups) in" in data.summary()
    assert data.fingerprint() == dataset([0, 1] * 4).fingerprint()
    assert names(data.with_groups([0, 1, 1, 2, 3, 4, 5, 0], keep=True)) == list("aaaaccaa")


def test_a_group_may_be_typed_in_several_ways():
    typed = ["Süd 2", "su\u0308d  2 ", "Süd 3", "4", 4.0]
    assert names(dataset([0] * 5, typed)) == ["Süd 2", "Süd 2", "Süd 3", "4", "4"]


def test_missing_and_wrong_groups():
    assert dataset([0] * 3, ["17", "\uff11\uff17", "18"]).groups.tolist() == [0, 0, 1]
    assert dataset([0] * 4, [7.0, np.nan, 7, None]).groups.tolist() == [0, 1, 0, 2]
    with pytest.raises(ValueError, match=r"not match 2 of 4 paths, such as 'image 2'.* end it with \|\$"):
        dataset([0] * 4, "(image) [01]")
    assert dataset([0] * 4, "(image) [01]|$").groups.tolist() == [0, 0, 1, 2]
    for groups, message in ([1, 2], "each of the 4"), ("*x", "not a valid regular"), ("$", "gives no image"):
        with pytest.raises(ValueError, match=message):
            dataset([0] * 4, groups)


def test_every_reader_gives_the_same_groups(parts):
    root, _ = parts
    for train, val in (
        from_folder(root, validation=0.2, group_pattern=r"part(\d+)_"),
        from_csv(root / "all.csv", validation=0.2, group_column="Part"),
        from_csv(root / "all.csv", validation=0.2, group_pattern=re.compile(r"\d+")),
        unlabelled(root).with_groups(r"\d+").split(0.2),
        open_source(root / "all.csv", 0.2, group_column="2"),
        open_source(root, 0.2, group_pattern=r"\d+"),
    ):
        assert len(val) == 6 and not set(names(train)) & set(names(val))
        assert all(f"part{name}_" in val.source(i) for i, name in enumerate(names(val)))


def test_the_group_column_is_neither_labels_nor_images(parts):
    root, rows = parts
    (root / "plain.csv").write_text("\n".join(["image,defect,class", *rows[1:]]))
    assert from_csv(root / "plain.csv", group_column="class").class_names == ("a", "b")
    originals = [f"{row},{rows[1 + i // 3 * 3].split(',')[0]}" for i, row in enumerate(rows[1:])]
    (root / "crops.csv").write_text("\n".join(["image,label,part,file", *originals]))
    assert len(set(from_csv(root / "crops.csv", group_column="file").groups)) == 10


def test_group_options_that_cannot_hold(parts):
    root, rows = parts
    (root / "twice.csv").write_text("\n".join([*rows, rows[1] + "5"]))
    for source, options, message in (
        (root / "twice.csv", {"group_column": "part"}, "Lines 2 and 32 .* different groups"),
        (root / "all.csv", {"group_column": "tile"}, "group_column=.tile. fits 0 columns"),
        (root / "all.csv", {"group_column": "part", "group_pattern": "x"}, "only one"),
        (root, {"group_column": "part"}, "is for a label file"),
        ("cifar10", {"group_pattern": "x"}, "has no paths"),
    ):
        with pytest.raises(ValueError, match=message):
            open_source(source, **options)


def test_a_validation_file_that_shares_groups_is_covered(parts):
    root, rows = parts
    (root / "first.csv").write_text("\n".join(rows[:23]))
    (root / "second.csv").write_text("\n".join(rows[:1] + rows[23:]))
    train, val = from_csv(root / "first.csv", validation=root / "second.csv", group_column="part")
    assert len(set(train.groups) & set(val.groups)) == 1
    by_name = Seen(groups=Seen.of(train).groups)
    assert names(val.subset(by_name.covers(val))) == ["7", "7"]


def test_components_equal_scipys():
    graph = pytest.importorskip("scipy.sparse.csgraph")
    left, right = np.random.default_rng(0).integers(0, 300, (2, 200))
    links = np.zeros((300, 300))
    links[left, right] = 1
    ours = np.unique(components(300, left, right), return_inverse=True)[1]
    np.testing.assert_array_equal(ours, graph.connected_components(links, directed=False)[1])
