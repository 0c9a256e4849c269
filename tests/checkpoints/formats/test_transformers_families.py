"""DINOv2, DINOv3, MAE, SigLIP and CLIP, with every weight random, beside transformers."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError, read, save
from keras_vit.checkpoints.containers.tensor import Tensor
from keras_vit.checkpoints.reading import reopen
from tests.checkpoints.peers import TOLERANCE, assert_agree, randomize, run_torch, torch, transformers
from tests.checkpoints.samples import assert_same_arrays, edit_json, random_checkpoint
from tests.systems import WINDOWS
from tests.tiny import pixels, run

# isort: split
# After `peers`, which skips this file where that module would be left half imported.
from tests.checkpoints.formats.test_transformers import NAMES, reopened

pytestmark = pytest.mark.filterwarnings("error::UserWarning:keras_vit", "error:.*usable head")
one_backend = pytest.mark.one_backend

SIZES = dict(image_size=16, patch_size=4, hidden_size=24, num_hidden_layers=2, num_attention_heads=3)
TEXT = dict(hidden_size=24, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=9)
DECODER = dict(decoder_hidden_size=16, decoder_num_hidden_layers=1, decoder_intermediate_size=8)
# On Windows, transformers cannot read the empty tensor of a model without registers.
GATED = dict(use_gated_mlp=True, hidden_act="silu", num_register_tokens=int(WINDOWS))


def written(folder, class_name, **changes):
    """A random model of that class, saved by transformers with a processor for 16 px."""
    cls = getattr(transformers, class_name)
    values = SIZES | ({} if class_name.startswith("Dinov2") else {"intermediate_size": 40}) | changes
    if cls.config_class.model_type in ("clip", "siglip"):
        text = TEXT | dict(bos_token_id=0, eos_token_id=2)
        values = dict(vision_config=values, text_config=text, projection_dim=10)
    peer = randomize(cls(cls.config_class(**values, id2label=dict(enumerate(NAMES)))))
    peer.save_pretrained(folder)
    transformers.ViTImageProcessorPil(size=changes.get("image_size", 16)).save_pretrained(folder)
    return peer


def output_of(peer, images):
    """The logits, or else the family's own embedding."""
    options = {} if peer.config.model_type.startswith("dino") else {"interpolate_pos_encoding": True}
    if hasattr(peer, "text_model"):
        peer.forward = peer.get_image_features
    if peer.config.model_type == "vit_mae":
        peer, peer.config.mask_ratio = peer.base_model, 0.0
    result = run_torch(peer, images, **options)
    found = [result[name] for name in ("logits", "image_embeds", "pooler_output") if name in result]
    if found:
        return found[0]
    return result.last_hidden_state.mean(1) if "Siglip" in type(peer).__name__ else result[0][:, 0]


# Between them the first four have every new layer, so only they run on each backend.
CASES = [
    ("Dinov2WithRegistersForImageClassification", dict(use_swiglu_ffn=True)),
    ("DINOv3ViTModel", dict(num_register_tokens=2, rope_theta=30.0)),
    ("SiglipModel", dict(image_size=18)),
    ("CLIPModel", {}),
    *(
        pytest.param(*case, marks=one_backend)
        for case in [
            ("Dinov2Model", dict(mlp_ratio=2, layerscale_value=0.1, qkv_bias=False)),
            ("Dinov2ForImageClassification", dict(hidden_act="gelu_new")),
            ("DINOv3ViTModel", dict(GATED, key_bias=True, query_bias=False, proj_bias=False)),
            ("ViTMAEForPreTraining", DECODER),
            ("SiglipVisionModel", dict(vision_use_head=False)),
            ("SiglipForImageClassification", {}),
            ("CLIPVisionModel", dict(hidden_act="gelu")),
            ("CLIPVisionModelWithProjection", dict(projection_dim=6)),
            ("CLIPForImageClassification", {}),
        ]
    ),
]


@pytest.mark.parametrize(("class_name", "changes"), CASES)
def test_outputs_match_in_both_directions(tmp_path, class_name, changes):
    peer = written(tmp_path / "theirs", class_name, **changes)
    model = kv.load_pretrained(tmp_path / "theirs", classifier_activation=None)
    images = pixels(model.input_shape[1:3])
    ours = assert_agree(model, images, output_of(peer, images))

    save(model, tmp_path / "ours", "transformers")
    options = {"add_pooling_layer": False} if "MAE" in class_name else {}
    again = output_of(reopened(tmp_path / "ours", **options), images)
    np.testing.assert_allclose(again, ours, rtol=0, atol=TOLERANCE)
    theirs, back = read(tmp_path / "theirs"), read(tmp_path / "ours")
    assert_same_arrays(back.arrays, theirs.arrays)
    assert back.class_names == theirs.class_names == (NAMES if "Classification" in class_name else None)


@one_backend
@pytest.mark.parametrize(
    "class_name", ["Dinov2Model", "Dinov2WithRegistersModel", "DINOv3ViTModel", "SiglipModel", "CLIPModel"]
)
def test_embed_gives_the_familys_embedding_at_another_size(tmp_path, class_name):
    changes = dict(mlp_bias=False, query_bias=False, value_bias=False) if "v3" in class_name else {}
    peer, images = written(tmp_path, class_name, **changes), pixels((12, 28))
    model = kv.load_pretrained(tmp_path, input_shape=(12, 28, 3))
    np.testing.assert_allclose(kv.embed(model, images), output_of(peer, images), rtol=0, atol=TOLERANCE)


@one_backend
@pytest.mark.parametrize(("class_name", "changes"), CASES)
def test_a_wrapped_state_dict_without_its_config_gives_the_same_model(tmp_path, class_name, changes):
    state = written(tmp_path / "theirs", class_name, **changes).state_dict()
    torch.save({"state_dict": {f"module.{name}": value for name, value in state.items()}}, tmp_path / "a.pth")
    averages = class_name in ("SiglipForImageClassification", "CLIPForImageClassification")
    with pytest.warns(UserWarning, match="no config.json"):
        bare = read(tmp_path / "a.pth", heads=3, pooling="avg" if averages else None)
    described = read(tmp_path / "theirs")
    assert_same_arrays(bare.arrays, described.arrays)
    for name in ("pooling", "positions", "position_resize", "norm_epsilon", "position_grid"):
        assert getattr(bare.config, name) == getattr(described.config, name)


@one_backend
def test_dinov2_keeps_its_table_at_the_processors_size(tmp_path):
    peer = written(tmp_path / "theirs", "Dinov2Model", image_size=28)
    transformers.BitImageProcessorPil(size=18, crop_size=16, image_mean=0.5, image_std=0.5).save_pretrained(
        tmp_path / "theirs"
    )
    model, images = kv.load_pretrained(tmp_path / "theirs"), pixels((16, 16))
    assert_agree(model, images, output_of(peer, images))
    save(model, tmp_path / "ours", "transformers")
    ours, theirs = (
        safetensors.numpy.load_file(tmp_path / n / "model.safetensors") for n in ("ours", "theirs")
    )
    theirs["embeddings.mask_token"] = np.zeros_like(theirs["embeddings.mask_token"])
    assert_same_arrays(ours, theirs)
    assert read(tmp_path / "ours").config == kv.metadata_of(model).config


@one_backend
@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        ("Dinov2Model", dict(classes=5)),
        ("Dinov2WithRegistersModel", dict(classes=5, pooling="avg", class_token=True)),
        ("CLIPVisionModelWithProjection", {}),
    ],
)
def test_what_was_trained_here_is_written_exactly(tmp_path, class_name, changes):
    """DINOv2's classifier has twice the inputs of these heads, and CLIP has no patch bias."""
    written(tmp_path / "theirs", class_name)
    checkpoint = random_checkpoint(dataclasses.replace(read(tmp_path / "theirs").config, **changes))
    save(checkpoint, tmp_path / "ours", "transformers")
    model, images = kv.load_pretrained(checkpoint, classifier_activation=None), pixels((16, 16))
    assert_agree(model, images, output_of(peer := reopened(tmp_path / "ours"), images))
    assert read(tmp_path / "ours").config == checkpoint.config
    if changes:
        randomize(peer).save_pretrained(tmp_path / "ours")
        assert read(tmp_path / "ours").config.pooling == "token_avg"


@one_backend
@pytest.mark.parametrize(
    ("class_name", "changes", "unread"),
    [
        ("SiglipModel", {}, "text_model."),
        ("CLIPModel", {}, "text_"),
        ("ViTMAEForPreTraining", DECODER, "decoder."),
    ],
)
def test_a_new_head_keeps_the_embedding_and_other_towers_stay_unread(
    tmp_path, monkeypatch, class_name, changes, unread
):
    written(tmp_path, class_name, **changes)
    sizes, original = [], Tensor.read
    monkeypatch.setattr(Tensor, "read", lambda *args: sizes.append((x := original(*args)).size) or x)
    model = kv.load_pretrained(tmp_path, classes=["cat", "dog"])
    checkpoint = read(tmp_path)
    assert kv.metadata_of(model).config == dataclasses.replace(checkpoint.config, classes=2)
    assert sum(sizes) == kv.models.cost(checkpoint.config).parameters
    content, folder = reopen(checkpoint.provenance)
    assert any(name.startswith(unread) for name in content.tensors) and folder.find(["config.json"])


@one_backend
@pytest.mark.parametrize("class_name", ["SiglipVisionModel", "CLIPVisionModel"])
def test_a_users_head_on_a_tower_must_say_what_it_reads(tmp_path, class_name):
    peer, head = written(tmp_path, class_name), randomize(torch.nn.Linear(24, 5))
    torch.save(torch.nn.ModuleDict({"backbone": peer, "fc": head}).state_dict(), tmp_path / "mine.pth")
    with pytest.warns(UserWarning, match="Taking fc as the classifier"):
        with pytest.raises(CheckpointError, match="does not show what its head reads"):
            read(tmp_path / "mine.pth")
        checkpoint, images = read(tmp_path / "mine.pth", pooling="pooler"), pixels((16, 16))
    model = kv.load_pretrained(checkpoint, classifier_activation=None)
    assert_agree(model, images, head(output_of(peer, images)).detach())


@one_backend
def test_a_lora_adapter_on_dinov2_is_merged(tmp_path):
    peft = pytest.importorskip("peft")
    written(tmp_path / "base", "Dinov2Model")
    base = transformers.Dinov2ForImageClassification.from_pretrained(tmp_path / "base")
    targets = r".*\.(q_proj|query|fc1)"
    settings = peft.LoraConfig(
        r=2, target_modules=targets, modules_to_save=["classifier"], init_lora_weights=False
    )
    (peer := peft.get_peft_model(base, settings)).save_pretrained(tmp_path / "adapter")
    model, images = kv.load_pretrained(tmp_path / "adapter", classifier_activation=None), pixels((16, 16))
    np.testing.assert_allclose(run(model, images), run_torch(peer, images).logits, rtol=0, atol=TOLERANCE)


@one_backend
def test_clips_early_files_and_dinov3s_processor(tmp_path):
    written(tmp_path, "CLIPModel")
    expected, values = read(tmp_path).config, json.loads((tmp_path / "config.json").read_text())
    edit_json(
        tmp_path / "config.json", vision_config_dict=values["vision_config"], vision_config={"patch_size": 2}
    )
    arrays = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    arrays["vision_model.embeddings.position_ids"] = np.arange(17)[None]
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    (processor := transformers.DINOv3ViTImageProcessor(size=16)).save_pretrained(tmp_path)
    checkpoint, photo = read(tmp_path), Image.fromarray(pixels((45, 68))[0].astype("uint8"))
    assert checkpoint.config == expected
    ours = kv.data.prepare_image(
        photo, kv.data.InputSpec((16, 16), 3, checkpoint.preprocessing, rescale=True)
    )
    theirs = processor(photo, return_tensors="np").pixel_values[0].transpose(1, 2, 0)
    # It resizes floats, where Pillow rounds to a level of 255 after each axis.
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1 / 255 / 0.224)


@one_backend
@pytest.mark.parametrize(
    ("class_name", "changes", "cause"),
    [
        ("SiglipVisionModel", dict(model_type="siglip2_vision_model"), "NaFlex"),
        ("SiglipModel", dict(model_type="siglip2"), "NaFlex"),
        ("CLIPModel", dict(model_type="clip_text_model"), "a 'clip_text_model' model"),
        (
            "CLIPModel",
            dict(vision_config={"hidden_act": "relu"}),
            "vision_config in config.json has hidden_act='relu'",
        ),
        ("DINOv3ViTModel", dict(use_gated_mlp=True), "hidden_act='gelu'"),
        ("DINOv3ViTModel", dict(key_bias=True), "missing: layer.0.attention.k_proj.bias"),
        ("Dinov2Model", dict(image_size=[16, 32]), "image_size=.*square"),
        ("Dinov2Model", dict(use_swiglu_ffn=True), "no place for block_0/mlp/gate"),
        ("Dinov2Model", dict(mlp_ratio=-1), "mlp_ratio=-1"),
    ],
)
def test_what_is_not_reproduced_is_refused_by_name(tmp_path, class_name, changes, cause):
    written(tmp_path, class_name)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        read(tmp_path)
