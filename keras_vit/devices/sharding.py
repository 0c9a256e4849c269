"""Which axis of which weight is split over the devices.

An optimiser's moments, averages and accumulators take the layout of their weight.
"""

from __future__ import annotations

import re

import keras

from keras_vit._utils.options import option

BATCH, MODEL = "batch", "model"

# Megatron's pairing: the first product splits its outputs and the second its inputs, so that
# attention and the MLP each exchange activations once.
_TENSOR_AXES = {
    r"(.*/)?block_\d+/(attention/(query|key|value)|mlp/(hidden|gate))/(kernel|bias)": -1,
    r"(.*/)?block_\d+/(attention|mlp)/out/kernel": 0,
}


class _Split(keras.distribution.ModelParallel):
    """Chooses by shape as well as path, which a `LayoutMap` cannot: an axis must divide evenly."""

    mesh_axis: str

    def __init__(self, mesh: keras.distribution.DeviceMesh) -> None:
        layout_map = keras.distribution.LayoutMap(mesh)
        super().__init__(layout_map=layout_map, batch_dim_name=BATCH, auto_shard_dataset=False)
        self.parts = mesh.shape[mesh.axis_names.index(self.mesh_axis)]

    def split_axis(self, variable: keras.Variable) -> int | None:
        raise NotImplementedError

    def get_variable_layout(self, variable: keras.Variable) -> keras.distribution.TensorLayout:
        axis = self.split_axis(variable)
        if axis is None:
            return super().get_variable_layout(variable)
        axes: list[str | None] = [None] * len(variable.shape)
        axes[axis] = self.mesh_axis
        return keras.distribution.TensorLayout(axes, self.device_mesh)


class FullySharded(_Split):
    """Each device trains on its own images and stores one slice of every kernel."""

    mesh_axis = BATCH

    def split_axis(self, variable: keras.Variable) -> int | None:
        shape = variable.shape
        if variable.name != "kernel" or len(shape) < 2:
            return None
        return next((axis for axis in (-2, -1) if shape[axis] % self.parts == 0), None)


class TensorParallel(_Split):
    """A group of devices sees the same images and shares out each block's heads and MLP units."""

    mesh_axis = MODEL

    def split_axis(self, variable: keras.Variable) -> int | None:
        for pattern, axis in _TENSOR_AXES.items():
            if re.fullmatch(pattern, variable.path):
                if variable.shape[axis] % self.parts:
                    raise ValueError(
                        f"{option('tensor_devices', self.parts)} does not divide the {variable.shape[axis]} "
                        f"units of {variable.path}; use a number that divides the heads, or "
                        f"{option('layout', 'sharded')}."
                    )
                return axis
        return None
