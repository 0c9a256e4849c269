"""What each field of a config decides."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, TypeVar

_T = TypeVar("_T")

# What a config field decides. "structure" names a variant, and an "option" is structure that one variant
# may have or lack, such as its pooling. Weights can follow a change of the other three.
Role = Literal["structure", "option", "task", "numerics", "training"]


def tagged(default: _T, role: Role) -> _T:
    return dataclasses.field(default=default, metadata={"role": role})


def names_with_role(config: Any, *roles: Role) -> list[str]:
    return [field.name for field in dataclasses.fields(config) if field.metadata["role"] in roles]
