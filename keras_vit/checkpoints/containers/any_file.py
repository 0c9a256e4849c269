"""Files of named tensors. A container says how values are stored; a format says what they mean."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keras_vit._utils.options import advice
from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.archive import Archive
from keras_vit.checkpoints.containers.npz_file import open_npz
from keras_vit.checkpoints.containers.safetensors_file import open_safetensors
from keras_vit.checkpoints.containers.tensor import Tensors
from keras_vit.checkpoints.containers.torch_file import open_torch_stream, open_torch_zip, pickle_of
from keras_vit.checkpoints.errors import DAMAGED, CheckpointError, blaming, brief, some
from keras_vit.storage.files import archive_kind

_UNPACK = "not a file of weights. If a model is in it, unpack it and give that file or folder."


@dataclass(frozen=True)
class Container:
    """`arguments` are those of the training script, if it saved them beside the tensors."""

    tensors: Tensors
    archive: Archive | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    comment: bytes = b""


def _open_zip(archive: Archive) -> Container:
    if pickle := pickle_of(archive):
        tensors, arguments = open_torch_zip(archive, pickle)
        return Container(tensors, archive, arguments)
    if "model.weights.h5" in archive.sizes:
        again = advice("open it with load_pretrained", "try again")
        raise ValueError(f"it is a Keras model. Give it the suffix .keras and {again}.")
    if "progress.json" in archive.sizes:
        raise ValueError(
            "it is a checkpoint from which a training run continues, and has no config. Let the run finish, "
            "and give its folder."
        )
    if not all(name.endswith(".npy") for name in archive.sizes):
        files = [brief(name) for name in archive.sizes if not name.endswith("/")]
        raise ValueError(f"it is a zip archive (of {some(files)}), {_UNPACK}")
    return Container(open_npz(archive), archive, comment=archive.comment)


def _open(path: Path) -> Container:
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        try:
            archive = Archive(path)
        except CheckpointError:
            # A data set's zip is past the limits, which is not the fault to report.
            first = start[30:][: int.from_bytes(start[26:28], "little")].decode(errors="replace")
            if first.lower().endswith(("/", ".jpg", ".jpeg", ".png", ".csv")):
                raise ValueError(f"it is a zip archive (of {brief(first)} and more), {_UNPACK}") from None
            raise
        return _open_zip(archive)
    if start[8:9] == b"{":
        tensors, comment = open_safetensors(path)
        return Container(tensors, comment=comment)
    if start.startswith(b"\x80"):
        tensors, arguments = open_torch_stream(path)
        return Container(tensors, None, arguments)
    if kind := archive_kind(start):
        raise ValueError(f"it is a {kind} archive, {_UNPACK}")
    if start.startswith(b"\x89HDF"):
        raise ValueError("it is an HDF5 file. If Keras saved a whole model in it, give it the suffix .h5.")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise ValueError(
            "it is an HTML or XML page, not weights: the download got an error or sign-in page. "
            "Check the address and download it again."
        )
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
    if len(start) < 9:
        raise ValueError(f"it has only {len(start)} bytes. {DAMAGED}")
    raise ValueError("it is not a safetensors, .npz or PyTorch file. Check that it is the right file.")


def open_container(path: Path) -> Container:
    """List a file's tensors without reading their values. Its content decides the kind, not its suffix."""
    with blaming(path):
        container = _open(path)
        limits.at_most("tensors", len(container.tensors), limits.TENSORS)
        for tensor in container.tensors.values():
            limits.at_most("axes in one tensor", len(tensor.shape), limits.AXES)
    return container
