"""The library's errors and warnings as one line each, with their advice given as flags."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import re
import shlex
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

# A quoted name, which is the user's own text and stays; or an option, alone or with a value.
_OPTION = re.compile(
    r"""(?<!\S)(?:'[^']*'|"[^"]*")"""
    r"|(?<![^\s(])(?<!--set )(?P<verb>[Pp]ass )?(?P<name>[a-z][a-z0-9_]*)"
    r"""(?:=(?P<value>"[^"]*"|'[^']*'|\[[^\]]*\]|\.\.\.|[\w.]+\([^)]*\)\.class_names|[\w.+-]*\w|))?(?=[,;:.)]*(?:\s|$))"""
)
# Advice that a command follows in another way than by a flag of the same name.
REWORDED = {
    "Pass classes= for a new head, or include_top=False for a backbone": "keras-vit finetune gives it one",
    "classes= or keras_vit.with_head and fine-tune it": "keras-vit finetune",
    "keras_vit.predict(model, images), or give it classes with keras_vit.with_head": (
        "keras-vit predict, or give it classes with keras-vit finetune"
    ),
    'with classifier_activation="sigmoid"': "with keras-vit finetune --multi_label",
    "use keras_vit.load_pretrained, which finds": "give it as --model, which finds",
    "with classes=train.class_names, or use keras_vit.with_head": "for these classes with keras-vit finetune",
    "Build the model with classes=keras_vit.metadata_of(teacher).class_names": "Take another teacher",
    "Set warmup_steps to": "Pass warmup_steps=... to",
    "as in {'0': 'cat', '1': 'dog'}": "as in --classes 0=cat,1=dog",
    "pass templates=": "pass template=",
    "call keras_vit.merge_lora first": "merge them first with keras-vit convert",
}


def one_line(message: object) -> str:
    """`message` with its own line breaks joined, and any control character in a name shown as text."""
    text = re.sub(r"\s*\n\s+|(?<=[.:])\n", " ", str(message).strip())
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def say(message: object) -> None:
    print(one_line(message), file=sys.stderr)


@dataclasses.dataclass(frozen=True)
class Wording:
    """Messages for a program that has these flags.

    Attributes:
        renamed: The flags that are not named like the library's option, by option.
        off: What the flag that turns a switch off begins with.
    """

    flags: Collection[str]
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    off: str = "--no_"

    def line(self, message: object) -> str:
        text = str(message)
        for theirs, ours in REWORDED.items():
            text = text.replace(theirs, ours)
        return one_line(_OPTION.sub(self._as_flag, text))

    def spell(self, name: str, value: Any) -> str | None:
        """An option as the user of this program types it; `None` if no flag sets it."""
        name = self.renamed.get(name, name)
        if name not in self.flags:
            settable = "set" in self.flags and value is not ... and name in _recipe_fields()
            return f"--set {name}={_typed(value)}" if settable else None
        if value is False:
            return f"{self.off}{name}"
        return f"--{name}" if value is ... or value is True else f"--{name}={_typed(value)}"

    def for_options(self) -> contextlib.AbstractContextManager[None]:
        """Makes the library name options by these flags. It loads Keras, so the backend must be settled."""
        from keras_vit._utils.options import spelled_by

        return spelled_by(self.spell)

    def error(self, error: Exception) -> str | None:
        """The line for an error that the user can act on; `None` for a fault of the program."""
        if _is_out_of_memory(error):
            return f"Ran out of memory; {self._use_less_memory()}."
        return self.line(error) if isinstance(error, ValueError | OSError | ImportError) else None

    @contextlib.contextmanager
    def for_warnings(self, prefix: str) -> Iterator[None]:
        def show(message: object, *_: Any, **__: Any) -> None:
            say(prefix + self.line(message))

        with warnings.catch_warnings():
            warnings.showwarning = show
            yield

    def _use_less_memory(self) -> str:
        if "accumulate" in self.flags:
            return "raise --accumulate or add --remat, which keep the batch size, or lower --batch_size"
        if "batch_size" in self.flags:
            return "lower --batch_size or --image_size"
        return "lower --image_size, or take a smaller model"

    def _as_flag(self, match: re.Match[str]) -> str:
        verb, name, value = match["verb"] or "", match["name"], match["value"]
        # A word such as "split" or "model" is an option only where the sentence makes it one.
        if not name or (value is None and "_" not in name and not (verb and _ends_clause(match))):
            return match[0]
        name = self.renamed.get(name, name)
        if name not in self.flags:
            if "set" in self.flags and name in _recipe_fields() and value is not None:
                return f"{verb}--set {name}={_as_typed(value)}"
            return match[0]
        if value == "False":
            return f"{verb}{self.off}{name}"
        if not value or value == "True" or value.endswith(".class_names"):
            return f"{verb}--{name}"
        return f"{verb}--{name}={_as_typed(value)}"


def _typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    return "none" if value is None else shlex.quote(str(value))


def _ends_clause(match: re.Match[str]) -> bool:
    return bool(re.match(r"[,;.]|$| or | and | if | to ", match.string[match.end() :]))


def _as_typed(value: str) -> str:
    try:
        parsed = ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return value
    if isinstance(parsed, list):
        return shlex.quote(",".join(map(str, parsed)))
    return "none" if parsed is None else shlex.quote(parsed) if isinstance(parsed, str) else value


def _recipe_fields() -> set[str]:
    if "keras_vit.training" not in sys.modules:  # Then no message can be about a recipe.
        return set()
    import keras_vit as kv

    return {
        each.name for kind in (kv.training.Recipe, kv.data.Augmentation) for each in dataclasses.fields(kind)
    }


def _is_out_of_memory(error: Exception) -> bool:
    # Before the library is loaded, no backend can have failed.
    device = sys.modules.get("keras_vit.devices.device")
    return device.is_out_of_memory(error) if device else isinstance(error, MemoryError)
