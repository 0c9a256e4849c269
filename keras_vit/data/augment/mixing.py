"""Mixup and CutMix: every image of a batch is blended with the one before it, as in big_vision."""

from __future__ import annotations

import math
from random import Random
from typing import NamedTuple

import numpy as np

from keras_vit.data.augment.augmentation import Augmentation


class Mix(NamedTuple):
    """One batch's blend: the share of its own image that a row keeps and, for CutMix, the pasted region."""

    share: float
    region: tuple[slice, slice] | None = None


def draw_mix(augmentation: Augmentation, size: tuple[int, int], rng: Random) -> Mix | None:
    mixup, cutmix = augmentation.mixup, augmentation.cutmix
    if not mixup and not cutmix:
        return None
    if not cutmix or (mixup and rng.random() < 0.5):
        share = rng.betavariate(mixup, mixup)
        return Mix(max(share, 1 - share))
    side_fraction = math.sqrt(1 - rng.betavariate(cutmix, cutmix))
    spans = []
    for side in size:
        centre, reach = rng.randrange(side), int(side * side_fraction) // 2
        spans.append(slice(max(centre - reach, 0), min(centre + reach, side)))
    # The border may cut the box, so the share comes from what is left of it.
    pasted = math.prod(span.stop - span.start for span in spans)
    return Mix(1 - pasted / math.prod(size), (spans[0], spans[1]))


def mix_images(mix: Mix, image: np.ndarray, partner: np.ndarray, out: np.ndarray) -> None:
    """Write the blend of two (height, width, channels) images to `out`, which mixup needs in float32."""
    out[...] = image
    if mix.region:
        out[mix.region] = partner[mix.region]
    else:
        out -= partner
        out *= mix.share
        out += partner


def mix_targets(mix: Mix, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Blend each row from the second on with the row before it.

    A cross-entropy of the result is the blend of the two images' weighted losses.
    """
    own, other = mix.share * weights[1:], (1 - mix.share) * weights[:-1]
    total = own + other
    share = np.divide(own, total, out=np.ones_like(own), where=total > 0)[:, None]
    return share * targets[1:] + (1 - share) * targets[:-1], total
