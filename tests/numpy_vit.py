"""A plain ViT with the later families' options, in float64 NumPy, written from the papers."""

import math
import types

import numpy as np

import keras_vit as kv
from keras_vit.layers.interpolation import interpolation_matrix
from keras_vit.models.graph.lookup import named_weights


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def reference(model, images):
    """What the weights of `model` should give: `features`, `grid`, each block's `maps` and `attention`."""
    config = kv.metadata_of(model).config
    w = {name: np.float64(each.numpy()) for name, each in named_weights(model).items()}
    side, width, count = config.patch_size, config.width, len(images)
    rows, columns = (size // side for size in images.shape[1:3])
    prefix, depth, seen = config.has_class_token + config.registers, width // config.heads, []

    def dense(x, name):
        return x @ w[f"{name}/kernel"] + w.get(f"{name}/bias", 0)

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config.norm_epsilon)
        return x * w[f"{name}/gamma"] + w[f"{name}/beta"]

    def turned(x):
        centres = 2 * (np.indices((rows, columns)).reshape(2, -1).T + 0.5) / (rows, columns) - 1
        angles = 2 * np.pi * centres[..., None] * 100 ** (-4 * np.arange(depth // 4) / depth)
        angles = np.pad(angles.reshape(rows * columns, 1, -1), ((prefix, 0), (0, 0), (0, 0)))
        pairs = (x[..., : depth // 2] + 1j * x[..., depth // 2 :]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    def attend(queries, x, name):
        parts = (queries, "query"), (x, "key"), (x, "value")
        q, k, v = (dense(z, f"{name}/{part}").reshape(count, -1, config.heads, depth) for z, part in parts)
        q, k = (turned(q), turned(k)) if config.positions == "rope" else (q, k)
        seen.append(softmax(np.einsum("bqhd,bkhd->bhqk", q, k) * (config.qk_scale or depth**-0.5)))
        return dense(np.einsum("bhqk,bkhd->bqhd", seen[-1], v).reshape(count, -1, width), f"{name}/out")

    def mlp(x, name):
        hidden = dense(x, f"{name}/hidden")
        if config.swiglu:
            gate = dense(x, f"{name}/gate")
            factor = gate / (1 + np.exp(-gate))
        elif config.gelu == "quick":
            factor = 1 / (1 + np.exp(-1.702 * hidden))
        else:
            factor = (1 + np.vectorize(math.erf)(hidden / np.sqrt(2))) / 2
        return dense(hidden * factor, f"{name}/out")

    def as_grid(z):
        return z[:, prefix:].reshape(count, rows, columns, width)

    def unfold(x, size, stride, border):
        padded = np.pad(x, ((0, 0), (border, border), (border, border), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))[
            :, ::stride, ::stride
        ]
        return np.moveaxis(windows, 3, -1).reshape(*windows.shape[:3], -1)

    def token_layer(grid, name):
        x = norm(grid.reshape(count, -1, grid.shape[-1]), f"{name}/attention_norm")
        q, k, v = (dense(x, f"{name}/{part}") for part in ("query", "key", "value"))
        if (random := w.get(f"{name}/random_features")) is None:
            weights = softmax(q @ k.swapaxes(1, 2) / np.sqrt(x.shape[-1]))
        else:
            q, k = (np.exp(z @ random.T - (z**2).sum(-1, keepdims=True) / 2) for z in (q, k))
            weights = q @ k.swapaxes(1, 2) / len(random)
            weights /= weights.sum(-1, keepdims=True) + 1e-8
        y = v + dense(weights @ v, f"{name}/out")
        return (y + mlp(norm(y, f"{name}/mlp_norm"), f"{name}/mlp")).reshape(*grid.shape[:3], -1)

    z = (images / 127.5 - 1)[:, : rows * side, : columns * side]
    if config.tokens_to_token:
        z = unfold(z, *{16: (7, 4, 2), 8: (3, 2, 1), 4: (3, 1, 1)}[side])
        for layer in ("first", "second"):
            z = unfold(token_layer(z, f"patch_embedding/{layer}"), 3, 2, 1)
        patches = z = dense(z, "patch_embedding/projection")
    else:
        cut, kernel = z.reshape(count, rows, side, columns, side, 3), w["patch_embedding/kernel"]
        patches = z = np.einsum("bricjk,ijkd->brcd", cut, kernel) + w["patch_embedding/bias"]
    first = w.get("class_token/token", np.zeros((1, 0, width)))
    if (table := w.get("position_embedding/table", w.get("position_embedding/fixed_table"))) is not None:
        stored = config.position_grid or config.grid
        y, x = (interpolation_matrix(a, b, "bicubic") for a, b in zip(stored, (rows, columns), strict=True))
        z = z + np.einsum("ri,cj,ijd->rcd", y, x, table[0, first.shape[1] :].reshape(*stored, width))
        first = first + table[:, : first.shape[1]]
    front = np.concatenate([first, w.get("register_tokens/tokens", first[:, :0])], axis=1)
    z = np.concatenate([front.repeat(count, axis=0), z.reshape(count, -1, width)], axis=1)
    positioned, maps = as_grid(z), []
    z = norm(z, "embedding_norm") if config.embedding_norm else z
    for block in (f"block_{index}" for index in range(config.depth)):
        x = norm(z, f"{block}/attention_norm")
        z = z + attend(x, x, f"{block}/attention") * w.get(f"{block}/attention_scale/gamma", 1)
        z = z + mlp(norm(z, f"{block}/mlp_norm"), f"{block}/mlp") * w.get(f"{block}/mlp_scale/gamma", 1)
        maps.append(as_grid(z))
    z, attention = norm(z, "encoder_norm"), np.stack(seen, axis=1)

    y, read = z[:, 0], np.eye(z.shape[1])[[0] * count]
    if config.pooling == "token_avg":
        y = np.concatenate([y, z[:, prefix:].mean(axis=1)], axis=1)
        read = (read + (np.arange(z.shape[1]) >= prefix) / (rows * columns)) / 2
    elif config.pooling == "map":
        y = attend(w["pooling/probe"].repeat(count, axis=0), z, "pooling/attention")[:, 0]
        y, read = y + mlp(norm(y, "pooling/mlp_norm"), "pooling/mlp"), seen[-1].mean(axis=(1, 2))
    y = dense(y, "projection/dense") if config.projection_width else y
    for layer in attention.mean(axis=2).swapaxes(0, 1)[::-1]:
        read = np.einsum("bq,bqk->bk", read, (layer + np.eye(z.shape[1])) / 2)
    return types.SimpleNamespace(
        patches=patches,
        positioned=positioned,
        maps=maps,
        attention=attention,
        rollout=read[:, prefix:].reshape(count, rows, columns),
        grid=as_grid(z),
        features=y,
        scores=softmax(dense(y, "head/dense")) if config.classes else None,
    )
