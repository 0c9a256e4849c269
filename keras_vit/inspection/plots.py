"""Figures of the results of `kv.inspection`, drawn with matplotlib. They need no display.

pyplot's state is left alone.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_vit._utils.extras import require
from keras_vit._utils.text import escaped
from keras_vit.data import load_image
from keras_vit.storage.outputs import Output

PURPOSE = "a saved figure"
# Longer photos are thinned before matplotlib makes float copies of them.
_MAX_SIDE = 1024


def new_figure(width: float, height: float) -> Any:
    """An empty figure of that many inches."""
    figures = require("matplotlib.figure", "plot", "Drawing figures")
    return figures.Figure(figsize=(width, height), layout="constrained")


def save(figure: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a figure to a file. An interrupted write leaves no partial file.

    Args:
        figure: A matplotlib `Figure`.
        path: The file, whose suffix chooses the format, such as `.png` or `.svg`.
        overwrite: Replace a file that `save` did not write, or that has changed since.

    Example:

    ```python
    figure = kv.inspection.plots.filters(kv.inspection.filter_components(kv.ViTB16()))
    kv.inspection.plots.save(figure, "filters.png")
    ```
    """
    with Output.file(path, PURPOSE, overwrite).writing_file() as staged:
        figure.savefig(staged, dpi=120, bbox_inches="tight")


def overlay(
    photo: Any,
    maps: np.ndarray | Mapping[str, np.ndarray],
    title: str = "",
    *,
    pixel_max: float | None = None,
) -> Any:
    """Draw a photo, and beside it the photo lit by each heat map. Parts that were cropped are hatched.

    Args:
        photo: A path, a PIL image or an array.
        maps: A `(height, width)` map from `on_photo`, or a dict from titles to such maps.
        title: The title over the photo.
        pixel_max: The value that is white in a file of more than 8 bits, as in `load_image`.

    Returns:
        A matplotlib `Figure`.

    Example:

    ```python
    model = kv.ViTB16()
    heat = kv.inspection.on_photo(model, "cat.jpg", kv.inspection.attention_rollout(model, "cat.jpg")[0])
    kv.inspection.plots.overlay("cat.jpg", {"rollout": heat}).savefig("rollout.png")
    ```
    """
    pixels = load_image(photo, pixel_max=pixel_max)
    maps = maps if isinstance(maps, Mapping) else {"": maps}
    step = -(-max(pixels.shape) // _MAX_SIDE)
    aspect = np.clip(pixels.shape[0] / pixels.shape[1], 0.3, 2)
    figure = new_figure(3 * (len(maps) + 1), 3 * aspect + 0.3)
    panels = figure.subplots(1, len(maps) + 1, squeeze=False)[0]
    _show(panels[0], pixels[::step, ::step], title)
    for panel, (name, heat) in zip(panels[1:], maps.items(), strict=True):
        if np.shape(heat) != pixels.shape[:2]:
            raise ValueError(
                f"The map is {np.shape(heat)} and the photo {pixels.shape[:2]}; pass it through on_photo."
            )
        heat = np.asarray(heat)[::step, ::step]
        low, high = np.nanmin(heat), np.nanmax(heat)
        light = 0.1 + 0.9 * np.nan_to_num((heat - low) / (high - low or 1))
        stripes = np.add.outer(*map(np.arange, heat.shape)) // max(max(heat.shape) // 60, 1) % 2
        light = np.where(np.isnan(heat), 0.15 + 0.2 * stripes, light)
        lit = (pixels[::step, ::step] * light[..., None]).astype("uint8")
        _show(panel, lit, name if high > low else f"{name} (flat)")
    return figure


def distances(by_head: np.ndarray) -> Any:
    """Draw each head's attention distance against its layer, as on the right of the paper's Figure 7.

    Args:
        by_head: The result of `attention_distance`, `(layers, heads)`.

    Returns:
        A matplotlib `Figure`.

    Example:

    ```python
    figure = kv.inspection.plots.distances(kv.inspection.attention_distance(kv.ViTB16(), "photos/"))
    ```
    """
    figure = new_figure(4.5, 3.5)
    axes = figure.subplots()
    layers, heads = np.indices(np.shape(by_head))
    axes.scatter(layers.ravel(), np.ravel(by_head), c=heads.ravel(), s=14, cmap="viridis")
    axes.set(xlabel="Layer", ylabel="Mean attention distance (pixels)", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    return figure


def positions(similarity: np.ndarray) -> Any:
    """Draw a tile of similarities for each patch's position, as in the centre of the paper's Figure 7.

    Args:
        similarity: The result of `position_similarity`, `(rows, columns, rows, columns)`.

    Returns:
        A matplotlib `Figure`.

    Example:

    ```python
    figure = kv.inspection.plots.positions(kv.inspection.position_similarity(kv.ViTB16()))
    ```
    """
    rows, columns = similarity.shape[:2]
    figure = new_figure(5.6, float(np.clip(4.6 * rows / columns, 2, 10)))
    axes = figure.subplots()
    image = axes.imshow(_mosaic(similarity, np.nan), vmin=-1, vmax=1, cmap="viridis", interpolation="nearest")
    for axis, count in ((axes.xaxis, columns), (axes.yaxis, rows)):
        shown = np.arange(0, count, -(-count // 14))
        axis.set_ticks(shown * (count + 1) + (count - 1) / 2, [str(index + 1) for index in shown])
    axes.set(xlabel="Patch column", ylabel="Patch row")
    figure.colorbar(image, label="Cosine similarity")
    return figure


def filters(components: np.ndarray) -> Any:
    """Draw the filters' principal components, as on the left of the paper's Figure 7. Grey is zero.

    Args:
        components: The result of `filter_components`, `(count, height, width, channels)`.

    Returns:
        A matplotlib `Figure`.

    Example:

    ```python
    figure = kv.inspection.plots.filters(kv.inspection.filter_components(kv.ViTB16()))
    ```
    """
    tiles = components if components.shape[-1] == 3 else components.mean(axis=-1, keepdims=True).repeat(3, -1)
    tiles = 0.5 + 0.5 * tiles / np.abs(tiles).max(axis=(1, 2, 3), keepdims=True).clip(1e-30)
    tiles = np.pad(tiles, ((0, -len(tiles) % 7), (0, 0), (0, 0), (0, 0)), constant_values=1)
    figure = new_figure(5.6, 0.8 * len(tiles) / 7 + 0.3)
    mosaic = _mosaic(tiles.reshape(-1, 7, *tiles.shape[1:]), 1)
    _show(figure.subplots(), mosaic, "Principal components of the filters")
    return figure


def _mosaic(tiles: np.ndarray, gap: float) -> np.ndarray:
    """`(rows, columns, height, width, ...)` as one picture, with a pixel between the tiles."""
    padded = np.pad(tiles, [(0, int(axis in (2, 3))) for axis in range(tiles.ndim)], constant_values=gap)
    rows, columns, height, width, *rest = padded.shape
    return padded.swapaxes(1, 2).reshape(rows * height, columns * width, *rest)[:-1, :-1]


def _show(axes: Any, pixels: np.ndarray, title: str) -> None:
    axes.imshow(pixels)
    axes.set_axis_off()
    # A title is a file or class name: `$x$` is no formula, and SVG cannot hold control characters.
    axes.set_title(escaped(title), fontsize=10, parse_math=False, usetex=False)
