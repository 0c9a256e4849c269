"""The reference is generated from the docstrings of the public names, so each must be whole."""

import ast
import builtins
import dataclasses
import functools
import inspect
import re
import textwrap

import keras
import pytest

import keras_vit as kv
from keras_vit.checkpoints.sources.catalog import tags_of
from keras_vit.models.constructors import ModelArguments
from tests.public import public_objects

pytestmark = pytest.mark.one_backend

PUBLIC = {
    name: value for name, value in public_objects() if inspect.isclass(value) or inspect.isfunction(value)
} | {
    f"keras_vit.training.feeding.{name}": getattr(kv.training.feeding, name)
    for name in ("evaluate", "predict")
}
# What every example may use without defining it.
GIVEN = {"kv", "keras", "np", *vars(builtins)}


def parameters_of(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters}


# What `**options` and its like accept.
SETTINGS = parameters_of(kv.training.Recipe, kv.data.Augmentation)
TRAINING = SETTINGS | parameters_of(kv.training.train)
OPTIMIZING = parameters_of(kv.training.AdamW.__base__)
PASSED_ON = {
    kv.training.fine_tune: TRAINING | {"cache_dir"},
    kv.training.train: SETTINGS,
    kv.training.get_recipe: SETTINGS,
    kv.training.repeat: TRAINING,
    kv.training.AdamW: OPTIMIZING,
    kv.training.Momentum: OPTIMIZING,
    kv.load_pretrained: set(ModelArguments.__annotations__),
    kv.with_config: parameters_of(kv.ViTConfig),
    kv.data.from_folder: parameters_of(kv.data.from_csv),
    kv.data.open_source: parameters_of(kv.data.from_csv),
}


def arguments_of(value):
    if dataclasses.is_dataclass(value):
        return {field.name for field in dataclasses.fields(value) if not field.name.startswith("_")}
    function = value.__init__ if inspect.isclass(value) else value
    if not getattr(function, "__module__", "").startswith("keras_vit."):
        return set()
    return parameters_of(function) - {"self"}


def faults_of_example(code):
    nodes = list(ast.walk(ast.parse(textwrap.dedent(code))))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    defined = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    defined |= {getattr(node, field, None) for node in nodes for field in ("name", "asname")}
    defined |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    if undefined := {node.id for node in names} - defined - GIVEN:
        yield f"has an example that does not define {sorted(undefined)}"
    found = {
        name: functools.reduce(lambda owner, part: getattr(owner, part, None), name.split(".")[1:], kv)
        for name in re.findall(r"\bkv(?:\.\w+)+", code)
    }
    yield from (f"has an example with {name}, which does not exist" for name in found if found[name] is None)
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if (called := found.get(ast.unparse(call.func))) is None:
            continue
        keywords, signature = {each.arg: None for each in call.keywords}, inspect.signature(called)
        try:
            signature.bind(*call.args, **keywords)
        except TypeError as error:
            yield f"has an example with a wrong call, {ast.unparse(call)}: {error}"
        if unknown := set(keywords) - {*signature.parameters, *PASSED_ON.get(called, ()), "name", "dtype"}:
            yield f"has an example that passes the unknown {sorted(unknown)}"


def faults_of(value, whole=True):
    """Unless it must be `whole`, a docstring may leave out any section."""
    text = inspect.cleandoc(value.__doc__ or "")
    sections = dict(re.findall(r"(?m)^([A-Z][\w ]*):\n((?:(?: {4}.*)?\n?)*)", text))

    def entries(title):
        return set(re.findall(r"(?m)^ {4}\**(\S[^:\n]*):", sections.get(title, "")))

    if not text:
        yield "has no docstring"
    if whole or "Args" in sections:
        arguments = arguments_of(value)
        if missing := arguments - entries("Args") - entries("Attributes") - {"kwargs"}:
            yield f"does not describe {sorted(missing)}"
        if unknown := (entries("Args") - arguments) | (entries("Keyword Args") - PASSED_ON.get(value, set())):
            yield f"describes {sorted(unknown)}, which it does not take"
        gives = inspect.isroutine(value) and value.__annotations__.get("return") != "None"
        if gives and not {"Returns", "Yields"} & set(sections):
            yield "has no Returns:"
    examples = re.findall(r"(?s)```python\n(.*?)```", text)
    if whole and not examples:
        yield "has no fenced example"
    for example in examples:
        yield from faults_of_example(example)


def members_of(value):
    """A class's public methods and properties. Those of Keras's subclasses are called by Keras."""
    is_keras = any(base.__module__.startswith(f"{keras.__name__}.") for base in getattr(value, "__mro__", ()))
    if inspect.isclass(value) and not is_keras:
        for name, member in vars(value).items():
            if not name.startswith("_") and hasattr(member, "__get__"):
                yield name, getattr(value, name)


@pytest.mark.parametrize("module", sorted({name.rpartition(".")[0] for name in PUBLIC}))
def test_docstrings_have_every_argument_the_result_and_an_example(module):
    faults = []
    for name, value in PUBLIC.items():
        if name.rpartition(".")[0] == module:
            faults += [f"{name} {fault}" for fault in faults_of(value)]
            for key, member in members_of(value):
                faults += [f"{name}.{key} {fault}" for fault in faults_of(member, whole=False)]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("kv.classify(model, 'cat.jpg')", "does not define ['model']"),
        ("kv.data.from_nowhere()", "does not exist"),
        ("kv.embed(kv.ViTB16())", "missing a required argument"),
        ("kv.training.get_recipe('quick', epoch=3)", "unknown ['epoch']"),
    ],
)
def test_a_wrong_example_is_found(code, fault):
    (found,) = faults_of_example(code)
    assert fault in found


def test_the_constructors_examples_name_weights_that_exist():
    for variant in kv.config.VARIANTS:
        weights = ast.literal_eval(re.search(r"weights=(\S+),", getattr(kv, variant).__doc__)[1])
        assert weights in (tags_of(variant) or [None])
