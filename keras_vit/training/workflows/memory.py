"""The device memory that training needs, counted from a config, and the batch that fits it."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from keras_vit.config import Config, EfficientNetConfig, ResNetConfig, as_vit
from keras_vit.layers.tokens_to_token import token_layers
from keras_vit.models import cost, efficientnet
from keras_vit.training.objectives import mae
from keras_vit.training.recipes.recipe import Recipe

# The rest is for the libraries' scratch space and for gaps between arrays.
_USABLE = 0.85


@dataclass(frozen=True)
class Footprint:
    """The bytes that a training step needs on one device: `fixed + images * per_image`."""

    fixed: int
    per_image: int

    def images_in(self, memory: int) -> int:
        """How many images at a time fit a device of that many bytes; 0 if none does."""
        return max(int(_USABLE * memory - self.fixed) // self.per_image, 0)


def footprint(
    config: Config,
    recipe: Recipe,
    *,
    weight_shards: int = 1,
    fused_attention: bool = False,
    teacher: Config | None = None,
) -> Footprint:
    """An estimate that errs upwards, since compilers differ in what they keep.

    Args:
        config: The model, at the size and with the dropout that it is trained with.
        recipe: Its precision, optimiser, `remat` and what it freezes count; its batch does not.
        weight_shards: The devices over which the layout splits the weights and the optimiser's state.
        fused_attention: Whether attention is sure to keep no array of tokens by tokens."""
    size = 2 if (recipe.precision or "").startswith("mixed") else 4
    encoder, *decoders = trained_parts(config, recipe)
    blocks = _blocks(encoder, size, fused_attention)
    trained = blocks if recipe.last_blocks is None else blocks[max(len(blocks) - recipe.last_blocks, 0) :]
    share = len(trained) / len(blocks) if not recipe.lora_rank else 0.25
    decoding = [block for decoder in decoders for block in _blocks(decoder, size, fused_attention)]
    blocks, trained = blocks + decoding, trained + decoding
    kept = sum(block.between if recipe.remat else block.inside + block.between for block in trained)
    # One block is being computed, and as much again holds its gradients.
    per_image = kept + 2 * max(block.inside for block in blocks) + _input_and_output(config)

    # Gradients, their sum over an update's batches, the moments, and any average with its stand-in.
    copies = 2 + (2 if recipe.optimizer == "adamw" else 1) + (2 if recipe.polyak else 0)
    copies += bool(recipe.keep_best or recipe.patience or recipe.probe)  # The best weights so far.
    parameters = cost(config).parameters
    # The weights are there twice, in the caller's model and in the copy that has the recipe's precision.
    fixed = 4 * parameters * (2 + copies * share) / weight_shards
    if size == 2 or weight_shards > 1:  # A rounded or gathered copy may last until the backward pass.
        fixed += size * parameters
    for decoder in decoders:
        fixed += (4 * (1 + copies) + size) * cost(decoder).parameters
        per_image += _input_and_output(config)  # Its pixels, their targets and their gradients.
    if teacher is not None:
        fixed += 4 * cost(teacher).parameters
        per_image += max(block.inside for block in _blocks(teacher, 4, fused_attention))
    return Footprint(math.ceil(fixed), per_image)


def trained_parts(config: Config, recipe: Recipe) -> list[Config]:
    """Models that do the work of a step: `config` or, under MAE, one of the kept patches and the decoder."""
    if recipe.objective != "mae" or not config.patches_are_pixels:
        return [config]
    config = as_vit(config)
    size = config.patch_size, config.patch_size * mae.kept_patches(config, recipe.mask_rate)
    decoder = mae.decoder_config(config, recipe.decoder_width, recipe.decoder_depth)
    return [dataclasses.replace(config, image_size=size), decoder]


def fewest_batches(batch_size: int, replicas: int, images: int) -> int:
    """The least `accumulate` that cuts a step evenly and gives a device no more than that many images."""
    share = max(batch_size // replicas, 1)
    return next(n for n in range(1, share + 1) if share % n == 0 and share // n <= max(images, 1))


@dataclass(frozen=True)
class _Block:
    """One image's bytes that a block keeps for the backward pass, and those that `remat` still keeps."""

    inside: int
    between: int


def _input_and_output(config: Config) -> int:
    # The batch in use, those sent ahead, and its scaled and cut copies; logits, targets and their gradients.
    return 4 * 6 * (math.prod(config.image_size) * config.channels + config.classes)


def _blocks(config: Config, size: int, fused_attention: bool) -> list[_Block]:
    if isinstance(config, EfficientNetConfig):
        return _efficientnet_blocks(config, size)
    if isinstance(config, ResNetConfig):
        return _resnet_blocks(config, config.image_size, size)
    tokens = config.tokens.count
    pairs = config.heads * tokens
    # Norms and the softmax work in float32 under any precision.
    inside = config.width * (7 * size + 16) + (6 if config.swiglu else 4) * size * config.mlp_width
    if config.attention_dropout_rate or not fused_attention:
        inside += pairs * (4 + size)
    masks = 2 * config.width + config.mlp_width if config.dropout_rate else 0
    masks += pairs if config.attention_dropout_rate else 0
    block = _Block(tokens * (inside + masks * size), tokens * (config.width * size + masks))
    stem = _resnet_blocks(config.stem, config.image_size, size) if config.stem else []
    for count, inputs in token_layers(config) if config.tokens_to_token else ():
        kept = inputs * (2 * size + 8) + config.token_width * (12 * size + 32)
        if config.tokens_to_token == "transformer" and not fused_attention:
            kept += count * (4 + size)
        stem.append(_Block(count * kept // 2, count * kept))  # `remat` does not reach this stem.
    return (
        stem
        + [block] * config.depth
        + (_blocks(config.joined, size, fused_attention) if config.joined else [])
    )


def _efficientnet_blocks(config: EfficientNetConfig, size: int) -> list[_Block]:
    # Each convolution's output is kept as it is, normalised in float32, activated, and padded or gated.
    each, blocks = 4 * size + 8, list(efficientnet.blocks_in(config))
    stem = blocks[0].pixels_in * config.stem_width * each
    top = blocks[-1].pixels_out * config.width * each
    found = [
        _Block(
            (b.given * b.expansion * (b.pixels_in + b.pixels_out) + b.width * b.pixels_out) * each,
            b.given * b.pixels_in * size,
        )
        for b in blocks
    ]
    # The top is trained with any block, and is never recomputed.
    return [_Block(stem, stem), *found[:-1], _Block(found[-1].inside, found[-1].between + top)]


def _resnet_blocks(config: ResNetConfig, image_size: tuple[int, int], size: int) -> list[_Block]:
    def pixels(stride: int) -> int:
        return math.prod(math.ceil(side / stride) for side in image_size)

    # Each convolution's output is kept as it is, normalised in float32, and activated.
    each = 2 * size + 8
    root = pixels(2) * config.root_channels * each
    blocks = [_Block(root, root)]
    for stage, units in enumerate(config.units):
        inner = pixels(4 * 2**stage) * config.inner_width(stage)
        # A stage's first unit has a projection, and starts at the size of the stage before.
        blocks += [_Block((6 if unit else 13) * inner * each, 8 * inner * size) for unit in range(units)]
    return blocks
