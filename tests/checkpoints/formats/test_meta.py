"""DINOv2 and DINOv3 as Meta's code saves them. timm's own converter checks the names."""

import json
import re

import pytest

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError, read
from tests.checkpoints.peers import assert_agree, randomize, timm, torch
from tests.tiny import pixels

# isort: split
from tests.checkpoints.formats.test_timm import run_timm

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("ignore:.*no config.json")]

TINY = dict(embed_dim=32, depth=4, num_heads=2, img_size=16, patch_size=4, global_pool="token")
IMAGES = pixels((16, 16))


def respelled(state, replacements):
    for old, new in replacements.items():
        state = {re.sub(old, new, name): value.clone() for name, value in state.items()}
    return state | {"mask_token": torch.ones(1, 32)}


def dinov2(name, seed=0):
    peer = randomize(timm.create_model(name, **TINY), seed)
    names = {"reg_token": "register_tokens"} | ({"fc1": "w12", "fc2": "w3"} if "giant" in name else {})
    state = respelled(peer.state_dict(), names)
    if "reg4" in name:
        state["pos_embed"] = torch.cat([state["pos_embed"][:, 5:6], state["pos_embed"]], dim=1)
    peer.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(dict(state), peer))
    return peer, state


def dinov3(name, seed=0, base=100):
    peer = randomize(timm.create_model(name, **TINY, rope_temperature=base), seed)
    names = {"reg_token": "storage_tokens", r"gamma_(\d)": r"ls\1.gamma"}
    names |= {"fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"} if "qkvb" not in name or "plus" in name else {}
    state = respelled(peer.state_dict(), names)
    for layer in (f"blocks.{index}.attn." for index in range(4 * ("qkvb" in name))):
        query, value = state.pop(f"{layer}q_bias"), state.pop(f"{layer}v_bias")
        state[f"{layer}qkv.bias"] = torch.cat([query, query + value, value])
        state[f"{layer}qkv.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(32)
    periods = base ** (torch.arange(4) / 4)
    state["rope_embed.periods"] = periods.bfloat16() if base == 100 else periods
    state["local_cls_norm.weight"] = torch.ones(32)
    peer.load_state_dict(timm.models.eva.checkpoint_filter_fn(dict(state), peer))
    return peer, state


def in_training(state):
    """With the blocks in chunks of two, and the heads of pre-training."""
    chunked = r"^blocks\.(\d)", lambda found: f"blocks.{int(found[1]) // 2}.{found[1]}"
    heads = {f"{head}_head.mlp.0.weight": torch.ones(8, 32) for head in ("dino", "ibot")}
    return heads | {f"backbone.{re.sub(*chunked, name)}": value for name, value in state.items()}


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (dinov2, "vit_small_patch14_dinov2"),
        (dinov2, "vit_giant_patch14_reg4_dinov2"),
        (dinov3, "vit_small_patch16_dinov3_qkvb"),
        (dinov3, "vit_small_plus_patch16_dinov3_qkvb"),
        (dinov3, "vit_7b_patch16_dinov3"),
    ],
)
def test_releases_and_training_checkpoints_with_and_without_timms_config(tmp_path, make, name):
    peer, state = make(name)
    both = {f"teacher.{key}": value for key, value in in_training(state).items()}
    both |= {f"student.{key}": value for key, value in in_training(make(name, 1)[1]).items()}
    path, expected = tmp_path / "pytorch_model.bin", run_timm(peer, IMAGES)
    for content in (state, {"teacher": in_training(state)}, {"model": both, "iteration": 9}):
        torch.save(content, path)
        checkpoint = read(path, heads=2 if make is dinov2 else None)
        assert_agree(kv.load_pretrained(checkpoint, input_shape=(16, 16, 3)), IMAGES, expected)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name, "model_args": TINY}))
    assert_agree(kv.load_pretrained(tmp_path), IMAGES, expected)


def test_the_rotary_periods_are_followed_or_refused(tmp_path):
    peer, state = dinov3("vit_small_patch16_dinov3_qkvb", base=30)
    torch.save(state, path := tmp_path / "meta.pth")
    assert_agree(kv.load_pretrained(path, input_shape=(16, 16, 3)), IMAGES, run_timm(peer, IMAGES))
    for change, cause in [
        ({"rope_embed.periods": torch.tensor([0.5, 1, 2, 4])}, "not the powers of one base"),
        ({"cls_norm.weight": torch.ones(32)}, "unexpected: cls_norm"),
    ]:
        torch.save(state | change, path)
        with pytest.raises(CheckpointError, match=cause):
            read(path)
