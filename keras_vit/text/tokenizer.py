"""Prompts to token ids, in the case and with the padding that each model was trained on."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from keras_vit._utils.extras import how_to_install, require
from keras_vit.checkpoints import limits
from keras_vit.checkpoints.errors import DAMAGED, blaming

_FILE_BYTES = 128 * limits.MIB  # SigLIP 2's vocabulary is the largest, at 256,000 tokens
# What CLIP takes for one word, before it splits that into pieces.
_CLIP_WORD = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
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
    library = require("tokenizers", "zero-shot", "Zero-shot classification")
    if not library.__version__.startswith("0."):
        raise ImportError(
            f"Zero-shot classification needs tokenizers below 1; {how_to_install('zero-shot')}."
        )
    return library


# A token's id, if it has one, and a text's ids.
_Vocabulary = tuple[Callable[[str], int | None], Callable[[str], list[int]]]


def _from_tokenizers(path: Path) -> _Vocabulary:
    library = tokenizers_library()
    if path.name == "tokenizer.json":
        tokenizer = library.Tokenizer.from_file(str(path))
    else:
        merges, before = str(path.with_name("merges.txt")), library.pre_tokenizers
        tokenizer = library.Tokenizer(
            library.models.BPE.from_file(str(path), merges, end_of_word_suffix="</w>")
        )
        words = before.Split(library.Regex(_CLIP_WORD), "removed", invert=True)
        tokenizer.normalizer = library.normalizers.NFC()
        tokenizer.pre_tokenizer = before.Sequence([words, before.ByteLevel(add_prefix_space=False)])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # "<eos>" in a class's name is text.
    # One at a time, since the library's threads would warn in every process that is forked later.
    return tokenizer.token_to_id, lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def _from_sentencepiece(path: Path) -> _Vocabulary:
    pieces = require("sentencepiece", "zero-shot", f"Reading {path.name}").SentencePieceProcessor(str(path))
    return {pieces.id_to_piece(index): index for index in range(len(pieces))}.get, pieces.encode


# In order of preference. transformers' slow tokenizers save only one of the last three.
FILES = {
    "tokenizer.json": _from_tokenizers,
    "spiece.model": _from_sentencepiece,
    "tokenizer.model": _from_sentencepiece,
    "vocab.json": _from_tokenizers,
}


class Tokenizer:
    """One of a checkpoint's `FILES`, for a `"siglip"` or a `"clip"` model."""

    def __init__(self, path: Path, kind: str) -> None:
        with blaming(path):
            limits.at_most("bytes", path.stat().st_size, _FILE_BYTES)
            try:
                id_of, self._ids_of = FILES[path.name](path)
            except ImportError:
                raise
            except Exception as error:  # The libraries have no narrower class.
                raise ValueError(f"it is not a tokenizer ({error!s:.200}). {DAMAGED}") from error
            for convention in _CONVENTIONS[kind]:
                ids = [id_of(token) for token in (*convention.start, convention.end, convention.pad)]
                if None not in ids:
                    break
            else:
                raise ValueError(
                    f"it lacks the token {convention.end}, so it is not this model's. Copy the right one."
                )
        *self._start, self._end, self.pad = (each for each in ids if each is not None)
        self._keeps_punctuation = convention.keeps_punctuation

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        """Each prompt's ids from its start to its end token, neither padded nor cut."""
        if not self._keeps_punctuation:
            prompts = [prompt.translate(_NO_PUNCTUATION) for prompt in prompts]
        texts = (" ".join(prompt.lower().split()) for prompt in prompts)
        return [[*self._start, *self._ids_of(text), self._end] for text in texts]
