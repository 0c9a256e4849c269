"""Reading a `Checkpoint` from a tag, a hub repository, a URL or a path, and checking it."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import os
import re
import urllib.parse
import warnings
from pathlib import Path
from typing import Any

from keras_vit._utils.checks import check_choice, whole_number
from keras_vit._utils.options import option
from keras_vit.checkpoints import lora_adapter
from keras_vit.checkpoints.containers.any_file import open_container
from keras_vit.checkpoints.errors import CheckpointError, blaming, brief, some
from keras_vit.checkpoints.formats import google, note, open_clip, t2t, timm, torchvision, transformers
from keras_vit.checkpoints.formats.content import CONFIG, WEIGHT_FILES, Content, Request
from keras_vit.checkpoints.formats.infer_config import I21K_CLASSES
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.lora_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from keras_vit.checkpoints.opening import (
    WEIGHT_SUFFIXES,
    config_in,
    format_of,
    open_file,
    open_folder,
    processor_in,
)
from keras_vit.checkpoints.sources.catalog import Release, find_release, release_at
from keras_vit.checkpoints.sources.download import download
from keras_vit.checkpoints.sources.hub import Folder, HubRepository
from keras_vit.checkpoints.unwrapping import unwrap
from keras_vit.config import variant_of
from keras_vit.config.metadata import Provenance
from keras_vit.labels import imagenet21k_names, imagenet_names
from keras_vit.models import Checkpoint
from keras_vit.models.adapt import adapt, with_class_order
from keras_vit.models.constructors import ModelArguments

_NAMINGS = {
    naming: module
    for module in (timm, transformers, torchvision, t2t, open_clip)
    for naming in module.NAMINGS
}

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)


def _interpret(content: Content, request: Request) -> Checkpoint:
    checkpoint = _in_its_format(dataclasses.replace(content, request=request))
    checkpoint = note.applied(content.note, checkpoint) if content.note else checkpoint
    config = checkpoint.config
    if config.classes == I21K_CLASSES and checkpoint.class_names is None and not config.regression:
        return dataclasses.replace(checkpoint, class_names=imagenet21k_names())
    return checkpoint


def _in_its_format(content: Content) -> Checkpoint:
    if google.recognises(content.tensors):
        return google.read(content)
    lora_adapter.refuse_unmerged(content.tensors)
    content, naming = unwrap(content, _NAMINGS)
    module = _NAMINGS[naming] if naming else format_of(content.config)
    if module is None:
        raise ValueError(
            f"its tensors ({some(list(content.tensors)) or 'none'}) are not those of a ViT, DeiT, hybrid, "
            "BiT or EfficientNet as Google, timm, transformers, torchvision or open_clip name them. "
            "It is another architecture."
        )
    if module is not format_of(content.config):  # A training script's own config.json, or another model's.
        content = dataclasses.replace(content, config=None, preprocessor=None)
    return module.read(content)


def _open_base(folder: Folder, adapter: Settings) -> Content:
    """The model that an adapter was trained on: the one beside it, or else the one that it names."""
    if folder.find([CONFIG], optional=True) and folder.find(WEIGHT_FILES, optional=True):
        return open_folder(folder)
    name = adapter.get("base_model_name_or_path", str, "")
    if name and not isinstance(folder, HubRepository):
        for path in (Path(name).expanduser(), folder.path / name, folder.path.parent / name):
            if os.path.exists(path):
                return open_folder(Folder(path)) if path.is_dir() else open_folder(Folder(path.parent), path)
    if not (hub := _HUB_ID.fullmatch(name)):
        raise ValueError(
            f"it is a LoRA adapter, and its base model, {brief(name)}, is neither a path here nor a hub id. "
            f"Set base_model_name_or_path in {ADAPTER_CONFIG}, or put the base's files in the same folder."
        )
    release, revision = release_at(hub["name"]), adapter.get("revision", str)
    if release and revision is None:
        return open_folder(HubRepository(release.source, release.revision, release.sha256))
    return open_folder(HubRepository(hub["name"], revision))


def _open_with_adapter(folder: Folder) -> Content:
    if (path := folder.find_unusual(ADAPTER_CONFIG)) is None:
        return open_folder(folder)
    lora_adapter.check_adapter(adapter := Settings.load(path))
    if (weights := folder.find(ADAPTER_WEIGHTS)) is None:
        raise ValueError(f"it has an {ADAPTER_CONFIG} and no {ADAPTER_WEIGHTS[0]}. Copy the whole adapter.")
    base = _open_base(folder, adapter)
    # What was saved with the adapter knows its classes and its size better than the base does.
    config = own if format_of(own := config_in(folder, optional=True)) else base.config
    base = dataclasses.replace(base, config=config, preprocessor=processor_in(folder) or base.preprocessor)
    return lora_adapter.merge(base, adapter, open_container(weights).tensors)


def _open_path(path: Path) -> Content:
    if path.is_dir():
        return _open_with_adapter(Folder(path))
    is_adapter = path.name in ADAPTER_WEIGHTS and path.with_name(ADAPTER_CONFIG).exists()
    if is_adapter or path.name in (CONFIG, ADAPTER_CONFIG):
        return _open_with_adapter(Folder(path.parent))
    return open_folder(Folder(path.parent), path)


def _open_remote(source: str, revision: str | None, sha256: str | None) -> tuple[Content, Folder]:
    if "://" in source:
        return open_file(path := download(source, sha256)), Folder(path.parent)
    repository = HubRepository(source, revision, sha256)
    return _open_with_adapter(repository), repository


def reopen(provenance: Provenance) -> tuple[Content, Folder]:
    """All that a checkpoint's source holds, such as a text tower or a decoder, and the folder of its files.

    No values are read, and a repository is opened at the commit that the checkpoint came from.
    """
    if provenance.revision or "://" in provenance.source:
        return _open_remote(provenance.source, provenance.revision, provenance.sha256)
    path = Path(provenance.source).expanduser()
    return _open_path(path), Folder(path if path.is_dir() else path.parent)


def _from(checkpoint: Checkpoint, **fields: Any) -> Checkpoint:
    return dataclasses.replace(checkpoint, provenance=dataclasses.replace(checkpoint.provenance, **fields))


def _read_remote(source: str, revision: str | None, sha256: str | None, request: Request) -> Checkpoint:
    with blaming(source):
        content, folder = _open_remote(source, revision, sha256)
        return _from(_interpret(content, request), source=source, revision=folder.revision, sha256=sha256)


def _read_listed(release: Release) -> Checkpoint:
    # The listed big_vision files pool by average.
    checkpoint = _read_remote(release.source, release.revision, release.sha256, Request(pooling="avg"))
    config = checkpoint.config
    if variant_of(config) != release.variant:
        raise CheckpointError(
            f"{release.source} should hold a {release.variant} and holds "
            f"{variant_of(config) or 'another model'}: it has changed at its source. Choose another tag, or "
            "download an earlier copy and pass its path."
        )
    if config.classes == 1000 and checkpoint.class_names is None:
        checkpoint = dataclasses.replace(checkpoint, class_names=imagenet_names())
    if not release.classes and "i21k" not in release.tag:
        checkpoint = dataclasses.replace(checkpoint, self_supervised=True)
    return _from(checkpoint, license=release.license, tag=release.tag)


def read_release(variant: str, tag: str) -> Checkpoint:
    """Released weights, downloaded unless they are cached."""
    return _read_listed(find_release(variant, tag))


def _split_address(address: str) -> tuple[str, str | None]:
    url, fragment = urllib.parse.urldefrag(address)
    if fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", fragment):
        raise ValueError(
            f"The address ends in {brief('#' + fragment)}; write #sha256= and 64 hexadecimal digits."
        )
    return url, fragment.removeprefix("sha256=").lower() or None


def _hub_id(source: object) -> re.Match[str] | None:
    is_name = isinstance(source, str) and not source.endswith((*WEIGHT_SUFFIXES, ".json", ".zip", ".gz"))
    return _HUB_ID.fullmatch(str(source)) if is_name and not os.path.exists(str(source)) else None


def repository_of(source: object) -> HubRepository | None:
    """That which `read` would take `source` from, for a look at its small files first."""
    if (hub := _hub_id(source)) is None:
        return None
    release = release_at(hub["name"])
    return HubRepository(hub["name"], hub["revision"] or (release.revision if release else None))


def _read(source: str | os.PathLike[str], request: Request) -> Checkpoint:
    text, revision, sha256 = os.fspath(source), None, None
    if text.startswith(("http://", "https://")):
        text, sha256 = _split_address(text)
    elif text and (path := Path(text).expanduser()).exists():
        with blaming(path):
            return _from(_interpret(_open_path(path), request), source=text)
    elif hub := _hub_id(source):
        text, revision = hub["name"], hub["revision"]
    else:
        raise FileNotFoundError(
            f"There is no file or folder {text!r}. Give the path of a checkpoint, an https address, or a "
            "repository of the Hugging Face Hub as 'owner/name'."
        )
    release = release_at(text)
    if release and revision in (None, release.revision):
        return _read_listed(dataclasses.replace(release, sha256=sha256 or release.sha256))
    return _read_remote(text, revision, sha256, request)


def read(
    source: str | os.PathLike[str],
    *,
    include_top: bool = True,
    key: str | None = None,
    heads: int | None = None,
    pooling: str | None = None,
) -> Checkpoint:
    """Recognise a checkpoint's format and architecture and check its tensors, without building a model.

    Args:
        source: A file or folder; `"owner/name"` or `"owner/name@revision"` on the Hugging Face Hub; or an
            http(s) URL, which may end in `#sha256=<hash>`. A path that exists wins over a repository.
        include_top: `False` leaves out the head, whatever its layers.
        key: Which model to read from a PyTorch file that holds several, such as `"teacher"`.
        heads: The number of attention heads, for a file that has no config.
        pooling: What the head reads, where the file cannot tell: `"avg"` or `"first"` for big_vision's
            `pool_type` `"gap"` or `"0"`; `"token"` or `"pooler"` for your own head on a `ViTModel`; `"avg"`
            or `"pooler"` for one on CLIP or SigLIP.

    Returns:
        A `Checkpoint` for `load_pretrained`. Its arrays are read when they are looked up.

    Example:

    ```python
    checkpoint = kv.checkpoints.read("checkpoint.pth", key="teacher", include_top=False)
    backbone = kv.load_pretrained(checkpoint, include_top=False)
    ```
    """
    check_choice("pooling", pooling, (None, "avg", "first", "token", "pooler"))
    heads = None if heads is None else whole_number("heads", heads)
    checkpoint = _read(source, Request(head=include_top, key=key, heads=heads, pooling=pooling))
    if not include_top:
        checkpoint = adapt(checkpoint, checkpoint.config.backbone())
    for name, given in (("heads", heads), ("pooling", pooling)):
        found = vars(checkpoint.config).get(name)
        if given not in (None, found) and not (given == "pooler" and found in ("token", "map")):
            raise CheckpointError(f"{source} already sets its {name} to {found!r}; leave out {option(name)}.")
    return checkpoint


def _has_head_for(names: Any, source: str | os.PathLike[str], request: Request) -> bool:
    """Whether these are the file's own class names. Any other head goes, so its faults do not count."""
    with contextlib.suppress(CheckpointError), warnings.catch_warnings(action="ignore"):
        return with_class_order(_read(source, request), tuple(map(str, names))) is not None
    return False


def read_for(source: str | os.PathLike[str], arguments: ModelArguments) -> Checkpoint:
    """`read`, for a model that will be built with these arguments."""
    classes = arguments.get("classes")
    request = Request(
        head=arguments.get("include_top", True),
        pooling=arguments.get("pooling"),
        stored_size=arguments.get("input_shape") is not None or arguments.get("input_tensor") is not None,
        own_pixels=not arguments.get("include_preprocessing", True),
    )
    if request.head and classes is not None and not isinstance(classes, numbers.Number):
        request = dataclasses.replace(request, head=_has_head_for(classes, source, request))
    try:
        return _read(source, request)
    except CheckpointError:
        if classes is None or not request.head:
            raise
    checkpoint = _read(source, dataclasses.replace(request, head=False))
    warnings.warn(f"The head of {source} cannot be read, so the model gets a new one.", stacklevel=3)
    return checkpoint
