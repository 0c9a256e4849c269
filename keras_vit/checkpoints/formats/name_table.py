"""A format's names and layouts as one table, which serves both reading and writing."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import FLOATS, Shape, Tensor, Tensors, computed
from keras_vit.checkpoints.errors import some
from keras_vit.config import Config
from keras_vit.models.shapes import weight_shapes
from keras_vit.models.weights import LazyArrays

Arrays = Mapping[str, np.ndarray]

TORCH_SUFFIXES = {"kernel": ".weight", "bias": ".bias", "gamma": ".weight", "beta": ".bias"}

_NUMBERED = re.compile(r"^(?:block_(?P<i>\d+)|stage_(?P<s>\d+)_unit_(?P<u>\d+))")
_DOWNSAMPLE = "downsample.conv", "downsample.norm"
_STRIP_ROWS = 128


def torch_attention(ours: str, theirs: str) -> dict[str, str]:
    """A table's rows for PyTorch's `MultiheadAttention`."""
    return {
        f"{ours}/{part}/{weight}": f"{theirs}.in_proj_{leaf}"
        for part in ("query", "key", "value")
        for weight, leaf in (("kernel", "weight"), ("bias", "bias"))
    } | {f"{ours}/out": f"{theirs}.out_proj"}


def resnet_units(unit: str, norm: str = "norm", shortcut: tuple[str, str] = _DOWNSAMPLE) -> dict[str, str]:
    """A table's rows for a ResNet's units, by default with the names that timm and transformers share."""
    names = {f"conv{n}": f"conv{n}" for n in (1, 2, 3)} | {f"norm{n}": f"{norm}{n}" for n in (1, 2, 3)}
    names["projection"], names["projection_norm"] = shortcut
    return {f"stage_{{s}}_unit_{{u}}/{ours}": unit + theirs for ours, theirs in names.items()}


def _transposed(matrix: np.ndarray) -> np.ndarray:
    """`matrix.T`, contiguous.

    With power-of-two widths a plain copy hits the same few cache sets on every row. Going through a
    small buffer of an odd width is several times faster.
    """
    rows, columns = matrix.shape
    result = np.empty((columns, rows), matrix.dtype)
    buffer = np.empty((_STRIP_ROWS, columns + 16), matrix.dtype)[:, :columns]
    for start in range(0, rows, _STRIP_ROWS):
        strip = buffer[: rows - start]
        strip[:] = matrix[start : start + _STRIP_ROWS]
        result[:, start : start + _STRIP_ROWS] = strip.T
    return result


def _permuted(array: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return _transposed(array) if axes == (1, 0) else np.ascontiguousarray(array.transpose(axes))


def _without_leading_ones(shape: Shape) -> Shape:
    return shape[next((axis for axis, side in enumerate(shape) if side != 1), len(shape)) :]


@dataclass(frozen=True)
class _Slot:
    """One stored tensor: the weights in it, all of one shape, and how each is laid out."""

    weights: list[str]
    weight_shape: Shape
    axes: tuple[int, ...]
    part_shape: Shape

    @property
    def shape(self) -> Shape:
        return (len(self.weights) * self.part_shape[0], *self.part_shape[1:])

    def fits(self, shape: Shape) -> bool:
        # Google's group norms are (1, 1, 1, C) in some files and (C,) in others.
        if len(self.weights) == 1 and shape:
            return _without_leading_ones(shape) == _without_leading_ones(self.shape)
        return shape == self.shape

    def unpack(self, tensor: Tensor, part: int) -> np.ndarray:
        array = tensor.read(part, len(self.weights)).reshape([self.weight_shape[axis] for axis in self.axes])
        return _permuted(array, tuple(map(self.axes.index, range(len(self.axes)))))

    def pack(self, arrays: Arrays) -> np.ndarray:
        parts = [_permuted(np.asarray(arrays[name], np.float32), self.axes) for name in self.weights]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass(frozen=True)
class Table:
    """Where a format keeps each weight.

    Attributes:
        names: Our layer, or single weight, to theirs. `{i}` is the block, `{s}` the stage and `{u}` the
            unit, from 0; `{s1}` and `{u1}` count from 1. Layers with one target are joined along its
            first axis, in the table's order. A weight without a row is one the format cannot hold.
        suffixes: What each weight of a layer adds to the layer's name; by default as in PyTorch.
        outputs_first: Kernels are (out, in) and (out, in, h, w), as in PyTorch.
        inputs_first: The kernels that are exceptions to that.
        reshapes: A pattern of our names to `f(shape, config)`, the stored shape after any transposition.

    Example:
        Table({"block_{i}/mlp/out": "blocks.{i}.mlp.fc2"})
    """

    names: Mapping[str, str]
    suffixes: Mapping[str, str] = field(default_factory=TORCH_SUFFIXES.copy)
    outputs_first: bool = True
    inputs_first: tuple[str, ...] = ()
    reshapes: Mapping[str, Callable[[Shape, Any], Shape]] = field(default_factory=dict)

    def with_rows(self, rows: Mapping[str, str]) -> Table:
        return dataclasses.replace(self, names={**self.names, **rows})

    def as_in(self, tensors: Tensors, *spellings: Mapping[str, str]) -> Table:
        """With each group of other rows whose first is among the tensors."""
        table = self
        for rows in spellings:
            first = next(iter(rows.values())).format(i=0)
            table = table.with_rows(rows) if first in tensors or f"{first}.weight" in tensors else table
        return table

    def _locate(self, weight: str) -> tuple[int, str] | None:
        """The weight's row in the table and its stored name."""
        numbers = {}
        if match := _NUMBERED.match(weight):
            numbers = {letter: int(number) for letter, number in match.groupdict().items() if number}
            weight = ("block_{i}" if "i" in numbers else "stage_{s}_unit_{u}") + weight[match.end() :]
        layer, _, leaf = weight.rpartition("/")
        row, suffix = (weight, "") if weight in self.names else (layer, self.suffixes.get(leaf))
        if row not in self.names or suffix is None:
            return None
        from_one = {f"{letter}1": number + 1 for letter, number in numbers.items()}
        return list(self.names).index(row), self.names[row].format(**numbers, **from_one) + suffix

    def stored_name(self, weight: str) -> str | None:
        place = self._locate(weight)
        return place[1] if place else None

    def axes(self, weight: str, rank: int) -> tuple[int, ...]:
        """Our axes in their stored order."""
        transposed = self.outputs_first and weight.endswith("/kernel") and weight not in self.inputs_first
        if transposed and rank in (2, 4):
            return (1, 0) if rank == 2 else (3, 2, 0, 1)
        return tuple(range(rank))

    def _slots(self, config: Config, shapes: Mapping[str, Shape] | None = None) -> dict[str, _Slot]:
        shapes = shapes or weight_shapes(config)
        places = {weight: place for weight in shapes if (place := self._locate(weight))}
        if homeless := [weight for weight in shapes if weight not in places]:
            raise ValueError(f"the format has no place for {some(homeless)}.")
        groups: dict[str, list[str]] = {name: [] for _, name in places.values()}
        for weight in sorted(places, key=lambda weight: places[weight][0]):
            groups[places[weight][1]].append(weight)
        slots = {}
        for name, weights in groups.items():
            shape = tuple(shapes[weights[0]])
            axes = self.axes(weights[0], len(shape))
            part_shape = tuple(shape[axis] for axis in axes)
            for pattern, reshape in self.reshapes.items():
                if fnmatch.fnmatchcase(weights[0], pattern):
                    part_shape = reshape(part_shape, config)
            slots[name] = _Slot(weights, shape, axes, part_shape)
        return slots

    def read(self, config: Config, tensors: Tensors, shapes: Mapping[str, Shape] | None = None) -> LazyArrays:
        """Check every name, shape and dtype against `config`, or other `shapes`, and give our weights."""
        limits.check_config(config)
        slots = self._slots(config, shapes)
        present = {name: tensors[name] for name in slots if name in tensors}
        faults = {
            "missing": [name for name in slots if name not in tensors],
            "unexpected": [name for name in tensors if name not in slots],
            "of the wrong shape": [
                f"{name} is {tensor.shape} instead of {slots[name].shape}"
                for name, tensor in present.items()
                if not slots[name].fits(tensor.shape)
            ],
            "not floating-point": [
                f"{name} is {tensor.dtype}" for name, tensor in present.items() if tensor.dtype not in FLOATS
            ],
        }
        if any(faults.values()):
            found = "; ".join(f"{fault}: {some(names)}" for fault, names in faults.items() if names)
            raise ValueError(
                f"its tensors do not fit the model it describes. Tensors {found}. It is another "
                "architecture, was edited, or has the config of another checkpoint."
            )
        return LazyArrays(
            {
                weight: functools.partial(slot.unpack, tensors[name], part)
                for name, slot in slots.items()
                for part, weight in enumerate(slot.weights)
            }
        )

    def write(self, config: Config, arrays: Arrays) -> Tensors:
        """The tensors to store. None is computed until it is read."""
        slots = self._slots(config)
        return {
            name: computed(slot.shape, functools.partial(slot.pack, arrays)) for name, slot in slots.items()
        }
