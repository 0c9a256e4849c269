"""Every public name, signature and flag, a line each.

After adding to them: python -m tests.compatibility.surface > tests/compatibility/surface.txt
"""

import argparse
import ast
import dataclasses
import functools
import inspect
from pathlib import Path

import keras_vit as kv
from keras_vit.training import feeding
from keras_vit_cli.data_flags import TEXT_OPTIONS
from keras_vit_cli.main import build_parser


def public_objects(module=kv):
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            yield f"{module.__name__}.{name}", value
        elif hasattr(value, "__all__"):
            yield from public_objects(value)
        elif value is kv.inspection.plots:
            for each in ("overlay", "distances", "positions", "filters", "save"):
                yield f"{value.__name__}.{each}", getattr(value, each)


def _signature(function):
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def _describe(name, value):
    if not inspect.isclass(value):
        yield name + (_signature(value) if callable(value) else "")
        return
    # What Keras's base classes bring is Keras's to keep.
    ours = [cls for cls in value.__mro__[::-1] if cls.__module__.startswith("keras_vit.")]
    members = {key: member for cls in ours for key, member in vars(cls).items()}
    yield name + (_signature(members["__init__"]) if "__init__" in members else "")
    for key, member in members.items():
        if key.startswith("_") or (dataclasses.is_dataclass(value) and key in value.__dataclass_fields__):
            continue
        if isinstance(member, property | functools.cached_property):
            yield f"{name}.{key}"
        elif callable(getattr(value, key)):
            yield f"{name}.{key}{_signature(getattr(value, key))}"


def _flags():
    (commands,) = (a.choices for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.items():
        for action in parser._actions:
            # absl adds the flags of every library that has been imported.
            if action.dest != "help" and type(action).__module__ == "argparse":
                choices = f" of {list(action.choices)}" if action.choices else ""
                names = " ".join(action.option_strings) or f"<{action.dest}>"
                required = " required" * action.required
                yield f"keras-vit {command} {names} = {action.default!r}{choices}{required}"
    script = ast.parse((Path(__file__).parents[2] / "examples/train_tpu.py").read_text())
    for node in ast.walk(script):
        if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("flags.DEFINE_"):
            # The readers' options are defined in a loop.
            for name in [node.args[0].value] if isinstance(node.args[0], ast.Constant) else TEXT_OPTIONS:
                yield f"train_tpu.py --{name} = {ast.unparse(node.args[1])}"


def lines():
    others = {f"{feeding.__name__}.{name}": getattr(feeding, name) for name in ("evaluate", "predict")}
    for name, value in [*public_objects(), *others.items()]:
        yield from _describe(name, value)
    yield from (f"recipe {name}" for name in kv.training.RECIPES)
    yield from _flags()


if __name__ == "__main__":
    print("\n".join(sorted(lines())))
