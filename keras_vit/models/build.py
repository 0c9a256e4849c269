"""Building a Functional model from its metadata, with initial values or with a checkpoint's weights."""

from __future__ import annotations

import contextlib
from typing import Any

import keras

from keras_vit import layers
from keras_vit.config import ViTConfig, variant_of
from keras_vit.config.metadata import Metadata, Options
from keras_vit.layers.base import Composite
from keras_vit.layers.initializers import blank_weights
from keras_vit.models.costs import cost
from keras_vit.models.families import family_of
from keras_vit.models.graph.lookup import named_weights
from keras_vit.models.shapes import weight_shapes
from keras_vit.models.weights import Checkpoint


def build(
    metadata: Metadata,
    dtype: Any = None,
    *,
    input_tensor: Any = None,
    stem: keras.Model | None = None,
    name: str | None = None,
) -> keras.Model:
    """The model that `metadata` describes, with the reference's initial values."""
    config, options = metadata.config, metadata.options
    _check_pooling(metadata)
    size = (None, None) if options.dynamic_size else config.image_size
    images = (
        keras.Input((*size, config.channels), dtype="float32", name="images")
        if input_tensor is None
        else input_tensor
    )
    x = layers.Preprocessor(metadata, name="preprocessor")(images)
    family = family_of(config)
    outputs = family.graph(x if stem is None else stem(x), config, metadata, dtype)
    inputs = keras.utils.get_source_inputs(images) if input_tensor is not None else [images]
    # A counter keeps two models of one variant apart when they are nested in a third.
    name = name or _unique_name(variant_of(config) or family.name)
    model = keras.Model(inputs[0] if len(inputs) == 1 else inputs, outputs, name=name)
    if dtype is not None and keras.dtype_policies.get(dtype).name == "mixed_float16":
        # `compile` reads the model's own policy to decide on loss scaling.
        model.dtype_policy = dtype
    if input_tensor is None:
        prefer_xla(model, metadata)
    if options.lora_rank:
        _train_only_adapters_and_head(model)
    return model


def assemble(
    checkpoint: Checkpoint,
    options: Options | None = None,
    dtype: Any = None,
    *,
    partly: bool = False,
    **build_options: Any,
) -> keras.Model:
    """Build the model of a checkpoint exactly as it is. `load_pretrained` can also change its size and head.

    The weights are read one at a time, and none is first initialised at random.

    Args:
        checkpoint: The config and the weights.
        options: How to build the model, such as `metadata_of(model).options` of another. By default it is a
            classifier.
        dtype: A Keras dtype policy, such as `"mixed_bfloat16"`.
        partly: Give initial values to the weights that the checkpoint lacks, in place of raising an error.
        **build_options: `input_tensor`, `stem` or `name`, as for `VisionTransformer`.

    Returns:
        A Keras model.

    Example:

    ```python
    model = kv.models.assemble(kv.checkpoints.read_release("ViTB16", "imagenet"))
    ```
    """
    metadata = Metadata(
        checkpoint.config,
        checkpoint.preprocessing,
        checkpoint.class_names,
        checkpoint.provenance,
        options or Options(),
    )
    with contextlib.nullcontext() if partly else blank_weights():
        model = build(metadata, dtype, **build_options)
    required = weight_shapes(checkpoint.config)
    for name, variable in named_weights(model).items():
        # New adapters, and a user's layers in front of `input_tensor`, keep the values they have.
        if name in checkpoint.arrays:
            variable.assign(checkpoint.arrays[name])
        elif name in required and not partly:
            raise ValueError(f"The weights lack {name}; use a whole model or checkpoint.")
    return model


def prefer_xla(model: keras.Model, metadata: Metadata) -> None:
    """On a CPU, Keras leaves TensorFlow's XLA off, though it repays compiling any but a tiny ViT."""
    config = metadata.config
    if keras.backend.backend() != "tensorflow" or not isinstance(config, ViTConfig):
        return
    import tensorflow as tf

    plain = not (config.stem or config.stem_output or metadata.options.dynamic_size)
    if plain and not tf.distribute.has_strategy() and cost(config).flops > 1e9:
        model.jit_compile = True


def _unique_name(base: str) -> str:
    count = keras.backend.get_uid(base) - 1
    return f"{base}_{count}" if count else base


def _check_pooling(metadata: Metadata) -> None:
    config, pooling = metadata.config, metadata.options.pooling
    if metadata.options.token_merging and (
        metadata.options.gives_every_patch or metadata.options.dynamic_size
    ):
        raise ValueError(
            "Token merging needs one image size and a pooled output, not a grid or every token; "
            "with_token_merging(model, 0) takes it out."
        )
    if isinstance(config, ViTConfig):
        if metadata.options.token_merging and config.positions == "rope":
            raise ValueError(
                'Token merging does not go with positions="rope": a merged token has no one position. '
                "Use a lower resolution instead."
            )
        if pooling == "token" and not config.has_class_token:
            raise ValueError('pooling="token" needs a class token, and this model has none; use "avg".')
    elif pooling in ("token", "tokens"):
        raise ValueError(
            f"pooling={pooling!r} needs tokens, and a ResNet or EfficientNet has none; "
            'use None, "avg" or "max".'
        )


def _train_only_adapters_and_head(model: keras.Model) -> None:
    for layer in model.layers:
        if not layer.weights or isinstance(layer, layers.ClassifierHead):
            continue
        parts = [part for _, part in layer.parts()] if isinstance(layer, Composite) else []
        adapters = [part for part in parts if isinstance(part, layers.LowRank)]
        # The block itself stays trainable, so that its summary and `trainable_weights` show the adapters.
        for frozen in parts if adapters else [layer]:
            frozen.trainable = False
        for adapter in adapters:
            adapter.trainable = True
