"""timm writes, we read; we write, timm reads."""

import dataclasses
import inspect
import json

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError, list_pretrained, read, save
from keras_vit.checkpoints.formats import timm as timm_format
from keras_vit.checkpoints.formats.content import Content
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.config import VARIANTS, variant_of
from keras_vit.models import Checkpoint
from keras_vit.models.shapes import weight_shapes
from tests.checkpoints.peers import TOLERANCE, assert_agree, randomize, run_torch, timm, torch
from tests.checkpoints.samples import VIT, assert_same_arrays, edit_json, random_checkpoint, save_quietly
from tests.tiny import pixels

ENCODER = dict(embed_dim=24, depth=2, num_heads=3, mlp_ratio=1.7, num_classes=5)
PLAIN = dict(ENCODER, img_size=16, patch_size=4)
FAMILIES = {
    "vit_tiny_patch16_224": (PLAIN, (12, 28)),
    "deit_tiny_distilled_patch16_224": (PLAIN, (8, 32)),
    "deit3_small_patch16_224": (PLAIN, (20, 12)),
    "vit_tiny_r_s16_p8_224": (dict(ENCODER, img_size=32, patch_size=2), (24, 56)),
    "resnetv2_50x1_bit": (dict(channels=[128, 256], stem_chs=32, num_classes=5), (27, 50)),
}


def written(folder, name, arguments, safetensors=True, **config):
    """A random model, saved by timm."""
    peer = randomize(timm.create_model(name, **arguments))
    size = {"input_size": (3, 32, 32), "interpolation": "bilinear"} if "bit" in name else None
    timm.models.save_for_hf(
        peer, folder, model_config=config, safe_serialization=safetensors, data_config=size
    )
    return peer


def reopened(folder, **options):
    """timm loads strictly: a missing or unexpected key raises."""
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **options)


def run_timm(peer, images):
    return run_torch(peer, images, *(peer.pretrained_cfg[key][: images.shape[-1]] for key in ("mean", "std")))


def assert_both_directions(tmp_path, peer, shape=None):
    model = kv.load_pretrained(tmp_path / "theirs", input_shape=shape, classifier_activation=None)
    images = pixels(model.input_shape[1:3], channels=model.input_shape[3])
    ours = assert_agree(model, images, run_timm(peer, images))
    save(model, tmp_path / "ours", "timm")
    again = reopened(tmp_path / "ours")
    np.testing.assert_allclose(run_timm(again, images), ours, rtol=0, atol=TOLERANCE)
    assert set(again.state_dict()) == set(timm.models.load_state_dict(tmp_path / "ours/model.safetensors"))


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_in_both_directions_at_two_sizes(tmp_path, name):
    arguments, other_size = FAMILIES[name]
    peer = written(tmp_path / "theirs", name, arguments)
    assert_both_directions(tmp_path, peer)
    if "bit" not in name:
        peer.set_input_size(img_size=other_size)
    assert_both_directions(tmp_path, peer, (*other_size, 3))


@pytest.mark.one_backend
def test_a_bit_with_max_pooling(tmp_path):
    arguments = FAMILIES["resnetv2_50x1_bit"][0] | {"global_pool": "max"}
    assert_both_directions(tmp_path, written(tmp_path / "theirs", "resnetv2_50x1_bit", arguments))


@pytest.mark.one_backend
def test_a_pooling_that_is_not_reproduced_still_gives_its_backbone(tmp_path):
    for pooling in ("avg", "avgmax"):
        written(tmp_path / pooling, "vit_tiny_patch16_224", PLAIN | {"global_pool": pooling})
    ours, expected = (read(tmp_path / pooling, include_top=False) for pooling in ("avgmax", "avg"))
    assert ours.config == expected.config
    assert_same_arrays(ours.arrays, expected.arrays)


def test_a_hybrid_with_stages(tmp_path):
    """timm's smallest has 14 million weights, so it runs at one size."""
    peer = written(tmp_path / "theirs", "vit_small_r26_s32_224", dict(ENCODER, img_size=(32, 64), depth=1))
    assert_both_directions(tmp_path, peer)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "changes",
    [
        dict(global_pool="avg", qkv_bias=False, in_chans=1, img_size=(8, 20)),
        dict(global_pool="avg", class_token=False, fc_norm=False, pos_embed="none"),
        dict(global_pool="map", class_token=False, act_layer="gelu_tanh"),
        dict(global_pool="map", num_classes=0),
        dict(no_embed_class=True, fc_norm=True),
        dict(global_pool="max"),
        dict(img_size=(18, 23)),
        dict(init_values=0.1, global_pool="map"),
    ],
    ids=lambda changes: "-".join(changes),
)
def test_options(tmp_path, recwarn, changes):
    peer = written(tmp_path / "theirs", "vit_base_patch16_384", PLAIN | changes)
    assert_both_directions(tmp_path, peer)
    assert not [warning for warning in recwarn if "cannot record" in str(warning.message)]


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "name", ["deit_tiny_distilled_patch16_224", "vit_tiny_r_s16_p8_224", "resnetv2_50x1_bit"]
)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_way_of_storing_gives_the_same_arrays(tmp_path, name, dtype):
    peer = written(tmp_path / "float32", name, FAMILIES[name][0]).to(getattr(torch, dtype))
    timm.models.save_for_hf(peer, tmp_path / "bin", safe_serialization=False)
    timm.models.save_for_hf(peer, tmp_path / "safetensors", safe_serialization=True)
    timm.models.save_for_hf(peer.float(), tmp_path / "float32", safe_serialization=True)
    assert not (tmp_path / "bin/model.safetensors").exists()
    for folder in ("bin", "safetensors"):
        assert_same_arrays(read(tmp_path / folder).arrays, read(tmp_path / "float32").arrays)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deit_tiny_distilled_patch16_224", {}),
        ("deit3_small_patch16_224", {}),
        ("vit_tiny_patch16_224", {"global_pool": "avg"}),
        ("vit_tiny_r_s16_p8_224", {}),
        ("resnetv2_50x1_bit", {}),
    ],
)
def test_a_training_scripts_file_is_inferred_with_a_warning(tmp_path, name, changes):
    standard_width = {} if "bit" in name else {"embed_dim": 192}
    peer = written(tmp_path / "theirs", name, FAMILIES[name][0] | standard_width | changes)
    state = {f"module.{key}": value for key, value in peer.state_dict().items()}
    torch.save(
        {"model": state, "optimizer": torch.optim.Adam(peer.parameters()).state_dict(), "epoch": 3},
        tmp_path / "last.pth",
    )
    with pytest.warns(UserWarning, match="no config.json"):
        bare = read(tmp_path / "last.pth")
    described = read(tmp_path / "theirs")
    size = {"image_size": 224} if "bit" in name else {}
    assert (bare.config, bare.preprocessing) == (
        dataclasses.replace(described.config, **size),
        described.preprocessing,
    )
    assert_same_arrays(bare.arrays, described.arrays)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "cfg",
    [
        dict(crop_pct=0.9),
        dict(crop_pct=0.76, interpolation="bilinear", mean=[0.1, 0.2, 0.3]),
        dict(crop_pct=0.84, crop_mode="squash", interpolation="lanczos"),
    ],
)
def test_preprocessing_equals_timms_transform_in_both_directions(tmp_path, cfg):
    peer = written(tmp_path / "theirs", "deit_tiny_patch16_224", PLAIN, pretrained_cfg=cfg)
    save(read(tmp_path / "theirs"), tmp_path / "ours", "timm")
    photo = Image.fromarray(pixels((45, 68))[0].astype("uint8"))
    spec = kv.data.InputSpec((16, 16), 3, read(tmp_path / "theirs").preprocessing, rescale=True)
    for folder in ("theirs", "ours"):
        peer = reopened(tmp_path / folder)
        assert peer.pretrained_cfg["crop_pct"] == cfg["crop_pct"]
        theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))(photo)
        np.testing.assert_allclose(kv.data.prepare_image(photo, spec), theirs.permute(1, 2, 0), atol=1e-5)


@pytest.mark.one_backend
def test_class_names_and_old_configs(tmp_path):
    labels = dict(label_names=list("abcde"), label_descriptions={"b": "bee"})
    written(tmp_path, "vit_tiny_patch16_224", dict(img_size=32, num_classes=5), **labels)
    new = read(tmp_path)
    assert new.class_names == ("a", "bee", "c", "d", "e") and new.provenance.license == "apache-2.0"
    save(new, tmp_path / "ours", "timm")
    assert reopened(tmp_path / "ours").pretrained_cfg["label_names"] == list(new.class_names)

    cfg = json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]
    (tmp_path / "config.json").write_text(
        json.dumps(cfg | {"architecture": "vit_tiny_patch16_224", "labels": list("vwxyz")})
    )
    old = read(tmp_path)
    assert (old.config, old.preprocessing, old.class_names) == (new.config, new.preprocessing, tuple("vwxyz"))


@pytest.mark.one_backend
@pytest.mark.parametrize(
    "arguments",
    [
        {"qk_norm": True},
        {"scale_mlp_norm": True},
        {"norm_layer": "rmsnorm"},
        {"global_pool": "avgmax"},
        {"pool_include_prefix": True},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_options_that_would_change_the_answer_are_refused(tmp_path, arguments):
    save_quietly(random_checkpoint(VIT), tmp_path, "timm")
    edit_json(tmp_path / "config.json", model_args=arguments)
    with pytest.raises(CheckpointError, match=f"has {next(iter(arguments))}="):
        read(tmp_path)


def _content_for(config, zero=False):
    """Zero weights are written without the position rows and key biases that some architectures lack."""
    arrays = {
        name: np.broadcast_to(np.float32(not zero), shape) for name, shape in weight_shapes(config).items()
    }
    return timm_format.write(Checkpoint(config, arrays))


@pytest.mark.one_backend
def test_every_architecture_has_timms_sizes(monkeypatch):
    """Compares the arguments that timm's entry points pass on, which is far quicker than building them."""
    calls = []
    for module in (
        "vision_transformer",
        "vision_transformer_hybrid",
        "deit",
        "eva",
        "resnetv2",
        "efficientnet",
    ):
        monkeypatch.setattr(
            f"timm.models.{module}.build_model_with_cfg", lambda cls, *_, **given: calls.append((cls, given))
        )
    monkeypatch.setattr("timm.models.vision_transformer_hybrid._resnetv2", lambda layers, **_: tuple(layers))
    for name in timm_format.ARCHITECTURES:
        timm.models.model_entrypoint(name)()
        cls, given = calls.pop()
        config = timm_format.describe(Settings("config.json", {"architecture": name}))
        if "efficientnet" in name:
            assert (config.width, config.depth) == (given["num_features"], sum(map(len, given["block_args"])))
            epsilon, padding = given["norm_layer"].keywords.get("eps", 1e-5), given.get("pad_type")
            assert (config.norm_epsilon, config.even_padding) == (epsilon, padding != "same"), name
            continue
        if "bit" in name:
            assert (config.units, config.width_factor) == (tuple(given["layers"]), given["width_factor"])
            continue
        sizes = (
            given.get("patch_size", 16),
            *map(given.get, ("embed_dim", "depth", "num_heads")),
            int(config.width * given.get("mlp_ratio", 4)) // (2 if "mlp_layer" in given else 1),
        )
        assert (config.patch_size, config.width, config.depth, config.heads, config.mlp_width) == sizes, name
        assert (config.stem and config.stem.units) == (
            given["embed_layer"].keywords["backbone"] if "embed_layer" in given else None
        )
        assert config.layer_scale == given.get("init_values"), name
        family = timm_format.ARCHITECTURES[name]
        defaults = inspect.signature(timm.models.Eva if "dinov3" in name else timm.models.VisionTransformer)
        for key, value in (family.ARCHITECTURES[name] | family.FIXED).items():
            if key not in ("img_size", "mlp_ratio", "act_layer"):
                assert value == given.get(key, defaults.parameters[key].default), (name, key)
        gelu = {"gelu_tanh": "tanh", "quick_gelu": "quick"}.get(given.get("act_layer"), "exact")
        epsilon = given["norm_layer"].keywords["eps"] if "norm_layer" in given else 1e-6
        assert (config.gelu, config.norm_epsilon) == (gelu, epsilon), name
        assert config.distillation_token == cls.__name__.endswith("Distilled")
        assert config.image_size == timm.models.get_pretrained_cfg(name).input_size[1:]


@pytest.mark.one_backend
@pytest.mark.parametrize("variant", ["ViTH14", "R50ViTL16", "BiTR50x2"])
def test_full_size_variants_have_timms_keys_and_shapes(variant):
    content = _content_for(VARIANTS[variant])
    name, arguments = content.config.values["architecture"], content.config.values.get("model_args", {})
    with torch.device("meta"):
        state = timm.create_model(name, num_classes=1000, **arguments).state_dict()
    assert {key: tensor.shape for key, tensor in content.tensors.items()} == {
        key: tuple(value.shape) for key, value in state.items()
    }


@pytest.mark.one_backend
def test_catalogue_entries_agree_with_timms_registry():
    releases = [release for release in list_pretrained() if release.source.startswith("timm/")]
    assert len(releases) > 60
    for release in releases:
        name = release.source.removeprefix("timm/")
        cfg = json.loads(json.dumps(timm.models.get_pretrained_cfg(name, allow_unregistered=False).to_dict()))
        assert (cfg["hf_hub_id"], cfg["license"]) == (release.source, release.license)
        settings = Settings("config.json", {"architecture": name.split(".")[0], "pretrained_cfg": cfg})
        content = _content_for(timm_format.describe(settings), zero="deit3" in name or "dinov3" in name)
        checkpoint = timm_format.read(Content(content.tensors, settings))
        config = checkpoint.config
        assert (variant_of(config), config.classes) == (release.variant, release.classes), name
        assert (config.image_size[0], checkpoint.preprocessing) == (
            release.image_size,
            release.preprocessing,
        ), name
        assert config.multi_label == (release.classes == 21843)
