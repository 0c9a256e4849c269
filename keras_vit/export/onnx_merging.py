"""Token merging, added to the blocks that `onnx_blocks` wrote, before or after they are quantised."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_vit.export.onnx_blocks import blocks_to_write
from keras_vit.export.onnx_nodes import Nodes
from keras_vit.models.graph.lookup import is_joined, metadata_of

_FLOAT = 1  # ONNX's number for float32.
# The share of the patches that is left after each of these shares of the blocks, from gentle to harsh.
_DEPTHS = (1 / 6, 1 / 3, 7 / 12, 3 / 4, 5 / 6)
_LADDER = (
    (1.0, 1.0, 1.0, 0.5, 0.25),
    (1.0, 1.0, 0.6, 0.3, 0.15),
    (1.0, 0.8, 0.5, 0.25, 0.13),
    (1.0, 0.65, 0.4, 0.2, 0.1),
    (0.85, 0.55, 0.3, 0.15, 0.1),
    (0.7, 0.45, 0.25, 0.13, 0.08),
    (0.55, 0.33, 0.18, 0.1, 0.06),
    (0.5, 0.25, 0.13, 0.07, 0.05),
)


def schedules(model: keras.Model) -> dict[tuple[int, ...], float]:
    """Counts for `merged`, and the share of the work that each leaves. None if the model cannot merge."""
    blocks = _merging_blocks(model)
    # Nearest neighbours cannot tell whether a grid has kept its detail.
    if len(blocks) < 2 or len(model.outputs) > 1 or len(model.outputs[0].shape) > 2:
        return {}
    config: Any = metadata_of(model).config
    patches, found = config.tokens.patches, {}
    for shares in _LADDER:
        counts, left, work = [0] * len(blocks), patches, 0.0
        goals = {
            max(round(depth * len(blocks)) - 1, 0): share
            for depth, share in zip(_DEPTHS, shares, strict=True)
        }
        for index in range(len(blocks) - 1):
            counts[index] = max(min(left - round(goals.get(index, 1) * patches), left // 2), 0)
            left -= counts[index]
            work += left / patches / (len(blocks) - 1)
        found[tuple(counts)] = work
    return {counts: work for counts, work in found.items() if any(counts)}


def merged(graph: Any, model: keras.Model, counts: Sequence[int], guided: bool = False) -> Any:
    """A copy of `model`'s graph whose blocks merge these counts of tokens, as `layers.MergingBlock` does.

    Whatever else reads a block, such as a pooling, gets each merged token in the places of all its patches.
    With `guided`, if the head reads a class token, the tokens that it attends to least are merged sooner.
    """
    if not any(counts):
        return graph
    metadata: Any = metadata_of(model)
    config, proto = metadata.config, copy.deepcopy(graph)
    n, prefix, tokens = Nodes(proto, "merging"), config.tokens.prefix, config.tokens.count
    guided = guided and config.has_class_token and (metadata.options.pooling or config.pooling) == "token"
    blocks = {f"block_{index}": (index, block) for index, block in enumerate(_merging_blocks(model))}
    whole = {f"{name}/output" for name, (_, block) in blocks.items() if not block.output_tokens}
    sizes, places, places_after = "", "", dict[str, str]()

    def visit(node: Any) -> None:
        nonlocal sizes, places, tokens
        if node.input and places_after.get(node.input[0]):
            node.input[0] = _take(n, node.input[0], places_after[node.input[0]])
        name, _, part = node.output[0].partition("/")
        if name not in blocks:
            return
        index, block = blocks[name]
        if part == "input" and sizes:
            node.input[0] = f"block_{index - 1}/output"
        elif part == "softmax" and sizes and metadata.options.proportional_attention:
            node.input[0] = n.Add(node.input[0], n.Unsqueeze(n.Log(sizes), [1, 2]))
        elif part == "attended" and f"{name}/output" in whole:
            if count := min(counts[index], (tokens - prefix) // 2):
                x, keys = node.input[0], n.Reshape(f"{name}/key", [0, 0, block.heads, -1])
                sizes = sizes or n.Expand(1.0, n.Shape(x, end=2))
                worth = _attention(n, f"{name}/query", keys, sizes, block.heads) if guided else ""
                plan = _plan(n, n.ReduceMean(keys, [2], keepdims=0), worth, tokens, count, prefix)
                node.input[0], sizes, moves = _merge(n, x, sizes, *plan, tokens - count)
                places, tokens = n.GatherElements(moves, places, axis=1) if places else moves, tokens - count
            places_after[f"{name}/output"] = places

    n.rewrite(visit)
    return proto


def _merging_blocks(model: keras.Model) -> list[Any]:
    return [block for block in blocks_to_write(model) if not is_joined(block, model)]


def _take(n: Nodes, x: str, indices: str) -> str:
    return n.GatherND(x, n.Unsqueeze(indices, [2]), batch_dims=1)


def _attention(n: Nodes, queries: str, keys: str, sizes: str, heads: int) -> str:
    """The first token's, `(batch, tokens)`. Reading the block's own softmax would undo its fusion."""
    first = n.Reshape(n.tokens(queries, 0, 1), [0, 1, heads, -1])
    logits = n.Transpose(n.ReduceSum(n.Mul(keys, first), [3], keepdims=0), perm=(0, 2, 1))
    return n.ReduceMean(n.Softmax(n.Add(logits, n.Unsqueeze(n.Log(sizes), [1])), axis=-1), [1], keepdims=0)


def _plan(n: Nodes, keys: str, worth: str, tokens: int, count: int, prefix: int) -> tuple[str, str, str]:
    """The positions of the tokens that stay and of those that leave, and the new position of each leaver."""
    even, odd = prefix + prefix % 2, prefix + 1 - prefix % 2
    evens = len(range(even, tokens, 2))
    keys = n.Div(keys, n.Sqrt(n.Add(n.ReduceSum(n.Mul(keys, keys), [2]), 1e-20)))
    others = n.Transpose(n.tokens(keys, odd, step=2), perm=(0, 2, 1))
    similarity = n.MatMul(n.tokens(keys, even, step=2), others)
    best, partner = n.ReduceMax(similarity, [2], keepdims=0), n.ArgMax(similarity, axis=2, keepdims=0)
    if worth:
        best = n.Mul(n.Sub(best, 1.01), n.tokens(worth, even, step=2))
    _, order = n.TopK(best, [evens], outputs=2)
    leaving, zero = n.tokens(order, 0, count), n.Mul(n.tokens(order, 0, 1), 0)
    staying = [n.Add(zero, np.arange(prefix))] if prefix else []
    if count < evens:
        in_order, _ = n.TopK(n.tokens(order, count), [evens - count], largest=0, outputs=2)
        staying.append(n.Add(n.Mul(in_order, 2), even))
    staying.append(n.Add(zero, np.arange(odd, tokens, 2)))
    targets = n.Add(n.GatherElements(partner, leaving, axis=1), prefix + evens - count)
    return n.Concat(*staying, axis=1), n.Add(n.Mul(leaving, 2), even), targets


def _merge(n: Nodes, x: str, sizes: str, staying: str, leaving: str, targets: str, left: int) -> Any:
    """The `left` tokens, their sizes, and where each of the old tokens went."""
    members = n.Cast(n.Equal(n.Unsqueeze(targets, [1]), np.arange(left)[:, None]), to=_FLOAT)
    members = n.Mul(members, n.Unsqueeze(n.GatherElements(sizes, leaving, axis=1), [1]))
    own = n.Unsqueeze(n.GatherElements(sizes, staying, axis=1), [2])
    totals = n.Add(own, n.ReduceSum(members, [2]))
    joining = n.MatMul(n.Div(members, totals), _take(n, x, leaving))
    x = n.Add(n.Mul(_take(n, x, staying), n.Div(own, totals)), joining)
    old = n.Concat(staying, leaving, axis=1)
    new = n.Concat(n.Add(n.Mul(staying, 0), np.arange(left)), targets, axis=1)
    return x, n.Squeeze(totals, [2]), n.ScatterElements(old, old, new, axis=1)
