"""Limits on the sizes that a checkpoint may declare. Each is far above any released model's."""

from __future__ import annotations

from keras_vit.config import Config

MIB = 2**20

JSON_BYTES = 16 * MIB  # 21,843 class names, listed in both directions, take about 3 MiB
HEADER_BYTES = 4 * MIB  # a safetensors header or a zip's directory
PICKLE_BYTES = 256 * MIB  # a training script may keep its whole history there, as NumPy arrays
PICKLE_STEPS = 2_000_000
MODELS = 64
PATTERNS = 2_000
TENSORS = 20_000
AXES = 8
SHARDS = 1_000
DOWNLOAD_BYTES = 64 * 1024 * MIB

# Trained weights barely compress, so a file may unpack to this multiple of its size, plus the allowance.
EXPANSION = 20
EXPANSION_ALLOWANCE = 64 * MIB

BLOCKS = 512
KERAS_LAYERS = 4_096  # EfficientNetV2-L has about 1,000
STAGES = 6
WIDTH = 2**17
CHANNELS = 4_096
IMAGE_SIDE = 8_192
TOKENS = 2**16


def at_most(what: str, value: float, limit: int) -> None:
    if value > limit:
        claim = f"{value:,}" if value < 1e30 else "over 1e30"
        raise ValueError(
            f"it claims {claim} {what}, and the limit is {limit:,}. Check that it is the right file."
        )


def check_expansion(claimed_bytes: int, file_bytes: int) -> None:
    at_most(
        f"bytes of content in {file_bytes:,}", claimed_bytes, EXPANSION_ALLOWANCE + EXPANSION * file_bytes
    )


def check_config(config: Config) -> None:
    """Refuse sizes that would cost time or memory before any tensor could contradict them."""
    at_most("pixels on a side", max(config.image_size), IMAGE_SIDE)
    at_most("input channels", config.channels, CHANNELS)
    if config.resnet:
        at_most("ResNet stages", len(config.resnet.units), STAGES)
        at_most("ResNet units", sum(config.resnet.units), BLOCKS)
    at_most("layers", config.depth, BLOCKS)
    at_most("patches", config.tokens.patches, TOKENS)
    at_most("features", config.width, WIDTH)
    if config.joined:
        check_config(config.joined)
