"""docs/api.md names exactly what is public."""

import collections
import re
from pathlib import Path

import pytest

import keras_vit as kv
from tests.public import public_objects

pytestmark = pytest.mark.one_backend


def test_the_page_lists_each_public_name_and_no_other():
    text = (Path(__file__).parents[1] / "docs/api.md").read_text("utf-8")
    listed, module = collections.defaultdict(set), "keras_vit"
    for row in re.findall(r"(?m)^\|(.*)\|$", text):
        if named := re.fullmatch(r" `kv(\.[\w.]+)` ", (cells := row.split("|"))[0]):
            module = f"keras_vit{named[1]}"
        listed[module] |= set(re.findall(r"`(\w+)`", cells[1 if module == "keras_vit" else 2]))
    assert f"`ViTB16` and {len(kv.config.VARIANTS) - 1} more" in text
    listed["keras_vit"] |= set(kv.config.VARIANTS)
    # A name of `kv` is listed there alone, and not again under the module that defines it.
    public = {
        name for name, _ in public_objects() if name.count(".") == 1 or name.split(".")[-1] not in kv.__all__
    }
    public |= {f"keras_vit.training.feeding.{name}" for name in ("evaluate", "predict")}
    assert {f"{module}.{name}" for module, names in listed.items() for name in names} == public
