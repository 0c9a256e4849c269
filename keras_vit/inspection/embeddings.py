"""What the first weights of a model have learned: its position embeddings and its filters."""

from __future__ import annotations

import keras
import numpy as np

from keras_vit import layers
from keras_vit._utils.checks import whole_number
from keras_vit._utils.tensors import to_numpy
from keras_vit.inspection.encoder import encoder_of, layers_of, vit_in


def position_similarity(model: keras.Model, *, vit: str | None = None) -> np.ndarray:
    """Compare each patch's position embedding with every other's, as in the paper's Figure 7.

    Args:
        model: A keras_vit ViT or hybrid, or a Keras model that contains one.
        vit: The name of the ViT to inspect, if the model holds several; `"joined"` for a second backbone.

    Returns:
        The cosine similarities, `(rows, columns, rows, columns)`.

    Example:

    ```python
    kv.inspection.position_similarity(kv.ViTB16())[0, 0]  # the top left patch against the whole grid
    ```
    """
    encoder = encoder_of(model, vit, reads_attention=False)
    if (layer := encoder.positions) is None:
        raise ValueError(
            f'The model {model.name!r} has positions="none" or "rope"; there is nothing to compare.'
        )
    tokens = encoder.tokens
    table = to_numpy(layer.positions(*tokens.grid), "float64")[-tokens.patches :]
    table /= np.linalg.norm(table, axis=1, keepdims=True).clip(1e-30)
    return (table @ table.T).reshape(*tokens.grid, *tokens.grid).astype("float32")


def filter_components(model: keras.Model, count: int = 28, *, vit: str | None = None) -> np.ndarray:
    """Find the principal components of a model's first filters, as in the paper's Figure 7.

    Those are a ViT's patch embedding, or the first convolution of any other model.

    Args:
        model: A Keras model of images.
        count: How many components to give. There are fewer if the model has too few filters.
        vit: The name of the ViT to inspect, if the model holds several; `"joined"` for a second backbone.

    Returns:
        An array of `(count, height, width, channels)`. Each component has length 1, and its largest entry is
        positive.

    Example:

    ```python
    kv.inspection.filter_components(kv.ViTB16()).shape  # (28, 16, 16, 3)
    ```
    """
    count = whole_number("count", count)
    source = model if vit is None else vit_in(model, vit)
    kinds = (layers.PatchEmbedding, layers.ResNetRoot, layers.ConvNorm, keras.layers.Conv2D)
    if (layer := next(iter(layers_of(source, kinds, vit)), None)) is None:
        raise ValueError(
            f"The model {model.name!r} has no patch embedding or convolution to read filters from."
        )
    kernel = to_numpy(
        layer.conv.standardized_kernel() if isinstance(layer, layers.ResNetRoot) else layer.kernel
    )
    filters = kernel.reshape(-1, kernel.shape[-1]).T.astype("float64")
    count = min(count, len(filters) - 1)
    directions = np.linalg.svd(filters - filters.mean(axis=0), full_matrices=False)[2][:count]
    signs = np.sign(np.take_along_axis(directions, np.abs(directions).argmax(axis=1)[:, None], axis=1))
    return (directions * signs).reshape(-1, *kernel.shape[:-1]).astype("float32")
