"""Adapters that PEFT saved give PEFT's logits."""

import hashlib
import json
import shutil

import pytest
import safetensors.numpy

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError, read
from keras_vit.checkpoints.formats.transformers import name_in_files
from tests.checkpoints.peers import assert_agree, randomize, run_torch, timm, torch, transformers
from tests.checkpoints.samples import assert_same_arrays, edit_json
from tests.tiny import pixels

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.one_backend

IMAGES = pixels((16, 16))
SIZES = dict(image_size=16, patch_size=8, hidden_size=24, num_hidden_layers=2, num_attention_heads=3)


def adapted(tmp_path, base="ViTForImageClassification", classes=3, **options):
    """A classifier on a base that was saved as that class, with a random adapter in `adapter/`."""
    config = transformers.ViTConfig(**SIZES, intermediate_size=40, id2label=dict(enumerate("abc")))
    randomize(getattr(transformers, base)(config)).save_pretrained(tmp_path / "base")
    transformers.ViTImageProcessorPil(size=16).save_pretrained(tmp_path / "base")
    model = transformers.ViTForImageClassification.from_pretrained(
        tmp_path / "base", num_labels=classes, ignore_mismatched_sizes=True
    )
    return with_adapter(tmp_path, model, **{"target_modules": ["q_proj", "v_proj"]} | options)


def with_adapter(tmp_path, model, **options):
    peer = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **options))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for value in peer.parameters():
            if value.requires_grad:
                value.add_(0.2 * torch.randn(value.shape, generator=generator))
    peer.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    return peer


@pytest.mark.parametrize(
    "options",
    [
        dict(base="ViTModel", classes=5, modules_to_save=["classifier", "layernorm"]),
        dict(classes=4, modules_to_save=["classifier"], use_rslora=True, bias="all"),
        dict(rank_pattern={"v_proj": 4}, alpha_pattern={r"layers\.1\..*q_proj": 7}, lora_bias=True),
        dict(use_dora=True, target_modules=["k_proj", "o_proj", "fc1", "fc2", "projection", "classifier"]),
    ],
    ids=["new head", "rslora", "patterns", "dora"],
)
def test_an_adapter_is_merged_into_the_base_that_it_names(tmp_path, options):
    peer = adapted(tmp_path, **options)
    model = kv.load_pretrained(tmp_path / "adapter", classifier_activation=None)
    assert_agree(model, IMAGES, run_torch(peer, IMAGES).logits)
    assert kv.metadata_of(model).class_names == (None if "classes" in options else tuple("abc"))


def test_an_adapter_on_timms_model(tmp_path):
    base = randomize(
        timm.create_model("vit_tiny_patch16_224", depth=1, img_size=16, patch_size=8, num_classes=3)
    )
    timm.models.save_for_hf(base, tmp_path / "adapter", safe_serialization=True)
    peer = with_adapter(tmp_path, base, target_modules=["qkv", "proj"], modules_to_save=["head"])
    model = kv.load_pretrained(tmp_path / "adapter", classifier_activation=None)
    assert_agree(model, IMAGES, run_torch(peer, IMAGES))


def test_every_place_and_spelling_gives_the_same_arrays(tmp_path, server):
    adapted(tmp_path, modules_to_save=["classifier"])
    adapter, weights = tmp_path / "adapter", tmp_path / "adapter/adapter_model.safetensors"
    expected = dict(read(adapter).arrays)
    assert_same_arrays(read(weights).arrays, expected)

    start = "base_model.model."
    arrays = safetensors.numpy.load_file(weights)
    old = {
        start + name_in_files(name.removeprefix(start)): torch.tensor(array) for name, array in arrays.items()
    }
    assert f"{start}vit.encoder.layer.0.attention.attention.query.lora_A.weight" in old
    torch.save(old, adapter / "adapter_model.bin")
    weights.unlink()
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="someone/base")
    for folder in ("base", "adapter"):
        for file in (tmp_path / folder).iterdir():
            for revision in ("main", "1" * 40):
                path = f"/someone/{folder}/resolve/{revision}/{file.name}"
                server.files[path] = file.read_bytes()
                server.headers[path] = {
                    "X-Repo-Commit": "1" * 40,
                    "ETag": hashlib.sha1(file.read_bytes()).hexdigest(),
                }
    server.missing = lambda path: (404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "1" * 40})
    assert_same_arrays(read("someone/adapter").arrays, expected)
    server.requests.clear()
    assert_same_arrays(read("someone/adapter").arrays, expected)
    assert server.requests == []

    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone")
    with pytest.raises(CheckpointError, match="its base model, '/gone', is neither"):
        read(adapter)
    shutil.copytree(tmp_path / "base", adapter, dirs_exist_ok=True)
    assert_same_arrays(read(adapter).arrays, expected)


def test_what_cannot_be_merged_is_refused_by_name(tmp_path):
    peer, path = adapted(tmp_path), tmp_path / "adapter/adapter_config.json"
    original = json.loads(path.read_text())
    for changes, cause in [
        ({"peft_type": "LOHA"}, "peft_type='LOHA'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 1]]}, "layer_replication="),
        ({"alpha_pattern": {"(.*)*x": 1}}, "too complex"),
    ]:
        path.write_text(json.dumps(original | changes))
        with pytest.raises(CheckpointError, match=f"{cause}.*merge_and_unload"):
            read(tmp_path / "adapter")

    path.write_text(json.dumps(original))
    narrow = transformers.ViTConfig(**SIZES | {"hidden_size": 12})
    transformers.ViTForImageClassification(narrow).save_pretrained(tmp_path / "base")
    with pytest.raises(CheckpointError, match="do not fit that layer"):
        read(tmp_path / "adapter")
    torch.save(peer.state_dict(), tmp_path / "whole.pth")
    with pytest.raises(CheckpointError, match="holds LoRA layers"):
        read(tmp_path / "whole.pth")
