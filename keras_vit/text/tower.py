"""The text towers of SigLIP and CLIP, from transformers' format: token ids to embeddings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import keras
import numpy as np

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import Tensor
from keras_vit.checkpoints.formats.content import Content
from keras_vit.checkpoints.formats.name_table import Table
from keras_vit.checkpoints.formats.transformers_families import CLIP_BLOCK, GELU, blocks, tower
from keras_vit.config import ViTConfig
from keras_vit.config.metadata import Options
from keras_vit.inference.forward import forward
from keras_vit.layers.initializers import blank_weights
from keras_vit.layers.shapes import dense_shapes
from keras_vit.models import vit
from keras_vit.models.graph.lookup import named_weights
from keras_vit.models.maker import Maker
from keras_vit.models.shapes import weight_shapes

TOKENS = "text_model.embeddings.token_embedding.weight"

_NAMES = blocks(CLIP_BLOCK, "text_model.encoder.layers") | {
    "tokens": TOKENS,
    "positions": "text_model.embeddings.position_embedding.weight",
    "encoder_norm": "text_model.final_layer_norm",
    "log_scale": "logit_scale",
    "logit_bias": "logit_bias",
}
# transformers' defaults, which a config leaves out.
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "max_position_embeddings", "vocab_size")
_USUAL = {
    "siglip": ((768, 3072, 12, 64, 32_000), "gelu_pytorch_tanh", 1e-6, "text_model.head"),
    "clip": ((512, 2048, 8, 77, 49_408), "quick_gelu", 1e-5, "text_projection"),
}
_BATCH_TOKENS = 2048
_TABLE_ROWS = 4096


@dataclass(frozen=True)
class TextTower:
    """A tower whose weights are still in their file.

    Attributes:
        config: The sizes of the blocks, which are those of a ViT.
        length: The most tokens in a prompt.
        causal: CLIP's tokens see only earlier ones, and the end token is read. SigLIP's all see each other,
            padding included, and the last position is read.
    """

    config: ViTConfig
    length: int
    causal: bool
    table: Tensor
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def read(cls, content: Content, kind: str, outputs: int) -> TextTower:
        """Check the tower's tensors against its config, and against an image tower of `outputs` features."""
        assert content.config is not None
        settings, causal = tower(content.config, "text"), kind == "clip"
        sizes, activation, epsilon, projection = _USUAL[kind]
        width, mlp_width, heads, length, vocabulary = map(settings.count, _SIZES, sizes)
        config = ViTConfig(
            width=width,
            mlp_width=mlp_width,
            heads=heads,
            depth=settings.count("num_hidden_layers", 12),
            gelu=settings.choice("hidden_act", GELU, activation),
            norm_epsilon=settings.get("layer_norm_eps", float, epsilon),
        )
        limits.check_config(config)
        shapes = {k: v for k, v in weight_shapes(config).items() if k.startswith(("block_", "encoder_norm"))}
        shapes |= {"tokens": (vocabulary, width), "positions": (length, width), "log_scale": (1,)}
        shapes |= dense_shapes("projection", width, outputs, bias=not causal)
        shapes |= {} if causal else {"logit_bias": (1,)}
        tensors = {
            name: tensor
            for name, tensor in content.tensors.items()
            if name.startswith(("text_", "logit_")) and not name.endswith("position_ids")
        }
        names = Table(_NAMES | {"projection": projection})
        return cls(config, length, causal, tensors[TOKENS], names.read(config, tensors, shapes))

    def embed(self, prompts: Sequence[Sequence[int]], pad: int) -> np.ndarray:
        """`(prompts, outputs)` embeddings of token ids."""
        # Nothing behind its end token reaches CLIP's output, so padding to the longest prompt is exact.
        length = max(map(len, prompts)) if self.causal else self.length
        ids = np.array([[*prompt, *[pad] * (length - len(prompt))] for prompt in prompts])
        read = np.array([len(prompt) - 1 if self.causal else -1 for prompt in prompts])
        used = np.unique(ids)
        rows, positions = self._rows(used), self.arrays["positions"][:length]
        model, found = self._encoder(length), []
        # Batches of one size compile once.
        batches = -(-len(ids) // max(_BATCH_TOKENS // length, 1))
        for batch in np.resize(np.arange(len(ids)), (batches, -(-len(ids) // batches))):
            tokens = forward(model, rows[np.searchsorted(used, ids[batch])] + positions)
            found.append(tokens[np.arange(len(batch)), read[batch]])
        features = np.concatenate(found)[: len(ids)]
        return features @ self.arrays["projection/kernel"] + self.arrays.get("projection/bias", 0)

    def _rows(self, ids: np.ndarray) -> np.ndarray:
        """The embeddings of sorted token ids. SigLIP 2's whole table would outweigh its blocks."""
        if ids[-1] >= (vocabulary := self.table.shape[0]):
            raise ValueError(
                f"its tokenizer gives the id {ids[-1]}, and its text tower has {vocabulary:,} tokens. Copy "
                "the tokenizer that belongs to these weights."
            )
        rows = []
        for part in np.split(ids, np.flatnonzero(np.diff(ids // _TABLE_ROWS)) + 1):
            rows.append(self.table.read_rows(int(part[0]), int(part[-1]) + 1)[part - part[0]])
        return np.concatenate(rows).astype("float32")

    def _encoder(self, length: int) -> keras.Model:
        config, tokens = self.config, keras.Input((length, self.config.width), dtype="float32")
        with blank_weights():
            z, _ = vit.encoder(
                tokens, config, Options(include_top=False), Maker("float32"), causal=self.causal
            )
        norm = keras.layers.LayerNormalization(
            epsilon=config.norm_epsilon, dtype="float32", name="encoder_norm"
        )
        model = keras.Model(tokens, norm(z))
        for name, variable in named_weights(model).items():
            variable.assign(self.arrays[name])
        return model
