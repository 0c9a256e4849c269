import dataclasses
import json

import numpy as np
import pytest

import keras_vit as kv
from keras_vit.data.class_checks import check_classes
from keras_vit.labels import imagenet_names, imagenet_wnids
from keras_vit.models.build import assemble
from keras_vit.models.graph.classes import match_classes, same_classes
from keras_vit.models.weights import snapshot
from tests.tiny import TINY_VIT, pixels, randomized, run

pytestmark = pytest.mark.one_backend

# As in the config.json of google/vit-base-patch16-224; the test below holds that.
RELEASED = tuple("crane" if name.startswith("crane,") else name for name in imagenet_names())


@pytest.mark.real_weights
def test_the_released_names_are_the_checkpoints():
    hub = pytest.importorskip("huggingface_hub")
    with open(hub.hf_hub_download("google/vit-base-patch16-224", "config.json")) as file:
        names = json.load(file)["id2label"]
    assert tuple(names[str(index)] for index in range(1000)) == RELEASED


def test_two_cranes_match_wordnet_ids_as_model_and_as_teacher():
    config, images = dataclasses.replace(TINY_VIT, depth=1, classes=1000), pixels((16, 16), 2)
    model = assemble(dataclasses.replace(snapshot(randomized(config)), class_names=RELEASED))
    data = kv.data.from_arrays(images, [134, 517], class_names=imagenet_wnids())
    student = kv.with_head(model, data.class_names)
    kv.training.fine_tune(model, data, epochs=0, verbose=0)
    kv.training.fine_tune(student, data, teacher=model, epochs=0, verbose=0)
    np.testing.assert_array_equal(run(student, images).argmax(1), [134, 517])
    np.testing.assert_array_equal(match_classes(["n03126707", "n02012849"], RELEASED, 1000), [517, 134])
    with pytest.raises(ValueError, match="2 classes called 'crane'"):
        match_classes(["crane"], RELEASED, 1000)
    assert not same_classes(imagenet_wnids()[::-1], RELEASED)


@pytest.mark.filterwarnings("ignore:The classes are matched by position")
@pytest.mark.parametrize("ours", ["abc", "012", "210", "123"])
def test_training_takes_the_data_that_a_report_matches_in_order(ours):
    model = randomized(dataclasses.replace(TINY_VIT, depth=1, classes=3), class_names=list(ours))
    for theirs in ("abc", "cba", "012", "210", "xyz"):
        data = kv.data.from_arrays(pixels((16, 16), 3), [0, 1, 2], class_names=list(theirs))
        if ours == theirs or ("012" in (ours, theirs) and set(ours).isdisjoint(theirs)):
            check_classes(model, data)
            assert match_classes(theirs, ours, 3).tolist() == [0, 1, 2]
        else:
            with pytest.raises(ValueError, match="Class 0"):
                check_classes(model, data)


@pytest.mark.parametrize("numbers", [range(1000), range(0, 1000, 4), range(1, 1001), range(10)])
@pytest.mark.parametrize("named", [False, True])
def test_a_21k_head_is_refused_on_another_tasks_numbers(numbers, named):
    names = [f"class {index}" for index in range(21843)] if named else None
    with pytest.raises(ValueError, match="only numbered"):
        match_classes(list(map(str, numbers)), names, 21843)
    assert match_classes(["5", "21842"], names, 21843).tolist() == [5, 21842]
