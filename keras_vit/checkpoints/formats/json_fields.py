"""Typed access to a JSON file that anyone may have written."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.errors import blaming, brief

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "an object"}


def _is(value: Any, kind: type) -> bool:
    if isinstance(value, float):
        return kind is float and math.isfinite(value)
    if type(value) is int:
        return kind in (int, float) and abs(value) < 2**48
    return type(value) is kind


@dataclass(frozen=True)
class Settings:
    """A JSON object. Its getters raise a `ValueError` that names the key; null counts as absent."""

    name: str
    values: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Settings:
        with blaming(path):
            limits.at_most("bytes of JSON", path.stat().st_size, limits.JSON_BYTES)
            try:
                values = json.loads(path.read_bytes())
            except (ValueError, RecursionError) as error:
                raise ValueError(f"it is not valid JSON ({error}). Download or copy it again.") from error
            if not isinstance(values, dict):
                raise ValueError("it does not hold a JSON object. Check that it is the right file.")
        return cls(path.name, values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refuse(self, key: str, expected: str) -> ValueError:
        return ValueError(f"{self.name} has {key}={brief(self.values.get(key))}, and it must be {expected}.")

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        if key not in self:
            return default
        if not _is(self.values[key], kind):
            raise self.refuse(key, _KINDS[kind])
        return self.values[key]

    def count(self, key: str, default: int, minimum: int = 1) -> int:
        value = self.get(key, int, default)
        if value < minimum:
            raise self.refuse(key, f"at least {minimum}")
        return value

    def several(self, key: str, kind: type, default: Any = None, *, repeat: int = 1) -> Any:
        """A list as a tuple. A lone value stands for `repeat` of it."""
        if key not in self:
            return default
        value = self.values[key]
        values = tuple(value) if isinstance(value, list | tuple) else (value,) * repeat
        if not all(_is(item, kind) for item in values):
            raise self.refuse(key, f"a list, each item {_KINDS[kind]}")
        return values

    def pair(self, key: str, default: Any) -> tuple[int, int]:
        """One side, or height and width."""
        sides = self.several(key, int, default, repeat=2)
        if len(sides) != 2 or min(sides) < 1:
            raise self.refuse(key, "one side or a height and a width")
        return sides

    def square(self, key: str, default: int) -> int:
        height, width = self.pair(key, (default, default))
        if height != width:
            raise self.refuse(key, "square")
        return height

    def choice(self, key: str, meanings: dict[Any, Any], default: Any) -> Any:
        """What the value means, among the values that can be reproduced here."""
        value = self.values[key] if key in self else default
        if isinstance(value, dict | list) or value not in meanings:
            raise self.refuse(key, f"{' or '.join(map(repr, meanings))} to be supported")
        return meanings[value]

    def require(self, **fixed: Any) -> None:
        """Refuse options that change the computation in a way these models do not have."""
        for key, value in fixed.items():
            self.choice(key, {value: None}, value)

    def section(self, key: str) -> Settings:
        return Settings(f"{key} in {self.name}", self.get(key, dict, {}))
