import keras
import pytest

import keras_vit as kv
from keras_vit.models.graph.fingerprint import code_hash, fingerprint, own_classes
from tests.tiny import TINY_VIT, randomized

LAYER = """
import keras
SCALE, SHIFTS, CALLS = 255.0, [0.0], []

def helper(x, power=1):
    return x**power

class Mine(keras.layers.Layer):
    gain, calls = 1.0, 0

    def call(self, x):
        "What it does."
        Mine.calls += 1
        CALLS.append(1)
        return helper(x / SCALE) * self.gain + SHIFTS[0]

class Outer(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.inner = [Mine()]

    def call(self, x):
        return self.inner[0](x)
"""


def built(source=LAYER):
    exec(source, names := {"__name__": "script"})
    return keras.Sequential([keras.Input((2,)), names["Outer"]()])


@pytest.mark.parametrize(
    "edit", [("x / SCALE", "x * SCALE"), ("255.0", "127.5"), ("power=1", "power=2"), ("= 1.0", "= 2.0")]
)
def test_an_edit_to_a_users_layer_changes_its_hashes(edit):
    old, new = built(), built(LAYER.replace(*edit))
    assert code_hash(old) != code_hash(new) and fingerprint(old) != fingerprint(new)


def test_comments_and_counters_are_no_edit():
    old, new = built(), built("\n# A note.\n" + LAYER.replace("What it does.", "Other words."))
    assert fingerprint(old) == fingerprint(new) != fingerprint(built(LAYER.replace("[0.0]", "[0.5]")))
    new(keras.ops.ones((1, 2)))
    assert code_hash(old) == code_hash(new) and own_classes(new) == ["Mine", "Outer"]


@pytest.mark.one_backend
def test_class_names_do_not_count_and_the_rescaling_does():
    model = randomized(TINY_VIT)
    assert code_hash(model) is None
    assert fingerprint(model) == fingerprint(randomized(TINY_VIT, class_names=list("abcde")))
    assert fingerprint(model) != fingerprint(randomized(TINY_VIT, seed=1))
    assert fingerprint(model) != fingerprint(
        randomized(TINY_VIT, preprocessing=kv.Preprocessing(std=[1] * 3))
    )
