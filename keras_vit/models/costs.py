"""Parameters and operations of a config, without building it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from keras_vit.config import Config
from keras_vit.layers.batch_norm import STATISTICS
from keras_vit.models.families import parts_of


@dataclass(frozen=True)
class Cost:
    """A model's size, and the work that it does on one image.

    The last block is counted in full, as in the paper, although a class-token classifier skips most of it.

    Attributes:
        parameters: The number of learned values. Unlike Keras's `count_params`, it leaves out batch
            normalisation's stored statistics.
        macs: The multiply-adds in matrix products and convolutions.

    Example:

    ```python
    cost = kv.models.cost(kv.ViTConfig())
    print(cost.parameters, cost.flops, cost.training_flops(1_000_000))
    ```
    """

    parameters: int
    macs: int

    @property
    def flops(self) -> int:
        """The floating-point operations on one image: two for each multiply-add."""
        return 2 * self.macs

    def training_flops(self, images: float) -> float:
        """FLOPs to train on that many images in all, taking the backward pass as twice the forward."""
        return 3 * self.flops * images


def cost(config: Config) -> Cost:
    """Count the parameters and operations of a model without building it.

    Args:
        config: A `ViTConfig`, `ResNetConfig` or `EfficientNetConfig`. A stem of your own is not counted.

    Returns:
        The `Cost` of the classifier.

    Example:

    ```python
    kv.models.cost(kv.ViTConfig())  # Cost(parameters=86567656, macs=17563828224)
    ```
    """
    parts = parts_of(config).values()
    learned = (x for part in parts for path, x in part.shapes.items() if not path.endswith(STATISTICS))
    return Cost(sum(map(math.prod, learned)), sum(part.macs for part in parts))
