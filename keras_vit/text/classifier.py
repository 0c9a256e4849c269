"""`zero_shot`: an image encoder whose head is made from the text embeddings of the class names."""

from __future__ import annotations

import dataclasses
import gc
import os
import re
from pathlib import Path
from typing import Unpack

import keras
import numpy as np

from keras_vit.checkpoints import CheckpointError, keras_file, list_pretrained
from keras_vit.checkpoints.errors import blaming, brief
from keras_vit.checkpoints.formats.transformers_families import TWO_TOWERS
from keras_vit.checkpoints.opening import config_in
from keras_vit.checkpoints.reading import read_for, reopen, repository_of
from keras_vit.checkpoints.sources.hub import Folder
from keras_vit.config import VARIANTS, as_vit
from keras_vit.models import Checkpoint
from keras_vit.models.constructors import ModelArguments, activation_name, construct
from keras_vit.models.weights import with_arrays
from keras_vit.text.prompts import ClassNames, Templates, make_prompts
from keras_vit.text.tokenizer import FILES, Tokenizer, tokenizers_library
from keras_vit.text.tower import TOKENS, TextTower

DEFAULT_SOURCE = "google/siglip-base-patch16-224"


def zero_shot(
    source: str | os.PathLike[str] | Checkpoint,
    class_names: ClassNames,
    templates: Templates = None,
    **arguments: Unpack[ModelArguments],
) -> keras.Model:
    """Make a classifier from class names alone, with no training images.

    Args:
        source: A SigLIP, SigLIP 2 or CLIP in transformers' format, with its image encoder, its text encoder
            and its tokenizer: a hub id, a folder, a `Checkpoint` read from one, or a variant such as
            `"ViTB16"` or `"CLIPB32"`.
        class_names: The names in class order, or a dict from each name to the words that describe it.
            Underscores are read as spaces, and ImageNet's WordNet ids as their words.
        templates: One or several sentences with `{}` for the name; by default `"a photo of a {}."`. The
            embeddings of several are averaged.
        **arguments: Arguments of `kv.ViTB16`, such as `input_shape` and `dtype`.
            `classifier_activation="sigmoid"` gives SigLIP's own score for each class.

    Returns:
        An ordinary Keras classifier, without the text encoder. Its output is a softmax, `(batch, classes)`.

    Example:

    ```python
    model = kv.zero_shot("google/siglip-base-patch16-224", ["cat", "dog"])
    print(kv.classify(model, "cat.jpg")[0].top)
    ```
    """
    prompts = make_prompts(class_names, templates)
    for name, usual in (("classes", None), ("pooling", None), ("include_top", True)):
        if arguments.get(name, usual) != usual:
            raise ValueError(f"A zero-shot head comes from the class names alone; leave out {name}=.")
    tokenizers_library()  # Before the download.
    if isinstance(source, str) and source in VARIANTS:
        source = _release_of(source)
    if not isinstance(source, Checkpoint) and keras_file.find(source):
        raise _no_text_tower(source)
    if repository := repository_of(source):  # Before the weights are downloaded.
        with blaming(str(source)):
            if settings := config_in(repository):
                if settings.get("model_type", str) not in TWO_TOWERS:
                    raise _no_text_tower(source)
                _tokenizer_in(repository)
    image = source if isinstance(source, Checkpoint) else read_for(source, arguments)
    tower, tokenizer = _text_side(image)
    if tower.causal and (
        len(prompts) == 1 or activation_name(arguments.get("classifier_activation")) == "sigmoid"
    ):
        raise ValueError(
            "CLIP's scores only compare classes, and mean nothing for one alone or under a sigmoid. Give two "
            f"or more classes and keep the softmax, or use a SigLIP, such as {DEFAULT_SOURCE}."
        )

    ids = _token_ids(prompts, tokenizer, tower.length)
    with blaming(image.provenance.source):
        embeddings = tower.embed(ids, tokenizer.pad)
        directions = _unit(_unit(embeddings).reshape(len(prompts), -1, embeddings.shape[1]).mean(axis=1))
        kernel = np.exp(tower.arrays["log_scale"]) * directions.T
        bias = np.zeros(len(prompts), "float32") + tower.arrays.get("logit_bias", 0)
        if not np.isfinite(kernel + bias).all():
            raise ValueError("its text tower gives NaN or infinity. Its weights are damaged or diverged.")
    gc.collect()  # A Keras model holds cycles, and the text tower must go before the image tower comes.

    config = dataclasses.replace(as_vit(image.config), classes=len(prompts), normalize_features=True)
    classifier = with_arrays(image, config, {"head/dense/kernel": kernel, "head/dense/bias": bias})
    return construct(dataclasses.replace(classifier, class_names=tuple(prompts)), **arguments)


def _no_text_tower(source: object) -> CheckpointError:
    return CheckpointError(
        f"{source} has no text tower that can be read. Zero-shot needs both towers of a SigLIP or CLIP in "
        f"transformers' format, with their config.json, such as {DEFAULT_SOURCE}."
    )


def _release_of(variant: str) -> str:
    for release in list_pretrained(variant):
        if re.match(r"google/siglip|openai/clip", release.source):
            return release.source
    raise _no_text_tower(variant)


def _text_side(image: Checkpoint) -> tuple[TextTower, Tokenizer]:
    if not (source := image.provenance.source):
        raise _no_text_tower("The checkpoint")
    with blaming(source):
        content, folder = reopen(image.provenance)
        kind = content.config.get("model_type", str) if content.config else None
        if kind not in TWO_TOWERS or TOKENS not in content.tensors:
            raise _no_text_tower(source)
        tower = TextTower.read(content, kind, image.config.feature_width)
        path = _tokenizer_in(folder)
    return tower, Tokenizer(path, kind)


def _tokenizer_in(folder: Folder) -> Path:
    if (path := folder.find(list(FILES))) is None:
        raise ValueError(
            "it has no tokenizer.json or spiece.model. Put that of the model it was made from beside its "
            "weights, in a folder."
        )
    if path.name == "vocab.json" and not folder.find(["merges.txt"]):
        raise ValueError("it has a vocab.json and no merges.txt. Copy that file too.")
    return path


def _token_ids(prompts: dict[str, list[str]], tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """The ids of every prompt, class by class. A prompt that was cut short could have lost its name."""
    found: list[list[int]] = []
    seen: dict[str, str] = {}
    for name, texts in prompts.items():
        encoded = tokenizer.encode(texts)
        for text, ids in zip(texts, encoded, strict=True):
            if len(ids) > length:
                raise ValueError(
                    f"The prompt {brief(text)} has {len(ids):,} tokens, and this model reads {length}; "
                    "shorten the class's name or the template."
                )
        if (other := seen.setdefault(repr(encoded), name)) != name:
            raise ValueError(
                f"The classes {brief(other)} and {brief(name)} are the same text to this model, which "
                "ignores case and perhaps punctuation; tell them apart in words."
            )
        found += encoded
    return found


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
