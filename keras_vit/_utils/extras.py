"""Optional packages, and the one message that says how to install them."""

from __future__ import annotations

import importlib
from types import ModuleType


def how_to_install(extra: str) -> str:
    return f'run pip install ".[{extra}]" in the clone of keras_vit'


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra brings it. `purpose` starts the message: "Drawing figures"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}); "
            f"{how_to_install(extra)}."
        ) from error
