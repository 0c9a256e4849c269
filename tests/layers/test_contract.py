"""What every layer promises, and what `weight_shapes` and `cost` declare for every config option."""

import dataclasses
import json
import math

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit import layers
from keras_vit.config.fields import names_with_role
from keras_vit.config.metadata import Metadata
from keras_vit.layers.backend_ops import textbook_forms
from keras_vit.layers.base import Composite, arguments_of
from keras_vit.models.graph.lookup import named_weights
from keras_vit.models.shapes import weight_shapes
from tests.tiny import TINY_BIT, TINY_EFFICIENTNET, TINY_HYBRID, TINY_VIT, randomize, randomized, run

pytestmark = pytest.mark.one_backend

TOKENS, IMAGE, FEATURES = (5, 32), (8, 12, 8), (32,)
_BLOCK = dict(width=32, heads=4, mlp_width=64, gelu="exact", dropout_rate=0.1, lora_rank=2, layer_scale=0.5)
_BLOCK |= dict(swiglu=True, causal=True, qk_scale=0.2)
# Each layer's arguments, the shapes of its inputs, and that of its first output.
CASES = {
    layers.Preprocessor: (dict(metadata=Metadata(TINY_VIT)), [(16, 16, 3)], (16, 16, 3)),
    layers.PatchEmbedding: (dict(width=32, patch_size=5, drop_edge=True), [IMAGE], (2, 32)),
    layers.TokensToToken: (dict(width=32, patch_size=4, token_width=8), [IMAGE], (6, 32)),
    layers.PatchGrid: (dict(patch_size=4), [(7, 32), IMAGE], (2, 3, 32)),
    layers.ClassToken: ({}, [TOKENS], (6, 32)),
    layers.DistillationToken: ({}, [TOKENS], (6, 32)),
    layers.RegisterTokens: (dict(count=2), [TOKENS], (7, 32)),
    layers.RotaryPositions: (dict(head_width=8, patch_size=4), [IMAGE], (7, 8)),
    layers.Projection: (dict(width=16), [FEATURES], (16,)),
    layers.PositionEmbedding: (dict(grid=(2, 2)), [TOKENS], TOKENS),
    layers.PatchDropout: (dict(rate=0.5), [TOKENS], TOKENS),
    layers.PatchMasking: (dict(rate=0.4), [TOKENS], TOKENS),
    layers.Attention: (dict(width=32, heads=4, qkv_bias=False), [TOKENS], TOKENS),
    layers.Mlp: (dict(width=32, mlp_width=16, swiglu=True), [TOKENS], TOKENS),
    layers.LowRank: (dict(units=8, rank=2, scale=2.0), [FEATURES], (8,)),
    layers.LayerScale: (dict(initial_value=0.1), [TOKENS], TOKENS),
    layers.TransformerBlock: (_BLOCK, [TOKENS], TOKENS),
    layers.MergingBlock: (_BLOCK | dict(merge=1), [TOKENS], (4, 32)),
    layers.TokenPooling: (dict(mode="max", index=1), [TOKENS], FEATURES),
    layers.AttentionPooling: (dict(width=32, heads=4, mlp_width=64), [TOKENS], FEATURES),
    layers.Standardization: ({}, [FEATURES], FEATURES),
    layers.PreLogits: (dict(width=16), [FEATURES], (16,)),
    layers.ClassifierHead: (dict(classes=3, initial_bias=-2.0), [FEATURES], (3,)),
    layers.DistillationHead: (dict(classes=3), [FEATURES], (3,)),
    layers.Predictions: (dict(activation="softmax"), [FEATURES], FEATURES),
    layers.StandardizedConv: (dict(filters=4, kernel_size=3, stride=2), [IMAGE], (4, 6, 4)),
    layers.ConvNorm: (dict(filters=4, kernel_size=3, stride=2, lora_rank=2), [IMAGE], (4, 6, 4)),
    layers.MBConv: (dict(input_width=8, width=8, expansion=2, drop_path_rate=0.1), [IMAGE], IMAGE),
    layers.ResNetRoot: (dict(width=8, groups=2, preactivation=False), [IMAGE], (2, 3, 8)),
    layers.ResNetUnit: (dict(width=4, stride=2, project=True, groups=2), [IMAGE], (4, 6, 16)),
}


def alone(kind, dtype=None):
    arguments, shapes, _ = CASES[kind]
    inputs, layer = [keras.Input(shape) for shape in shapes], kind(**arguments, dtype=dtype, name="layer")
    output = keras.tree.flatten(layer(*inputs))[0]
    return randomize(keras.Model(inputs if len(inputs) > 1 else inputs[0], output)), layer


@pytest.mark.parametrize("name", layers.__all__)
def test_every_layer_keeps_the_contract(name, tmp_path):
    kind = getattr(layers, name)
    arguments, shapes, output_shape = CASES[kind]
    x = [np.random.default_rng(0).normal(size=(2, *shape)).astype("float32") for shape in shapes]
    x = x if len(x) > 1 else x[0]
    model, layer = alone(kind)
    y = run(model, x)
    assert y.shape[1:] == model.output_shape[1:] == output_shape

    config = layer.get_config()
    assert set(arguments) <= set(config)
    assert json.dumps(kind.from_config(config).get_config()) == json.dumps(config)
    model.save(tmp_path / "layer.keras")
    np.testing.assert_array_equal(run(keras.saving.load_model(tmp_path / "layer.keras"), x), y)

    if kind is not layers.Preprocessor:  # It stays float32 in every model.
        mixed, layer = alone(kind, "mixed_bfloat16")
        assert {variable.dtype for variable in layer.weights} <= {"float32"}
        assert keras.backend.standardize_dtype(mixed(x).dtype) == mixed.output.dtype == "bfloat16"
        if kind is not layers.MergingBlock:  # Rounding may choose another pair.
            np.testing.assert_allclose(run(mixed, x), y, atol=0.04 * np.abs(y).max())


@pytest.mark.parametrize("kind", [k for k in CASES if issubclass(k, Composite)])
def test_a_config_holds_every_argument(kind):
    assert set(arguments_of(kind)) <= set(kind(**CASES[kind][0]).get_config())


_STEM = dict(stem=keras.Sequential([keras.layers.AveragePooling2D(2)], name="own_stem"))
OPTIONS = [
    (TINY_VIT, dict(patch_size=8, width=16, depth=1, heads=2, mlp_width=24, channels=1, classes=7)),
    (TINY_VIT, dict(pooling="map", class_token=True, positions="learned_2d", qkv_bias=False)),
    (TINY_VIT, dict(pooling="avg", norm_after_pooling=True, positions="sincos2d", pre_logits=True)),
    (TINY_VIT, dict(distillation_token=True, layer_scale=0.1, image_size=(19, 13), drop_edge=True)),
    (TINY_VIT, dict(registers=2, swiglu=True, positions="rope", pooling="token_avg", projection_width=8)),
    (TINY_VIT, dict(embedding_norm=True, position_grid=(3, 5), gelu="quick", normalize_features=True)),
    (TINY_VIT, dict(stem_output=(8, 8, 3), final_norm=False)),
    (TINY_VIT, dict(stem=TINY_HYBRID.stem, patch_size=1)),
    (TINY_VIT, dict(tokens_to_token="performer", token_width=6, positions="sincos1d", depth=1)),
    (TINY_VIT, dict(tokens_to_token="transformer", patch_size=16, image_size=(32, 16), channels=2, depth=1)),
    (TINY_BIT, dict(units=(1, 2), width_factor=0.25, root_width=8, groups=4, max_pooling=True)),
    (TINY_VIT, dict(taps=("block_0/token", "block_0/max", "pre_logits"), projection_width=8)),
    (TINY_VIT, dict(taps=("block_0/avg", "block_1/max"), distillation_token=True, final_norm=False)),
    (TINY_VIT, dict(taps=("block_1/avg",), swiglu=True)),
    (
        TINY_VIT,
        dict(taps=("block_1/avg",), joined=dataclasses.replace(TINY_VIT, width=8, taps=("block_1/max",))),
    ),
    (TINY_VIT, dict(taps=("stage_0_unit_0/max", "pre_logits"), stem=TINY_HYBRID.stem, patch_size=1)),
    (TINY_BIT, dict(taps=("stage_0_unit_1/avg", "stage_1_unit_0/max"))),
    (
        TINY_EFFICIENTNET,
        dict(width_factor=0.3, depth_factor=0.5, stages=3, max_pooling=True, image_size=(17, 22)),
    ),
    (TINY_EFFICIENTNET, dict(taps=("stage_0_unit_0/avg", "pre_logits"))),
    (TINY_EFFICIENTNET, dict(stages=2, depth_factor=1.0, taps=("stage_0_unit_0/avg", "stage_1_unit_0/max"))),
    (TINY_BIT, dict(preactivation=False, image_size=(40, 48))),
]


def test_the_table_has_every_option():
    for config in (TINY_VIT, TINY_BIT, TINY_EFFICIENTNET):
        tried = {name for start, changes in OPTIONS if start is config for name in changes}
        assert not set(names_with_role(config, "structure", "option")) - tried


def products(jaxpr):
    """The multiply-adds of a traced function's matrix products and convolutions."""
    total = 0
    for step in jaxpr.eqns:
        if step.primitive.name in ("dot_general", "conv_general_dilated"):
            left, right = (each.aval.shape for each in step.invars)
            is_product = step.primitive.name == "dot_general"
            summed = [left[i] for i in step.params["dimension_numbers"][0][0]] if is_product else right[:3]
            total += step.outvars[0].aval.size * math.prod(summed)
        total += sum(products(value.jaxpr) for value in step.params.values() if hasattr(value, "jaxpr"))
    return total


@pytest.mark.backends("jax")
@pytest.mark.parametrize(("start", "changes"), OPTIONS)
def test_declared_shapes_and_cost_equal_the_built_models(start, changes):
    import jax

    config = dataclasses.replace(start, **changes)
    model = randomized(config, **(_STEM if "stem_output" in changes else {}))
    found = {name: tuple(v.shape) for name, v in named_weights(model).items()}
    assert found == weight_shapes(config)
    kv.models.blocks_of(model)[-1].output_tokens = None  # `cost` counts the last block in full.
    with textbook_forms():
        one, two = (
            products(jax.make_jaxpr(model.call)(np.zeros((n, *model.input_shape[1:]), "float32")).jaxpr)
            for n in (1, 2)
        )
    statistics = sum(math.prod(shape) for name, shape in found.items() if "/moving_" in name)
    assert kv.models.cost(config) == kv.models.Cost(model.count_params() - statistics, two - one)
