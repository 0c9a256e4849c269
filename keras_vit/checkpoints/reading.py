"""From a tag, a repository, an address or a path to a validated `Checkpoint`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import urllib.parse
from pathlib import Path
from types import ModuleType
from typing import Any

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers import Container, open_container
from keras_vit.checkpoints.containers.tensor import Tensors, under
from keras_vit.checkpoints.errors import CheckpointError, blaming, brief, some
from keras_vit.checkpoints.formats import google, timm, transformers
from keras_vit.checkpoints.formats.content import CONFIG, MARK, PREPROCESSOR, WEIGHT_FILES, WEIGHTS, Content
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.sources.catalog import Release, find_release, release_at
from keras_vit.checkpoints.sources.download import download
from keras_vit.checkpoints.sources.hub import Folder, HubRepository
from keras_vit.config import variant_of
from keras_vit.labels import imagenet_names
from keras_vit.models import Checkpoint
from keras_vit.models.constructors import ModelArguments

FORMATS: dict[str, ModuleType] = {"npz": google, "timm": timm, "transformers": transformers}

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
_FILE_SUFFIXES = (".npz", ".safetensors", ".bin", ".pth", ".pt", ".json", ".keras")


def note_of(container: Container) -> Settings | None:
    """What `save` left in the comment of an `.npz`. Other tools' comments mean nothing here."""
    with contextlib.suppress(ValueError, RecursionError):
        values = json.loads(container.archive.comment) if container.archive else None
        if isinstance(values, dict) and MARK in values:
            return Settings("its zip comment", values)
    return None


def _format_of(config: Settings) -> ModuleType | None:
    return timm if "architecture" in config else transformers if "model_type" in config else None


def _shards(folder: Folder, index: Settings) -> Tensors:
    places = index.get("weight_map", dict, {})
    # A shard's name must not lead out of the folder.
    if not places or not all(
        isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,200}", name) for name in places.values()
    ):
        raise index.refuse("weight_map", "a map from tensors to files beside it")
    names = sorted(set(places.values()))
    limits.at_most("shards", len(names), limits.SHARDS)
    tensors: Tensors = {}
    for name in names:
        if (path := folder.find([name])) is None:
            raise ValueError(f"its shard {name} is missing. Download or copy the whole checkpoint again.")
        shard = open_container(path).tensors
        if repeated := sorted(shard.keys() & tensors.keys()):
            raise ValueError(
                f"two of its shards hold {some(repeated)}. They come from different checkpoints."
            )
        tensors |= shard
        limits.at_most("tensors", len(tensors), limits.TENSORS)
    return tensors


def _weights(folder: Folder, path: Path) -> Container:
    if path.name.endswith(".index.json"):
        return Container(_shards(folder, Settings.load(path)))
    container = open_container(path)
    # PyTorch's data-parallel wrapper and its compiler each put a prefix on every name.
    for prefix in ("module.", "_orig_mod.") * 2:
        if len(unwrapped := under(prefix, container.tensors)) == len(container.tensors):
            container = dataclasses.replace(container, tensors=unwrapped)
    return container


def _read_bare(container: Container) -> Checkpoint:
    for module in FORMATS.values():
        if module.recognises(container.tensors):
            return module.read(Content(container.tensors, note=note_of(container)))
    raise ValueError(
        f"its tensors ({some(list(container.tensors)) or 'none'}) are not those of a ViT, DeiT, hybrid or "
        "BiT as Google, timm or transformers name them. It is another architecture."
    )


def _read_folder(folder: Folder, weights: Container | None = None) -> Checkpoint:
    config = Settings.load(path) if (path := folder.find([CONFIG])) else None
    module, preprocessor = _format_of(config) if config else None, None
    if module:
        # Before the weights, so that another architecture is refused without downloading them.
        module.describe(config)
        if module is transformers and (path := folder.find([PREPROCESSOR], optional=True)):
            preprocessor = Settings.load(path)
    if weights is None:
        if (path := folder.find(WEIGHT_FILES)) is None:
            raise ValueError(
                f"it has no {WEIGHTS} or pytorch_model.bin. Give a folder that timm or transformers wrote, "
                "or the path of one .npz, .safetensors, .bin or .keras file."
            )
        weights = _weights(folder, path)
    return module.read(Content(weights.tensors, config, preprocessor)) if module else _read_bare(weights)


def _read_path(path: Path) -> Checkpoint:
    if path.is_dir():
        return _read_folder(Folder(path))
    folder = Folder(path.parent)
    if path.name == CONFIG:
        return _read_folder(folder)
    weights = _weights(folder, path)
    # Google's files have no config, so one in the same folder is somebody else's.
    return _read_bare(weights) if google.recognises(weights.tensors) else _read_folder(folder, weights)


def _from(checkpoint: Checkpoint, **fields: Any) -> Checkpoint:
    return dataclasses.replace(checkpoint, provenance=dataclasses.replace(checkpoint.provenance, **fields))


def _read_remote(source: str, revision: str | None, sha256: str | None) -> Checkpoint:
    with blaming(source):
        if "://" in source:
            checkpoint = _read_bare(open_container(download(source, sha256)))
        else:
            repository = HubRepository(source, revision, {WEIGHTS: sha256} if sha256 else None)
            checkpoint, revision = _read_folder(repository), repository.revision
    return _from(checkpoint, source=source, revision=revision, sha256=sha256)


def _read_listed(release: Release) -> Checkpoint:
    checkpoint = _read_remote(release.source, release.revision, release.sha256)
    config = checkpoint.config
    if variant_of(config) != release.variant:
        raise CheckpointError(
            f"{release.source} should hold a {release.variant} and holds "
            f"{variant_of(config) or 'another model'}: it has changed at its source. Choose another tag, or "
            "download an earlier copy and pass its path."
        )
    if config.classes == 1000 and checkpoint.class_names is None:
        checkpoint = dataclasses.replace(checkpoint, class_names=imagenet_names())
    return _from(checkpoint, license=release.license, tag=release.tag)


def read_release(variant: str, tag: str) -> Checkpoint:
    """Download a release of the catalogue, unless it is cached, and read it.

    Example:
        read_release("ViTB16", "i21k").arrays["block_0/mlp/hidden/kernel"]  # (768, 3072)
    """
    return _read_listed(find_release(variant, tag))


def _split_address(address: str) -> tuple[str, str | None]:
    url, fragment = urllib.parse.urldefrag(address)
    if fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", fragment):
        raise ValueError(
            f"The address ends in {brief('#' + fragment)}; write #sha256= and 64 hexadecimal digits."
        )
    return url, fragment.removeprefix("sha256=").lower() or None


def read(source: str | os.PathLike[str]) -> Checkpoint:
    """Recognise a checkpoint's format and architecture, and check its tensors. Values are read on demand.

    Args:
        source: A file or folder; `"owner/name"` or `"owner/name@revision"` on the Hugging Face Hub; or an
            http(s) address, which may end in `#sha256=<hash>`. A path that exists wins over a repository.

    Example:
        read("google/vit-base-patch16-224").config.classes  # 1000
    """
    text, revision, sha256 = os.fspath(source), None, None
    hub = _HUB_ID.fullmatch(text) if isinstance(source, str) and not text.endswith(_FILE_SUFFIXES) else None
    if text.startswith(("http://", "https://")):
        text, sha256 = _split_address(text)
    elif text and (path := Path(text).expanduser()).exists():
        with blaming(path):
            return _from(_read_path(path), source=text)
    elif hub:
        text, revision = hub["name"], hub["revision"]
    else:
        raise FileNotFoundError(
            f"There is no file or folder {text!r}. Give the path of a checkpoint, an https address, or a "
            "repository of the Hugging Face Hub as 'owner/name'."
        )
    release = release_at(text)
    if release and revision in (None, release.revision):
        return _read_listed(dataclasses.replace(release, sha256=sha256 or release.sha256))
    return _read_remote(text, revision, sha256)


def read_for(source: str | os.PathLike[str], arguments: ModelArguments) -> Checkpoint:
    """`read`, for a model that will be built with these arguments."""
    return read(source)
