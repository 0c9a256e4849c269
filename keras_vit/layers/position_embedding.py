"""Where each patch was."""

from __future__ import annotations

from typing import Annotated, Any, get_args

import numpy as np
from keras import ops

from keras_vit._utils.checks import (
    Whole,
    check_choice,
    height_and_width,
)
from keras_vit.config.vit import PositionResize, Positions
from keras_vit.layers import initializers
from keras_vit.layers.backend_ops import constant
from keras_vit.layers.base import Composite
from keras_vit.layers.interpolation import cell_indices, interpolation_matrix
from keras_vit.layers.shapes import Shapes

# The kinds that store a row for each token, and their weight.
_TABLES = {"learned": "table", "sincos1d": "fixed_table"}


def shapes(kind: str, grid: tuple[int, int], prefix_tokens: int, width: int) -> Shapes:
    rows, columns = grid
    if kind == "learned_2d":
        return {"rows": (rows, width // 2), "columns": (columns, width // 2)}
    return {_TABLES[kind]: (1, prefix_tokens + rows * columns, width)} if kind in _TABLES else {}


def _sinusoids(shape: tuple[int, int, int], dtype: Any = None) -> Any:
    """Channels 2i and 2i + 1 of token p are the sine and cosine of p / 10000^(2i / width)."""
    _, tokens, width = shape
    channels = np.arange(width)
    angles = np.outer(np.arange(tokens), 10_000.0 ** (-2 * (channels // 2) / width))
    return ops.convert_to_tensor(
        np.where(channels % 2, np.cos(angles), np.sin(angles))[None].astype("float32"), dtype
    )


class PositionEmbedding(Composite):
    """Adds to each token a vector that stands for its position.

    Args:
        grid: Rows and columns of patches.
        prefix_tokens: How many tokens, such as the class token, come before the patches. Only `"learned"` and
            `"sincos1d"` give them a position.
        kind: `"learned"`, one table; `"learned_2d"`, half the width for the column and half for the row;
            `"sincos2d"`, fixed; `"sincos1d"`, a table of waves along the sequence, which is stored and
            resized like a learned one but never trained; or `"none"`.
        resize: How learned positions follow another grid; see `ViTConfig.position_resize`.
        patch_size: The side of a patch, in pixels. It is needed only to follow the size of a call's `images`.
        **kwargs: Those of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        tokens: `(batch, prefix_tokens + rows * columns, width)`.
        images: For inputs of changing size, what was cut into patches. Its grid then replaces `grid`.

    Returns:
        A tensor of the tokens' shape.

    Example:
        ```python
        tokens = keras.Input((197, 768))
        kv.layers.PositionEmbedding(grid=(14, 14), prefix_tokens=1)(tokens)  # (None, 197, 768)
        ```
    """

    def __init__(
        self,
        grid: Annotated[int | tuple[int, int], height_and_width],
        prefix_tokens: Whole = 1,
        kind: str = "learned",
        resize: PositionResize = "aligned_bilinear",
        patch_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("kind", kind, tuple(each for each in get_args(Positions) if each != "rope"))
        self.keep_arguments(locals())

    def build(self, tokens_shape: Any, images_shape: Any = None) -> None:
        (rows, columns), self.width = self.grid, tokens_shape[-1]
        count = self.prefix_tokens + rows * columns
        if self.patch_size is None and tokens_shape[1] not in (None, count):
            raise ValueError(
                f"grid={rows, columns} and prefix_tokens={self.prefix_tokens} make {count} tokens, but the "
                f"input has {tokens_shape[1]}; change either to fit it."
            )
        learned = self.kind != "sincos1d"
        start = initializers.normal(0.02) if learned else _sinusoids
        for name, shape in shapes(self.kind, (rows, columns), self.prefix_tokens, self.width).items():
            setattr(self, name, self.add_weight(name=name, shape=shape, initializer=start, trainable=learned))

    def call(self, tokens: Any, images: Any = None) -> Any:
        if self.kind == "none":
            return tokens
        grid = self.grid
        if images is not None:
            if self.patch_size is None:
                raise ValueError("Give PositionEmbedding a patch_size to let it follow the size of images.")
            _, height, width, _ = ops.shape(images)
            grid = height // self.patch_size, width // self.patch_size
        return ops.add(tokens, ops.cast(self.positions(*grid), tokens.dtype))

    def positions(self, rows: Any, columns: Any) -> Any:
        """What is added on a grid of that size: `(prefix_tokens + rows * columns, width)`."""
        if self.kind in _TABLES:
            table = ops.reshape(getattr(self, _TABLES[self.kind]), (-1, self.width))
            if isinstance(rows, int) and isinstance(columns, int) and (rows, columns) == tuple(self.grid):
                return table
            patches = ops.reshape(table[self.prefix_tokens :], (*self.grid, self.width))
            patches = ops.matmul(self._matrix(1, columns), ops.cast(patches, "float32"))
            patches = ops.matmul(self._matrix(0, rows), ops.reshape(patches, (self.grid[0], -1)))
            patches = ops.cast(ops.reshape(patches, (-1, self.width)), table.dtype)
            return ops.concatenate([table[: self.prefix_tokens], patches])

        if self.kind == "learned_2d":
            y = ops.matmul(self._matrix(0, rows), ops.cast(self.rows, "float32"))
            x = ops.matmul(self._matrix(1, columns), ops.cast(self.columns, "float32"))
        else:
            y, x = self._waves(rows), self._waves(columns)
        half = self.width // 2
        patches = ops.pad(x, ((0, 0), (0, half)))[None] + ops.pad(y, ((0, 0), (half, 0)))[:, None]
        return ops.pad(ops.reshape(patches, (-1, self.width)), ((self.prefix_tokens, 0), (0, 0)))

    def _matrix(self, axis: int, size: Any) -> Any:
        matrix = interpolation_matrix(self.grid[axis], size, self.resize)
        return constant(matrix) if isinstance(size, int) else ops.cast(matrix, "float32")

    def _waves(self, size: Any) -> Any:
        frequencies = 10_000.0 ** -np.linspace(0, 1, self.width // 4)
        angles = ops.outer(cell_indices(size), constant(frequencies))
        return ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=1)

    def compute_output_shape(self, tokens_shape: Any, images_shape: Any = None) -> Any:
        return tokens_shape
