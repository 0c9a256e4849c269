"""The code in the README and the docs, run with tiny models in place of the releases and two steps a run.

The snippets of a page run in order, in one namespace that starts empty.
Code after `<!-- not run: reason -->` has only its names and flags checked.
"""

import ast
import functools
import importlib.util
import re
import shlex
import shutil
from pathlib import Path

import keras
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.config import VARIANTS, ViTConfig
from keras_vit.text.classifier import DEFAULT_SOURCE
from keras_vit.training.engine import train
from keras_vit_cli.main import build_parser, execute
from tests.checkpoints.samples import random_checkpoint
from tests.training.toys import colour_images

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CLASSES = ("bolt", "nut", "pin", "screw", "washer")


def blocks(page):
    """The language, the code and whether it runs."""
    found = re.findall(r"(?ms)^(<!-- not run: .*? -->\n+)?```(\w+)\n(.*?)^```", page.read_text("utf-8"))
    return [(language, code, not excuse) for excuse, language, code in found]


def commands(code):
    parts = re.split(r"\n|&&", code.replace("\\\n", ""))
    return [shlex.split(part, comments=True)[1:] for part in parts if part.strip().startswith("keras-vit ")]


@functools.cache
def known_flags():
    """Those of our commands, and of `torchrun`."""
    parsers = build_parser()._subparsers._group_actions[0].choices.values()
    return {"nnodes", "node_rank", "master_addr"}.union(*(each.get_default("flags") for each in parsers))


@pytest.mark.one_backend
def test_the_manual_is_short_and_all_in_the_menu():
    pages = [*PAGES, *ROOT.glob("docs/tutorials/*.md")]
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= 22_000
    listed = re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text("utf-8"))
    assert {ROOT / "docs" / name for name in listed} == set(ROOT.glob("docs/**/*.md"))


@pytest.mark.one_backend
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_names_flags_and_links_exist(page):
    text = page.read_text("utf-8")
    for name in re.findall(r"(?<![\w/])kv\.([\w.]*\w)", text):
        functools.reduce(getattr, name.split("."), kv)
    for language, code, _ in blocks(page):
        if language == "python":
            ast.parse(code)
        for command in commands(code):
            build_parser().parse_args(command)
    for path in re.findall(r"\b(?:benchmarks|docs|examples|keras_vit|tests)/[\w/]+\.py", text):
        assert (ROOT / path).exists()
    for module in re.findall(r"-m (benchmarks(?:\.\w+)+)", text):
        assert importlib.util.find_spec(module)
    for flag in re.findall(r"`--(\w+)", text):
        assert flag in known_flags() or page.name in ("measurements.md", "paper.md")
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.fixture
def small_world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(("ViTB16", "ViTS16", "ViTL16", "DINOv2S14"), 1):
        tiny = ViTConfig(patch_size=32, width=8, depth=2, heads=2, mlp_width=8 * number)
        monkeypatch.setitem(VARIANTS, name, tiny)
    release = functools.cache(lambda variant, tag: random_checkpoint(VARIANTS[variant]))
    read, recipe_for, fit = kv.loading.read_for, train._recipe_for, keras.Model.fit
    monkeypatch.setattr(kv.checkpoints.reading, "read_release", release)
    monkeypatch.setattr(
        kv.loading,
        "read_for",
        lambda x, arguments: release("ViTB16", "") if str(x).startswith("google/") else read(x, arguments),
    )
    short = dict(steps=2, warmup_steps=0, batch_size=4, accumulate=1)
    monkeypatch.setattr(
        train, "_recipe_for", lambda *args, **more: recipe_for(*args, **more).replace(**short)
    )
    monkeypatch.setattr(
        keras.Model,
        "fit",
        lambda *args, steps_per_epoch, **more: fit(*args, steps_per_epoch=min(steps_per_epoch, 2), **more),
    )

    for seed, (name, count) in enumerate(dict(parts=65, photos=10, new_photos=10, test_photos=10).items()):
        for index, image in enumerate(colour_images(count, seed)[0]):
            Path(name, CLASSES[index % 5]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(f"{name}/{CLASSES[index % 5]}/{index}.png")
    rows = (f"{path},{index / 7}\n" for index, path in enumerate(sorted(Path("parts").glob("*/*"))))
    Path("sizes.csv").write_text("image,thickness\n" + "".join(rows))
    shutil.copytree(ROOT / "examples", "examples")


def prepare_run_folder(code):
    """Code that trains into `run` finds it empty, and code that only reads it finds a classifier there."""
    if re.search(r'run_dir(="| )run\b', code):
        shutil.rmtree("run", ignore_errors=True)
    elif re.search(r'"run"| run/|--\w+ run\b', code) and not Path("run").exists():
        model = kv.ViTB16(weights="i21k", classes=CLASSES)
        model.get_layer("head").dense.bias.assign([3.0, 0, 0, 0, 0])  # A teacher must be sure of something.
        kv.training.fine_tune(model, kv.data.from_folder("parts"), probe=False, run_dir="run", verbose=0)


# torch compiles nothing, and so is by far the quickest here.
@pytest.mark.backends("torch")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("page", "language"),
    [
        pytest.param(page, language, id=f"{page.name}-{language}")
        for page in PAGES
        for language in ("python", "sh")
        if any(
            kind == language and runs and (kind == "python" or commands(code))
            for kind, code, runs in blocks(page)
        )
    ],
)
def test_the_code_runs(page, language, small_world):
    if page.name == "export.md":
        pytest.importorskip("onnxscript")
    if any(re.search(r"zero_shot|--classes", code) for _, code, runs in blocks(page) if runs):
        pytest.importorskip("transformers")
        from tests.text import two_towers

        two_towers.write("siglip", Path(DEFAULT_SOURCE))  # A path that exists wins over a hub id.
    names = {}
    for kind, code, runs in blocks(page):
        if not runs or kind != language:
            continue
        prepare_run_folder(code)
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for command in commands(code):
            assert execute(build_parser().parse_args(command)) == 0, command
