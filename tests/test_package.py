import ast
import functools
import graphlib
import importlib.util
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import keras_vit
from keras_vit._utils.backend_choice import choose_backend
from keras_vit.storage.folder import Folder
from tests.tiny import TINY_VIT, randomized

pytestmark = pytest.mark.one_backend

ROOT = Path(keras_vit.__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("keras_vit", "keras_vit_cli")
    for path in (ROOT / package).rglob("*.py")
}
# A member of each package imports only from the tiers before its own.
TIERS = {
    "keras_vit": [
        {"_utils"},
        {"devices", "labels"},
        {"storage"},
        {"config"},
        {"layers"},
        {"models"},
        {"checkpoints", "data"},
        {"loading", "runtimes"},
        {"applications", "inference"},
        {"export", "inspection", "probes", "text"},
        {"evaluation"},
        {"training"},
    ],
    "keras_vit.training": [{"feeding", "objectives", "optim"}, {"recipes"}, {"engine"}, {"workflows"}],
}


@functools.cache
def nodes_of(module):
    return list(ast.walk(ast.parse(SOURCES[module].read_text("utf-8"))))


def imports_of(module):
    """Those of our modules that it imports, inside functions too."""
    for node in nodes_of(module):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            parent = getattr(node, "module", None)
            for name in (f"{parent}.{alias.name}" if parent else alias.name for alias in node.names):
                yield from [each for each in (name, parent) if each in SOURCES][:1]


def imports_between_siblings():
    """Each import as an edge between the two members of the innermost package that holds both ends."""
    for module in SOURCES:
        for imported in set(imports_of(module)) - {module}:
            paths = [[*name.split("."), "__init__"] for name in (module, imported)]
            shared = [
                a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*paths, strict=False))
            ]
            yield ".".join(shared), *(path[len(shared)] for path in paths), f"{module} imports {imported}"


def test_no_modules_or_packages_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter()
    for package, importer, imported, _ in imports_between_siblings():
        order.add(f"{package}.{importer}", f"{package}.{imported}")
    assert len(list(order.static_order())) > len(SOURCES) // 2  # A circle raises an error that names it.


@pytest.mark.parametrize("package", TIERS)
def test_imports_go_down_the_tiers(package):
    tier = {name: index for index, names in enumerate([*TIERS[package], {"__init__"}]) for name in names}
    assert {name.rpartition(".")[2] for name in SOURCES if name.rpartition(".")[0] == package} == (
        tier.keys() - {"__init__"}
    )
    edges = (edge[1:] for edge in imports_between_siblings() if edge[0] == package)
    assert not [text for importer, imported, text in edges if tier[imported] >= tier[importer]]


def test_an_init_file_only_gathers_names():
    for path in (path for path in SOURCES.values() if path.name == "__init__.py"):
        for node in ast.parse(path.read_text("utf-8")).body[1:]:
            is_list = ast.unparse(node).startswith(("__all__ =", "__version__ ="))
            assert is_list or isinstance(node, ast.ImportFrom), f"{path}:{node.lineno} holds code"


def private(names):
    return {name for name in names if re.fullmatch(r"_[a-z]\w*", name)}


def test_the_private_members_of_keras_that_we_use_are_these_and_still_there():
    of_keras = {"_get_variable_index": keras.optimizers.Optimizer}
    assert all(hasattr(owner, name) for name, owner in of_keras.items())
    used, defined = set(), set()
    for node in (node for module in SOURCES for node in nodes_of(module)):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            used.add(str(getattr(node.args[1], "value", "")))
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
    of_torch = ("_foreach_", "_fused_", "_forward_", "_version")
    of_others = {"_actions", "_asdict", "_exit", "_replace", "_strip_protocol"}
    foreign = {name for name in private(used) - defined - of_others if not name.startswith(of_torch)}
    assert foreign == set(of_keras)


def test_no_subclass_replaces_a_private_member_of_keras():
    bases = keras.Model(), keras.Layer(), keras.optimizers.SGD(), keras.callbacks.Callback()
    bases += keras.metrics.Metric(), keras.losses.Loss(), keras.random.SeedGenerator()
    checked = 0
    for module in (name for name in SOURCES if name in sys.modules):
        for node in (node for node in nodes_of(module) if isinstance(node, ast.ClassDef)):
            kind = getattr(sys.modules[module], node.name, object)
            kin = (each for each in bases if set(type(each).__mro__[:2]) & set(kind.__mro__[:-1]))
            theirs = private(name for each in kin for name in dir(each))
            assigned = re.findall(r"self\.(_\w+)(?:, [\w., ]+)? = ", ast.unparse(node))
            assert not theirs & {*vars(kind), *assigned}, f"{module}.{node.name}"
            checked += bool(theirs)
    assert checked > 30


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
