"""One encoder block: equations 2 and 3 of the paper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_vit._utils.checks import Positive, Rate
from keras_vit.config import ViTConfig
from keras_vit.config.vit import Gelu
from keras_vit.layers import attention, mlp
from keras_vit.layers.attention import Attention, attend_with
from keras_vit.layers.backend_ops import call_part, constant, needs_no_checks, on_cpu
from keras_vit.layers.cpu_gradients import before_updates
from keras_vit.layers.layer_scale import LayerScale
from keras_vit.layers.mlp import Mlp
from keras_vit.layers.residual import Masks, ResidualBlock, dropout
from keras_vit.layers.shapes import Part, nested, norm_shapes


def part(config: ViTConfig) -> Part:
    width, tokens = config.width, config.tokens.count
    found = norm_shapes("attention_norm", width)
    found |= nested("attention", attention.shapes(width, config.qkv_bias)) | norm_shapes("mlp_norm", width)
    found |= nested("mlp", mlp.shapes(width, config.mlp_width, config.swiglu))
    if config.layer_scale is not None:
        found |= {"attention_scale/gamma": (width,), "mlp_scale/gamma": (width,)}
    return Part.applied(found, tokens, 2 * tokens**2 * width, width)


class TransformerBlock(ResidualBlock):
    """One encoder block: `x + attention(norm(x))`, then `x + mlp(norm(x))`.

    A subclass may override any method, replace sublayers, and take more arguments. Give it to a constructor
    as `block=`.

    Args:
        width: The size of each token.
        heads: The number of attention heads, which must divide `width`.
        mlp_width: The size of the MLP's hidden layer.
        dropout_rate: After each dense layer but the query, key and value.
        attention_dropout_rate: On the attention probabilities.
        drop_path_rate: The chance that a sample skips each of the two branches (stochastic depth).
        qkv_bias: Whether the query, key and value layers have a bias.
        gelu: The form of GELU: `"tanh"`, `"exact"`, or CLIP's `"quick"`.
        norm_epsilon: Added to the variance in each norm.
        output_tokens: Compute and return only this many leading tokens; they still attend to all. A block
            with an override ignores it, since your code may read every token.
        lora_rank: The rank of `LowRank` adapters on the query and value layers; 0 for none.
        lora_scale: The factor on the adapters' output.
        layer_scale: The initial value of a learned factor on each branch; `None` for no factor.
        swiglu: Gate the MLP; see `Mlp`.
        causal: A token attends only to itself and to earlier ones, as in CLIP's text tower.
        qk_scale: The factor on the attention logits; `None` is `(width / heads) ** -0.5`.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        x: `(batch, tokens, width)`.
        training: Whether to apply dropout and stochastic depth.
        rotation: The output of `RotaryPositions`, which turns the queries and keys.

    Returns:
        `(batch, tokens, width)`, or `(batch, output_tokens, width)` if that is set.

    Example:
        ```python
        tokens = keras.Input((197, 768))
        kv.layers.TransformerBlock(width=768, heads=12, mlp_width=3072)(tokens)  # (None, 197, 768)
        ```
    """

    calls_its_parts = True
    # Inspection's hook: it is shown each input and rotation, and may give the masks to use.
    observer: Callable[[TransformerBlock, Any, Any], Masks | None] | None = None

    def __init__(
        self,
        width: int,
        heads: int,
        mlp_width: int,
        *,
        dropout_rate: Rate = 0.0,
        attention_dropout_rate: Rate = 0.0,
        drop_path_rate: Rate = 0.0,
        qkv_bias: bool = True,
        gelu: Gelu = "tanh",
        norm_epsilon: float = 1e-6,
        output_tokens: int | None = None,
        lora_rank: int = 0,
        lora_scale: float = 1.0,
        layer_scale: Positive | None = None,
        swiglu: bool = False,
        causal: bool = False,
        qk_scale: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.keep_arguments(locals())
        self.input_spec = keras.InputSpec(ndim=3, axes={-1: width})
        self.attention_norm = keras.layers.LayerNormalization(
            epsilon=norm_epsilon, **self.part("attention_norm")
        )
        self.attention = Attention(
            width,
            heads,
            qkv_bias,
            attention_dropout_rate,
            lora_rank,
            lora_scale,
            qk_scale,
            **self.part("attention"),
        )
        self.mlp_norm = keras.layers.LayerNormalization(epsilon=norm_epsilon, **self.part("mlp_norm"))
        self.mlp = Mlp(width, mlp_width, gelu, dropout_rate, swiglu, **self.part("mlp"))
        if layer_scale is not None:
            self.attention_scale = LayerScale(layer_scale, **self.part("attention_scale"))
            self.mlp_scale = LayerScale(layer_scale, **self.part("mlp_scale"))
        self.use_rates(dropout_rate, attention_dropout_rate, drop_path_rate)

    @property
    def _is_stock(self) -> bool:
        return not (self.is_overridden or self.attention.is_overridden or self.mlp.is_overridden)

    @property
    def output_tokens(self) -> int | None:
        return self._output_tokens if self._output_tokens and self._is_stock else None

    @output_tokens.setter
    def output_tokens(self, count: int | None) -> None:
        self._output_tokens = count

    def build(self, input_shape: Any) -> None:
        self.build_parts(input_shape, *self._part_names)

    def mask_shapes(self, input_shape: Any) -> dict[str, tuple[float, tuple[Any, ...]]]:
        batch, tokens, _ = input_shape
        queries = self.output_tokens or tokens
        return {
            "probabilities": (self.attention_dropout_rate, (batch, self.heads, queries, tokens)),
            "attention": (self.dropout_rate, (batch, queries, self.width)),
            "attention_path": (self.drop_path_rate, (batch, 1, 1)),
            "hidden": (self.dropout_rate, (batch * queries, self.mlp_width)),
            "mlp": (self.dropout_rate, (batch, queries, self.width)),
            "mlp_path": (self.drop_path_rate, (batch, 1, 1)),
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # On torch, Keras's own method takes a tenth as long as a small block does on one image.
        if (
            type(self) is TransformerBlock
            and (len(args), set(kwargs) - {"training"}) == (1, set())
            and needs_no_checks(self, x := args[0])
            and self._is_stock
            and x.shape[2:] == (self.width,)
            # Only that method knows whether an outer layer is training. That layer may also cast weights.
            and not (self.dropout_rate or self.attention_dropout_rate or self.drop_path_rate)
            and self.mlp.out.bias.value.dtype == x.dtype
        ):
            return self.call(x)
        return super().__call__(*args, **kwargs)

    def call(self, x: Any, training: bool = False, rotation: Any = None) -> Any:
        if training and self.compute_dtype == "float32" and on_cpu("jax"):  # A float16 sum could overflow.
            x = before_updates(x, [each.value for each in self.trainable_weights if each.name == "kernel"])
        return self.run(x, training, rotation=rotation)

    def transform(self, x: Any, masks: Masks, rotation: Any = None) -> Any:
        if self.observer:
            masks = self.observer(self, x, rotation) or masks
        return self.feed_forward(self.attend(x, masks, rotation=rotation)[0], masks)

    def attend(
        self, x: Any, masks: Masks, bias: Any = None, rotation: Any = None, every_token: bool = False
    ) -> tuple[Any, Any]:
        """Equation 2, and the keys that it used."""
        tokens = queries = call_part(self, self.attention_norm, x)
        if self.output_tokens and not every_token:
            x, queries = x[:, : self.output_tokens], tokens[:, : self.output_tokens]
        if self.causal:
            later = 1 - np.tri(queries.shape[1], tokens.shape[1], dtype="float32")
            bias = constant(-3e4 * later[None, None]) + (0 if bias is None else bias)
        mixed, keys = attend_with(self.attention, tokens, queries, masks.get("probabilities"), bias, rotation)
        return x + self._finish(mixed, "attention", masks), keys

    def feed_forward(self, x: Any, masks: Masks) -> Any:
        """Equation 3."""
        branch = call_part(self, self.mlp, call_part(self, self.mlp_norm, x), keep=masks.get("hidden"))
        return x + self._finish(branch, "mlp", masks)

    def _finish(self, branch: Any, name: str, masks: Masks) -> Any:
        branch = dropout(branch, self.dropout_rate, masks.get(name))
        if self.layer_scale is not None:
            branch = call_part(self, getattr(self, f"{name}_scale"), branch)
        return dropout(branch, self.drop_path_rate, masks.get(f"{name}_path"))

    def attention_probabilities(self, x: Any, rotation: Any = None) -> Any:
        """The attention of every token, given the block's input: `(batch, heads, tokens, tokens)`."""
        return self.attention.probabilities(self.attention_norm(x), rotation=rotation)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], self.output_tokens or input_shape[1], input_shape[2]
