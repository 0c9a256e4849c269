"""A user's own classes and functions as plain values, so that an edit to them can be noticed.

It reads the bytecode that runs, and not the source, which may be missing or edited since its import.
Comments, line numbers and file names do not count. The minor version of Python does.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np

_LIBRARIES = {"keras_vit", "keras", "jax", "jaxlib", "tensorflow", "torch", "numpy", *sys.stdlib_module_names}


def is_own(value: Any) -> bool:
    """Whether this is a class, function or module from outside Python, Keras, its backends and keras_vit."""
    if isinstance(value, functools.partial):
        return True
    if not (inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value)):
        return False
    module = value.__name__ if inspect.ismodule(value) else value.__module__
    return str(module).partition(".")[0] not in _LIBRARIES


def code_of(values: list[Any], state: bool) -> list[Any]:
    """JSON values for `values`, and for the user's code and constants that they refer to.

    Lists, dicts and names that the code itself assigns count only with `state`.
    """
    seen: set[int] = set()
    return [_described(value, state, seen) for value in values]


def _described(value: Any, state: bool, seen: set[int]) -> Any:
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.tobytes().hex()
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    if not (
        is_own(value) or isinstance(value, tuple | CodeType) or (state and isinstance(value, list | dict))
    ):
        return value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else None
    if not isinstance(value, tuple):
        if id(value) in seen:
            return "seen"
        seen.add(id(value))
    return [_described(part, state, seen) for part in _parts(value, state)]


def _parts(value: Any, state: bool) -> Iterator[Any]:
    if isinstance(value, tuple | list | dict):
        yield from value.items() if isinstance(value, dict) else value
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, *value.keywords.items())
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif inspect.isclass(value):
        members = {name: getattr(each, "fget", each) for name, each in vars(value).items()}
        members = {name: getattr(each, "__func__", each) for name, each in members.items()}
        codes = [each.__code__ for each in members.values() if inspect.isfunction(each)]
        left_out = {"__doc__", "__module__", "__firstlineno__", *(() if state else _names(codes, "STORE_"))}
        yield from (value.__name__, value.__bases__)
        yield from (pair for pair in members.items() if pair[0] not in left_out)
    elif inspect.isfunction(value):
        code, used = value.__code__, _names([value.__code__], "LOAD_")
        known = {name: value.__globals__[name] for name in used if name in value.__globals__}
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is still empty.
                known[name] = cell.cell_contents
        assigned = () if state else _names([code], ("STORE_GLOBAL", "STORE_DEREF"))
        constants = tuple(None if each is value.__doc__ else each for each in code.co_consts)
        yield from (code.co_code, code.co_names, constants, value.__defaults__)
        yield tuple((value.__kwdefaults__ or {}).items())
        for each in (each for name, each in known.items() if name not in assigned):
            module = is_own(each) and inspect.ismodule(each)
            yield tuple(vars(each).get(name) for name in used) if module else each


def _names(codes: list[CodeType], operation: str | tuple[str, ...]) -> list[str]:
    """The names that such instructions touch, in inner functions too."""
    names = []
    for code in codes:
        steps = (step for step in dis.get_instructions(code) if step.opname.startswith(operation))
        names += [step.argval for step in steps if step.opcode in (*dis.hasname, *dis.hasfree)]
        names += _names([each for each in code.co_consts if isinstance(each, CodeType)], operation)
    return list(dict.fromkeys(names))
