import dataclasses
import json

import pytest

from keras_vit.checkpoints import read
from keras_vit_cli.main import build_parser, execute
from tests.checkpoints.samples import VIT, assert_same_arrays, random_checkpoint, save_quietly

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("always::UserWarning")]


@pytest.fixture
def convert(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        return execute(build_parser().parse_args(["convert", *line.split()])), *capsys.readouterr()

    return run


@pytest.mark.oldest_keras
def test_a_chain_of_conversions_keeps_every_array(convert):
    checkpoint = random_checkpoint(VIT)
    save_quietly(checkpoint, "a.npz", "npz")
    status, out, err = convert("a.npz b --format timm --json")
    parameters = sum(array.size for array in checkpoint.arrays.values())
    assert (status, json.loads(out)) == (
        0,
        {"output": "b", "format": "timm", "variant": None, "parameters": parameters},
    )
    assert not err
    for line in ("b c.keras", "c.keras d --format transformers", "d e.npz"):
        assert convert(line)[0] == 0
    assert_same_arrays(read("e.npz").arrays, checkpoint.arrays)
    assert read("e.npz").config == VIT
    assert [convert(line)[0] for line in ("b c.keras", "c.keras c.keras", "b a.npz --overwrite")] == [0, 1, 0]


def test_dropping_the_head_and_resizing(convert, tmp_path):
    save_quietly(random_checkpoint(dataclasses.replace(VIT, pre_logits=True)), "a.npz", "npz")
    status, out, err = convert("a.npz b --format timm")
    assert (status, out) == (1, "") and "no place for pre_logits" in err and not (tmp_path / "b").exists()
    assert convert("a.npz b --format timm --drop_head --image_size 8x24")[0] == 0
    config = read("b").config
    assert (config.classes, config.pre_logits, config.image_size) == (0, False, (8, 24))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a.npz b", "add --format"),
        ("a.npz b --format keras", "end in .keras"),
        ("a.npz mine.keras", "pass --overwrite"),
        ("gone.npz b.npz", "no file or folder"),
        ("ViTH14 b.npz --weights jft", "never released"),
    ],
)
def test_errors_are_one_line(convert, tmp_path, line, cause):
    (tmp_path / "mine.keras").write_text("mine")
    status, out, err = convert(line)
    assert (status, out, err.count("\n")) == (1, "", 1) and cause in err


def test_a_training_checkpoint_is_read_by_key_and_without_a_head_that_cannot_be_rebuilt(convert):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    sizes = dict(img_size=16, patch_size=8, embed_dim=24, depth=1, num_heads=3, num_classes=0)
    models = {name: timm.models.VisionTransformer(**sizes) for name in ("left", "right")}
    for model in models.values():
        model.head = torch.nn.Sequential(torch.nn.Linear(24, 7), torch.nn.ReLU(), torch.nn.Linear(7, 2))
    torch.save({name: model.state_dict() for name, model in models.items()}, "both.pth")
    assert "--key=" in convert("both.pth a.npz")[2]
    assert "--heads=..." in convert("both.pth a.npz --key=right --drop_head")[2]
    assert "keras-vit finetune" in convert("both.pth a.npz --key=right --heads=3")[2]
    assert convert("both.pth a.npz --key=right --heads=3 --drop_head")[0] == 0
    found = read("a.npz")
    assert (found.config.heads, found.config.classes) == (3, 0)
    assert (found.arrays["class_token/token"] == models["right"].cls_token.detach().numpy()).all()
