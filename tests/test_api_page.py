"""The generated reference has every public name, release, recipe and flag."""

import re
import runpy
from pathlib import Path

import pytest

import keras_vit as kv
from keras_vit_cli.main import COMMANDS
from tests.public import public_objects

pytestmark = pytest.mark.one_backend

FOLDER = Path(__file__).parents[1] / "docs/reference"


@pytest.fixture(scope="module")
def macros():
    return runpy.run_path(str(FOLDER / "tables.py"))


def sections(text):
    return dict(part.split("\n", 1) for part in text.split("## ")[1:])


def test_each_public_name_is_on_a_page():
    text = "".join(page.read_text("utf-8") for page in FOLDER.glob("*.md"))
    # A module that lists no members shows them all.
    shown = {
        module: re.findall(r"\w+", options.partition("members:")[2]) if " members:" in options else None
        for module, options in re.findall(r"(?m)^::: (\S+)\n((?: .*\n)*)", text.replace("{", " "))
    }
    for path, _ in public_objects():
        module, name = path.rsplit(".", 1)
        if name not in kv.config.VARIANTS and name not in shown["keras_vit"]:
            assert name in (shown[module] or [name]), path


def test_the_catalogue_has_every_release(macros):
    found = sections(macros["weights"]())
    assert list(found) == list(kv.config.VARIANTS)
    assert all(f"| `{each.tag}` |" in found[each.variant] for each in kv.list_pretrained())
    assert "| `imagenet` | 224 (squashed, bilinear) | 1000 | 81.2 | apache-2.0 | yes |" in found["ViTB16"]
    assert "**cc-by-nc-4.0**" in found["ViTH14"]


def test_a_recipe_lists_what_is_not_the_default(macros):
    found = sections(macros["recipes"]())
    assert list(found) == list(kv.training.RECIPES)
    assert "| `mixup` | `0.8` |" in found["deit"] and "mixup" not in found["imagenet"]
    assert "| `flip` | `None` |" in found["quick"]


def test_the_commands_list_their_own_flags(macros):
    found = sections(macros["commands"]())
    assert tuple(found) == COMMANDS
    assert "| `--batch_size` | the most images to run at once (default: 32) |" in found["classify"]
    assert not re.search("--help|--logtostderr|%\\(|%%", "".join(found.values()))
