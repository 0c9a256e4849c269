import numpy as np
import pytest

from keras_vit.data import from_tfds, from_vtab
from keras_vit.data.readers import vtab
from tests import mock_tfds
from tests.systems import needs_array_record

pytestmark = pytest.mark.one_backend


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_VIT_CACHE", str(tmp_path / "cache"))


def at_depths(*depths):
    """Objects whose other two coordinates would give another label."""
    return np.array([(1, 100, z) for z in depths], "float64").ravel()


def test_derived_labels():
    assert [vtab.object_count(np.zeros(n)) for n in (3, 4, 10)] == [0, 1, 7]
    cases = {
        (7.9, 12): 0,
        (8,): 0,
        (12, 8.01): 1,
        (8.5,): 1,
        (8.75,): 2,
        (9.25, 11): 3,
        (10,): 4,
        (10.1, 14): 5,
    }
    assert {z: vtab.closest_object(at_depths(*z)) for z in cases} == cases
    assert [vtab.position_bin(np.array([x])) for x in (0, 1, 2, 17, 31)] == [0, 0, 1, 8, 15]
    assert [vtab.orientation_bin(np.array([x])) for x in (0, 2, 3, 4, 5, 37, 38, 39)] == [
        0,
        0,
        1,
        1,
        2,
        14,
        15,
        15,
    ]


@pytest.mark.parametrize(
    ("types", "depths", "label"),
    [
        ([0], [8], 0),
        ([1, 2], [30, 8.1], 1),
        ([3, 2], [2, 20], 1),
        ([0, 5], [20.5, 1], 2),
        ([3, 7], [2, 9], 3),
        ([], [], 3),
    ],
)
def test_kitti_counts_only_vehicles(types, depths, label):
    assert vtab.closest_vehicle(np.array(types), at_depths(*depths)) == label


def test_splits_round_down_and_dsprites_is_brightened(tfds, tmp_path, monkeypatch):
    def fields(_, index):
        image = np.zeros((64, 64, 1), "uint8")
        image[index] = 1
        return {"image": image, "label_x_position": index % 32, "label_orientation": 39 - index}

    # 80% of 37 is 29.6 and 90% is 33.3.
    mock_tfds.prepare(tfds, "dsprites", tmp_path, {"train": 37}, fields)
    monkeypatch.setattr(vtab, "TRAIN_IMAGES", 8)
    monkeypatch.setattr(vtab, "VALIDATION_IMAGES", 2)

    def rows(dataset):
        return [int(dataset.image(index)[:, 0, 0].argmax()) for index in range(len(dataset))]

    train, test = from_vtab("dsprites_location", data_dir=tmp_path)
    assert (rows(train), rows(test)) == ([*range(8), 29, 30], [33, 34, 35, 36])
    assert train.labels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 14, 15]
    assert (train.image(0).shape, np.unique(train.image(0)).tolist()) == ((64, 64, 3), [0, 255])
    train, val = from_vtab("dsprites_orientation", tuning=True, data_dir=tmp_path)
    assert (rows(train), rows(val), val.labels.tolist()) == ([*range(8)], [29, 30], [4, 3])


@needs_array_record
def test_labels_from_records_equal_the_rule_on_tfds_own_reading(tfds, tmp_path):
    clevr = mock_tfds.prepare(tfds, "clevr", tmp_path, {"train": 10, "validation": 12})
    scenes = [row["objects"] for row in clevr.as_data_source("validation")]
    counts, depths = (
        from_vtab(task, data_dir=tmp_path)[1].labels for task in ("clevr_count", "clevr_distance")
    )
    assert counts.tolist() == [len(scene["size"]) - 3 for scene in scenes]
    nearest = [np.array(scene["pixel_coords"])[:, 2].min() for scene in scenes]
    assert depths.tolist() == np.searchsorted([8, 8.5, 9, 9.5, 10], nearest).tolist()

    kitti = mock_tfds.prepare(tfds, "kitti", tmp_path, {"train": 2, "validation": 2, "test": 30})
    assert kitti.info.features["objects"]["type"].names[:3] == ["Car", "Van", "Truck"]
    scenes = [row["objects"] for row in kitti.as_data_source("test")]
    nearest = [min([1000, *np.array(scene["location"])[np.array(scene["type"]) < 3, 2]]) for scene in scenes]
    labels = from_vtab("kitti_distance", data_dir=tmp_path)[1].labels.tolist()
    assert labels == np.searchsorted([8, 20, 999], nearest).tolist() and set(labels) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("name", "step"), [("resisc45", "rar file"), ("imagenet2012", "ILSVRC2012_img_val.tar")]
)
def test_a_manual_download_says_how(tfds, tmp_path, name, step):
    with pytest.raises(FileNotFoundError, match="needs a manual download") as raised:
        from_tfds(name, data_dir=tmp_path)
    assert str(tmp_path / "downloads" / "manual") in str(raised.value) and step in str(raised.value)


def test_tfds_builds_the_versions_that_were_compared_with_vtabs(tfds):
    """In TFDS, only a new major version may change a data set's splits or images."""
    majors = {name: tfds.builder_cls(name).VERSION.major for name in ("kitti", "dmlab", "oxford_iiit_pet")}
    assert majors == {"kitti": 3, "dmlab": 2, "oxford_iiit_pet": 4}
