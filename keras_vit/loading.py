"""`load_pretrained`, and the constructors that `applications` names."""

from __future__ import annotations

import functools
import inspect
import os
import warnings
from typing import Any, Protocol, Unpack, get_args

import keras
import numpy as np

from keras_vit._utils.checks import check_choice
from keras_vit._utils.options import advice, option
from keras_vit.checkpoints import keras_file, reading
from keras_vit.checkpoints.reading import read_for
from keras_vit.checkpoints.sources.catalog import default_tag, tags_of
from keras_vit.config import VARIANTS, variant_of
from keras_vit.config.vit import TokenKind
from keras_vit.models import Checkpoint, describe, metadata_of
from keras_vit.models.build import guard_input
from keras_vit.models.constructors import ModelArguments, construct
from keras_vit.models.graph.lookup import policy_of
from keras_vit.models.graph.stock import can_rebuild
from keras_vit.models.weights import snapshot

Source = str | os.PathLike[str]

_DOCSTRING = """Build {variant} as a Keras model, with released weights or random ones.

Args:
    include_top: `True` gives a classifier. `False` gives the backbone, which is the model without its head.
    weights: A tag from `kv.list_pretrained("{variant}")`, anything that `load_pretrained` takes, or
        `None` for random values.
    input_tensor: A Keras tensor to build on, in place of a new input.
    input_shape: `(height, width, channels)`, or `(None, None, 3)` for any size. By default it is the
        checkpoint's. For another size, a ViT's position embeddings are resized.
    pooling: The output of a backbone: `None` for the `(batch, rows, columns, width)` grid, or `"avg"` or
        `"max"` of it. A ViT also has `"token"` for the class token and `"tokens"` for the whole sequence.
        With a new head, it sets what the head reads.
    classes: A number of classes, or a list of their names, for a new head whose weights are zero. `None`,
        and the checkpoint's own number or names in any order, keep its head.
    classifier_activation: `"auto"` is a softmax, or a sigmoid for a multi-label head. `"sigmoid"` makes a
        new head multi-label, and `None` gives logits.
    include_preprocessing: Rescale the pixels inside the model. Without it, they must be rescaled already.
    dropout_rate: The dropout rate in training; by default the checkpoint's.
    drop_path_rate: The rate of stochastic depth at the last block. It rises from 0 at the first.
    dtype: A Keras dtype policy, such as `"mixed_bfloat16"`.
    name: The model's name.
    resize: How a photo gets the input's shape: `"squash"`, `"pad"`, or `"crop"` for its centre. By default a
        new head sees the whole photo, squashed, and any other model keeps its checkpoint's rule.
    pixel_max: The value that is white in files of more than 8 bits, such as 4095 for 12-bit pictures. By
        default training finds it. The model keeps it for prediction and export.
    block: A ViT's own subclass of `kv.layers.TransformerBlock`, for every block. It gets the pretrained
        weights whose names and shapes match.
    attention: Likewise a class, such as a subclass of `kv.layers.Attention`, for every block's attention.

Returns:
    A Keras model of 0..255 RGB images, `(batch, height, width, channels)`. A classifier's output is
    `(batch, classes)`.

Example:

```python
model = kv.{variant}(weights={start}, classes=["cat", "dog"])
```
"""
_KIND_OF_STEM = """\
    tokens_to_token: `"performer"`, or `"transformer"` for the authors' T2T-ViT_t, whose weights
        `"imagenet"` then loads. By default it is the checkpoint's kind, or else `"performer"`.
"""


class Constructor(Protocol):
    def __call__(
        self,
        *,
        weights: Source | None = ...,
        tokens_to_token: TokenKind | None = ...,
        **arguments: Unpack[ModelArguments],
    ) -> keras.Model: ...


def load_pretrained(source: Source | Checkpoint, **arguments: Unpack[ModelArguments]) -> keras.Model:
    """Load a model from a checkpoint, whose format and architecture are recognised automatically.

    A `.keras` model stays as it was saved, except for what `arguments` change.

    Args:
        source: A Hugging Face Hub id, a URL, a folder (such as a run folder), a `.npz`, `.safetensors`,
            `.bin` or `.keras` file, or a `Checkpoint` from `kv.checkpoints.read`.
        **arguments: Any argument of `kv.ViTB16` except `weights`.

    Returns:
        A Keras model of 0..255 images, `(batch, height, width, channels)`.

    Example:

    ```python
    model = kv.load_pretrained("google/vit-base-patch16-224", input_shape=(384, 384, 3))
    ```
    """
    if isinstance(source, Checkpoint):
        return _from_checkpoint(source, source.provenance.source or "The checkpoint", arguments)
    if not (path := keras_file.find(source)):
        return _from_checkpoint(read_for(source, arguments), os.fspath(source), arguments)
    saved = keras_file.load(path, compile=not arguments)
    if not arguments:
        guard_input(saved)
        return saved
    # A model with layers of the user's around ours cannot be built again, and its own names change nothing.
    fixed = not can_rebuild(saved) or metadata_of(saved).options.stem_name
    names: Any = arguments.get("classes")
    if fixed and len(arguments) == 1 and np.array_equal(describe(saved).class_names or (), names):
        return saved
    return _from_checkpoint(snapshot(saved), path, _as_built(saved, arguments) | arguments)


def preprocess_input(x: Any, data_format: str | None = None) -> Any:
    """Return the images unchanged, because every model rescales its own input.

    It exists for scripts that were written for `keras.applications`.

    Args:
        x: Images with values from 0 to 255, `(batch, height, width, channels)`.
        data_format: `None` or `"channels_last"`.

    Returns:
        `x` itself.

    Example:

    ```python
    images = np.zeros((1, 224, 224, 3), "float32")
    scores = kv.ViTB16().predict(kv.preprocess_input(images))
    ```
    """
    check_choice("data_format", data_format, (None, "channels_last"))
    return x


def _as_built(model: keras.Model, changed: ModelArguments) -> ModelArguments:
    """The arguments that a saved model was built with, but for those that `changed` makes void."""
    metadata = metadata_of(model)
    options = metadata.options
    arguments = ModelArguments(include_preprocessing=options.include_preprocessing, dtype=policy_of(model))
    if options.dynamic_size and changed.get("input_tensor") is None:
        arguments["input_shape"] = (None, None, metadata.config.channels)
    if changed.get("classes") is None:
        arguments["classifier_activation"] = options.classifier_activation
        if changed.get("include_top", options.include_top) == options.include_top:
            arguments |= ModelArguments(include_top=options.include_top, pooling=options.pooling)
    return arguments


def _read(source: Source, arguments: ModelArguments) -> Checkpoint:
    path = keras_file.find(source)
    return snapshot(keras_file.load(path, compile=False)) if path else read_for(source, arguments)


def _from_checkpoint(
    checkpoint: Checkpoint, what: str, arguments: ModelArguments, depth: int = 3
) -> keras.Model:
    model = construct(checkpoint, **arguments)
    metadata = metadata_of(model)
    # DINO's and MAE's structure is the plain ViT's; that of their successors shows what they are for.
    is_later = checkpoint.config.differing({"layer_scale": None, "embedding_norm": False})
    for_embedding = checkpoint.self_supervised or is_later or checkpoint.config.head_pooling == "map"
    if metadata.options.include_top and not metadata.config.classes and not for_embedding:
        warnings.warn(
            f"{what} has no usable head, so the model outputs features, "
            f"(batch, {metadata.config.feature_width}). "
            + advice(
                "Pass classes= for a new head, or include_top=False for a backbone.",
                "keras-vit finetune gives it one.",
            ),
            stacklevel=depth,
        )
    return model


def _weights_of(variant: str, weights: Source, arguments: ModelArguments) -> Checkpoint:
    is_tag = isinstance(weights, str) and (
        weights in tags_of(variant) or not (os.path.exists(weights) or set(weights) & set("/\\."))
    )
    if is_tag:
        return reading.read_release(variant, str(weights))
    checkpoint = _read(weights, arguments)
    if (found := variant_of(checkpoint.config)) != variant:
        raise ValueError(
            f"{option('weights', os.fspath(weights))} holds {found or 'a model of another size'}, not "
            f"{variant}; {advice('use keras_vit.load_pretrained', 'give it as --model')}, which finds the "
            "architecture."
        )
    return checkpoint


def _named_model(variant: str, weights: Source | None, kind: Any, arguments: Any) -> keras.Model:
    stem = {"tokens_to_token": check_choice("tokens_to_token", kind, get_args(TokenKind))} if kind else {}
    if weights is None:
        return construct(Checkpoint(VARIANTS[variant].changed(**stem), {}), **arguments)
    if (weights, kind) == ("imagenet", "transformer"):
        weights = "transformer_imagenet"
    checkpoint, given = _weights_of(variant, weights, arguments), option("weights", os.fspath(weights))
    if checkpoint.config.differing(stem):
        raise ValueError(
            f"{given} holds the other kind of stem, not {kind!r}; leave out {option('tokens_to_token')}, or "
            f"pass {option('weights', None)}."
        )
    return _from_checkpoint(checkpoint, f"{variant} with {given}", arguments, depth=4)


def _constructor(variant: str) -> Constructor:
    def constructor(**arguments: Any) -> keras.Model:
        if unknown := arguments.keys() - signature.parameters:
            raise TypeError(f"{variant}() got an unexpected keyword argument {min(unknown)!r}.")
        weights, kind = arguments.pop("weights", default), arguments.pop("tokens_to_token", None)
        return _named_model(variant, weights, kind, arguments)

    # The arguments are spelled out for help() and for editors.
    default, tags, signature = default_tag(variant), tags_of(variant), inspect.signature(construct)
    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    parameters = [signature.parameters[name] for name in ModelArguments.__annotations__]
    parameters.insert(1, keyword("weights", default=default, annotation="Source | None"))
    start = '"i21k"' if "i21k" in tags else f'"{tags[0]}"' if tags else None
    text = _DOCSTRING.format(variant=variant, start=start)
    if variant.startswith("T2T"):
        parameters.append(keyword("tokens_to_token", default=None, annotation="TokenKind | None"))
        text = text.replace("\n\nReturns:", f"\n{_KIND_OF_STEM}\nReturns:")
    vars(constructor)["__signature__"] = signature = signature.replace(parameters=parameters)
    constructor.__name__ = constructor.__qualname__ = variant
    constructor.__module__, constructor.__doc__ = "keras_vit.applications", text
    return constructor


CONSTRUCTORS = {variant: _constructor(variant) for variant in VARIANTS}
