"""Weights as training scripts save them give the logits of the model that was trained."""

import argparse
import collections
import copy
import enum
import pathlib
import random

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError, read
from tests.checkpoints.peers import assert_agree, randomize, run_torch, timm, torch, transformers
from tests.checkpoints.samples import assert_same_arrays
from tests.tiny import pixels

torchvision = pytest.importorskip("torchvision")
pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("ignore:.*It is read with")]

nn, IMAGES = torch.nn, pixels((16, 16))
SIZES = dict(image_size=16, patch_size=8, hidden_size=192, num_hidden_layers=1, num_attention_heads=3)


def from_timm(seed=0, **changes):
    sizes = dict(depth=1, img_size=16, patch_size=8, mlp_ratio=0.25, num_classes=3)
    return randomize(timm.create_model("vit_tiny_patch16_224", **sizes | changes), seed)


def from_transformers(class_name="ViTForImageClassification", **options):
    config = transformers.ViTConfig(**SIZES, intermediate_size=48, num_labels=3)
    return randomize(getattr(transformers, class_name)(config, **options))


def from_torchvision(**changes):
    return randomize(torchvision.models.VisionTransformer(16, 8, 2, 3, 192, 48, num_classes=3, **changes))


def saved(tmp_path, content, name="best.pth", **options):
    torch.save(content, tmp_path / name, **options)
    return tmp_path / name


def assert_loads_as(source, peer, images=IMAGES, **arguments):
    model = kv.load_pretrained(source, classifier_activation=None, **arguments)
    rule = kv.metadata_of(model).preprocessing
    output = run_torch(peer, images, rule.mean, rule.std)
    assert_agree(model, images, getattr(output, "logits", output))


def prefixed(prefix, module):
    return {prefix + name: value for name, value in module.state_dict().items()}


class Phase(enum.Enum):
    TRAIN = 1


class AttributeDict(dict):
    pass


def training_state(peer):
    optimizer = torch.optim.AdamW(peer.parameters())
    for parameter in peer.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])
    cyclic = []
    cyclic.append(cyclic)
    return {
        "optimizer_states": [optimizer.state_dict()],
        "scheduler": scheduler,
        "args": argparse.Namespace(out=pathlib.Path("runs"), gp=True, mean="imagenet", model=3, img_size=[]),
        "hyper_parameters": AttributeDict(
            loss=nn.CrossEntropyLoss, device=torch.device("cpu"), phase=Phase.TRAIN
        ),
        "best": [np.float64(0.9), torch.tensor(0.9), torch.ones(2, dtype=torch.complex64), 10**400, 1j],
        "rng": (random.getstate(), np.random.get_state(), np.random.default_rng(0), torch.get_rng_state()),
        "history": collections.defaultdict(list, {(1, "a"): {1, 2}, 0.5: frozenset("a"), None: bytearray(2)}),
        "message_hub": collections.deque([np.zeros(400_000), cyclic, range(3), torch.float16]),
        "odd": [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.uint16)],
    }


@pytest.mark.parametrize(("zipped", "protocol"), [(True, 2), (True, 5), (False, 2)])
def test_any_training_state_is_passed_over(tmp_path, zipped, protocol):
    peer = from_timm()
    content = {"state_dict": prefixed("model.", peer) | {"criterion.weight": torch.ones(3)}}
    options = dict(pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_loads_as(saved(tmp_path, content | training_state(peer), "last.ckpt", **options), peer)


@pytest.mark.parametrize("make", [from_timm, from_transformers, from_torchvision])
def test_any_key_and_prefix_give_the_plain_files_arrays(tmp_path, make):
    peer, rng = make(), random.Random(0)
    expected = dict(read(saved(tmp_path, peer.state_dict())).arrays)
    words = ["module", "_orig_mod", "model", "net", "backbone", "encoder", "0", "head", "visual", "trunk"]
    for _ in range(20):
        content = prefixed("".join(f"{word}." for word in rng.choices(words, k=rng.randrange(4))), peer)
        for key in rng.choices(["state_dict", "weights", "model", 0, "checkpoint"], k=rng.randrange(3)):
            content = {key: content, "epoch": 3}
        assert_same_arrays(read(saved(tmp_path, content, "model.pt")).arrays, expected)
    compiled_blocks = {
        name.replace(".0.", ".0._orig_mod.", 1): value for name, value in peer.state_dict().items()
    }
    for content in (peer, {"model": nn.DataParallel(peer)}, [peer.state_dict(), 3], compiled_blocks):
        assert_same_arrays(read(saved(tmp_path, content)).arrays, expected)


def test_timms_checkpoint_gives_the_averaged_weights_and_follows_its_arguments(tmp_path):
    options = dict(img_size=(16, 28), num_heads=6, act_layer="gelu_tanh", fc_norm=False)
    peer = from_timm(global_pool="avg", **options)
    average = timm.utils.ModelEmaV3(peer)
    randomize(average.module, seed=1)
    args = argparse.Namespace(
        model="deit_tiny_patch16_224", gp="avg", model_kwargs=options, std=[0.3], crop_pct=1.0
    )
    optimizer = torch.optim.AdamW(peer.parameters())
    timm.utils.CheckpointSaver(peer, optimizer, args, average, checkpoint_dir=tmp_path).save_checkpoint(
        0, 1.0
    )
    path, images = tmp_path / "model_best.pth.tar", pixels((16, 28))
    assert_loads_as(path, average.module, images)
    checkpoint = read(path, key="state_dict")
    assert_loads_as(checkpoint, peer, images)
    rule = checkpoint.preprocessing
    assert (rule.mean, rule.std, rule.crop_fraction) == ((0.485, 0.456, 0.406), (0.3,) * 3, 1.0)


def test_which_of_several_models_is_read(tmp_path):
    wanted, other = from_timm(), from_timm(seed=1)
    expected = dict(read(saved(tmp_path, wanted.state_dict())).arrays)
    ours, theirs, steps = wanted.state_dict(), other.state_dict(), torch.tensor(3)
    averaged = torch.optim.swa_utils.AveragedModel(wanted).state_dict()
    for content in [
        {"model": theirs, "model_ema": ours},
        {"model": theirs, "smoothed": averaged},
        {"state_dict": prefixed("model.", other) | prefixed("model_ema.module.", wanted)},
        {"ema": prefixed("online_model.", other) | prefixed("ema_model.", wanted)},
        theirs | prefixed("ema.", wanted),
        {"teacher": theirs, "model": ours},
        {"current_model_state": theirs, "state_dict": ours},
        # mmengine swaps the averaged weights into state_dict.
        {"ema_state_dict": prefixed("module.", other) | {"steps": steps}, "state_dict": ours},
    ]:
        assert_same_arrays(read(saved(tmp_path, content)).arrays, expected)

    path = saved(tmp_path, {"student": prefixed("module.", other), "teacher": ours})
    with pytest.raises(CheckpointError, match=r"2 models, under 'student.module', 'teacher'.*key="):
        read(path)
    assert_same_arrays(read(path, key="teacher").arrays, expected)
    with pytest.raises(CheckpointError, match='no model under key="ema"'):
        read(path, key="ema")


def behind_dropout(inputs=192, **options):
    return randomize(nn.Sequential(nn.Dropout(0.5), nn.Linear(inputs, 4, **options)))


@pytest.mark.parametrize(
    ("make", "attribute"),
    [(from_timm, "head"), (from_transformers, "classifier"), (from_torchvision, "heads")],
)
def test_a_head_behind_dropout(tmp_path, make, attribute):
    peer = make()
    setattr(peer, attribute, behind_dropout())
    with pytest.warns(UserWarning, match=f"Taking {attribute}.1 as the classifier"):
        assert_loads_as(saved(tmp_path, peer.state_dict()), peer)


def test_a_replaced_head_overrules_the_config(tmp_path):
    peer = from_transformers()
    peer.config.id2label, peer.classifier = dict(enumerate("abc")), behind_dropout(bias=False)
    peer.save_pretrained(tmp_path)
    with pytest.warns(UserWarning):
        assert_loads_as(tmp_path, peer)
        assert read(tmp_path).class_names is None


def test_a_wrappers_own_head(tmp_path):
    bit = timm.create_model("resnetv2_50x1_bit", channels=[128], stem_chs=32, num_classes=0)
    for body, width in ((from_timm(num_classes=0), 192), (randomize(bit), 128)):
        peer = nn.Sequential(collections.OrderedDict(backbone=body, out=behind_dropout(width)))
        stale = randomize(copy.deepcopy(peer), seed=1)
        path = saved(tmp_path, {"state_dict": prefixed("", stale) | prefixed("ema_", peer)})
        with pytest.warns(UserWarning):
            assert_loads_as(path, peer, input_shape=(16, 16, 3))


def test_a_head_on_transformers_base_model_reads_the_token_or_the_pooler(tmp_path):
    body, head = from_transformers("ViTModel"), behind_dropout()
    path = saved(tmp_path, prefixed("vit.", body) | prefixed("out.", head))
    output = run_torch(body, IMAGES)
    with pytest.warns(UserWarning, match="Taking out.1"), torch.no_grad():
        with pytest.raises(CheckpointError, match="does not show which the head reads"):
            read(path)
        token = kv.load_pretrained(path, pooling="token", classifier_activation=None)
        assert_agree(token, IMAGES, head(output.last_hidden_state[:, 0]))
        pooler = kv.load_pretrained(read(path, pooling="pooler"), classifier_activation=None)
        assert_agree(pooler, IMAGES, head(output.pooler_output))


def test_a_backbone_loads_whatever_the_head(tmp_path):
    peer = from_timm(num_classes=0)
    mlp = nn.Sequential(nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 3))
    normed = nn.Sequential(nn.BatchNorm1d(192, affine=False), nn.Linear(192, 3))
    expected = dict(read(saved(tmp_path, peer.state_dict())).arrays)
    for content in [
        peer.state_dict() | prefixed("head.", mlp),
        peer.state_dict() | prefixed("decoder_blocks.", mlp) | {"mask_token": torch.ones(1, 1, 192)},
        prefixed("model.", from_timm()) | prefixed("fc.", nn.Linear(3, 2)),
        prefixed("model.", from_timm()) | prefixed("bands_to_colours.", nn.Conv2d(5, 3, 3)),
        {"model": prefixed("0.model.", peer) | prefixed("1.", normed), "opt": {}},
    ]:
        path = saved(tmp_path, content)
        with pytest.raises(CheckpointError, match=r"its head .* include_top=False"):
            read(path)
        assert_same_arrays(read(path, include_top=False).arrays, expected)
    assert_loads_as(path, peer, include_top=False, pooling="token")
    assert kv.load_pretrained(path, classes=["a", "b"]).output_shape == (None, 2)
    with pytest.warns(UserWarning, match="cannot be read, so the model gets a new one"):
        assert kv.load_pretrained(path, classes=3).output_shape == (None, 3)


def test_unknown_tensors_of_the_backbone_are_never_left_out(tmp_path):
    for change, name in ((dict(scale_mlp_norm=True), "mlp.norm"), (dict(qk_norm=True), "k_norm")):
        with pytest.raises(CheckpointError, match=f"unexpected: .*{name}"):
            read(saved(tmp_path, from_timm(**change).state_dict()), include_top=False)


def test_masked_image_modelling_gives_its_backbone(tmp_path):
    config = transformers.ViTConfig(**SIZES, intermediate_size=48, encoder_stride=8)
    (peer := randomize(transformers.ViTForMaskedImageModeling(config))).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size=16).save_pretrained(tmp_path)
    backbone = kv.load_pretrained(tmp_path, include_top=False, pooling="tokens")
    assert_agree(backbone, IMAGES, run_torch(peer.vit, IMAGES).last_hidden_state)


def test_torchvision_at_two_sizes_and_under_its_old_names(tmp_path):
    peer = from_torchvision(representation_size=192)
    old = {
        name.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): value
        for name, value in peer.state_dict().items()
    }
    assert_loads_as(saved(tmp_path, old), peer)
    larger = torchvision.models.VisionTransformer(
        40, 8, 2, 3, 192, 48, num_classes=3, representation_size=192
    )
    larger.load_state_dict(
        torchvision.models.vision_transformer.interpolate_embeddings(40, 8, peer.state_dict())
    )
    assert_loads_as(tmp_path / "best.pth", larger, pixels((40, 40)), input_shape=(40, 40, 3))


@pytest.mark.parametrize("tag", ["IMAGENET1K_V1", "IMAGENET1K_SWAG_E2E_V1"])
def test_torchvisions_preprocessing(tag):
    transform, photo = torchvision.models.ViT_B_16_Weights[tag].transforms(), pixels((333, 500))[0]
    photo, (side,) = Image.fromarray(photo.astype("uint8")), transform.crop_size
    spec = kv.data.InputSpec(
        (side, side), 3, kv.checkpoints.formats.conventions.torchvision(side), rescale=True
    )
    np.testing.assert_allclose(
        kv.data.prepare_image(photo, spec), transform(photo).permute(1, 2, 0), atol=1e-5
    )


def test_an_unusual_width_needs_its_heads(tmp_path):
    peer = randomize(torchvision.models.VisionTransformer(16, 8, 1, 4, 32, 48, num_classes=3))
    path = saved(tmp_path, peer.state_dict())
    with pytest.raises(CheckpointError, match="heads="):
        read(path)
    assert_loads_as(read(path, heads=4), peer)
    with pytest.raises(CheckpointError, match="already sets its pooling"):
        read(path, heads=4, pooling="avg")


def test_the_architectures_name_gives_the_heads(tmp_path):
    peer = timm.create_model("deit3_medium_patch16_224", depth=1, img_size=32, mlp_ratio=0.125, num_classes=2)
    path = saved(tmp_path, {"arch": "deit3_medium_patch16_224", "state_dict": randomize(peer).state_dict()})
    assert_loads_as(path, peer, pixels((32, 32)))


def test_a_scripts_own_config_is_not_taken_for_the_models(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "vit_tiny", "lr": 0.1}')
    assert read(saved(tmp_path, from_timm().state_dict())).config.classes == 3
