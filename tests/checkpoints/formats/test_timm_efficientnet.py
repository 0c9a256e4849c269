"""EfficientNets against timm's, with every weight and statistic random."""

import argparse
import dataclasses

import numpy as np
import pytest

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError, read, save
from keras_vit.checkpoints.formats import timm_efficientnet
from keras_vit.config import VARIANTS, variant_of
from tests.checkpoints.peers import TOLERANCE, assert_agree, randomize, timm, torch
from tests.checkpoints.samples import assert_same_arrays, edit_json, random_checkpoint
from tests.tiny import TINY_EFFICIENTNET, pixels

# isort: split
# After `peers`, which skips this file where that module would be left half imported.
from tests.checkpoints.formats.test_timm import reopened, run_timm

# The maps' sides are odd before some strides and even before others, where SAME pads differently.
SIZE = (37, 58)
BATCH = pixels(SIZE, 16) * np.random.default_rng(0).random((16, 1, 1, 3), np.float32)


def written(folder, name):
    """The statistics come mostly from the images, which under random ones would fade out in the blocks.

    Wholly so, the model would be chaotic enough to raise float32's rounding to the tolerance.
    """
    peer = randomize(timm.create_model(name, num_classes=5))
    for module in peer.modules():
        module.momentum = 0.994
    with torch.no_grad():
        peer.train()(torch.from_numpy(BATCH / 64 - 2).permute(0, 3, 1, 2))
    timm.models.save_for_hf(peer.eval(), folder, safe_serialization=True)
    return peer


@pytest.fixture(scope="module")
def b0(tmp_path_factory):
    folder = tmp_path_factory.mktemp("b0")
    return folder, written(folder, "tf_efficientnet_b0")


def assert_both_directions(theirs, peer, ours):
    model = kv.EfficientNetB0(weights=theirs, input_shape=(*SIZE, 3), classifier_activation=None)
    logits = assert_agree(model, BATCH, run_timm(peer, BATCH))
    save(model, ours, "timm")
    np.testing.assert_allclose(run_timm(reopened(ours), BATCH), logits, rtol=0, atol=TOLERANCE)


def test_logits_match_in_both_directions_at_an_odd_size(b0, tmp_path):
    assert_both_directions(*b0, tmp_path)


@pytest.mark.backends("torch")
def test_timms_own_padding_and_epsilon(tmp_path):
    assert_both_directions(
        tmp_path / "theirs", written(tmp_path / "theirs", "efficientnet_b0"), tmp_path / "ours"
    )


@pytest.mark.one_backend
@pytest.mark.parametrize("variant", [name for name in VARIANTS if name.startswith("EfficientNet")])
def test_names_shapes_and_parameters_are_timms(variant):
    config = VARIANTS[variant]
    with torch.device("meta"):
        peer = timm.create_model(f"tf_efficientnet_{variant[-2:].lower()}")
    assert kv.models.cost(config).parameters == sum(each.numel() for each in peer.parameters())
    theirs = {name: tuple(each.shape) for name, each in peer.state_dict().items() if each.ndim}
    ours, _ = timm_efficientnet.stored(config, {}, None)
    assert {name: tensor.shape for name, tensor in ours.items()} == theirs


@pytest.mark.one_backend
def test_a_bare_state_dict_is_googles_unless_its_script_says_otherwise(b0, tmp_path):
    folder, peer = b0
    torch.save(peer.state_dict(), tmp_path / "bare.pth")
    with pytest.warns(UserWarning, match="even_padding=False, norm_epsilon=0.001, images cropped to 224x224"):
        bare = read(tmp_path / "bare.pth")
    described = read(folder)
    assert variant_of(bare.config) == "EfficientNetB0"
    assert (bare.config, bare.preprocessing) == (described.config, described.preprocessing)
    assert_same_arrays(bare.arrays, described.arrays)

    script = argparse.Namespace(model="efficientnet_b0.ra_in1k", img_size=96, gp="max", bn_eps=None)
    wrapped = {f"module.{name}": value for name, value in peer.state_dict().items()}
    torch.save({"state_dict": wrapped, "args": script}, tmp_path / "run.pth")
    with pytest.warns(UserWarning, match="even_padding=True, norm_epsilon=1e-05, images cropped to 96x96"):
        assert read(tmp_path / "run.pth").config.max_pooling
        assert "top/kernel" in read(tmp_path / "run.pth", include_top=False).arrays

    torch.save({k: v for k, v in peer.state_dict().items() if "blocks.5.3." not in k}, tmp_path / "cut.pth")
    with pytest.raises(CheckpointError, match="15 blocks and 1280 features"):
        read(tmp_path / "cut.pth")


@pytest.mark.one_backend
def test_what_cannot_be_held_is_refused(b0, tmp_path):
    checkpoint = read(b0[0])
    for format, path in (("npz", "a.npz"), ("transformers", "a")):
        with pytest.raises(CheckpointError, match='written only as "timm"'):
            save(checkpoint, tmp_path / path, format)
    with pytest.raises(CheckpointError, match="only B0 to B7 and L2"):
        save(random_checkpoint(TINY_EFFICIENTNET), tmp_path / "a", "timm")
    changed = dataclasses.replace(checkpoint.config, max_pooling=True, norm_epsilon=1e-4)
    save(dataclasses.replace(checkpoint, config=changed), tmp_path / "b", "timm")
    again = reopened(tmp_path / "b")
    assert (again.bn1.eps, again.global_pool.pool_type, read(tmp_path / "b").config) == (1e-4, "max", changed)
    edit_json(tmp_path / "b/config.json", model_args={"act_layer": "relu"})
    with pytest.raises(CheckpointError, match="act_layer"):
        read(tmp_path / "b")
