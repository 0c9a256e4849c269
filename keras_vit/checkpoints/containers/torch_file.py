"""What `torch.save` writes, as a zip or in the older stream, read without PyTorch."""

from __future__ import annotations

import io
import math
import mmap
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.archive import Archive
from keras_vit.checkpoints.containers.inert_pickle import Call, Name, Reference, parse_pickle
from keras_vit.checkpoints.containers.tensor import FLOATS, Tensor, Tensors
from keras_vit.checkpoints.errors import DAMAGED, blaming, brief

_STORAGES: dict[str, np.dtype] = {
    "torch.FloatStorage": FLOATS["float32"],
    "torch.HalfStorage": FLOATS["float16"],
    "torch.BFloat16Storage": FLOATS["bfloat16"],
    "torch.DoubleStorage": FLOATS["float64"],
    "torch.LongStorage": np.dtype("<i8"),
    "torch.IntStorage": np.dtype("<i4"),
    "torch.ShortStorage": np.dtype("<i2"),
    "torch.CharStorage": np.dtype("i1"),
    "torch.ByteStorage": np.dtype("u1"),
    "torch.BoolStorage": np.dtype("?"),
    "torch.ComplexFloatStorage": np.dtype("<c8"),
    "torch.ComplexDoubleStorage": np.dtype("<c16"),
    "torch.storage.UntypedStorage": np.dtype("u1"),
}
_TENSOR = "torch._utils._rebuild_tensor_v2"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_LONGEST_NAME = 1_000

ReadBytes = Callable[[str, int, int], np.ndarray]


def _counts(values: Any) -> bool:
    return len(values) <= limits.AXES and all(type(value) is int and 0 <= value < 2**48 for value in values)


def _storage(reference: Any) -> tuple[str, np.dtype] | None:
    match reference:
        case Reference(
            ("storage", Name(kind), str(key), _, _) | ("storage", Name(kind), str(key), _, _, None)
        ) if kind in _STORAGES:
            return key, _STORAGES[kind]
    return None


def _view(value: Any) -> tuple[Any, ...] | None:
    """The storage, offset, shape and strides of a dense tensor; `None` for anything else."""
    if isinstance(value, Call) and value.function in _PARAMETERS and value.arguments:
        value = value.arguments[0]
    match value:
        case Call(outer, (Name(function), _, tuple(arguments), *_)) if outer == _SUBCLASS:
            value = Call(function, arguments)
    match value:
        case Call(function, (reference, offset, tuple(shape), tuple(strides), *_)) if function == _TENSOR:
            return (storage, offset, shape, strides) if (storage := _storage(reference)) else None
    return None


def _tensor(name: str, view: tuple[Any, ...], sizes: dict[str, int], read: ReadBytes) -> Tensor:
    (key, dtype), offset, shape, strides = view

    def extent(sides: tuple[int, ...]) -> int:
        """Elements from a view's first to its last."""
        return (
            1 + sum((side - 1) * step for side, step in zip(sides, strides, strict=True)) if all(sides) else 0
        )

    valid = _counts((offset,)) and _counts(shape) and _counts(strides) and len(shape) == len(strides)
    if not valid or (offset + extent(shape)) * dtype.itemsize > sizes.get(key, -1):
        raise ValueError(f"its tensor {brief(name)} reaches outside the data in the file. {DAMAGED}")

    shape, strides = shape or (1,), strides or (1,)

    def read_rows(start: int, stop: int) -> np.ndarray:
        sides = (stop - start, *shape[1:])
        data = read(key, (offset + start * strides[0]) * dtype.itemsize, extent(sides) * dtype.itemsize)
        return np.ndarray(sides, dtype, data, strides=[step * dtype.itemsize for step in strides])

    return Tensor(shape, dtype.name, read_rows)


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    """What an object holds, by name. A whole module gives the names of its state dict."""
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, Call):
        state = value.state if isinstance(value.state, dict) else {}
        if "_modules" not in state:
            yield from (*value.entries.items(), *enumerate(value.items), *state.items())
            return
        for part in map(state.get, ("_parameters", "_buffers", "_modules")):
            yield from (
                part.entries if isinstance(part, Call) else part if isinstance(part, dict) else {}
            ).items()


def _views(root: Any) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Every tensor under `root`, which may be cyclic, named by the keys that lead to it."""
    seen, pending, steps = {id(root)}, [("", root)], 0
    for prefix, holder in pending:
        for key, value in _children(holder):
            limits.at_most("entries", steps := steps + 1, limits.PICKLE_STEPS)
            if not isinstance(key, str | int) or not isinstance(value, dict | list | tuple | Call):
                continue
            if len(prefix) + len(str(key)) > _LONGEST_NAME:
                continue
            if view := _view(value):
                yield f"{prefix}{key}", view
            elif id(value) not in seen:
                seen.add(id(value))
                pending.append((f"{prefix}{key}.", value))


def _arguments(root: Any) -> dict[str, Any]:
    """`args`, as timm's and Meta's training scripts save their command line, and open_clip's `name`."""
    saved = dict(_children(root))
    arguments = {"model": saved.get("arch"), "name": saved.get("name"), **dict(_children(saved.get("args")))}
    return {key: value for key, value in arguments.items() if isinstance(key, str) and value is not None}


def _tensors(root: Any, path: Path, sizes: dict[str, int], read: ReadBytes) -> Tensors:
    tensors = {}
    for name, view in _views(root):
        tensors[name] = _tensor(name, view, sizes, read)
        limits.at_most("tensors", len(tensors), limits.TENSORS)
    if not tensors:
        raise ValueError("it holds no tensors. Save the model's state dict.")
    # Views may repeat their storage any number of times.
    limits.check_expansion(
        4 * sum(math.prod(tensor.shape) for tensor in tensors.values()), path.stat().st_size
    )
    return tensors


def pickle_of(archive: Archive) -> str | None:
    """The member that makes a zip a PyTorch file."""
    return next((name for name in archive.sizes if name.partition("/")[2] == "data.pkl"), None)


def open_torch_zip(archive: Archive, pickle: str) -> tuple[Tensors, dict[str, Any]]:
    folder = pickle.removesuffix("data.pkl")
    if f"{folder}byteorder" in archive.sizes and archive.head(f"{folder}byteorder", 8) != b"little":
        raise ValueError("it was saved on a big-endian machine. Save it again as safetensors.")
    limits.at_most("bytes of pickle", archive.sizes[pickle], limits.PICKLE_BYTES)
    root = parse_pickle(io.BytesIO(archive.read(pickle, 0, archive.sizes[pickle]).data))
    data = f"{folder}data/"
    sizes = {name.removeprefix(data): size for name, size in archive.sizes.items() if name.startswith(data)}
    tensors = _tensors(root, archive.path, sizes, lambda key, *span: archive.read(data + key, *span))
    return tensors, _arguments(root)


def _references(root: Any) -> list[Reference]:
    """Every storage reference under `root`, which may be cyclic and of any depth."""
    found, seen, pending = [], set(), [root]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        match value:
            case Reference():
                found.append(value)
            case Call():
                pending.extend((value.arguments, value.state, value.entries, value.items))
            case dict():
                pending.extend(value.values())
            case list() | tuple():
                pending.extend(value)
    return found


def open_torch_stream(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """The format before PyTorch 1.6: five pickles, then each storage after its element count."""
    length = min(path.stat().st_size, limits.PICKLE_BYTES)
    with path.open("rb") as file, mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as head:
        if parse_pickle(head) != _STREAM_MAGIC:
            raise ValueError("it is a pickle that PyTorch did not write. Save the weights with safetensors.")
        _, system, root, keys = (parse_pickle(head) for _ in range(4))
        if not isinstance(system, dict) or system.get("little_endian") is not True:
            raise ValueError("it was not saved on a little-endian machine. Save it again as safetensors.")
        dtypes = dict(filter(None, map(_storage, _references(root))))
        if not isinstance(keys, list) or not all(isinstance(key, str) and key in dtypes for key in keys):
            raise ValueError(f"its list of storages does not match its tensors. {DAMAGED}")
        limits.at_most("storages", len(keys), limits.TENSORS)
        starts, sizes, position, end = {}, {}, head.tell(), file.seek(0, io.SEEK_END)
        for key in keys:
            file.seek(position)
            starts[key] = position + 8
            sizes[key] = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
            position = starts[key] + sizes[key]
            if position > end:
                raise ValueError(
                    f"its tensors need at least {position:,} bytes and it has {end:,}. {DAMAGED}"
                )

    source = io.FileIO(path)

    def read(key: str, start: int, length: int) -> np.ndarray:
        source.seek(starts[key] + start)
        data = np.fromfile(source, np.uint8, length)
        with blaming(path):
            if len(data) != length:
                raise ValueError(f"it ends early. {DAMAGED}")
        return data

    weakref.finalize(read, source.close)
    return _tensors(root, path, sizes, read), _arguments(root)
