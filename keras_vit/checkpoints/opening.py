"""From a file or a folder to its `Content`: the tensors, and the documents that describe them."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from types import ModuleType

from keras_vit._utils.options import option
from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.any_file import open_container
from keras_vit.checkpoints.containers.tensor import Tensors
from keras_vit.checkpoints.errors import blaming, some
from keras_vit.checkpoints.formats import google, note, open_clip, timm, transformers
from keras_vit.checkpoints.formats.content import CONFIG, PREPROCESSOR, WEIGHT_FILES, WEIGHTS, Content
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.sources.hub import Folder

WEIGHT_SUFFIXES = (".npz", ".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".tar", ".pkl", ".keras", ".h5")

# The key by which each library's config.json is known.
_CONFIG_KEYS: dict[str, ModuleType] = {
    "architecture": timm,
    "model_type": transformers,
    "model_cfg": open_clip,
}


def format_of(config: Settings | None) -> ModuleType | None:
    return next((module for key, module in _CONFIG_KEYS.items() if config and key in config), None)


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


def open_file(path: Path) -> Content:
    container = open_container(path)
    arguments = Settings("its training arguments", container.arguments)
    with blaming(path):
        return Content(container.tensors, note=note.parse(container.comment), arguments=arguments)


def config_in(folder: Folder, optional: bool = False) -> Settings | None:
    return Settings.load(path) if (path := folder.find([CONFIG], optional)) else None


def processor_in(folder: Folder) -> Settings | None:
    if (path := folder.find([PREPROCESSOR, "processor_config.json"], optional=True)) is None:
        return None
    settings = Settings.load(path)
    if path.name == PREPROCESSOR:
        return settings
    return settings.section("image_processor") if "image_processor" in settings else None


def _why_no_weights(folder: Folder) -> str:
    names = folder.names()
    if "settings.json" in names and "run" in Settings.load(folder.path / "settings.json"):
        return (
            "it is a training run that has not finished, so it has no model.keras yet. Start the run again "
            f"with the same {option('run_dir')}, and it continues from its last checkpoint."
        )
    nearby = [name for name in names if name.endswith(WEIGHT_SUFFIXES) or name.startswith("checkpoint-")]
    return f"it has no {WEIGHTS} or pytorch_model.bin. " + (
        f"Give the path of one checkpoint in it: {some(nearby, 6)}."
        if nearby
        else "Give a folder that timm, transformers or open_clip wrote, or the path of one file of weights."
    )


def open_folder(folder: Folder, weights: Path | None = None) -> Content:
    """The folder's model, or one file of weights with the documents beside it."""
    if weights is None:
        # Before the weights, so that another architecture is refused without downloading them.
        if module := format_of(config := config_in(folder)):
            module.check(config)
        weights = folder.find(WEIGHT_FILES) or folder.find(open_clip.WEIGHT_FILES, optional=True)
        if weights is None:
            raise ValueError(_why_no_weights(folder))
    if weights.name.endswith(".index.json"):
        content = Content(_shards(folder, Settings.load(weights)))
    else:
        content = open_file(weights)
    # Google's files have no config, so one in the same folder is somebody else's.
    if google.recognises(content.tensors):
        return content
    config = config_in(folder)
    if open_clip.recognises(content.tensors):
        if path := folder.find([open_clip.CONFIG], optional=True):
            config = Settings.load(path)
        elif config and format_of(config) is timm:
            config = open_clip.config_from_timm(config)
    preprocessor = processor_in(folder) if format_of(config) is transformers else None
    return dataclasses.replace(content, config=config, preprocessor=preprocessor)
