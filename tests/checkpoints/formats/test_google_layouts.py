"""The spellings of Google's `.npz` files all give one checkpoint."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest

from keras_vit.checkpoints import CheckpointError, read
from keras_vit.config import Preprocessing, hybrid_stem
from tests.checkpoints.samples import (
    BIT,
    HYBRID,
    VIT,
    as_big_vision,
    assert_same_arrays,
    npz_arrays,
    random_checkpoint,
    save_quietly,
    scanned,
)

pytestmark = pytest.mark.one_backend


@pytest.fixture
def respelled(tmp_path):
    """Writes a random checkpoint as a plain NumPy archive, after `change`. Gives it and what is read back."""

    def respell(config, change=lambda arrays: arrays, savez=np.savez, **hints):
        checkpoint = random_checkpoint(config)
        savez(
            tmp_path / "plain.npz",
            **change(npz_arrays(save_quietly(checkpoint, tmp_path / "ours.npz", "npz"))),
        )
        return checkpoint, read(tmp_path / "plain.npz", **hints)

    return respell


def renamed(arrays, *replacements):
    for pattern, replacement in replacements:
        arrays = {re.sub(pattern, replacement, name): array for name, array in arrays.items()}
    return arrays


def test_names_and_shapes_are_those_of_the_released_files(tmp_path):
    config = dataclasses.replace(HYBRID, pre_logits=True)
    arrays = npz_arrays(save_quietly(random_checkpoint(config), tmp_path / "model.npz", "npz"))
    attention = "Transformer/encoderblock_1/MultiHeadDotProductAttention_1"
    expected = {
        "gn_root/scale": (1, 1, 1, 32),
        "block2/unit1/gn_proj/bias": (1, 1, 1, 256),
        "block2/unit2/conv2/kernel": (3, 3, 64, 64),
        "embedding/kernel": (1, 1, 256, 24),
        "Transformer/posembed_input/pos_embedding": (1, 17, 24),
        f"{attention}/key/kernel": (24, 3, 8),
        f"{attention}/key/bias": (3, 8),
        f"{attention}/out/kernel": (3, 8, 24),
        f"{attention}/out/bias": (24,),
        "pre_logits/kernel": (24, 24),
    }
    assert {name: arrays[name].shape for name in expected} == expected


@pytest.mark.parametrize(
    "config",
    [
        VIT,
        HYBRID,
        dataclasses.replace(VIT, pre_logits=True, qkv_bias=False, channels=1),
        dataclasses.replace(VIT, pooling="avg", classes=0, image_size=12),
        dataclasses.replace(VIT, image_size=64, patch_size=8, stem=hybrid_stem(())),
        dataclasses.replace(BIT, image_size=224),
        dataclasses.replace(BIT, image_size=224, classes=0, root_width=64),
    ],
)
def test_the_architecture_is_inferred_from_the_arrays_alone(respelled, config):
    checkpoint, found = respelled(config)
    assert (found.config, found.preprocessing) == (config, Preprocessing(antialias=False))
    assert_same_arrays(found.arrays, checkpoint.arrays)


def test_flat_group_norms_compression_and_fortran_order(respelled):
    def change(arrays):
        return {name: np.asfortranarray(a.ravel() if "gn" in name else a) for name, a in arrays.items()}

    checkpoint, found = respelled(HYBRID, change, np.savez_compressed)
    assert_same_arrays(found.arrays, checkpoint.arrays)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, ">f4"])
def test_dtypes(respelled, dtype):
    def change(arrays):
        return {name: array.astype(dtype) for name, array in scanned(as_big_vision(arrays)).items()}

    checkpoint, found = respelled(dataclasses.replace(VIT, pooling="map"), change)
    expected = {name: array.astype(dtype).astype("float32") for name, array in checkpoint.arrays.items()}
    assert_same_arrays(found.arrays, expected)


def test_scanned_blocks_can_be_read_in_any_order(respelled):
    config = dataclasses.replace(VIT, pooling="avg", depth=5)
    checkpoint, found = respelled(config, lambda arrays: scanned(as_big_vision(arrays)), pooling="avg")
    for block in (3, 1, 2, 4, 4, 0):
        name = f"block_{block}/attention/value/kernel"
        np.testing.assert_array_equal(found.arrays[name], checkpoint.arrays[name])


def test_old_big_vision_files_keep_their_class_row(respelled):
    def change(arrays):
        table = arrays["Transformer/posembed_input/pos_embedding"]
        arrays = as_big_vision(arrays)
        del arrays["pos_embedding"]
        return arrays | {"Transformer/pos_embedding": table}

    checkpoint, found = respelled(VIT, change)
    assert_same_arrays(found.arrays, checkpoint.arrays)


def test_vit_jax_on_later_flax_keeps_its_preprocessing(respelled):
    numbers = ("Attention_1", "Attention_0"), ("LayerNorm_2", "LayerNorm_1"), ("MlpBlock_3", "MlpBlock_0")
    checkpoint, found = respelled(VIT, lambda arrays: renamed(arrays, *numbers))
    assert (found.config, found.preprocessing) == (VIT, Preprocessing(antialias=False))
    assert_same_arrays(found.arrays, checkpoint.arrays)


def test_the_plain_baseline_has_fixed_positions_and_big_visions_crop(respelled):
    config = dataclasses.replace(VIT, image_size=224, pooling="avg", positions="sincos2d", pre_logits=True)
    with pytest.raises(CheckpointError, match='Pass pooling="avg" or pooling="first"'):
        respelled(config, as_big_vision)
    _, found = respelled(config, as_big_vision, pooling="avg")
    assert found.config == config
    assert found.preprocessing == Preprocessing(
        keep_aspect=True, crop_fraction=224 / 256, interpolation="area", round_long_side=True
    )


def test_any_prefix_and_for_a_backbone_any_head(respelled, tmp_path):
    checkpoint, found = respelled(VIT, lambda arrays: renamed(arrays, ("^", "state/ema/")))
    assert_same_arrays(found.arrays, checkpoint.arrays)
    with pytest.raises(CheckpointError, match="head_0/kernel"):
        respelled(VIT, lambda arrays: renamed(arrays, ("^head", "head_0")))
    backbone = {name: array for name, array in checkpoint.arrays.items() if not name.startswith("head/")}
    assert_same_arrays(read(tmp_path / "plain.npz", include_top=False).arrays, backbone)


def test_numbered_bit_convolutions(respelled):
    checkpoint, found = respelled(
        BIT, lambda arrays: renamed(arrays, (r"([bc]/standardized_conv2d)", r"\1_12"))
    )
    assert_same_arrays(found.arrays, checkpoint.arrays)


def test_big_visions_bit(respelled):
    def change(arrays):
        arrays = renamed(
            arrays,
            ("^resnet/", ""),
            ("root_block/standardized_conv2d", "root_block/conv_root"),
            ("a/proj/standardized_conv2d", "conv_proj"),
            *((f"/{letter}/standardized_conv2d", f"/conv{n}") for n, letter in enumerate("abc", 1)),
            *((f"/{letter}/group_norm", f"/gn{n}") for n, letter in enumerate("abc", 1)),
            ("^group_norm", "norm-pre-head"),
            ("gamma$", "scale"),
            ("beta$", "bias"),
            ("head/conv2d", "head"),
        )
        norms = {name: a.reshape(1, 1, 1, -1) for name, a in arrays.items() if "gn" in name or "norm" in name}
        return arrays | norms | {"head/kernel": arrays["head/kernel"][0, 0]}

    checkpoint, found = respelled(BIT, change)
    assert found.config == dataclasses.replace(BIT, image_size=224, pool_pads_with_zeros=False)
    assert_same_arrays(found.arrays, checkpoint.arrays)


def test_imagenet_21k_heads_are_multi_label_or_erased(respelled):
    config = dataclasses.replace(VIT, classes=21843, multi_label=True, pre_logits=True)
    assert respelled(config)[1].config == config
    checkpoint, erased = respelled(
        config, lambda arrays: arrays | {n: 0 * a for n, a in arrays.items() if n.startswith("head/")}
    )
    assert erased.config == dataclasses.replace(config, classes=0, multi_label=False)
    assert_same_arrays(
        erased.arrays, {n: a for n, a in checkpoint.arrays.items() if not n.startswith("head/")}
    )


def test_our_own_files_remember_a_grid_that_is_not_square(tmp_path, respelled):
    config = dataclasses.replace(VIT, image_size=(8, 32))
    assert read(save_quietly(random_checkpoint(config), tmp_path / "wide.npz", "npz")).config == config
    with pytest.raises(CheckpointError, match="13 rows, which is not a square"):
        respelled(dataclasses.replace(VIT, image_size=(12, 16)))


def test_our_note_holds_what_the_arrays_cannot_show(tmp_path):
    config = dataclasses.replace(VIT, regression=True, pooling="first")
    assert read(save_quietly(random_checkpoint(config), tmp_path / "later.npz", "npz")).config == config
