"""Declaring stored dataclass fields, so that adding a field leaves older files valid."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, TypeVar

_T = TypeVar("_T")

# What a config field decides. "structure" names a variant, and an "option" is structure that one variant
# may have or lack, such as its pooling. Weights can follow a change of the other three.
Role = Literal["structure", "option", "task", "numerics", "training"]


def tagged(default: _T, role: Role) -> _T:
    """A config field of format 1."""
    return dataclasses.field(default=default, metadata={"role": role})


def added(default: _T, role: Role | None = None) -> _T:
    """A field newer than format 1. At its default it is not stored, so old runs and caches still match."""
    return dataclasses.field(default=default, metadata={"role": role, "added": True})


def names_with_role(config: Any, *roles: Role) -> list[str]:
    return [field.name for field in dataclasses.fields(config) if field.metadata["role"] in roles]


def stored_fields(instance: Any) -> dict[str, Any]:
    """A dataclass's values by name, without the added fields that have their default."""
    return {
        field.name: getattr(instance, field.name)
        for field in dataclasses.fields(instance)
        if not (field.metadata.get("added") and getattr(instance, field.name) == field.default)
    }


def stored_dict(instance: Any) -> dict[str, Any]:
    """`stored_fields` at every depth: use it wherever `dataclasses.asdict` would reach a file."""
    return {
        name: stored_dict(value) if dataclasses.is_dataclass(value) else value
        for name, value in stored_fields(instance).items()
    }


def stored_repr(value: Any) -> str:
    """`repr` of `stored_fields` at every depth, for cache keys."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    fields = ", ".join(f"{name}={stored_repr(item)}" for name, item in stored_fields(value).items())
    return f"{type(value).__name__}({fields})"
