"""The named models, with the signature of `keras.applications`, and `load_pretrained`."""

from __future__ import annotations

import dataclasses
import inspect
import os
import warnings
from collections.abc import Sequence
from typing import Any, Protocol, Unpack, get_args

import keras
import numpy as np

from keras_vit._utils.checks import check_choice
from keras_vit._utils.options import advice, option
from keras_vit.checkpoints import keras_file, reading
from keras_vit.checkpoints.reading import read_for
from keras_vit.checkpoints.sources.catalog import default_tag, tags_of
from keras_vit.config import VARIANTS, as_vit, variant_of
from keras_vit.config.preprocessing import Resize
from keras_vit.config.vit import TokenKind
from keras_vit.models import Checkpoint, describe, metadata_of
from keras_vit.models.build import guard_input
from keras_vit.models.constructors import Classes, ModelArguments, construct
from keras_vit.models.graph.lookup import policy_of
from keras_vit.models.graph.stock import can_rebuild
from keras_vit.models.substitutes import LayerClass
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
        self, *, weights: Source | None = ..., **arguments: Unpack[ModelArguments]
    ) -> keras.Model: ...


class T2TConstructor(Protocol):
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


def _made_for_embedding(checkpoint: Checkpoint) -> bool:
    """DINO's and MAE's structure is the plain ViT's; that of their successors shows what they are."""
    if checkpoint.self_supervised or not checkpoint.config.has_tokens:
        return checkpoint.self_supervised
    config = as_vit(checkpoint.config)
    return config.layer_scale is not None or config.embedding_norm or config.pooling == "map"


def _from_checkpoint(checkpoint: Checkpoint, what: str, arguments: ModelArguments) -> keras.Model:
    model = construct(checkpoint, **arguments)
    metadata = metadata_of(model)
    if metadata.options.include_top and not metadata.config.classes and not _made_for_embedding(checkpoint):
        warnings.warn(
            f"{what} has no usable head, so the model outputs features, "
            f"(batch, {metadata.config.feature_width}). "
            + advice(
                "Pass classes= for a new head, or include_top=False for a backbone.",
                "keras-vit finetune gives it one.",
            ),
            stacklevel=3,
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


def _constructor(variant: str) -> Constructor:
    default = default_tag(variant)

    # The arguments are spelled out for help() and for editors.
    def constructor(
        *,
        include_top: bool = True,
        weights: Source | None = default,
        input_tensor: Any = None,
        input_shape: Sequence[int | None] | None = None,
        pooling: str | None = None,
        classes: Classes = None,
        classifier_activation: Any = "auto",
        include_preprocessing: bool = True,
        dropout_rate: float | None = None,
        drop_path_rate: float | None = None,
        dtype: Any = None,
        name: str | None = None,
        resize: Resize | None = None,
        pixel_max: float | None = None,
        block: LayerClass | None = None,
        attention: LayerClass | None = None,
    ) -> keras.Model:
        given = locals()
        arguments: Any = {key: given[key] for key in ModelArguments.__annotations__}
        if weights is None:
            return construct(Checkpoint(VARIANTS[variant], {}), **arguments)
        return _from_checkpoint(
            _weights_of(variant, weights, arguments),
            f"{variant} with {option('weights', weights)}",
            arguments,
        )

    constructor.__name__ = constructor.__qualname__ = variant
    tags = tags_of(variant)
    start = '"i21k"' if "i21k" in tags else f'"{tags[0]}"' if tags else None
    constructor.__doc__ = _DOCSTRING.format(variant=variant, start=start)
    return constructor


def _t2t_constructor(variant: str) -> T2TConstructor:
    """The usual constructor, with one more argument for the kind of stem."""
    usual = CONSTRUCTORS[variant]

    def constructor(
        *,
        weights: Source | None = "imagenet",
        tokens_to_token: TokenKind | None = None,
        **arguments: Unpack[ModelArguments],
    ) -> keras.Model:
        if tokens_to_token is None:
            return usual(weights=weights, **arguments)
        check_choice("tokens_to_token", tokens_to_token, get_args(TokenKind))
        kind: dict[str, Any] = {"tokens_to_token": tokens_to_token}
        if weights is None:
            return construct(Checkpoint(dataclasses.replace(VARIANTS[variant], **kind), {}), **arguments)
        if (weights, tokens_to_token) == ("imagenet", "transformer"):
            weights = "transformer_imagenet"
        checkpoint = _weights_of(variant, weights, arguments)
        if checkpoint.config != dataclasses.replace(checkpoint.config, **kind):
            raise ValueError(
                f"{option('weights', os.fspath(weights))} holds the other kind of stem, not "
                f"{tokens_to_token!r}; leave out {option('tokens_to_token')}, or pass "
                f"{option('weights', None)}."
            )
        return _from_checkpoint(checkpoint, f"{variant} with {option('weights', weights)}", arguments)

    ours, signature = inspect.signature(constructor).parameters["tokens_to_token"], inspect.signature(usual)
    vars(constructor)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), ours])
    constructor.__name__ = constructor.__qualname__ = variant
    constructor.__doc__ = (usual.__doc__ or "").replace("\n\nReturns:", f"\n{_KIND_OF_STEM}\nReturns:")
    return constructor


CONSTRUCTORS = {variant: _constructor(variant) for variant in VARIANTS}

ViTTi16 = CONSTRUCTORS["ViTTi16"]
ViTS32 = CONSTRUCTORS["ViTS32"]
ViTS16 = CONSTRUCTORS["ViTS16"]
ViTB32 = CONSTRUCTORS["ViTB32"]
ViTB16 = CONSTRUCTORS["ViTB16"]
ViTB8 = CONSTRUCTORS["ViTB8"]
ViTL32 = CONSTRUCTORS["ViTL32"]
ViTL16 = CONSTRUCTORS["ViTL16"]
ViTH14 = CONSTRUCTORS["ViTH14"]
RViTTi16 = CONSTRUCTORS["RViTTi16"]
R26ViTS32 = CONSTRUCTORS["R26ViTS32"]
R26ViTB32 = CONSTRUCTORS["R26ViTB32"]
R50ViTB32 = CONSTRUCTORS["R50ViTB32"]
R50ViTB16 = CONSTRUCTORS["R50ViTB16"]
R50ViTL32 = CONSTRUCTORS["R50ViTL32"]
R50ViTL16 = CONSTRUCTORS["R50ViTL16"]
BiTR50x1 = CONSTRUCTORS["BiTR50x1"]
BiTR50x2 = CONSTRUCTORS["BiTR50x2"]
BiTR50x3 = CONSTRUCTORS["BiTR50x3"]
BiTR101x1 = CONSTRUCTORS["BiTR101x1"]
BiTR101x3 = CONSTRUCTORS["BiTR101x3"]
BiTR152x1 = CONSTRUCTORS["BiTR152x1"]
BiTR152x2 = CONSTRUCTORS["BiTR152x2"]
BiTR152x4 = CONSTRUCTORS["BiTR152x4"]
BiTR200x3 = CONSTRUCTORS["BiTR200x3"]
ViTS8 = CONSTRUCTORS["ViTS8"]
ViTSo400m14 = CONSTRUCTORS["ViTSo400m14"]
DeiT3S16 = CONSTRUCTORS["DeiT3S16"]
DeiT3B16 = CONSTRUCTORS["DeiT3B16"]
DeiT3L16 = CONSTRUCTORS["DeiT3L16"]
DeiT3H14 = CONSTRUCTORS["DeiT3H14"]
DINOv2S14 = CONSTRUCTORS["DINOv2S14"]
DINOv2B14 = CONSTRUCTORS["DINOv2B14"]
DINOv2L14 = CONSTRUCTORS["DINOv2L14"]
DINOv2G14 = CONSTRUCTORS["DINOv2G14"]
DINOv3S16 = CONSTRUCTORS["DINOv3S16"]
DINOv3S16Plus = CONSTRUCTORS["DINOv3S16Plus"]
DINOv3B16 = CONSTRUCTORS["DINOv3B16"]
DINOv3L16 = CONSTRUCTORS["DINOv3L16"]
DINOv3H16Plus = CONSTRUCTORS["DINOv3H16Plus"]
CLIPB32 = CONSTRUCTORS["CLIPB32"]
CLIPB16 = CONSTRUCTORS["CLIPB16"]
CLIPL14 = CONSTRUCTORS["CLIPL14"]
T2TViT7 = _t2t_constructor("T2TViT7")
T2TViT10 = _t2t_constructor("T2TViT10")
T2TViT12 = _t2t_constructor("T2TViT12")
T2TViT14 = _t2t_constructor("T2TViT14")
T2TViT19 = _t2t_constructor("T2TViT19")
T2TViT24 = _t2t_constructor("T2TViT24")
EfficientNetB0 = CONSTRUCTORS["EfficientNetB0"]
EfficientNetB1 = CONSTRUCTORS["EfficientNetB1"]
EfficientNetB2 = CONSTRUCTORS["EfficientNetB2"]
EfficientNetB3 = CONSTRUCTORS["EfficientNetB3"]
EfficientNetB4 = CONSTRUCTORS["EfficientNetB4"]
EfficientNetB5 = CONSTRUCTORS["EfficientNetB5"]
EfficientNetB6 = CONSTRUCTORS["EfficientNetB6"]
EfficientNetB7 = CONSTRUCTORS["EfficientNetB7"]
EfficientNetL2 = CONSTRUCTORS["EfficientNetL2"]
