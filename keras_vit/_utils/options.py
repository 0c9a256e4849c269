"""How a message names an option: as an argument in Python, and as a flag in a command.

A message gives the option's name and value, and never spells it, so no one has to rewrite English.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

# From an option's name and value to a command's spelling, or to None if the command has no such flag.
Speller = Callable[[str, Any], str | None]

# Not a context variable, since the decoding threads must see it too.
_spellers: list[Speller] = []


def option(name: str, value: Any = ...) -> str:
    """`name`, or `name=value`, as the user would type it."""
    if _spellers and (flag := _spellers[-1](name, value)):
        return flag
    if value is ...:
        return name
    is_plain_text = isinstance(value, str) and value.isprintable() and not set(value) & set('"\\')
    return f'{name}="{value}"' if is_plain_text else f"{name}={value!r}"


def advice(python: str, command: str) -> str:
    """A way out that a command takes otherwise than by a flag of the same name."""
    return command if _spellers else python


@contextlib.contextmanager
def spelled_by(speller: Speller) -> Iterator[None]:
    _spellers.append(speller)
    try:
        yield
    finally:
        _spellers.pop()
