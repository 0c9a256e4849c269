"""Google's layouts, with timm's readers of them as the judge."""

import dataclasses

import numpy as np
import pytest

import keras_vit as kv
from keras_vit.checkpoints import read
from keras_vit.config.metadata import Options
from keras_vit.models.build import assemble
from tests.checkpoints.peers import assert_agree, run_torch, timm, torch
from tests.checkpoints.samples import (
    HYBRID,
    VIT,
    as_big_vision,
    npz_arrays,
    random_checkpoint,
    save_quietly,
    scanned,
)
from tests.tiny import pixels

BIT = kv.ResNetConfig(image_size=32, units=(2, 1), width_factor=0.5, classes=5)
ENCODER = dict(embed_dim=24, depth=2, num_heads=3, mlp_ratio=40 / 24, num_classes=5, act_layer="gelu_tanh")


def timm_model(config, path, size=None, **changes):
    """timm's model of that structure with Google's GELU and epsilons, holding what timm reads from `path`."""
    if config is BIT:
        peer = timm.models.ResNetV2(BIT.units, width_factor=0.5, stem_type="fixed", num_classes=5)
    else:
        if config.stem:
            conv = timm.layers.StdConv2dSame
            stem = timm.models.ResNetV2(
                config.stem.units,
                width_factor=0.5,
                num_classes=0,
                global_pool="",
                preact=False,
                stem_type="same",
                conv_layer=conv,
            )
            changes["embed_layer"] = lambda **given: timm.layers.HybridEmbed(stem, **given)
        peer = timm.models.VisionTransformer(
            size or config.image_size, config.patch_size, **ENCODER | changes
        )
    for module in peer.modules():
        if isinstance(module, timm.layers.StdConv2d | timm.layers.StdConv2dSame):
            module.eps = 1e-10
        elif isinstance(module, torch.nn.GroupNorm):
            module.eps = 1e-5 if config is BIT else 1e-6
    # Whatever the file does not set would show in the output.
    for parameter in peer.parameters():
        torch.nn.init.constant_(parameter, np.nan)
    peer.load_pretrained(str(path))
    return peer


def our_model(path, size=None, **hints):
    """Our reading of `path`, with the two numerics that timm cannot be given set to timm's."""
    checkpoint = read(path, **hints)
    config = checkpoint.config
    if isinstance(config, kv.ViTConfig):
        stem = config.stem and dataclasses.replace(
            config.stem, kernel_epsilon=1e-10, kernel_epsilon_on_variance=True
        )
        config = dataclasses.replace(config, position_resize="bilinear", stem=stem)
    model = assemble(dataclasses.replace(checkpoint, config=config), Options(classifier_activation=None))
    return kv.with_resolution(model, size) if size else model


@pytest.mark.parametrize(
    ("config", "other_size"),
    [(VIT, (12, 28)), (HYBRID, (24, 56)), (BIT, (27, 50))],
    ids=["vit", "hybrid", "bit"],
)
def test_timm_reads_our_file_and_agrees_at_two_sizes(tmp_path, config, other_size):
    path = save_quietly(random_checkpoint(config), tmp_path / "model.npz", "npz")
    for size in (None, other_size):
        images = pixels(size or config.image_size)
        assert_agree(our_model(path, size), images, run_torch(timm_model(config, path, size), images))


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("pooling", "prefix", "scan", "arguments"),
    [
        ("token", "params/", False, dict(no_embed_class=True)),
        ("avg", "opt/target/", False, dict(class_token=False, fc_norm=False)),
        ("map", "params/img/", True, dict(class_token=False)),
    ],
)
def test_big_vision_files(tmp_path, pooling, prefix, scan, arguments):
    config = dataclasses.replace(VIT, pooling=pooling)
    arrays = as_big_vision(npz_arrays(save_quietly(random_checkpoint(config), tmp_path / "model.npz", "npz")))
    arrays = {prefix + name: array for name, array in (scanned(arrays) if scan else arrays).items()}
    np.savez(tmp_path / "big_vision.npz", **arrays, **{"opt/state/step": np.int32(7)})
    peer = timm_model(config, tmp_path / "big_vision.npz", global_pool=pooling, **arguments)
    model = our_model(tmp_path / "big_vision.npz", pooling="avg" if pooling == "avg" else None)
    assert_agree(model, pixels((16, 16)), run_torch(peer, pixels((16, 16))))


@pytest.mark.one_backend
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("pooling", ["avg", "first"])
def test_the_user_says_how_big_vision_pooled(tmp_path, pooling):
    config, path = dataclasses.replace(VIT, pooling="avg"), tmp_path / "big_vision.npz"
    np.savez(
        path, **as_big_vision(npz_arrays(save_quietly(random_checkpoint(config), tmp_path / "a", "npz")))
    )
    peer, images = timm_model(config, path, global_pool="", class_token=False), pixels((16, 16))
    # The head is linear, so it may come before the pooling.
    logits = run_torch(peer, images)
    model = kv.load_pretrained(path, pooling=pooling, classifier_activation=None)
    assert_agree(model, images, logits[:, 0] if pooling == "first" else logits.mean(1))
