"""Files of open_clip and of OpenAI's CLIP. timm's own converter checks the names."""

import json
import re

import pytest

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError, read
from tests.checkpoints.peers import assert_agree, randomize, run_torch, timm, torch
from tests.tiny import pixels

# isort: split
import safetensors.torch

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("ignore:.*It is read with")]

TINY, IMAGES = dict(embed_dim=128, depth=2, num_heads=2, img_size=16, patch_size=4), pixels((16, 16))
NAMES = {
    "patch_embed.proj": "conv1", "cls_token": "class_embedding", "pos_embed": "positional_embedding",
    "norm_pre": "ln_pre", "^norm": "ln_post", "^blocks": "transformer.resblocks", r"norm(\d)": r"ln_\1",
    r"qkv\.": "in_proj_", "attn.proj": "attn.out_proj", "fc1": "c_fc", "fc2": "c_proj", "head.weight": "proj",
    "^": "visual.",
}  # fmt: skip
TEXT = ("positional_embedding", "text_projection", "ln_final.weight", "transformer.resblocks.0.ln_1.weight")


def clip(**options):
    peer = randomize(timm.create_model("vit_base_patch16_clip_224", **TINY | options, num_classes=7))
    state = {name: value.half().float() for name, value in peer.state_dict().items() if name != "head.bias"}
    state |= {"cls_token": state["cls_token"][0, 0], "pos_embed": state["pos_embed"][0]}
    state["head.weight"] = state["head.weight"].T.contiguous()
    for old, new in NAMES.items():
        state = {re.sub(old, new, name): value for name, value in state.items()}
    state |= {name: torch.ones(128, 128) for name in TEXT} | {"logit_scale": torch.tensor(4.6)}
    peer.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(dict(state), peer))
    return peer, state


def assert_loads_as(source, peer, mean=timm.data.OPENAI_CLIP_MEAN, std=timm.data.OPENAI_CLIP_STD):
    assert_agree(kv.load_pretrained(source), IMAGES, run_torch(peer, IMAGES, mean, std))


def as_torchscript(state):
    root = torch.nn.Module()
    for name, value in state.items():
        holder, (*parents, leaf) = root, name.split(".")
        for parent in parents:
            if not hasattr(holder, parent):
                holder.add_module(parent, torch.nn.Module())
            holder = getattr(holder, parent)
        holder.register_buffer(leaf, value)
    return torch.jit.script(root)


def test_a_training_checkpoint_and_a_tower_alone(tmp_path):
    (peer, state), path = clip(), tmp_path / "epoch_3.pt"
    tower = {name.removeprefix("visual."): x for name, x in state.items() if name.startswith("visual.")}
    for content in ({"epoch": 3, "state_dict": {f"module.{name}": x for name, x in state.items()}}, tower):
        torch.save(content, path)
        assert_loads_as(path, peer)
    torch.save(state | {"classification_head.weight": torch.ones(3, 128)}, path)
    with pytest.raises(CheckpointError, match="include_top=False"):
        read(path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_files_that_show_quick_gelu(tmp_path):
    (peer, state), path = clip(act_layer="quick_gelu"), tmp_path / "ViT-B-16.pt"
    as_torchscript(state | {"input_resolution": torch.tensor(16)}).save(path)
    assert_loads_as(path, peer)
    for content in (
        {name: value if "ln_" in name else value.half() for name, value in state.items()},
        {"name": "2025_01_01-model_ViT-B-16-quickgelu-lr_0.001", "state_dict": state},
    ):
        torch.save(content, path)
        assert_loads_as(path, peer)


def folder_of(path, state, vision, **model):
    safetensors.torch.save_file(state, path / "open_clip_model.safetensors")
    values = {
        "model_cfg": model | {"vision_cfg": vision},
        "preprocess_cfg": {"mean": [0.4] * 3, "std": [0.3] * 3},
    }
    (path / "open_clip_config.json").write_text(json.dumps(values))
    return path


def test_a_folders_config_is_followed_or_refused(tmp_path):
    peer, state = clip(num_heads=4, act_layer="quick_gelu", global_pool="avg", fc_norm=False)
    vision = dict(head_width=32, pool_type="avg", image_size=16)
    assert_loads_as(folder_of(tmp_path, state, vision, quick_gelu=True), peer, 0.4, 0.3)
    with pytest.raises(CheckpointError, match="pool_type='avg_all'"):
        read(folder_of(tmp_path, state, vision | {"pool_type": "avg_all"}))


def test_timms_config_beside_the_file(tmp_path):
    peer, state = clip(num_heads=4, act_layer="quick_gelu")
    torch.save(state, tmp_path / "open_clip_pytorch_model.bin")
    cfg = {"tag": "openai", "mean": [0.4] * 3, "std": [0.3] * 3}
    values = dict(architecture="vit_base_patch16_clip_224", model_args=TINY | {"num_heads": 4})
    (tmp_path / "config.json").write_text(json.dumps(values | {"pretrained_cfg": cfg}))
    assert_loads_as(tmp_path, peer, 0.4, 0.3)


def test_a_siglip_whose_tower_is_timms(tmp_path):
    peer = randomize(timm.create_model(name := "vit_base_patch16_siglip_224", **TINY))
    state = {f"visual.trunk.{key}": value for key, value in peer.state_dict().items()}
    state["text.text_projection.weight"] = torch.ones(128, 128)
    folder_of(tmp_path, state, dict(timm_model_name=name, timm_model_kwargs=TINY, image_size=16))
    assert_loads_as(tmp_path, peer, 0.4, 0.3)
    (tmp_path / "open_clip_config.json").unlink()
    assert_loads_as(read(tmp_path, heads=2), peer, 0.5, 0.5)
