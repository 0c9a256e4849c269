"""The library's errors and warnings as one line each, with their advice given as a program's flags."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from keras_vit._utils.options import spelled_by
from keras_vit._utils.text import escaped, shell_word
from keras_vit.data import Augmentation
from keras_vit.devices.device import is_out_of_memory
from keras_vit.training.recipes.recipe import Recipe

_SETTINGS = {field.name for kind in (Recipe, Augmentation) for field in dataclasses.fields(kind)}


@contextlib.contextmanager
def command_line(
    flags: Collection[str],
    *,
    off: str = "--no",
    renamed: Mapping[str, str] | None = None,
    prefix: str = "",
    traceback: bool = False,
) -> Iterator[None]:
    """A context in which messages name a program's flags, and a user's error ends it with one line.

    Args:
        flags: The names of the program's flags.
        off: What the flag that turns a switch off begins with; by default as in absl.
        renamed: The flags that are not named like the library's option, by option.
        prefix: What each line begins with.
        traceback: Let errors pass, so that Python shows where they came from.

    Yields:
        Nothing. On such an error the program exits with the status 1, and on Ctrl-C with 130.

    Example:

    ```python
    with kv.training.command_line(["validation", "on_error"]):
        train, val = kv.data.open_source("parts/", validation=0.2)
    ```
    """

    def spell(name: str, value: Any) -> str | None:
        name = (renamed or {}).get(name, name)
        if name not in flags:
            settable = "set" in flags and name in _SETTINGS and value is not ...
            return f"--set {name}={_typed(value)}" if settable else None
        if value is False:
            return f"{off}{name}"
        return f"--{name}" if value is ... or value is True else f"--{name}={_typed(value)}"

    def say(kind: str, message: object) -> None:
        # A message's own line breaks are joined; one in a name is shown as text.
        text = re.sub(r"\s*\n\s+|(?<=[.:])\n", " ", str(message).strip())
        print(f"{prefix}{kind}: {escaped(text)}", file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Windows' code pages lack most alphabets.
    try:
        with warnings.catch_warnings(), spelled_by(spell):
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            yield
    except KeyboardInterrupt:
        say("error", "interrupted")
        raise SystemExit(130) from None
    except Exception as error:
        is_memory = is_out_of_memory(error)
        is_users = is_memory or isinstance(error, ValueError | OSError | ImportError)
        if traceback or not is_users or isinstance(error, BrokenPipeError):
            raise
        say("error", f"Ran out of memory; {_use_less_memory(flags)}." if is_memory else error)
        raise SystemExit(1) from error


def _typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return "none" if value is None else shell_word(str(value))


def _use_less_memory(flags: Collection[str]) -> str:
    if "accumulate" in flags:
        return "raise --accumulate or add --remat, which keep the batch size, or lower --batch_size"
    if "batch_size" in flags:
        return "lower --batch_size or --image_size"
    return "lower --image_size, or take a smaller model"
