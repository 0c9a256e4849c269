import dataclasses

import pytest
from PIL import Image

import keras_vit as kv
from tests.tiny import randomized
from tests.training.toys import SHALLOW, colours

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize(
    ("names", "ambiguous"),
    [([*map(str, range(12))], True), (["a2", "a10"], True), (["Dog", "cat"], True), (["cat", "dog"], False)],
)
def test_a_model_without_names_needs_an_order_that_no_library_disputes(names, ambiguous, tmp_path):
    for shade, name in enumerate(names):
        (tmp_path / name).mkdir()
        Image.new("L", (16, 16), 10 * shade).save(tmp_path / name / "0.png")
    model = randomized(dataclasses.replace(SHALLOW["vit"], classes=len(names)))
    declared = kv.evaluation.report(model, kv.data.from_folder(tmp_path, class_names=names))
    assert declared.class_names == tuple(names)
    if ambiguous:
        with pytest.raises(ValueError, match=r"sort these folders differently.*class_names"):
            kv.evaluation.report(model, kv.data.from_folder(tmp_path))
    else:
        assert kv.evaluation.report(model, kv.data.from_folder(tmp_path)).accuracy == declared.accuracy


def test_a_teacher_without_names_takes_data_that_has_pseudo_labels():
    teacher, train = randomized(dataclasses.replace(SHALLOW["vit"], classes=3)), colours(3)
    once = kv.training.with_pseudo_labels(train, train, teacher, verbose=False)
    assert len(kv.training.with_pseudo_labels(once, train, teacher, verbose=False)) == 9
