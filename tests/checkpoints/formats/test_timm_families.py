"""timm's DINO, DINOv2, DINOv3, MAE, SigLIP and CLIP, with every weight random."""

import argparse
import dataclasses
import json

import numpy as np
import pytest

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError, read, save
from keras_vit.checkpoints.formats import timm as timm_format
from keras_vit.checkpoints.formats import timm_names
from keras_vit.models.adapt import adapt
from tests.checkpoints.peers import assert_agree, randomize, timm, torch
from tests.checkpoints.samples import VIT, assert_same_arrays, edit_json, random_checkpoint, save_quietly
from tests.tiny import pixels

# isort: split
# After `peers`, which skips this file where that module would be left half imported.
from tests.checkpoints.formats.test_timm import assert_both_directions, reopened, run_timm, written

pytestmark = pytest.mark.filterwarnings("ignore:.* has no usable head")

TINY = dict(embed_dim=24, depth=2, num_heads=3, img_size=16, patch_size=4)
CLIP, DINOV3 = "vit_base_patch32_clip_224", "vit_small_patch16_dinov3_qkvb"
one_backend = pytest.mark.one_backend
# Between them, the unmarked ones have every layer.
FAMILIES = [
    "vit_giant_patch14_reg4_dinov2",
    "vit_small_plus_patch16_dinov3_qkvb",
    "vit_base_patch32_clip_quickgelu_224",
    *(
        pytest.param(name, marks=one_backend)
        for name in [
            "vit_small_patch16_224.dino",
            "vit_base_patch16_224.mae",
            "vit_small_patch14_dinov2",
            "vit_small_patch16_dinov3",
            "vit_base_patch16_siglip_224",
            "vit_so400m_patch16_siglip_256",
            "vit_base_patch16_clip_224.laion2b",
        ]
    ),
]


def stored(folder):
    return {
        name: value.numpy()
        for name, value in timm.models.load_state_dict(folder / "model.safetensors").items()
    }


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_with_and_without_its_head_at_two_sizes(tmp_path, name):
    peer = written(tmp_path / "theirs", name, TINY | dict(num_classes=5))
    assert_both_directions(tmp_path, peer)
    assert_same_arrays(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
    peer = written(tmp_path / "theirs", name, TINY | dict(num_classes=0))
    peer.set_input_size(img_size=(12, 28))
    assert_both_directions(tmp_path, peer, (12, 28, 3))


@one_backend
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("vit_so150m_patch16_reg4_gap_256", {}),
        ("vit_so400m_patch14_siglip_gap_384", dict(img_size=18)),
        ("vit_tiny_patch16_224", dict(reg_tokens=2, global_pool="map")),
        ("vit_intern300m_patch14_448", {}),
        ("vit_small_patch16_dinov3", dict(global_pool="token", rope_temperature=30, num_reg_tokens=0)),
        ("vit_7b_patch16_dinov3", dict(use_fc_norm=True, use_pre_transformer_norm=True)),
        (DINOV3, dict(swiglu_mlp=True, attn_type="rope", img_size=(18, 9), dynamic_img_size=False)),
    ],
)
def test_options(tmp_path, recwarn, name, changes):
    assert_both_directions(tmp_path, written(tmp_path / "theirs", name, TINY | dict(num_classes=5) | changes))
    assert not [warning for warning in recwarn if "cannot record" in str(warning.message)]


@one_backend
@pytest.mark.parametrize("name", ["flexivit_small", "vit_base_patch16_radio_v3", "vit_huge_patch16_radio_v4"])
def test_positions_are_resized_as_timm_does_on_loading(tmp_path, name):
    written(tmp_path / "small", name, TINY)
    checkpoint = read(tmp_path / "small")
    timm.models.save_for_hf(
        reopened(tmp_path / "small", img_size=28), tmp_path / "large", safe_serialization=True
    )
    ours = adapt(checkpoint, dataclasses.replace(checkpoint.config, image_size=28))
    table = "position_embedding/table"
    np.testing.assert_allclose(ours.arrays[table], read(tmp_path / "large").arrays[table], atol=1e-6)


def released_clip(folder, name):
    """timm gives CLIP's projection a bias of zeros."""
    peer = randomize(timm.create_model(name, **TINY, num_classes=7))
    torch.nn.init.zeros_(peer.head.bias)
    timm.models.save_for_hf(peer, folder, safe_serialization=True, data_config={"crop_pct": 1.0})
    return peer


@one_backend
def test_clips_head_is_its_projection(tmp_path):
    peer = released_clip(tmp_path / "theirs", "vit_base_patch32_clip_quickgelu_224.openai")
    model, images = kv.load_pretrained(tmp_path / "theirs"), pixels((16, 16)).round()
    assert (kv.metadata_of(model).config.classes, model.output_shape) == (0, (None, 7))
    np.testing.assert_allclose(
        kv.embed(model, images), assert_agree(model, images, run_timm(peer, images)), atol=1e-5
    )
    save(model, tmp_path / "ours", "timm")
    assert_same_arrays(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))
    assert_agree(model, images, run_timm(reopened(tmp_path / "ours"), images))

    # A new head is zero too, and names say that outputs are classes.
    new = kv.load_pretrained(tmp_path / "theirs", classes=3)
    assert read(save_quietly(new, tmp_path / "new", "timm")).config.classes == 3
    edit_json(tmp_path / "theirs/config.json", label_names=list("abcdefg"))
    assert read(tmp_path / "theirs").config.classes == 7


@one_backend
@pytest.mark.parametrize("tag", ["openai", "laion400m_e32", "laion2b"])
def test_clip_runs_the_gelu_that_it_was_trained_with(tmp_path, tag):
    released_clip(tmp_path / "released", f"{CLIP}.{tag}")
    written(tmp_path / "tuned_in_timm", f"{CLIP}.{tag}", TINY | dict(num_classes=5))
    for include_top in (True, False):
        gelus = [
            read(tmp_path / x, include_top=include_top).config.gelu for x in ("released", "tuned_in_timm")
        ]
        assert gelus == ["exact" if tag == "laion2b" else "quick", "exact"]


GATED = dict(act_layer=torch.nn.SiLU, mlp_ratio=5.3375)


@one_backend
@pytest.mark.parametrize(
    "passed",
    [
        dict(init_values=1e-5),
        GATED | dict(mlp_layer=timm.layers.SwiGLUPacked, init_values=1e-5, reg_tokens=4),
        GATED | dict(mlp_layer=timm.layers.SwiGLU, reg_tokens=8, no_embed_class=True, depth=3),
        dict(qkv_bias=False, pre_norm=True, in_chans=1, patch_size=8, img_size=24, num_classes=3),
        dict(global_pool="avg", class_token=False, mlp_ratio=1.5),
        dict(global_pool="map"),
    ],
    ids=lambda passed: "-".join(passed),
)
def test_options_that_a_config_omits_are_taken_from_the_tensors(tmp_path, passed):
    name = "vit_large_patch16_224"
    peer = randomize(timm.create_model(name, **TINY | dict(num_classes=0) | passed))
    torch.save(peer.state_dict(), tmp_path / "pytorch_model.bin")
    cfg = {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = dict(architecture=name, num_classes=0, model_args={"num_heads": 3}, pretrained_cfg=cfg)
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = kv.load_pretrained(tmp_path, classifier_activation=None)
    images = pixels(model.input_shape[1:3], channels=model.input_shape[3])
    assert_agree(model, images, run_timm(peer, images))

    edit_json(tmp_path / "config.json", model_args={})
    with pytest.raises(CheckpointError, match=r"width of 24 .* 1024.*heads="):
        read(tmp_path)
    assert read(tmp_path, heads=3).config.heads == 3
    edit_json(tmp_path / "config.json", model_args={"num_heads": 3, "depth": 4})
    with pytest.raises(CheckpointError, match="missing: blocks"):
        read(tmp_path)


@one_backend
def test_a_head_of_21843_classes_has_the_names_that_timm_lists(tmp_path):
    written(tmp_path, "vit_tiny_patch16_224", TINY | dict(num_classes=21_843))
    names = read(tmp_path).class_names
    assert list(names) == timm.data.ImageNetInfo("imagenet-21k-goog").label_descriptions()
    model = kv.load_pretrained(tmp_path)
    index, name, _ = kv.classify(model, pixels((16, 16)))[0].top[0]
    assert name == names[index]


@one_backend
@pytest.mark.parametrize(
    "changes",
    [
        dict(embedding_norm=True, projection_width=7, gelu="quick", norm_epsilon=1e-5),
        dict(registers=2, swiglu=True, position_grid=(7, 7), position_resize="bicubic"),
        dict(positions="rope", layer_scale=1.0, swiglu=True, mlp_width=37, norm_epsilon=1e-5),
    ],
    ids=["clip", "dinov2", "dinov3"],
)
def test_timm_agrees_after_training_has_moved_the_weights_that_it_lacks(tmp_path, changes):
    checkpoint, images = random_checkpoint(dataclasses.replace(VIT, **changes)), pixels((16, 16))
    peer = reopened(save_quietly(checkpoint, tmp_path, "timm"))
    assert_agree(kv.load_pretrained(checkpoint, classifier_activation=None), images, run_timm(peer, images))


@one_backend
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(pooling="token_avg"), "global_pool='token_avg'"),
        (dict(projection_width=7, normalize_features=True), "normalize_features=True becomes False"),
        (dict(projection_width=7, classes=0), "classes=0 becomes 7"),
        (dict(positions="rope"), "have layer scale"),
        (dict(positions="rope", layer_scale=1.0, pooling="map"), "global_pool='map'"),
        (dict(positions="none", embedding_norm=True), "no place for patch_embedding/bias"),
        (dict(swiglu=True, pooling="map"), "another pooling with SwiGLU"),
        (dict(swiglu=True, distillation_token=True), "no distilled architecture with SwiGLU"),
    ],
)
def test_what_timm_cannot_hold_is_not_written(tmp_path, changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        save(random_checkpoint(dataclasses.replace(VIT, **changes)), tmp_path / "model", "timm")
    assert not list(tmp_path.iterdir())


@one_backend
@pytest.mark.parametrize(
    "name",
    [
        CLIP,
        "vit_small_patch14_dinov2",
        "vit_giant_patch14_reg4_dinov2",
        "vit_base_patch16_siglip_224",
        "vit_so150m_patch16_reg4_gap_256",
        "vit_wee_patch16_reg1_gap_256",
    ],
)
def test_a_bare_files_tensors_show_its_options(tmp_path, name):
    torch.save(written(tmp_path / "theirs", name, TINY).state_dict(), tmp_path / "bare.pth")
    with pytest.warns(UserWarning, match="gelu='exact', norm_epsilon=1e-0[56], pooling="):
        bare = read(tmp_path / "bare.pth", heads=3)
    described = read(tmp_path / "theirs")
    initial = {"layer_scale": described.config.layer_scale and 1e-6}
    assert bare.config == dataclasses.replace(described.config, **initial)
    assert bare.preprocessing.mean == described.preprocessing.mean
    assert_same_arrays(bare.arrays, described.arrays)


def from_script(tmp_path, name, peer):
    args = argparse.Namespace(model=name, model_kwargs=TINY)
    torch.save({"args": args, "state_dict": peer.state_dict()}, tmp_path / "last.pth")
    return tmp_path / "last.pth"


@one_backend
@pytest.mark.parametrize(
    "name",
    [
        DINOV3,
        "vit_base_patch32_clip_quickgelu_224",
        "vit_large_patch16_siglip_512",
        "vit_base_patch16_radio_v3",
    ],
)
def test_a_scripts_architecture_settles_what_tensors_cannot(tmp_path, name):
    peer = written(tmp_path / "theirs", name, TINY | dict(num_classes=5))
    with pytest.warns(UserWarning, match="no config.json"):
        bare = read(from_script(tmp_path, f"{name}.tag", peer))
    described = read(tmp_path / "theirs")
    assert (bare.config, bare.preprocessing.mean) == (described.config, described.preprocessing.mean)
    assert_same_arrays(bare.arrays, described.arrays)


@one_backend
@pytest.mark.parametrize(
    ("name", "cause", "bare_cause"),
    [
        ("aimv2_large_patch14_224", "RMS norms", "missing"),
        ("beit3_base_patch16_224", "norms inside", "unexpected"),
        ("vit_base_patch16_rpn_224", "norms behind", None),
        ("vit_pwee_patch16_reg1_gap_256", "parallel branches", "missing"),
        ("vit_dwee_patch16_reg1_gap_256", "differential attention", "unexpected"),
        ("vit_small_patch16_lingbot", "rotary positions of another kind", "which rotary positions"),
    ],
)
def test_relatives_are_refused_by_name(tmp_path, name, cause, bare_cause):
    peer = written(tmp_path / "theirs", name, TINY)
    for source in (tmp_path / "theirs", from_script(tmp_path, name, peer)):
        with pytest.raises(CheckpointError, match=f"'{name}', which has {cause}"):
            read(source)
    if bare_cause:
        with pytest.raises(CheckpointError, match=bare_cause):
            read(from_script(tmp_path, None, peer), heads=3)


@one_backend
def test_a_bare_dinov3_loads_with_the_config_that_its_refusal_asks_for(tmp_path):
    torch.save(timm.create_model(DINOV3, **TINY).state_dict(), path := tmp_path / "bare.pth")
    with pytest.raises(CheckpointError, match='"architecture": "vit_small_patch16_dinov3"'):
        read(path)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": DINOV3, "model_args": TINY}))
    assert read(path).config.positions == "rope"
    for changes in ({"rope_type": "cat"}, {"rope_grid_offset": 0.5}, {"use_post_norm": True}):
        edit_json(tmp_path / "config.json", model_args=TINY | changes)
        with pytest.raises(CheckpointError, match=f"has {next(iter(changes))}="):
            read(path)


@one_backend
def test_the_count_of_readable_entries(monkeypatch):
    from benchmarks.reliability import timm_entries

    known = [entry for entry in timm_entries.entries() if entry.split(".")[0] in timm_format.ARCHITECTURES]
    assert len(known) >= timm_entries.TARGET
    sample = ["vit_xsmall_patch16_clip_224.tinyclip_yfcc15m", "vit_base_patch16_rpn_224.sw_in1k"]
    assert timm_entries.count("", sample) == (1, 0)
    monkeypatch.setitem(timm_names.FIELDS["vit_xsmall_patch16_clip_224"], "norm_epsilon", 1e-6)
    assert timm_entries.count("", sample) == (0, 1)
