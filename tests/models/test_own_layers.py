"""A user's layer runs wherever the model goes, or is refused by name."""

import dataclasses
import functools
import json

import keras
import numpy as np
import pytest
from keras import ops

import keras_vit as kv
from keras_vit.models import blocks_of
from keras_vit.models.graph.lookup import named_weights
from keras_vit.models.graph.stock import own_layers
from keras_vit.models.surgery import with_taps
from keras_vit.models.weights import snapshot
from tests.tiny import TINY_BIT, TINY_VIT, pixels, randomize, randomized, run

CONFIG = dataclasses.replace(TINY_VIT, width=16, mlp_width=16, heads=2, classes=2)
X = pixels((16, 16), count=8)
register = keras.saving.register_keras_serializable("test_own_layers")
on_torch = pytest.mark.backends("torch")  # It compiles nothing.


@register
class Gained(kv.layers.TransformerBlock):
    def __init__(self, *args, power=1, **kwargs):
        super().__init__(*args, **kwargs)
        self.power = power

    def build(self, input_shape):
        super().build(input_shape)
        self.gain = self.add_weight(name="gain", shape=(self.width,), initializer="ones")

    def call(self, x, training=False):
        return super().call(x, training=training) * self.gain**self.power


@register
class Tempered(kv.layers.Attention):
    def build(self, tokens_shape):
        super().build(tokens_shape)
        self.gain = self.add_weight(name="gain", shape=(self.heads, 1, 1), initializer="ones")

    def probabilities(self, tokens):
        q, k, _ = self.project_heads(tokens)
        logits = ops.einsum("bqhd,bkhd->bhqk", q, k) * (self.width / self.heads) ** -0.5
        return ops.softmax(logits * self.gain)


@register
class Mixing(keras.layers.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.width, self.dense = width, keras.layers.Dense(width, dtype=self.dtype_policy)

    def build(self, shape):
        self.dense.build(shape)
        self.gain = self.add_weight(name="gain", shape=(self.width,), initializer="ones")

    def call(self, tokens):
        return self.dense(tokens + ops.mean(tokens, axis=1, keepdims=True)) * self.gain


def cloned(config):
    def swap(layer):
        return (Gained if layer.name.startswith("block") else type(layer)).from_config(layer.get_config())

    return randomize(keras.models.clone_model(randomized(config), clone_function=swap))


WAYS = {
    "block": functools.partial(randomized, block=functools.partial(Gained, power=2)),
    "attention": functools.partial(randomized, attention=Tempered),
    "layer": functools.partial(randomized, attention=Mixing),
    "clone": cloned,
}
CLASSES = {"block": "Gained", "attention": "Tempered", "layer": "Mixing", "clone": "Gained"}


def gains(model):
    found = [v.numpy().copy() for name, v in named_weights(model).items() if name.endswith("/gain")]
    assert found
    return found


def data():
    return kv.data.from_arrays(X.astype("uint8"), ["a", "b"] * 4)


@pytest.mark.parametrize("slot", [{"block": Gained}, {"attention": Tempered}])
def test_pretrained_weights_go_where_they_match(slot, tmp_path):
    (stock := randomized(CONFIG)).save(tmp_path / "stock.keras")
    own = kv.load_pretrained(tmp_path / "stock.keras", **slot)
    np.testing.assert_allclose(run(own, X), run(stock, X), atol=1e-5)
    # The last block too, which would otherwise take the shortcut for one token.
    named_weights(own)["block_1/gain" if "block" in slot else "block_1/attention/gain"].assign(
        -3 * np.ones_like(gains(own)[1])
    )
    assert abs(run(own, X) - run(stock, X)).max() > 1e-3


@on_torch
def test_weights_that_match_nothing_are_named():
    with pytest.warns(UserWarning, match="16 pretrained weights, such as block_0/attention/.* Mixing"):
        kv.load_pretrained(snapshot(randomized(CONFIG)), attention=Mixing)


@on_torch
@pytest.mark.parametrize("way", WAYS)
def test_it_survives_surgery_and_saving(way, tmp_path):
    model = WAYS[way](CONFIG)
    model.save(tmp_path / "own.keras")
    same = [
        keras.saving.load_model(tmp_path / "own.keras"),
        kv.load_pretrained(tmp_path / "own.keras", drop_path_rate=0.1),
        kv.with_config(model, dropout_rate=0.1),
        kv.with_resolution(model, None),
        *([] if way == "layer" else [kv.merge_lora(kv.with_lora(model, 2))]),
    ]
    for each in same:
        np.testing.assert_allclose(run(each, X), run(model, X), atol=1e-5)
    changed = kv.with_head(model, 3), kv.with_features(model, [1]), with_taps(model, ["block_1/avg"])
    for each in (*same, *changed):
        assert own_layers(each) == {"block_0": CLASSES[way], "block_1": CLASSES[way]}
        np.testing.assert_array_equal(gains(each), gains(model))


RECIPES = {
    "deit": dict(recipe="deit", dropout_rate=0.1, drop_path_rate=0.2),
    "mae": dict(recipe="mae", decoder_width=32, decoder_depth=1),
    "masked_patches": dict(recipe="masked_patches"),
    "distillation": dict(recipe="quick_zero_head"),
    "remat": dict(recipe="quick_zero_head", remat=True, precision="mixed_bfloat16"),
}


def _case(way, name):
    everywhere = (way, name) in {("attention", "deit"), ("block", "remat")}
    return pytest.param(way, name, marks=() if everywhere else on_torch)


@pytest.mark.filterwarnings("ignore:The recipe", "ignore:.*bfloat16")
@pytest.mark.parametrize(("way", "name"), [_case(way, name) for way in WAYS for name in RECIPES])
def test_every_recipe_trains_it(way, name, tmp_path):
    model = WAYS[way](CONFIG)
    before, teacher = gains(model), randomized(CONFIG, seed=1) if name == "distillation" else None
    # Without weight decay, only a gradient can move a gain.
    short = dict(steps=2, batch_size=8, warmup_steps=0, weight_decay=0, learning_rate=0.01, verbose=0)
    kv.training.train(model, data(), None, teacher=teacher, run_dir=tmp_path, **RECIPES[name], **short)
    assert all((old != new).any() for old, new in zip(before, gains(model), strict=True))
    np.testing.assert_allclose(run(kv.load_pretrained(tmp_path), X), run(model, X), atol=1e-6)
    settings = json.loads((tmp_path / "settings.json").read_text("utf-8"))["settings"]
    assert CLASSES[way] in settings["model"]["own_layers"]


@on_torch
@pytest.mark.parametrize("way", ["block", "attention"])
def test_lora_trains_its_adapters_through_it(way):
    model = WAYS[way](CONFIG)
    before = dict(snapshot(model).arrays)
    kv.training.fine_tune(model, data(), lora_rank=2, steps=2, warmup_steps=0, batch_size=8, verbose=0)
    after = snapshot(model).arrays
    moved = {name.split("/")[-2] for name in before if (before[name] != after[name]).any()}
    assert moved == {"query", "value", "dense"}


@on_torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["block", "layer"])
def test_the_probe_auto_and_noisy_student_keep_it(way):
    images = pixels((16, 16), count=24).astype("uint8")
    train, model = kv.data.from_arrays(images, ["a", "b"] * 12), WAYS[way](CONFIG)
    probed = kv.with_head(model, ["a", "b"])
    kv.training.fine_tune(probed, train, epochs=0, verbose=0)
    np.testing.assert_allclose(kv.embed(probed, images), kv.embed(model, images), atol=1e-5)
    chosen = kv.training.fine_tune(model, train, recipe="auto", verbose=0).model
    np.testing.assert_array_equal(gains(chosen)[0], gains(model)[0])
    options = dict(rounds=1, threshold=0, steps=2, warmup_steps=0, batch_size=8, weight_decay=0, verbose=0)
    student = kv.training.noisy_student(kv.with_head(model, ["a", "b"]), train, X, teacher=probed, **options)
    assert (gains(student.model)[0] != gains(model)[0]).any()


@register
class Renormed(kv.layers.TransformerBlock):
    def __init__(self, width, heads, mlp_width, hidden=4, **others):
        super().__init__(width, heads, mlp_width, **others)
        self.mlp = keras.Sequential([keras.layers.Dense(hidden, "relu"), keras.layers.Dense(width)])
        self.last_norm = keras.layers.LayerNormalization()

    def call(self, x, training=False):
        return self.last_norm(super().call(x, training))


@on_torch
def test_a_constructor_may_have_any_signature_and_sublayers(tmp_path):
    model = randomized(CONFIG, block=functools.partial(Renormed, hidden=6), attention=Tempered)
    assert model.get_layer("block_1").mlp.layers[0].units == 6
    model.save(tmp_path / "own.keras")
    for each in (kv.load_pretrained(tmp_path / "own.keras"), kv.with_config(model, drop_path_rate=0.1)):
        np.testing.assert_allclose(run(each, X), run(model, X), atol=1e-5)
    with pytest.warns(UserWarning, match="Sequential.call does not take the argument keep"):
        kv.with_config(model, dropout_rate=0.1)(X, training=True)


@on_torch
def test_a_recipes_stochastic_depth_reaches_it():
    model = kv.with_config(WAYS["clone"](CONFIG), drop_path_rate=0.5)
    assert [(type(b), b.drop_path_rate) for b in blocks_of(model)] == [(Gained, 0), (Gained, 0.5)]
    assert abs(ops.convert_to_numpy(model(X, training=True)) - run(model, X)).max() > 1e-3


@on_torch
def test_a_method_assigned_to_one_block_runs_and_is_never_dropped():
    model, before = randomized(CONFIG), run(randomized(CONFIG), X)
    model.get_layer("block_0").mlp.call = lambda x, training=False: 0 * x
    assert abs(run(model, X) - before).max() > 1e-3
    with pytest.raises(ValueError, match=r"Mlp\.call.*define it in a subclass"):
        kv.with_config(model, dropout_rate=0.1)


@on_torch
@pytest.mark.parametrize("way", WAYS)
def test_what_cannot_honour_it_refuses_by_name(way, tmp_path):
    model = WAYS[way](CONFIG)
    for refused in (
        lambda: kv.with_token_merging(model, 2),
        lambda: kv.inspection.attention_rollout(model, X),
        lambda: kv.inspection.class_map(model, X),
        lambda: kv.checkpoints.save(model, tmp_path / "timm", format="timm"),
        *[lambda: kv.with_lora(model)] * (way == "layer"),
    ):
        with pytest.raises(ValueError, match=f"our (own )?{CLASSES[way]}"):
            refused()


@on_torch
def test_bad_slots_are_named():
    with pytest.raises(ValueError, match="needs a ViT or a hybrid"):
        kv.BiT(TINY_BIT, block=Gained)
    with pytest.raises(TypeError, match="pass the class, not a layer"):
        kv.VisionTransformer(CONFIG, attention=Tempered(16, 2))
    with pytest.raises(TypeError, match="subclass of TransformerBlock"):
        kv.VisionTransformer(CONFIG, block=Tempered)
    with pytest.raises(Exception, match="rotation"):  # Keras wraps an error in a traced call.
        kv.VisionTransformer(dataclasses.replace(CONFIG, positions="rope"), block=Gained)
