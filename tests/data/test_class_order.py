import dataclasses

import pytest
from PIL import Image

import keras_vit as kv
from tests.tiny import randomized
from tests.training.toys import SHALLOW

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
