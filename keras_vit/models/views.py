"""Models that share another's weights and stop earlier."""

from __future__ import annotations

from typing import Any

import keras

from keras_vit import layers
from keras_vit.config import ViTConfig
from keras_vit.models.graph.lookup import (
    find_layers,
    find_metadata,
    has_own_head,
    is_headless,
    last_step,
    metadata_of,
    steps_of,
)


def view_of(model: keras.Model, output: Any, suffix: str) -> keras.Model:
    return keras.Model(model.inputs[0], output, name=f"{model.name}_{suffix}")


def _input_shape(model: keras.Sequential) -> tuple[int | None, ...]:
    # One that was given no Input has no shape until it is first called.
    config = metadata_of(model).config if not model.built else None
    return (*config.image_size, config.channels) if config else model.input_shape[1:]


def through_last_model(model: keras.Model, inner: keras.Model, suffix: str) -> keras.Model:
    """`model` with the nested model that it ends in replaced by `inner`."""
    last = last_step(model, nested=False)
    if isinstance(model, keras.Sequential):
        return keras.Sequential([keras.Input(_input_shape(model)), *model.layers[:-1], inner])

    def call(layer: keras.layers.Layer, *args: Any, **kwargs: Any) -> Any:
        return (inner if layer is last else layer)(*args, **kwargs)

    view = keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=call)
    view.name = f"{model.name}_{suffix}"
    return view


def head_input_model(model: keras.Model) -> keras.Model:
    """Cut a classifier off before its head.

    For a distilled DeiT the output is the mean of its two tokens, on which equal heads give the same logits.

    Args:
        model: A Keras model that ends in a keras_vit head. Any other is returned as it is.

    Returns:
        A model that shares its weights and gives the head's input, `(batch, width)`.

    Example:

    ```python
    kv.models.head_input_model(kv.ViTB16()).output_shape  # (None, 768)
    ```
    """
    if not has_own_head(model):
        return model
    if isinstance(last := last_step(model, nested=False), keras.Model):
        return through_last_model(model, head_input_model(last), "features")
    features = [layer.input for layer in model.layers if isinstance(layer, layers.ClassifierHead)]
    return view_of(model, keras.layers.Average()(features) if len(features) > 1 else features[0], "features")


def embedding_model(model: keras.Model, layer: str, grid: bool = False) -> keras.Model:
    """`model` up to the named layer, pooled to `(batch, width)`; `"pre_logits"` is the input of any head.

    With `grid` nothing is pooled, `(batch, rows, columns, width)`, and `"pre_logits"` is the last map.
    """
    names, last = [each.name for each in model.layers], last_step(model, nested=False)
    if layer == "pre_logits" and has_own_head(model) and not grid:
        return head_input_model(model)
    if isinstance(last, keras.Model) and (layer == "pre_logits" or layer not in names):
        return through_last_model(model, embedding_model(last, layer, grid), "features")
    if not isinstance(model, keras.Function | keras.Sequential) or not model.built:
        raise ValueError(
            f"The layers of {model.name!r} cannot be read one by one; pass its backbone, or build it on a "
            "keras.Input."
        )
    # A nested model's own output belongs to its own graph.
    usable = {
        each.name: each
        for each in steps_of(model)
        if each.name in names and not isinstance(each, keras.Model | layers.RotaryPositions)
    }
    if layer != "pre_logits" and layer not in usable:
        raise ValueError(
            f"layer={layer!r} cannot be read from this model; use {', '.join(['pre_logits', *usable])}, "
            "or pass the nested model that has it."
        )
    if grid:
        return view_of(model, _grid(model, list(usable.values()), layer), "grid")
    if layer != "pre_logits":
        return _pooled(model, usable[layer].output)
    dense = [each for each in model.layers if isinstance(each, keras.layers.Dense | layers.ClassifierHead)]
    if dense and not is_headless(model):
        return _pooled(model, dense[-1].input)
    if len(model.outputs) != 1:
        raise ValueError(f"The model {model.name!r} has several outputs; name one layer with layer=.")
    # What a new head would see is the class token, which the grid has lost.
    before = steps_of(model)[-2] if isinstance(last, layers.PatchGrid) else None
    is_grid = isinstance(before, keras.layers.LayerNormalization | keras.layers.Identity)
    return _pooled(model, last.input[0] if is_grid else model.outputs[0])


def _pooled(model: keras.Model, output: Any) -> keras.Model:
    output = output[0] if isinstance(output, tuple | list) else output  # A merging block gives sizes too.
    if len(output.shape) == 4:
        output = keras.ops.mean(output, axis=(1, 2))
    elif len(output.shape) == 3:
        config = metadata_of(model).config
        assert isinstance(config, ViTConfig)
        prefix = _prefix(model, output)
        if metadata_of(model).options.token_merging and not config.tokens.read:
            raise ValueError(
                'Merged tokens cannot be averaged as patches are; pass layer="pre_logits", or use the model '
                "without token merging."
            )
        patches = any(
            isinstance(each, layers.PatchEmbedding) and each.output is output for each in model.layers
        )
        first = config.tokens.read and not patches
        output = output[:, 0] if first else keras.ops.mean(output[:, prefix:], axis=1)
    return model if output is model.outputs[0] else view_of(model, output, "features")


def _prefix(model: keras.Model, tokens: Any) -> int:
    """How many of these tokens are no patches. Those of the first layers lack some that come later."""
    count = 0
    for step in steps_of(model):
        count += (
            step.count if isinstance(step, layers.RegisterTokens) else isinstance(step, layers.ClassToken)
        )
        if isinstance(step, keras.Model) and (inner := find_metadata(step)):
            return getattr(inner.config, "prefix_tokens", 0)
        if step.output is tokens:
            break
    return count


class _EveryToken(keras.layers.Layer):
    """A classifier's last block, which by itself computes only the tokens that the head reads."""

    def __init__(self, block: layers.TransformerBlock) -> None:
        super().__init__(dtype=block.dtype_policy)
        self.block, self.built = block, True

    def call(self, x: Any, rotation: Any = None) -> Any:
        return self.block.feed_forward(self.block.attend(x, {}, rotation=rotation, every_token=True)[0], {})

    def compute_output_shape(self, x_shape: Any) -> Any:
        return x_shape


def _grid(model: keras.Model, steps: list[keras.layers.Layer], name: str) -> Any:
    """The named step's output as a map. `"pre_logits"` is what `include_top=False` gives."""
    if any(isinstance(step, layers.MergingBlock) for step in steps):
        raise ValueError("Merged tokens have no place on the grid; leave out the token merging.")
    if name == "pre_logits" and len(model.outputs) != 1:
        raise ValueError(f"The model {model.name!r} has several outputs; name one layer with layer=.")
    outputs = {step.name: step.output for step in steps}
    patches = next((step for step in steps if isinstance(step, layers.PatchEmbedding)), None)
    blocks = [step for step in steps if isinstance(step, layers.TransformerBlock)]
    if patches and blocks:
        block, later = blocks[-1], steps[steps.index(blocks[-1]) :]
        z = _EveryToken(block)(*keras.tree.flatten(block.input)) if block.output_tokens else block.output
        norm = next((step for step in later if isinstance(step, keras.layers.LayerNormalization)), None)
        outputs[block.name] = z
        if norm:
            outputs[norm.name] = z = norm(z)
    else:
        ours = find_layers(model, layers.Preprocessor)
        maps = [each for each in outputs.values() if len(getattr(each, "shape", ())) == 4]
        # Layers in front of a nested backbone give images, not features.
        z = maps[-1] if maps and all(step in steps for step in ours) else None
    if name != "pre_logits":
        z = outputs[name]
    elif isinstance(steps[-1], layers.PatchGrid):
        z = steps[-1].output
    rank = len(getattr(z, "shape", ()))
    if rank == 3 and patches:
        return layers.PatchGrid(patches.patch_size, _prefix(model, z), dtype=z.dtype)(z, patches.input)
    if rank != 4:
        raise ValueError(
            f"layer={name!r} of {model.name!r} has no grid; name an earlier layer, or pass the backbone."
        )
    return z
