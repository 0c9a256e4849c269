"""The tutorials run, with a tiny backbone and one epoch, and their notebooks hold the same cells."""

from pathlib import Path

import keras
import pytest

import keras_vit as kv
from keras_vit.config import VARIANTS, ViTConfig
from tests.checkpoints.samples import random_checkpoint

jupytext = pytest.importorskip("jupytext")

FOLDER = Path(__file__).parents[1] / "docs/tutorials"
PAGES = pytest.mark.parametrize("page", sorted(FOLDER.glob("*.md")), ids=lambda page: page.stem)


def cells(path):
    return [(cell.cell_type, cell.source) for cell in jupytext.read(path).cells]


@pytest.mark.one_backend
@PAGES
def test_the_notebook_is_up_to_date(page):
    assert cells(page.with_suffix(".ipynb")) == cells(page), f"Run: jupytext --to ipynb {page}"


@pytest.mark.backends("torch")
@PAGES
def test_a_tutorial_runs_and_prints_the_shapes_that_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_VIT_CACHE", str(tmp_path / "cache"))
    tiny, fit = ViTConfig(patch_size=32, width=8, depth=2, heads=2, mlp_width=8), keras.Model.fit
    monkeypatch.setitem(VARIANTS, "DINOv2S14", tiny)
    monkeypatch.setattr(kv.checkpoints.reading, "read_release", lambda *_: random_checkpoint(tiny))
    monkeypatch.setattr(keras.Model, "fit", lambda *args, **more: fit(*args, **more | {"epochs": 1}))
    names = {}
    for kind, code in cells(page):
        if kind == "code" and not code.startswith("%pip"):
            exec(compile(code, page.name, "exec"), names)
    # Only these do not depend on the weights.
    fixed = [line for line in capsys.readouterr().out.splitlines() if line.endswith(")") and "%" not in line]
    assert fixed and set(fixed) <= set(page.read_text("utf-8").splitlines())
