"""Models that share another's weights and stop earlier."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import keras

from keras_vit import layers
from keras_vit._utils.options import option
from keras_vit.config.classifier import OWN_FEATURES
from keras_vit.models import taps
from keras_vit.models.graph.calls import Call, Graph, graph_of, has_graph
from keras_vit.models.graph.lookup import (
    find_layers,
    find_metadata,
    has_own_head,
    is_headless,
    is_joined,
    last_step,
    metadata_of,
)
from keras_vit.models.maker import Maker


def _input_shape(model: keras.Sequential) -> tuple[int | None, ...]:
    # One that was given no Input has no shape until it is first called.
    config = metadata_of(model).config if not model.built else None
    return (*config.image_size, config.channels) if config else model.input_shape[1:]


def through_last_model(model: keras.Model, inner: keras.Model, suffix: str) -> keras.Model:
    """`model` with the nested model that it ends in replaced by `inner`."""
    last = last_step(model, nested=False)
    if isinstance(model, keras.Sequential):
        return keras.Sequential([keras.Input(_input_shape(model)), *model.layers[:-1], inner])

    graph = graph_of(model)
    return graph.view(inner(*graph[last].inputs), f"{model.name}_{suffix}")


def head_input_model(model: keras.Model) -> keras.Model:
    """`model` up to the input of a keras_vit head, or as it is if it ends in none.

    For a distilled DeiT that is the mean of its two tokens, on which equal heads give the same logits.
    """
    if not has_own_head(model):
        return model
    if isinstance(last := last_step(model, nested=False), keras.Model):
        return through_last_model(model, head_input_model(last), "features")
    graph = graph_of(model)
    return graph.view(head_input(graph), f"{model.name}_features")


def head_input(graph: Graph) -> Any:
    features = [call.inputs[-1] for call in graph.calls if isinstance(call.step, layers.ClassifierHead)]
    return keras.layers.Average()(features) if len(features) > 1 else features[0]


def taps_model(model: keras.Model, chosen: Sequence[str]) -> tuple[keras.Model, dict[str, int]]:
    """A view of one of our classifiers that gives those taps side by side, and the width of each."""
    graph = graph_of(model)
    outputs, own = {call.step.name: call.output for call in graph.calls}, head_input(graph)
    view = graph.view(
        taps.side_by_side(chosen, outputs, own, metadata_of(model).config, Maker()), f"{model.name}_taps"
    )
    view.jit_compile, outputs[OWN_FEATURES] = model.jit_compile, own
    return view, {tap: keras.tree.flatten(outputs[tap.partition("/")[0]])[0].shape[-1] for tap in chosen}


def embedding_model(model: keras.Model, layer: str, grid: bool = False) -> keras.Model:
    """`model` up to the named layer, pooled to `(batch, width)`; `"pre_logits"` is the input of any head.

    With `grid` nothing is pooled, `(batch, rows, columns, width)`, and `"pre_logits"` is the last map.
    """
    names, last = [each.name for each in model.layers], last_step(model, nested=False)
    if layer == "pre_logits" and has_own_head(model) and not grid:
        return head_input_model(model)
    if isinstance(last, keras.Model) and (layer == "pre_logits" or layer not in names):
        return through_last_model(model, embedding_model(last, layer, grid), "features")
    if not has_graph(model):
        raise ValueError(
            f"The layers of {model.name!r} cannot be read one by one; pass its backbone, or build it on a "
            "keras.Input."
        )
    graph = graph_of(model)
    graph = dataclasses.replace(graph, calls=[x for x in graph.calls if not is_joined(x.step, model)])
    usable = {
        call.step.name: call
        for call in graph.calls
        if call.step.name in names and not isinstance(call.step, keras.Model | layers.RotaryPositions)
    }
    if layer != "pre_logits" and layer not in usable:
        raise ValueError(
            f"{option('layer', layer)} cannot be read from this model; use "
            f"{', '.join(['pre_logits', *usable])}, or pass the nested model that has it."
        )
    if (
        layer == "pre_logits"
        and len(model.outputs) != 1
        and (grid or is_headless(model) or not _dense(graph))
    ):
        raise ValueError(f"The model {model.name!r} has several outputs; name one with {option('layer')}.")
    if grid:
        return graph.view(_grid(model, graph, list(usable.values()), layer), f"{model.name}_grid")
    if layer != "pre_logits":
        return _pooled(model, graph, usable[layer].output)
    if (dense := _dense(graph)) and not is_headless(model):
        return _pooled(model, graph, dense[-1].inputs[-1])
    # What a new head would see is the class token, which the grid has lost.
    before = graph.calls[-2].step if isinstance(last, layers.PatchGrid) else None
    is_grid = isinstance(before, keras.layers.LayerNormalization | keras.layers.Identity)
    return _pooled(model, graph, graph[last].inputs[0] if is_grid else graph.outputs[0])


def _dense(graph: Graph) -> list[Call]:
    return [call for call in graph.calls if isinstance(call.step, keras.layers.Dense | layers.ClassifierHead)]


def _pooled(model: keras.Model, graph: Graph, output: Any) -> keras.Model:
    output = output[0] if isinstance(output, tuple | list) else output  # A merging block gives sizes too.
    if len(output.shape) == 4:
        output = keras.ops.mean(output, axis=(1, 2))
    elif len(output.shape) == 3:
        config, prefix = metadata_of(model).config, _prefix(graph, output)
        if metadata_of(model).options.token_merging and not config.tokens.read:
            raise ValueError(
                f"Merged tokens cannot be averaged as patches are; pass {option('layer', 'pre_logits')}, or "
                "use the model without token merging."
            )
        patches = any(isinstance(step, layers.PatchEmbedding) and x is output for step, _, x in graph.calls)
        first = config.tokens.read and not patches
        output = output[:, 0] if first else keras.ops.mean(output[:, prefix:], axis=1)
    return model if output is graph.outputs[0] else graph.view(output, f"{model.name}_features")


def _prefix(graph: Graph, tokens: Any) -> int:
    """How many of these tokens are no patches. Those of the first layers lack some that come later."""
    count = 0
    for step, _, output in graph.calls:
        count += (
            step.count if isinstance(step, layers.RegisterTokens) else isinstance(step, layers.ClassToken)
        )
        if isinstance(step, keras.Model) and (inner := find_metadata(step)):
            return inner.config.tokens.prefix
        if output is tokens:
            break
    return count


class _EveryToken(keras.layers.Layer):
    """A classifier's last block, which by itself computes only the tokens that the head reads."""

    def __init__(self, block: layers.TransformerBlock) -> None:
        super().__init__(dtype=block.dtype_policy, name="every_token")
        self.block, self.built = block, True

    def call(self, x: Any, rotation: Any = None) -> Any:
        return self.block.feed_forward(self.block.attend(x, {}, rotation=rotation, every_token=True)[0], {})

    def compute_output_shape(self, x_shape: Any) -> Any:
        return x_shape


def _grid(model: keras.Model, graph: Graph, calls: list[Call], name: str) -> Any:
    """The named step's output as a map. `"pre_logits"` is what `include_top=False` gives."""
    steps, outputs = [call.step for call in calls], {call.step.name: call.output for call in calls}
    if any(isinstance(step, layers.MergingBlock) for step in steps):
        raise ValueError("Merged tokens have no place on the grid; leave out the token merging.")
    patches = next((step for step in steps if isinstance(step, layers.PatchEmbedding)), None)
    blocks = [
        x for x in steps if isinstance(x, layers.TransformerBlock) or re.fullmatch(r"block_\d+", x.name)
    ]
    if patches and blocks:
        block, later = blocks[-1], steps[steps.index(blocks[-1]) :]
        shortened = getattr(block, "output_tokens", None)
        z = _EveryToken(block)(*graph[block].inputs) if shortened else graph[block].output
        norms = (
            x for x in later if isinstance(x, keras.layers.LayerNormalization) or x.name == "encoder_norm"
        )
        norm = next(norms, None)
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
        z = calls[-1].output
    rank = len(getattr(z, "shape", ()))
    if rank == 3 and patches:
        return layers.PatchGrid(patches.patch_size, _prefix(graph, z), dtype=z.dtype)(
            z, graph[patches].inputs[0]
        )
    if rank != 4:
        raise ValueError(
            f"{option('layer', name)} of {model.name!r} has no grid; name an earlier layer, or pass the "
            "backbone."
        )
    return z
