"""Prompts to token ids, in the case and with the padding that each model was trained on."""

from __future__ import annotations

import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from keras_vit._utils.extras import require
from keras_vit.checkpoints import limits
from keras_vit.checkpoints.errors import DAMAGED, blaming

FILE = "tokenizer.json"

_FILE_BYTES = 128 * limits.MIB  # SigLIP 2's vocabulary is the largest, at 256,000 tokens
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class _Convention:
    start: tuple[str, ...]
    end: str
    pad: str
    keeps_punctuation: bool = True


# Configs and the files' own settings are often wrong about these, and SigLIP 1 and 2 share a model_type.
_CONVENTIONS = {
    "siglip": (_Convention((), "<eos>", "<pad>"), _Convention((), "</s>", "</s>", keeps_punctuation=False)),
    "clip": (_Convention(("<|startoftext|>",), "<|endoftext|>", "<|endoftext|>"),),
}


def tokenizers_library() -> ModuleType:
    return require("tokenizers", "zero-shot", "Zero-shot classification")


class Tokenizer:
    """A checkpoint's `tokenizer.json`, for a `"siglip"` or a `"clip"` model."""

    def __init__(self, path: Path, kind: str) -> None:
        library = tokenizers_library()
        with blaming(path):
            limits.at_most("bytes of JSON", path.stat().st_size, _FILE_BYTES)
            try:
                self._tokenizer = tokenizer = library.Tokenizer.from_file(str(path))
            except Exception as error:  # The library has no narrower class.
                raise ValueError(f"it is not a tokenizer ({error!s:.200}). {DAMAGED}") from error
            for convention in _CONVENTIONS[kind]:
                ids = [tokenizer.token_to_id(t) for t in (*convention.start, convention.end, convention.pad)]
                if None not in ids:
                    break
            else:
                raise ValueError(
                    f"it lacks the token {convention.end}, so it is not this model's. Copy the right {FILE}."
                )
        *self._start, self._end, self.pad = ids
        self._keeps_punctuation = convention.keeps_punctuation
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # "<eos>" in a class's name is text.

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        """Each prompt's ids from its start to its end token, neither padded nor cut."""
        if not self._keeps_punctuation:
            prompts = [prompt.translate(_NO_PUNCTUATION) for prompt in prompts]
        texts = [" ".join(prompt.lower().split()) for prompt in prompts]
        # One at a time, since the library's threads would warn in every process that is forked later.
        encodings = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return [[*self._start, *encoding.ids, self._end] for encoding in encodings]
