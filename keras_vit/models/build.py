"""Building a Functional model from its metadata, with initial values or with a checkpoint's weights."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from keras_vit import layers
from keras_vit.config import variant_of
from keras_vit.config.metadata import Metadata, Options
from keras_vit.layers.base import Composite, overrides
from keras_vit.layers.initializers import blank_weights
from keras_vit.models.costs import cost
from keras_vit.models.families import family_name, graph
from keras_vit.models.graph.calls import steps_of
from keras_vit.models.graph.lookup import named_weights
from keras_vit.models.graph.rescaling import check_front, check_stem
from keras_vit.models.maker import Maker, Substitute
from keras_vit.models.novelty import carry_over
from keras_vit.models.shapes import weight_shapes
from keras_vit.models.substitutes import Slots
from keras_vit.models.weights import Checkpoint


def build(
    metadata: Metadata,
    dtype: Any = None,
    *,
    input_tensor: Any = None,
    stem: keras.Model | None = None,
    name: str | None = None,
    own_layers: Mapping[str, Substitute] | None = None,
) -> keras.Model:
    """The model that `metadata` describes, with the reference's initial values."""
    config, options = metadata.config, metadata.options
    policy = keras.dtype_policies.get(dtype)
    if getattr(config, "positions", None) == "rope" and policy.compute_dtype == "float16":
        raise ValueError(
            "DINOv3's activations overflow in float16, and its outputs would be NaN. Use mixed_bfloat16, or "
            "float32 on a GPU that lacks bfloat16, such as a T4 or V100."
        )
    size = (None, None) if options.dynamic_size else config.image_size
    images = (
        keras.Input((*size, config.channels), dtype="float32", name="images")
        if input_tensor is None
        else input_tensor
    )
    if options.include_preprocessing:
        check_front(images)
        if stem is not None:
            check_stem(stem)
    outputs = graph(images, metadata, Maker(dtype, own_layers), stem)
    inputs = keras.utils.get_source_inputs(images) if input_tensor is not None else [images]
    # A counter keeps two models of one variant apart when they are nested in a third.
    name = name or _unique_name(variant_of(config) or family_name(config))
    model = keras.Model(inputs[0] if len(inputs) == 1 else inputs, outputs, name=name)
    if dtype is not None and policy.name == "mixed_float16":
        # `compile` reads the model's own policy to decide on loss scaling.
        model.dtype_policy = dtype
    if input_tensor is None:
        prefer_xla(model, metadata)
        guard_input(model)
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
    """The model of a checkpoint exactly as it is. Weights are read one at a time, and none is drawn first.

    With `partly`, those that the checkpoint lacks get initial values instead of raising an error.
    """
    metadata = Metadata(
        checkpoint.config,
        checkpoint.preprocessing,
        checkpoint.class_names,
        checkpoint.provenance,
        options or Options(),
    )
    own = checkpoint.own_layers
    new = {name for name, substitute in own.items() if isinstance(substitute, Slots)}
    with contextlib.nullcontext() if partly or new else blank_weights():
        model = build(metadata, dtype, own_layers=own, **build_options)
    required, weights = weight_shapes(checkpoint.config), named_weights(model)
    unused = [name for name in checkpoint.arrays if name.partition("/")[0] in new and name not in weights]
    for name, variable in weights.items():
        layer, array = name.partition("/")[0], checkpoint.arrays.get(name)
        if array is not None and (layer not in own or array.shape == tuple(variable.shape)):
            variable.assign(array)
        elif layer in new:
            unused += [name] * (array is not None)
        elif layer in own and "lora/" not in name:
            raise ValueError(
                f"Your own {own[layer]} now needs {name} of shape {tuple(variable.shape)}, which the model "
                "did not have. Make the change before you put the layer in."
            )
        # New adapters, and a user's layers in front of `input_tensor`, keep the values they have.
        elif name in required and not partly:
            raise ValueError(f"The weights lack {name}; use a whole model or checkpoint.")
    if unused:
        warnings.warn(
            f"{len(unused)} pretrained weights, such as {unused[0]}, match no variable of your own "
            f"{own[unused[0].partition('/')[0]]} in name and shape, and are not used.",
            stacklevel=2,
        )
    carry_over(checkpoint.familiar, model)
    return model


def guard_input(model: keras.Model) -> None:
    """Let a model refuse, as it is put into another, an input that is rescaled or of another size."""
    steps = steps_of(model) if isinstance(model, keras.Function) and len(model.inputs) == 1 else []
    if not (steps and isinstance(steps[0], layers.Preprocessor)):
        return
    first, infer = steps[0], model.compute_output_spec

    def compute_output_spec(inputs: Any, training: Any = None, mask: Any = None) -> Any:
        (images,) = keras.tree.flatten(inputs)
        first.check_size(images.shape[1:3])
        if first.metadata.options.include_preprocessing:
            check_front(images)
        return infer(inputs, training, mask)

    # Keras's own check of the size would come first, and names no way out.
    (spec,) = model.input_spec
    spec.shape = (None, None, None, spec.shape[-1])
    model.input_spec, model.compute_output_spec = [spec], compute_output_spec


def prefer_xla(model: keras.Model, metadata: Metadata) -> None:
    """On a CPU, Keras leaves TensorFlow's XLA off, though it repays compiling any but a tiny ViT."""
    config, options = metadata.config, metadata.options
    if keras.backend.backend() != "tensorflow" or config.resnet or options.stem_name or options.dynamic_size:
        return
    import tensorflow as tf

    if config.tokens.patches and not tf.distribute.has_strategy() and cost(config).flops > 1e9:
        model.jit_compile = True


def _unique_name(base: str) -> str:
    count = keras.backend.get_uid(base) - 1
    return f"{base}_{count}" if count else base


def _train_only_adapters_and_head(model: keras.Model) -> None:
    for layer in model.layers:
        if not layer.weights or isinstance(layer, layers.ClassifierHead):
            continue
        parts = [part for _, part in layer.parts()] if isinstance(layer, Composite) else []
        adapters = [part for part in parts if isinstance(part, layers.LowRank)]
        is_block = isinstance(layer, layers.TransformerBlock)
        if is_block and not (adapters and all(adapter.built for adapter in adapters)):
            raise ValueError(
                f"LoRA cannot honour your own {overrides(layer)[0]}, which does not call its adapters; take "
                "the queries, keys and values from project_heads."
            )
        # The block itself stays trainable, so that its summary and `trainable_weights` show the adapters.
        for frozen in [*parts, *layer.weights] if adapters else [layer]:
            frozen.trainable = False
        for adapter in adapters:
            adapter.trainable = True
