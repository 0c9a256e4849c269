"""Parameters and operations of a config, without building it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from keras_vit.config import Config
from keras_vit.layers.batch_norm import STATISTICS
from keras_vit.models.families import family_of


@dataclass(frozen=True)
class Cost:
    """A model's size, and the multiply-adds of its products and convolutions on one image.

    The last block is counted in full, as in the paper, although a class-token classifier skips most of it.
    Batch norm's stored statistics are no parameters, though Keras's `count_params` includes them.
    """

    parameters: int
    macs: int

    @property
    def flops(self) -> int:
        return 2 * self.macs

    def training_flops(self, images: float) -> float:
        """FLOPs to train on that many images in all, taking the backward pass as twice the forward."""
        return 3 * self.flops * images


def cost(config: Config) -> Cost:
    """The cost of the classifier that `config` describes. A user's own stem is not counted.

    Example:
        cost(ViTConfig())  # Cost(parameters=86567656, macs=17563828224)
    """
    family = family_of(config)
    learned = (shape for name, shape in family.shapes(config).items() if not name.endswith(STATISTICS))
    return Cost(sum(map(math.prod, learned)), family.macs(config))
