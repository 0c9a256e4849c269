"""transformers writes, we read; we write, transformers reads."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError, read, save
from keras_vit.config import Preprocessing
from keras_vit.models.build import assemble
from tests.checkpoints.peers import TOLERANCE, assert_agree, randomize, run_torch, torch, transformers
from tests.checkpoints.samples import VIT, assert_same_arrays, edit_json, random_checkpoint, save_quietly
from tests.tiny import pixels

NAMES = ("ant", "bee", "cat", "dog", "éland")
ENCODER = dict(
    image_size=16,
    patch_size=4,
    hidden_size=24,
    num_hidden_layers=2,
    num_attention_heads=3,
    intermediate_size=40,
)
RESNET = dict(embedding_size=12, hidden_sizes=[32, 64], depths=[2, 1], num_groups=2)


def written(folder, class_name, **changes):
    """A random model of that class, saved by transformers."""
    cls = getattr(transformers, class_name)
    sizes = RESNET if class_name.startswith("Bit") else ENCODER
    peer = randomize(cls(cls.config_class(**sizes | changes, id2label=dict(enumerate(NAMES)))))
    peer.save_pretrained(folder)
    side = 32 if class_name.startswith("Bit") else 16
    transformers.ViTImageProcessorPil(size={"height": side, "width": side}).save_pretrained(folder)
    return peer


def reopened(folder, **options):
    """The class that the folder names, loaded with no key missing or left over."""
    (class_name,) = json.loads((folder / "config.json").read_text())["architectures"]
    peer, report = getattr(transformers, class_name).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return peer


@pytest.mark.parametrize(
    ("class_name", "other_size"),
    [
        ("ViTForImageClassification", (12, 28)),
        ("DeiTForImageClassificationWithTeacher", (8, 32)),
        ("BitForImageClassification", (27, 50)),
    ],
)
def test_logits_match_in_both_directions_at_two_sizes(tmp_path, class_name, other_size):
    peer = written(tmp_path / "theirs", class_name)
    resize = {} if class_name.startswith("Bit") else {"interpolate_pos_encoding": True}
    for shape in (None, (*other_size, 3)):
        model = kv.load_pretrained(tmp_path / "theirs", input_shape=shape, classifier_activation=None)
        images = pixels(model.input_shape[1:3])
        ours = assert_agree(model, images, run_torch(peer, images, **resize).logits)
        save(model, tmp_path / "ours", "transformers")
        again = reopened(tmp_path / "ours")
        np.testing.assert_allclose(run_torch(again, images).logits, ours, rtol=0, atol=TOLERANCE)
        assert tuple(again.config.id2label.values()) == NAMES


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("class_name", "changes", "output"),
    [
        ("ViTModel", dict(qkv_bias=False, hidden_act="gelu_new", layer_norm_eps=1e-2), "pooler_output"),
        ("DeiTForImageClassification", dict(num_channels=1, image_size=[8, 20]), "logits"),
        ("BitModel", {}, "pooler_output"),
    ],
)
def test_base_models_and_options(tmp_path, class_name, changes, output):
    peer = written(tmp_path / "theirs", class_name, **changes)
    checkpoint = read(tmp_path / "theirs")
    model = assemble(checkpoint, kv.metadata.Options(classifier_activation=None))
    images = pixels(checkpoint.config.image_size, channels=checkpoint.config.channels)
    ours = assert_agree(model, images, run_torch(peer, images)[output].flatten(1))
    save(model, tmp_path / "ours", "transformers")
    again = run_torch(reopened(tmp_path / "ours"), images)[output].flatten(1)
    np.testing.assert_allclose(again, ours, rtol=0, atol=TOLERANCE)


@pytest.mark.one_backend
def test_deit_base_model_loses_only_its_pooler(tmp_path):
    peer = written(tmp_path / "theirs", "DeiTModel")
    save(read(tmp_path / "theirs"), tmp_path / "ours", "transformers")
    again, images = reopened(tmp_path / "ours", add_pooling_layer=False), pixels((16, 16))
    assert torch.equal(run_torch(again, images).last_hidden_state, run_torch(peer, images).last_hidden_state)


def _shard_as_bin(peer, folder):
    state = safetensors.torch.load_file(folder / "model.safetensors")
    places = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
    for shard in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.one_backend
@pytest.mark.parametrize("class_name", ["ViTModel", "DeiTForImageClassificationWithTeacher", "BitModel"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_way_of_storing_gives_the_same_arrays(tmp_path, class_name, dtype):
    peer = written(tmp_path, class_name).to(getattr(torch, dtype))
    peer.float().save_pretrained(tmp_path)
    expected = dict(read(tmp_path).arrays)
    peer.to(getattr(torch, dtype))
    ways = {
        "safetensors": lambda: peer.save_pretrained(tmp_path),
        "sharded bin": lambda: _shard_as_bin(peer, tmp_path) or (tmp_path / "model.safetensors").unlink(),
        "bin": lambda: torch.save(peer.state_dict(), tmp_path / "pytorch_model.bin"),
        "sharded": lambda: peer.save_pretrained(tmp_path, max_shard_size=4000),
        "new names": lambda: peer.save_pretrained(tmp_path, save_original_format=False),
    }
    for way, store in ways.items():
        store()
        assert (tmp_path / "model.safetensors").exists() == (way in ("safetensors", "new names"))
        assert_same_arrays(read(tmp_path).arrays, expected)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        ("ViTForImageClassification", dict(hidden_size=192)),
        ("BitModel", dict(embedding_size=32, hidden_sizes=[128, 256], num_groups=32)),
    ],
)
def test_a_file_without_its_config_is_inferred_with_a_warning(tmp_path, class_name, changes):
    written(tmp_path, class_name, **changes)
    described = read(tmp_path / "model.safetensors")
    (tmp_path / "config.json").unlink()
    with pytest.warns(UserWarning, match="no config.json"):
        bare = read(tmp_path / "model.safetensors")
    assert dataclasses.replace(bare.config, image_size=described.config.image_size) == described.config
    assert_same_arrays(bare.arrays, described.arrays)


def _assert_same_input(folder, processor):
    """What the model's first layer gets from a photo equals the processor's `pixel_values`."""
    checkpoint = read(folder)
    rule, photo = checkpoint.preprocessing, Image.fromarray(pixels((45, 68))[0].astype("uint8"))
    ours = kv.data.prepare_image(
        photo, kv.data.InputSpec(checkpoint.config.image_size, 3, rule, rescale=True)
    )
    theirs = processor(photo, return_tensors="np").pixel_values[0].transpose(1, 2, 0)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-4)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("ViT", dict(size=16)),
        ("ViT", dict(size=16, do_rescale=False, image_mean=[100, 110, 120], image_std=[50, 60, 70])),
        ("ViT", dict(size={"height": 16, "width": 16}, do_normalize=False, resample=1)),
        ("DeiT", dict(size=19, crop_size=16)),
        ("ViT", dict(size=24)),
        ("CLIP", dict(size=18, crop_size=16)),
        ("Siglip", dict(size=[16, 16])),
        ("Beit", dict(size=16)),
        ("Segformer", dict(size=16)),
        ("MobileNetV2", dict(size=20, crop_size=16)),
        ("ConvNext", dict(size=16, crop_pct=0.8)),
        ("Levit", dict(size=16, crop_size=16)),
        ("PoolFormer", dict(size=16, crop_size=16)),
        ("EfficientNet", dict(size=16, rescale_offset=True, rescale_factor=1 / 127.5)),
        ("Bit", dict(size=21, crop_size=16)),
        ("Bit", dict(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}, resample=2)),
    ],
)
def test_preprocessing_equals_the_processor_in_both_directions(tmp_path, kind, values):
    theirs = save_quietly(random_checkpoint(VIT), tmp_path / "theirs", "transformers")
    (theirs / "preprocessor_config.json").write_text(
        json.dumps({"feature_extractor_type": f"{kind}FeatureExtractor"} | values)
    )
    _assert_same_input(theirs, getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(theirs))
    save(read(theirs), tmp_path / "ours", "transformers")
    assert (
        read(tmp_path / "ours").preprocessing == read(theirs).preprocessing != Preprocessing(antialias=False)
    )
    _assert_same_input(
        theirs, transformers.AutoImageProcessor.from_pretrained(tmp_path / "ours", backend="pil")
    )


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("class_name", "changes"),
    [
        ("ViTModel", dict(hidden_act="relu")),
        ("ViTModel", dict(pooler_act="relu")),
        ("ViTModel", dict(patch_size=[4, 8])),
        ("BitModel", dict(global_padding="SAME")),
        ("BitModel", dict(layer_type="bottleneck")),
        ("BitModel", dict(output_stride=4)),
    ],
)
def test_options_that_would_change_the_answer_are_refused(tmp_path, class_name, changes):
    written(tmp_path, class_name)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(CheckpointError, match=f"config.json has {next(iter(changes))}="):
        read(tmp_path)


@pytest.mark.one_backend
@pytest.mark.parametrize(("own", "processed"), [(16, 28), (16, 10), (18, 18), (18, 27)])
def test_the_processors_size_is_followed_and_an_edge_is_dropped(tmp_path, own, processed):
    peer = written(tmp_path / "theirs", "ViTForImageClassification", image_size=own)
    transformers.ViTImageProcessorPil(size=processed).save_pretrained(tmp_path / "theirs")
    # Another size starts from the stored positions, not from the processor's.
    for side, shape in ((24, (24, 24, 3)), (processed, None)):
        model = kv.load_pretrained(tmp_path / "theirs", input_shape=shape, classifier_activation=None)
        images = pixels((side, side))
        ours = assert_agree(model, images, run_torch(peer, images, interpolate_pos_encoding=True).logits)
    save(model, tmp_path / "ours", "transformers")
    np.testing.assert_allclose(run_torch(reopened(tmp_path / "ours"), images).logits, ours, atol=TOLERANCE)
    assert read(save_quietly(model, tmp_path / "ours.npz", "npz")).config.image_size == (side, side)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("values", "lost"),
    [
        (dict(size={"longest_edge": 20}), "longest_edge"),
        (dict(size=12, do_center_crop=True, crop_size=16), "a resize to"),
        (dict(resample=5), "Hamming"),
        (dict(image_processor_type="MobileViTImageProcessor"), "only 'MobileViTImageProcessor' has"),
    ],
)
def test_a_step_that_cannot_be_followed_is_refused_unless_the_user_prepares_the_pixels(
    tmp_path, values, lost
):
    save_quietly(random_checkpoint(VIT), tmp_path, "transformers")
    edit_json(tmp_path / "preprocessor_config.json", **values)
    # As another library saves it, without our note.
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(safetensors.torch.save(safetensors.torch.load(weights.read_bytes())))
    with pytest.raises(kv.checkpoints.CheckpointError, match=f"{lost}.* cannot be followed"):
        read(tmp_path)
    assert kv.load_pretrained(tmp_path, include_preprocessing=False).input_shape == (None, 16, 16, 3)


@pytest.mark.one_backend
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_nested_processor_and_one_that_does_not_resize(tmp_path):
    save_quietly(random_checkpoint(VIT), tmp_path, "transformers")
    (tmp_path / "preprocessor_config.json").unlink()
    nested = {"image_processor": {"do_resize": False, "image_mean": 0.25}}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    assert (read(tmp_path).config.image_size, read(tmp_path).preprocessing.mean) == ((16, 16), (0.25,) * 3)


@pytest.mark.one_backend
@pytest.mark.parametrize("numbers", [(1, 2, 3, 4, 5), (0, 2, 10, 11, 200), (-1, 0, 1, 2, 3)])
def test_any_numbering_of_the_labels(tmp_path, numbers):
    written(tmp_path, "ViTForImageClassification")
    edit_json(tmp_path / "config.json", id2label=dict(zip(numbers[::-1], NAMES[::-1], strict=True)))
    assert transformers.AutoConfig.from_pretrained(tmp_path).num_labels == 5
    assert read(tmp_path).class_names == NAMES


@pytest.mark.one_backend
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_regression_head_gives_its_values_and_stays_one(tmp_path, outputs):
    config = transformers.ViTConfig(**ENCODER, num_labels=outputs, problem_type="regression")
    (peer := randomize(transformers.ViTForImageClassification(config))).save_pretrained(tmp_path / "theirs")
    transformers.ViTImageProcessorPil(size=16).save_pretrained(tmp_path / "theirs")
    model, images = kv.load_pretrained(tmp_path / "theirs"), pixels((16, 16))
    assert_agree(model, images, run_torch(peer, images).logits)
    with pytest.raises(ValueError, match="regression"):
        kv.classify(model, images)
    for format in ("npz", "timm", "transformers"):
        assert read(save_quietly(model, tmp_path / format, format)).config.regression
    assert reopened(tmp_path / "transformers").config.problem_type == "regression"
