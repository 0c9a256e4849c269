"""Transformer blocks as ONNX, in the forms that the runtimes fuse.

The backends' converters take minutes over a ViT, and spell a layer norm in 30 nodes. So they get the model
with a placeholder for each block, and the blocks are written here. These fit any number of tokens, which lets
`onnx_merging` add merges to a graph that is already quantised.
"""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from keras_vit import layers
from keras_vit._utils.tensors import to_numpy
from keras_vit.config.classifier import JOINED
from keras_vit.export.onnx_nodes import Nodes
from keras_vit.models.graph.lookup import blocks_of
from keras_vit.models.graph.stock import is_as_built

# The options of a block that are written below, or that change nothing in the export of a ViT.
_KNOWN = {
    *("name", "trainable", "dtype", "width", "heads", "mlp_width", "qkv_bias", "gelu", "norm_epsilon"),
    *("output_tokens", "layer_scale", "swiglu", "qk_scale", "causal", "lora_rank", "lora_scale"),
    *("dropout_rate", "attention_dropout_rate", "drop_path_rate"),
}


class _Placeholder(keras.layers.Layer):
    """Becomes one `Asinh` node in every converter, or `Acosh`: they may interleave two backbones' nodes."""

    def __init__(self, block: layers.TransformerBlock) -> None:
        super().__init__(name=block.name, dtype="float32")
        self.output_tokens = block.output_tokens

    def call(self, x: Any, training: bool = False) -> Any:
        x = keras.ops.arccosh(x) if self.name.startswith(JOINED) else keras.ops.arcsinh(x)
        return x[:, : self.output_tokens] if self.output_tokens else x


def blocks_to_write(model: keras.Model) -> list[layers.TransformerBlock]:
    """The blocks of one of our ViTs, if they are plain; none otherwise, as with RoPE."""
    if not is_as_built(model) or any(isinstance(layer, layers.RotaryPositions) for layer in model.layers):
        return []
    blocks = [block for block in blocks_of(model) if isinstance(block, layers.TransformerBlock)]
    return blocks if all(block.get_config().keys() <= _KNOWN for block in blocks) else []


def with_placeholders(model: keras.Model, blocks: list[layers.TransformerBlock]) -> keras.Model:
    return keras.models.clone_model(
        model, clone_function=lambda layer: _Placeholder(layer) if layer in blocks else layer
    )


def fill_placeholders(proto: Any, blocks: list[layers.TransformerBlock]) -> None:
    nodes, left = Nodes(proto, "blocks"), list(blocks)

    def visit(node: Any) -> None:
        if node.op_type in ("Asinh", "Acosh"):
            block = next(x for x in left if x.name.startswith(JOINED) == (node.op_type == "Acosh"))
            left.remove(block)
            node.op_type, node.input[0] = "Identity", _block(nodes, block, node.input[0], block.name)

    nodes.rewrite(visit)


def _block(n: Nodes, block: layers.TransformerBlock, x: str, name: str) -> str:
    """As `TransformerBlock.transform`. `onnx_merging` finds the tensors that are named here."""
    attention, mlp, depth = block.attention, block.mlp, block.width // block.heads

    def norm(x: str, layer: Any) -> str:
        return n.LayerNormalization(x, to_numpy(layer.gamma), to_numpy(layer.beta), epsilon=layer.epsilon)

    def dense(x: str, layer: Any, part: str, factor: Any = 1.0) -> str:
        bias = to_numpy(layer.bias) if layer.use_bias else np.zeros(layer.units)
        product = n.MatMul(x, to_numpy(layer.kernel) * factor, name=f"{name}/{part}/product")
        return n.Add(product, bias * factor, name=f"{name}/{part}")

    def heads(x: str, *order: int) -> str:
        return n.Transpose(n.Reshape(x, [0, 0, block.heads, depth]), perm=order)

    def scale(branch: str) -> Any:
        return 1.0 if block.layer_scale is None else to_numpy(getattr(block, f"{branch}_scale").gamma)

    x = n.Identity(x, name=f"{name}/input")
    tokens = queries = norm(x, block.attention_norm)
    if block.output_tokens:
        x, queries = n.tokens(x, 0, block.output_tokens), n.tokens(tokens, 0, block.output_tokens)
    q = heads(dense(queries, attention.query, "query", block.qk_scale or depth**-0.5), 0, 2, 1, 3)
    k = heads(dense(tokens, attention.key, "key"), 0, 2, 3, 1)
    v = heads(dense(tokens, attention.value, "value"), 0, 2, 1, 3)
    weights = n.Softmax(n.MatMul(q, k), axis=-1, name=f"{name}/softmax")
    mixed = n.Reshape(n.Transpose(n.MatMul(weights, v), perm=(0, 2, 1, 3)), [0, 0, block.width])
    x = n.Add(x, dense(mixed, attention.out, "attention_out", scale("attention")))
    x = n.Identity(x, name=f"{name}/attended")

    tokens = norm(x, block.mlp_norm)
    y = dense(tokens, mlp.hidden, "hidden")
    if block.swiglu:
        gate = dense(tokens, mlp.gate, "gate")
        y = n.Mul(n.Mul(gate, n.Sigmoid(gate)), y)
    elif block.gelu == "quick":
        y = n.Mul(y, n.Sigmoid(n.Mul(y, 1.702)))
    elif block.gelu == "tanh":
        inner = n.Mul(n.Add(y, n.Mul(n.Pow(y, 3.0), 0.044715)), (2 / np.pi) ** 0.5)
        y = n.Mul(n.Mul(y, 0.5), n.Add(n.Tanh(inner), 1.0))
    else:
        y = n.Mul(n.Mul(y, n.Add(n.Erf(n.Div(y, 2**0.5)), 1.0)), 0.5)
    return n.Add(x, dense(y, mlp.out, "mlp_out", scale("mlp")), name=f"{name}/output")
