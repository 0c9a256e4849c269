"""The error for a checkpoint that cannot be used, and the wording its messages share."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterator, Sequence

from keras_vit._utils.options import advice, option

DAMAGED = "It is truncated or damaged: download or copy it again."

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel = 120, 2


class CheckpointError(ValueError):
    """Raised when a checkpoint cannot be read, or a model does not fit a format. It is a `ValueError`.

    Example:

    ```python
    try:
        model = kv.load_pretrained("checkpoint.pth")
    except kv.checkpoints.CheckpointError as error:
        print(error)
    ```
    """


@contextlib.contextmanager
def blaming(source: object) -> Iterator[None]:
    """Put the file's name in front of any `ValueError` of the block, unless one is already there."""
    try:
        yield
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"Cannot read {source}: {error}") from error


def brief(value: object) -> str:
    """`repr` for values out of a file, which may be of any length."""
    return _brief.repr(value)


def read_with(name: str, value: object = ...) -> str:
    """How to give an option that only `checkpoints.read` takes."""
    given = f"{option(name)}=..." if value is ... else option(name, value)
    return advice(f"load_pretrained(checkpoints.read(path, {given}))", given)


def some(items: Sequence[str], shown: int = 3) -> str:
    """The first few items, and how many follow."""
    rest = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(item[:200] for item in items[:shown]) + rest
