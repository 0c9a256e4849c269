"""What `save` keeps, warns about and refuses."""

import dataclasses
import json
import os
import warnings
import zipfile

import numpy as np
import pytest

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError, read, save
from keras_vit.checkpoints.formats.conventions import GOOGLE, TORCH_RESNET, crop_fraction, timm_vit
from keras_vit.checkpoints.formats.name_table import _transposed
from keras_vit.config import Preprocessing, hybrid_stem
from keras_vit.config.fields import tagged
from keras_vit.config.metadata import Provenance
from keras_vit.models.weights import LazyArrays, snapshot
from tests.checkpoints.samples import (
    BIT,
    HYBRID,
    VIT,
    assert_same_arrays,
    edit_json,
    random_checkpoint,
    save_quietly,
)
from tests.tiny import randomize, randomized

pytestmark = pytest.mark.one_backend

FORMATS = ["npz", "timm", "transformers"]
NAMES = tuple("abcde")


def vit(**changes):
    return dataclasses.replace(VIT, **changes)


@pytest.mark.parametrize("config", [VIT, BIT, vit(image_size=(8, 32), channels=4, qkv_bias=False, classes=0)])
def test_arrays_survive_a_chain_of_formats_bit_for_bit(tmp_path, config):
    original = checkpoint = random_checkpoint(config)
    for step, format in enumerate([*FORMATS, "npz"]):
        checkpoint = read(save_quietly(checkpoint, tmp_path / str(step), format))
    assert checkpoint.config == config
    assert_same_arrays(checkpoint.arrays, original.arrays)


@pytest.mark.parametrize(
    ("format", "config", "fields"),
    [
        ("npz", vit(pre_logits=True, dropout_rate=0.0), dict(preprocessing=GOOGLE)),
        ("npz", vit(pooling="map", positions="sincos2d"), dict(preprocessing=GOOGLE)),
        (
            "timm",
            vit(position_resize="bicubic_antialias", layer_scale=1e-4),
            dict(preprocessing=timm_vit(16), class_names=NAMES),
        ),
        (
            "timm",
            vit(position_resize="bicubic_antialias", width=49, heads=7, mlp_width=1),
            dict(preprocessing=timm_vit(16)),
        ),
        (
            "transformers",
            vit(position_resize="bicubic", multi_label=True, dropout_rate=0.1),
            dict(class_names=NAMES),
        ),
        ("transformers", dataclasses.replace(BIT, groups=4, **TORCH_RESNET), {}),
    ],
)
def test_what_a_format_holds_comes_back_without_a_warning(tmp_path, format, config, fields):
    checkpoint = random_checkpoint(config, **fields)
    with warnings.catch_warnings(action="error"):
        save(checkpoint, tmp_path / "model", format)
        again = read(tmp_path / "model")
    assert (again.config, again.preprocessing, again.class_names) == (
        config,
        checkpoint.preprocessing,
        checkpoint.class_names,
    )


@pytest.mark.parametrize(
    ("format", "config", "fields", "lost"),
    [
        (
            "npz",
            vit(gelu="exact", norm_epsilon=1e-12),
            {},
            "gelu='exact' becomes 'tanh'; norm_epsilon=1e-12 becomes 1e-06",
        ),
        ("npz", VIT, dict(preprocessing=Preprocessing(mean=(0, 0, 0))), r"mean=\[0.0, 0.0, 0.0\] becomes"),
        ("timm", vit(norm_epsilon=1e-12), {}, "norm_epsilon=1e-12 becomes 1e-06"),
        ("timm", vit(multi_label=True), {}, "multi_label=True becomes False"),
        ("timm", vit(stem=hybrid_stem(())), {}, "stem.kernel_epsilon=1e-05 becomes 1e-08"),
        ("transformers", VIT, dict(preprocessing=GOOGLE), "antialias=False becomes True"),
        (
            "transformers",
            dataclasses.replace(BIT, pool_pads_with_zeros=False),
            {},
            "pool_pads_with_zeros=False",
        ),
    ],
)
def test_what_a_format_lacks_comes_back_and_is_warned_about(tmp_path, format, config, fields, lost):
    with pytest.warns(UserWarning, match=lost):
        save(checkpoint := random_checkpoint(config, **fields), tmp_path / "model", format)
    again = read(tmp_path / "model")
    assert (again.config, again.preprocessing) == (config, checkpoint.preprocessing)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("head", [{}, dict(multi_label=True), dict(regression=True)], ids=str)
def test_preprocessing_names_and_the_kind_of_head_come_back(tmp_path, format, head):
    rule = Preprocessing(mean=(0.1, 0.2, 0.3), keep_aspect=True, crop_fraction=0.7, pixel_max=4095)
    names = tuple(f"größe {index:030}" for index in range(3000))  # More than one zip comment holds.
    checkpoint = random_checkpoint(vit(classes=3000, **head), preprocessing=rule, class_names=names)
    again = read(save_quietly(checkpoint, tmp_path / "model", format))
    assert (again.config, again.preprocessing, again.class_names) == (checkpoint.config, rule, names)


@pytest.mark.parametrize("format", FORMATS)
def test_its_own_names_keep_a_files_head_and_others_replace_it(tmp_path, format):
    checkpoint = random_checkpoint(vit(depth=1), class_names=NAMES)
    path, trained = (
        save_quietly(checkpoint, tmp_path / "model", format),
        checkpoint.arrays["head/dense/kernel"],
    )
    for names, expected in ((NAMES, trained), (NAMES[::-1], trained[:, ::-1]), (tuple("abcdx"), 0 * trained)):
        loaded = snapshot(kv.load_pretrained(path, classes=names))
        assert loaded.class_names == names
        np.testing.assert_array_equal(loaded.arrays["head/dense/kernel"], expected)


def test_a_sigmoid_that_only_the_options_state_comes_back(tmp_path):
    model = randomized(VIT, classifier_activation="sigmoid")
    assert read(save_quietly(model, tmp_path / "a.npz", "npz")).config.multi_label


def test_a_config_that_was_edited_wins_over_the_note(tmp_path):
    save_quietly(random_checkpoint(vit(norm_epsilon=1e-12), preprocessing=GOOGLE), tmp_path, "timm")
    cfg = json.loads((tmp_path / "config.json").read_text())["pretrained_cfg"]
    edit_json(tmp_path / "config.json", pretrained_cfg=cfg | {"mean": [0, 0, 0]})
    again = read(tmp_path)
    assert (again.preprocessing.mean, again.config.norm_epsilon) == ((0, 0, 0), 1e-12)


def test_a_note_of_format_1_is_read(tmp_path):
    path = save_quietly(random_checkpoint(vit(pooling="avg", image_size=(8, 32))), tmp_path / "a.npz", "npz")
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = (
            b'{"keras_vit": 1, "image_size": [8, 32], "regression": true, "reads_first_patch": true}'
        )
    assert read(path).config == vit(pooling="first", image_size=(8, 32), regression=True)


def test_a_users_own_layer_is_refused_by_name(tmp_path):
    class Mine(kv.layers.TransformerBlock):
        pass

    for each in (model := kv.VisionTransformer(VIT, block=Mine), snapshot(model)):
        with pytest.raises(CheckpointError, match="Mine in the layer 'block_0'"):
            save(each, tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("source", "stored"),
    [
        ("/home/alice/vit", ""),
        ("alice/vit", ""),
        ("https://alice:key@host/a.npz?alice", "https://host/a.npz"),
    ],
)
def test_a_keras_file_holds_no_local_path_and_no_secret(tmp_path, source, stored):
    model = kv.load_pretrained(random_checkpoint(VIT, provenance=Provenance(source)))
    model.save(tmp_path / "a.keras")
    with zipfile.ZipFile(tmp_path / "a.keras") as archive:
        assert b"alice" not in archive.read("config.json")
    assert kv.metadata_of(kv.load_pretrained(tmp_path / "a.keras")).provenance.source == stored


@pytest.mark.parametrize(
    ("format", "config", "cause"),
    [
        ("transformers", vit(pre_logits=True), "no place for pre_logits"),
        ("transformers", HYBRID, "no hybrid"),
        ("transformers", vit(pooling="avg", class_token=True), 'only pooling="token"'),
        ("timm", vit(pre_logits=True, classes=0), "no place for pre_logits"),
        ("timm", vit(positions="sincos2d"), "positions='sincos2d' becomes 'none'"),
        ("timm", HYBRID, r"units \(1, 2\)"),
        ("timm", vit(stem=hybrid_stem((), width_factor=0.5)), "wrong shape"),
        ("timm", dataclasses.replace(BIT, groups=4), "groups=4"),
        ("npz", dataclasses.replace(BIT, groups=4), "groups=4"),
        ("npz", dataclasses.replace(BIT, max_pooling=True), "max_pooling=True becomes False"),
        ("transformers", dataclasses.replace(BIT, max_pooling=True), "max_pooling=True becomes False"),
        ("timm", vit(pooling="first"), "global_pool='first'"),
        ("npz", vit(layer_scale=0.1), "no place for block_0/attention_scale/gamma"),
        ("transformers", vit(layer_scale=0.1), "no whole-number mlp_ratio"),
        ("transformers", vit(layer_scale=0.1, mlp_width=48, image_size=(8, 16)), "only for square images"),
        ("transformers", vit(positions="rope"), "no DINOv3 with a head"),
        ("transformers", vit(registers=2), "no place for register_tokens"),
        ("transformers", vit(pooling="map"), "reads only the mean of the patches"),
        ("transformers", vit(embedding_norm=True), "reads only the mean of the patches"),
        (
            "transformers",
            vit(embedding_norm=True, pooling="avg", class_token=True),
            "final_norm=True becomes",
        ),
        ("npz", vit(distillation_token=True), "no place for distillation_token"),
        ("npz", vit(positions="learned_2d"), "no place for position_embedding/rows"),
        ("npz", vit(positions="none"), "positions='none' becomes 'sincos2d'"),
        ("npz", vit(pooling="avg", class_token=True), "pooling='avg' becomes 'token'"),
        ("npz", vit(pooling="avg", norm_after_pooling=True), "norm_after_pooling=True becomes False"),
    ],
)
def test_impossible_structures_are_refused_and_nothing_is_written(tmp_path, format, config, cause):
    with pytest.raises(CheckpointError, match=f"Cannot write this model as {format}: .*{cause}"):
        save(random_checkpoint(config), tmp_path / "new" / "model", format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("role", ["structure", "option", "task", "numerics"])
def test_a_field_that_no_writer_knows_is_never_dropped_silently(tmp_path, format, role):
    later = dataclasses.make_dataclass(
        "Later", [("novelty", int, tagged(0, role))], bases=(kv.ViTConfig,), frozen=True, kw_only=True
    )
    checkpoint = random_checkpoint(later(**dataclasses.asdict(VIT), novelty=3))
    with pytest.raises(CheckpointError, match="novelty=3 becomes"):
        save(checkpoint, tmp_path / "model", format)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("format", "existing"),
    [
        ("npz", "model"),
        ("npz", "model/notes.txt"),
        ("timm", "model"),
        ("timm", "model/config.json"),
        ("transformers", "model/model.safetensors"),
        ("transformers", "model/pytorch_model.bin"),
    ],
)
def test_a_users_files_are_never_overwritten(tmp_path, format, existing):
    (tmp_path / existing).parent.mkdir(exist_ok=True)
    (tmp_path / existing).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="nothing was written"):
        save_quietly(random_checkpoint(VIT), tmp_path / "model", format)
    assert contents(tmp_path) == before


def test_an_earlier_save_is_replaced_whole_and_its_neighbours_stay(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    checkpoint = random_checkpoint(VIT)
    save_quietly(checkpoint, tmp_path, "transformers")
    save_quietly(checkpoint, tmp_path, "transformers")
    for model, format in ((checkpoint, "timm"), (read(tmp_path), "transformers")):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            save(model, tmp_path, format)
    save_quietly(read(tmp_path), tmp_path, "timm", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["README.md", "config.json", "model.safetensors"]
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert_same_arrays(read(tmp_path).arrays, checkpoint.arrays)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("earlier", [False, True])
def test_an_interrupted_save_changes_nothing(tmp_path, format, earlier):
    def interrupt():
        raise KeyboardInterrupt

    checkpoint = random_checkpoint(VIT)
    if earlier:
        save_quietly(checkpoint, tmp_path / "model", format)
    before = contents(tmp_path), os.listdir(tmp_path)
    makers = {name: array.copy for name, array in checkpoint.arrays.items()} | {"head/dense/bias": interrupt}
    with pytest.raises(KeyboardInterrupt):
        save_quietly(dataclasses.replace(checkpoint, arrays=LazyArrays(makers)), tmp_path / "model", format)
    assert (contents(tmp_path), os.listdir(tmp_path)) == before


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match='format="onnx" is not known'):
        save(random_checkpoint(VIT), tmp_path / "model", "onnx")
    with pytest.raises(ValueError, match="name a folder"):
        save_quietly(random_checkpoint(VIT), tmp_path / "model.safetensors", "timm")
    for name in ("model.keras", "model.safetensors"):
        with pytest.raises(ValueError, match=r"end it in \.npz"):
            save(random_checkpoint(VIT), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_adapters_are_merged_and_backbones_lose_their_head(tmp_path):
    model = randomize(kv.with_lora(randomized(VIT), 2))
    assert_same_arrays(
        read(save_quietly(model, tmp_path / "lora", "timm")).arrays, snapshot(kv.merge_lora(model)).arrays
    )
    backbone = kv.load_pretrained(tmp_path / "lora", include_top=False)
    assert read(save_quietly(backbone, tmp_path / "backbone", "transformers")).config.classes == 0


def test_transposing_by_strips_equals_numpy():
    rng = np.random.default_rng(0)
    for shape in [(1, 1), (127, 3), (128, 5), (129, 300), (1000, 17)]:
        matrix = rng.random(shape, "float32")
        np.testing.assert_array_equal(_transposed(matrix), matrix.T, strict=True)


def test_crop_fractions_give_their_size_back():
    assert all(
        int(size / crop_fraction(size, resized)) == resized
        for size in range(1, 520, 3)
        for resized in range(size, 600)
    )
