import ast
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

import keras_vit
from keras_vit._utils.backend_choice import choose_backend
from keras_vit.storage.folder import Folder
from tests.tiny import TINY_VIT, randomized

pytestmark = pytest.mark.one_backend

TIERS = [
    {
        "backend_choice",
        "checks",
        "config",
        "extras",
        "fields",
        "files",
        "labels",
        "locks",
        "metadata",
        "tables",
        "tensorflow_import",
        "tensors",
    },
    {"layers"},
    {"models"},
    {"checkpoints", "data", "surgery"},
    {"runtimes"},
    {"applications", "inference", "text"},
    {"inspection"},
    {"evaluation", "export"},
    {"training"},
]
TIER = {name: number for number, names in enumerate(TIERS) for name in names}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_modules_import_only_their_own_folder_and_lower_tiers():
    root = Path(keras_vit.__file__).parent
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for name in imports_of(path):
            if name[0] == "keras_vit":
                assert name[1] == own or TIER[name[1]] < max(TIER[own], 1), f"{path} imports {'.'.join(name)}"


@pytest.mark.parametrize(
    ("installed", "variable", "configured", "expected"),
    [
        (["jax"], None, None, "jax"),
        (["torch"], None, "tensorflow", "torch"),
        (["jax", "tensorflow"], None, None, "tensorflow"),
        (["jax"], "tensorflow", None, "tensorflow"),
        (["jax", "torch"], None, "torch", None),
    ],
)
def test_a_backend_is_picked_only_if_none_was_chosen(
    installed, variable, configured, expected, monkeypatch, tmp_path
):
    environment = {"KERAS_HOME": str(tmp_path)} | ({"KERAS_BACKEND": variable} if variable else {})
    if configured:
        (tmp_path / "keras.json").write_text(json.dumps({"backend": configured}))
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", environment)
        patch.setattr(importlib.util, "find_spec", lambda name: name in installed)
        patch.delitem(sys.modules, "keras")
        choose_backend()
    assert environment.get("KERAS_BACKEND") == expected


def test_importing_loads_no_optional_package_beyond_those_of_keras():
    pytest.importorskip("onnxruntime", reason="it takes installed extras to show that")
    code = "import sys, keras; before = set(sys.modules); import keras_vit; print(*set(sys.modules) - before)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    optional = {
        "jax",
        "tensorflow",
        "torch",
        "tensorflow_datasets",
        "matplotlib",
        "onnx",
        "onnxruntime",
        "openvino",
    }
    optional |= {
        "orbax",
        "tensorboard",
        "gcsfs",
        "keras_cv",
        "pillow_heif",
        "scipy",
        "cv2",
        "timm",
        "tokenizers",
        "transformers",
    }
    assert "keras_vit" in loaded and not optional & set(loaded)


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("matplotlib.figure", "plot", lambda _: keras_vit.inspection.plots.new_figure(1, 1)),
        ("tensorflow_datasets", "tfds", lambda _: keras_vit.data.from_tfds("cifar10")),
        (
            "onnxruntime",
            "export",
            lambda _: keras_vit.load_exported(Path(__file__).parent / "compatibility/format_1/vit.onnx"),
        ),
        ("onnx", "export-", lambda folder: keras_vit.export_model(randomized(TINY_VIT), folder / "a.onnx")),
        ("gcsfs", "scale", lambda _: Folder("gs://bucket/run")),
    ],
)
def test_a_missing_extra_is_named(module, extra, use, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}'):
        use(tmp_path)
