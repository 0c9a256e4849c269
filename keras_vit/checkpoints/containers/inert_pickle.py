"""Parses a pickle into plain data without importing or calling anything it names.

A restricted `pickle.Unpickler` would still let a file set attributes on the allowed objects, and
allocate gigabytes with one memo index. Here a name stays a `Name` and a call stays a `Call`.
"""

from __future__ import annotations

import itertools
import pickletools
from dataclasses import dataclass, field
from typing import Any

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.errors import DAMAGED


@dataclass(frozen=True, eq=False)
class Name:
    path: str


@dataclass(eq=False, repr=False)
class Call:
    """The placeholder of any object: what would have made it, and what would have been put into it."""

    function: str
    arguments: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """A persistent id: data kept outside the pickle."""

    value: Any


_LITERALS = {
    *("BININT", "BININT1", "BININT2", "INT", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "UNICODE"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"unexpected {type(value).__name__}")
    return value


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def pop(self, count: int | None = None) -> list[Any]:
        """The top `count` items, or those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise IndexError("the stack is empty")
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def step(self, code: str, argument: Any) -> None:
        push = self.stack.append
        match code:
            case _ if code in _LITERALS:
                push(argument)
            case _ if code in _CONSTANTS:
                push(_CONSTANTS[code])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self.marks.append(len(self.stack))
            case "POP" | "POP_MARK":
                self.pop(1 if code == "POP" else None)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                push(self.memo[argument])
            case "EMPTY_DICT":
                push({})
            case "EMPTY_LIST" | "EMPTY_SET":
                push([])
            case "TUPLE" | "FROZENSET":
                push(tuple(self.pop()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(tuple(self.pop(int(code[5:]))))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items, target = self.pop(1 if code == "APPEND" else None), self.stack[-1]
                (target.items if isinstance(target, Call) else _expect(target, list)).extend(items)
            case "SETITEM" | "SETITEMS":
                items, target = self.pop(2 if code == "SETITEM" else None), self.stack[-1]
                # Hashing a deeply nested tuple can take for ever, or overflow the C stack.
                keys = [key if isinstance(key, str) or _is_small(key) else object() for key in items[::2]]
                entries = target.entries if isinstance(target, Call) else _expect(target, dict)
                entries.update(zip(keys, items[1::2], strict=True))
            case "GLOBAL":
                push(Name(argument.replace(" ", ".", 1)))
            case "STACK_GLOBAL":
                push(Name(".".join(part[:200] for part in self.pop(2))))
            case "BINPERSID":
                push(Reference(*self.pop(1)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self.pop(3 if code == "NEWOBJ_EX" else 2)
                push(Call(function.path if isinstance(function, Name) else "", _expect(arguments, tuple)))
            case "BUILD":
                (state,) = self.pop(1)
                _expect(self.stack[-1], Call).state = state
            case _:
                raise ValueError(f"PyTorch never writes the instruction {code}")


def _is_small(key: Any) -> bool:
    return type(key) is int and abs(key) < 2**48


def parse_pickle(stream: Any) -> Any:
    """Read one pickle from memory or a mapped file, where no claimed length can allocate more than exists."""
    machine, instructions = _Machine(), pickletools.genops(stream)
    try:
        for instruction, argument, _ in itertools.islice(instructions, limits.PICKLE_STEPS):
            machine.step(instruction.name, argument)
        if next(instructions, None) is None:
            return machine.stack[-1]
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise ValueError(f"its pickle is malformed ({error!s:.100}). {DAMAGED}") from error
    raise ValueError(
        f"its pickle has more instructions than the limit of {limits.PICKLE_STEPS:,}. Load it in PyTorch "
        "and save the model's state dict alone."
    )
