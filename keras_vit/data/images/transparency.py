"""Placing a transparent picture on a ground against which it shows."""

from __future__ import annotations

import numpy as np
from PIL import Image

_WHITE, _GREY, _NEARLY_WHITE = 255, 128, 230
# So much of an outline may be highlights.
_WHITE_SHARE = 0.25


def on_ground(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """`colours` of 0..255 on white or, if their outline is white, on grey. `alpha` is 0..255 too."""
    # A picture that is transparent all over is one whose alpha was never filled in.
    if alpha.min() >= 255 or not alpha.any():
        return colours
    ground = _GREY if _has_white_outline(colours, alpha) else _WHITE
    if colours.dtype != np.uint8:
        opacity = (alpha[..., None] / 255).astype(np.float32)
        return colours * opacity + ground * (1 - opacity)
    picture = Image.fromarray(colours[..., 0] if colours.shape[-1] == 1 else colours)
    mask = Image.fromarray(alpha if alpha.dtype == np.uint8 else np.rint(alpha).astype(np.uint8))
    behind = Image.new(picture.mode, picture.size, (ground,) * colours.shape[-1])
    return np.atleast_3d(np.asarray(Image.composite(picture, behind, mask)))


def _has_white_outline(colours: np.ndarray, alpha: np.ndarray) -> bool:
    around = np.pad(alpha, 1, mode="edge")
    beside = np.minimum(around[1:-1, :-2], around[1:-1, 2:])
    least = np.minimum(beside, np.minimum(around[:-2, 1:-1], around[2:, 1:-1]))
    # Each pixel counts by how much more opaque it is than its most transparent neighbour.
    outline = alpha > least
    weights, is_white = alpha[outline] - least[outline], colours[outline].min(axis=-1) >= _NEARLY_WHITE
    return bool(weights[is_white].sum() > _WHITE_SHARE * weights.sum())
