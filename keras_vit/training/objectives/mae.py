"""Masked autoencoding (MAE; He et al., 2022): self-supervised pre-training on a few of the patches."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vit._utils.checks import Count, Flag, Share
from keras_vit._utils.options import option
from keras_vit._utils.tensors import Tensor
from keras_vit.config import Config, ViTConfig, as_vit
from keras_vit.config.metadata import Options
from keras_vit.layers import initializers
from keras_vit.layers.backend_ops import constant
from keras_vit.layers.patch_dropout import pick_patches
from keras_vit.layers.seeds import Seeds
from keras_vit.models import metadata_of, vit
from keras_vit.models.graph.calls import graph_of
from keras_vit.models.graph.lookup import policy_of
from keras_vit.models.maker import Maker
from keras_vit.training.objectives.base import PatchObjective
from keras_vit.training.objectives.masked_patches import to_patches

_HEAD_WIDTH = 32


def kept_patches(config: ViTConfig, mask_rate: float) -> int:
    """How many patches the encoder sees."""
    return max(int(config.tokens.patches * (1 - mask_rate)), 1)


def decoder_config(config: ViTConfig, width: int, depth: int) -> ViTConfig:
    """The authors' decoder for that encoder: plain blocks, with heads of 32 channels."""
    if width % _HEAD_WIDTH:
        raise ValueError(
            f"{option('decoder_width', width)} must be a multiple of {_HEAD_WIDTH}, the width of a head."
        )
    return ViTConfig(
        image_size=config.grid,
        patch_size=1,
        classes=0,
        width=width,
        depth=depth,
        heads=width // _HEAD_WIDTH,
        mlp_width=4 * width,
        gelu=config.gelu,
        norm_epsilon=config.norm_epsilon,
    )


@keras.saving.register_keras_serializable(package="keras_vit")
class MaskedAutoencoder(PatchObjective):
    """A Keras model that pre-trains a backbone, in place, to redraw the patches that it is not shown (MAE).

    It needs no labels and no loss. The encoder sees its class token, its registers and the kept patches. A
    light decoder gets those, with a learned token in each gap, and gives the pixels. Outside training every
    call hides the same patches.

    Args:
        backbone: A plain ViT of a fixed size, built with `include_top=False` and no pooling.
        mask_rate: The share of each image's patches that is hidden.
        decoder_width: The width of the decoder, a multiple of 32.
        decoder_depth: The number of blocks in the decoder.
        normalize_targets: Standardise each patch's pixels before comparing, the authors' `norm_pix_loss`.
        **kwargs: Arguments of `keras.Model`, such as `name`.

    Example:

    ```python
    backbone = kv.ViTTi16(weights=None, include_top=False)
    autoencoder = kv.training.MaskedAutoencoder(backbone)
    autoencoder.compile(kv.training.AdamW(1.5e-4, beta_2=0.95, weight_decay=0.05))
    autoencoder.fit(kv.prepare(backbone, "photos/"))
    classifier = kv.with_head(backbone, 10)
    ```
    """

    compared = keras.losses.MeanSquaredError, "targets", "pixels"

    def __init__(
        self,
        backbone: keras.Model,
        mask_rate: Share = 0.75,
        decoder_width: Count = 512,
        decoder_depth: Count = 8,
        normalize_targets: Flag = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        config = _plain_config(metadata_of(backbone).config)
        self.check_backbone("MAE")
        self.encoder_config, self.seed_generator = config, Seeds()

        # The rescaled image, and what the first block is given: the tokens and any rotation.
        graph, layer = graph_of(backbone), backbone.get_layer
        self.embedding = graph.view([graph.calls[0].output, *graph[layer("block_0")].inputs], "embedding")
        decoder, policy = decoder_config(config, self.decoder_width, self.decoder_depth), policy_of(backbone)
        with keras.name_scope("decoder"):
            self.decoder_embedding = _dense(decoder_width, dtype=policy, name="decoder_embedding")
            self.decoder_embedding.build((None, config.width))
            self.decoder = _decoder(decoder, config, policy)
        self.mask_token = self.add_weight(
            name="mask_token", shape=(decoder_width,), initializer=initializers.normal(0.02)
        )
        self.built = True

    def call(self, images: Tensor, training: bool = False) -> dict[str, Tensor]:
        """`pixels` and `targets`, (batch, patches, values), and `selected`, 1 for the hidden patches."""
        config = self.encoder_config
        prefix, patches = config.tokens.prefix, config.tokens.patches
        kept, batch = kept_patches(config, self.mask_rate), ops.shape(images)[0]
        seed = self.seed_generator if training else 0
        order = ops.argsort(keras.random.uniform((batch, patches), dtype="float32", seed=seed), axis=1)
        places = ops.argsort(order, axis=1)

        rescaled, z, *rotations = self.embedding(images, training=training)
        z, options = pick_patches(z, prefix, order[:, :kept]), {}
        for rotation in rotations:
            rotation = ops.broadcast_to(rotation, (batch, *rotation.shape[1:]))
            options["rotation"] = pick_patches(rotation, prefix, order[:, :kept])
        for index in range(config.depth):
            z = self.backbone.get_layer(f"block_{index}")(z, training=training, **options)
        z = self.decoder_embedding(self.backbone.get_layer("encoder_norm")(z))

        gaps = ops.broadcast_to(ops.cast(self.mask_token, z.dtype), (batch, patches - kept, z.shape[2]))
        z = pick_patches(ops.concatenate([z, gaps], axis=1), prefix, places)
        z = z + ops.cast(constant(_positions(config, self.decoder_width)), z.dtype)
        return {
            "pixels": self.decoder(z, training=training),
            "targets": self._targets(rescaled),
            "selected": ops.cast(places >= kept, "float32"),
        }

    def _targets(self, rescaled: Tensor) -> Tensor:
        (rows, columns), side = self.encoder_config.grid, self.encoder_config.patch_size
        targets = to_patches(rescaled[:, : rows * side, : columns * side], side)
        if not self.normalize_targets:
            return targets
        centred = targets - ops.mean(targets, axis=2, keepdims=True)
        variance = ops.sum(ops.square(centred), axis=2, keepdims=True) / max(targets.shape[2] - 1, 1)
        return centred * ops.rsqrt(variance + 1e-6)


def _plain_config(config: Config) -> ViTConfig:
    if not config.patches_are_pixels:
        raise ValueError(
            f"MAE needs a plain ViT, and this is {config.noun}, whose stem would see the hidden patches; "
            'use the recipe "masked_patches".'
        )
    if config.tokens.patches < 2:
        raise ValueError("MAE needs two patches or more, and this model has one; use larger images.")
    return as_vit(config)


def _positions(config: ViTConfig, width: int) -> np.ndarray:
    """The authors' fixed table, whose frequencies stop one short of those of `positions="sincos2d"`."""
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4, endpoint=False)
    rows, columns = np.indices(config.grid).reshape(2, -1, 1) * frequencies
    table = np.concatenate([np.sin(columns), np.cos(columns), np.sin(rows), np.cos(rows)], axis=1)
    return np.pad(table, ((config.tokens.prefix, 0), (0, 0))).astype("float32")


def _dense(units: int, **kwargs: Any) -> keras.layers.Dense:
    return keras.layers.Dense(units, kernel_initializer=initializers.xavier(), **kwargs)


def _decoder(config: ViTConfig, encoder: ViTConfig, policy: Any) -> keras.Model:
    tokens = keras.Input((encoder.tokens.count, config.width), dtype=policy.compute_dtype)
    z = vit.encoder(tokens, config, Options(include_top=False), Maker(policy))[0][:, encoder.tokens.prefix :]
    z = keras.layers.LayerNormalization(epsilon=config.norm_epsilon, dtype=policy, name="decoder_norm")(z)
    values = encoder.patch_size**2 * encoder.channels
    return keras.Model(tokens, _dense(values, dtype="float32", name="pixel_head")(z), name="decoder")
