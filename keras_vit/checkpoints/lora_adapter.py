"""Merges a LoRA adapter, as PEFT saves one, into the tensors of its base model."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Callable

import numpy as np

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import FLOATS, Tensor, Tensors, computed, without
from keras_vit.checkpoints.errors import brief, some
from keras_vit.checkpoints.formats import transformers
from keras_vit.checkpoints.formats.content import Content
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.transformers_families import name_in_files

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")

_LORA = re.compile(r"(?P<layer>.+)\.lora_(?P<part>A|B|magnitude_vector)(\.(?P<leaf>weight|bias))?")
_PEFTS_WRAPPERS = re.compile(
    r"^base_model\.model\.(timm_model\.)?|(?<=\.)(base_layer|modules_to_save(\.default)?)\."
)
_HEAD = re.compile(r"(\w*classifier|heads?|head_dist)(\.\w+)*\.weight")
# PiSSA, OLoRA, LoftQ and their like change the base's weights as they start, and do not save the change.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_OTHER_METHODS = (
    *("layer_replication", "target_parameters", "trainable_token_indices", "alora_invocation_tokens"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
)
_MERGE_IT = "Merge it in PEFT with merge_and_unload(), and save that model."


def check_adapter(settings: Settings) -> None:
    try:
        settings.require(peft_type="LORA")
        settings.choice("init_lora_weights", dict.fromkeys(_PLAIN_STARTS), True)
        for key in _OTHER_METHODS:
            if settings.values.get(key):
                raise settings.refuse(key, "absent to be supported")
    except ValueError as error:
        raise ValueError(f"{error} {_MERGE_IT}") from error


def refuse_unmerged(tensors: Tensors) -> None:
    if found := [name for name in tensors if ".lora_A." in name]:
        raise ValueError(
            f"it holds LoRA layers ({some(found, 1)}), whose scale is not among the tensors. Give the "
            f"folder that PEFT's save_pretrained wrote, with its {ADAPTER_CONFIG}; or merge them with "
            "merge_and_unload(), and save that model."
        )


def _alphas(settings: Settings) -> Callable[[str], float]:
    """A layer's alpha. As in PEFT, the first pattern that matches the end of its name decides."""
    given, patterns = settings.section("alpha_pattern"), {}
    limits.at_most("alpha patterns", len(given.values), limits.PATTERNS)
    default = settings.get("lora_alpha", float, 8)
    for key in given.values:
        try:
            # Repetitions that are many or nested can take for ever to match.
            if len(key) > 300 or len(re.findall(r"[*+?{(]", key)) > 4 or re.search(r"\)[*+{]", key):
                raise re.error("it is too complex to match safely")
            patterns[re.compile(rf"(.*\.)?({key})$")] = given.get(key, float, default)
        except (re.error, OverflowError) as error:
            raise ValueError(f"{given.name} has the pattern {brief(key)}: {error}. {_MERGE_IT}") from error
    return lambda layer: next(
        (alpha for pattern, alpha in patterns.items() if pattern.match(layer[-100:])), default
    )


def _merged_weight(base: Tensor, parts: Tensors, scale: float) -> np.ndarray:
    rows = base.shape[0]
    up = parts["B"].read().reshape(rows, -1)
    weight = base.read().reshape(rows, -1) + np.float32(scale) * (
        up @ parts["A"].read().reshape(up.shape[1], -1)
    )
    if "magnitude_vector" in parts:  # DoRA learns the length of each output's row.
        weight *= parts["magnitude_vector"].read().reshape(rows, 1) / np.linalg.norm(weight, axis=1)[:, None]
    return weight


def _merged_layer(tensors: Tensors, layer: str, parts: Tensors, alpha: float, stabilised: bool) -> Tensors:
    name = f"{layer}.in_proj_weight" if f"{layer}.in_proj_weight" in tensors else f"{layer}.weight"
    base, bias = tensors.get(name), tensors.get(f"{layer}.bias")
    if base is None or len(base.shape) < 2:
        raise ValueError(
            f"the adapter changes {brief(layer)}, which its base model lacks. Check that the adapter was "
            "trained on this base model."
        )
    rows, rank = base.shape[0], math.prod(parts["A"].shape[:1]) if "A" in parts else 0
    sizes = {"A": rank * math.prod(base.shape[1:]), "B": rows * rank, "magnitude_vector": rows}
    if bias and bias.shape == (rows,):
        sizes["B.bias"] = rows
    fits = all(part.size == sizes.get(key) and part.dtype in FLOATS for key, part in parts.items())
    if not (rank and "B" in parts and fits and base.dtype in FLOATS):
        raise ValueError(
            f"the adapter's tensors for {brief(layer)} do not fit that layer's {base.dtype} weight of shape "
            f"{base.shape}. Check that the adapter was trained on this base model."
        )
    scale = alpha / (math.sqrt(rank) if stabilised else rank)
    merged = {name: computed(base.shape, functools.partial(_merged_weight, base, parts, scale))}
    if bias and "B.bias" in parts:
        merged[f"{layer}.bias"] = bias.changed(
            lambda old: old + np.float32(scale) * parts["B.bias"].read().ravel()
        )
    return merged


def merge(base: Content, settings: Settings, adapter: Tensors) -> Content:
    """`base` with the low-rank updates added, and with the layers that the adapter saved whole."""
    adapter = {
        _PEFTS_WRAPPERS.sub("", name): tensor
        for name, tensor in adapter.items()
        if ".original_module." not in name
    }
    tensors = transformers.as_base_of(adapter, base.tensors)
    layers: dict[str, Tensors] = {}
    saved = {}
    for name, tensor in adapter.items():
        if found := _LORA.fullmatch(name):
            part = found["part"] + ".bias" * (found["leaf"] == "bias")
            layers.setdefault(found["layer"], {})[part] = tensor
        else:
            saved[name_in_files(name)] = tensor
    if not layers:
        raise ValueError(
            f"the adapter has no LoRA layers, only {some(list(saved)) or 'nothing'}. {_MERGE_IT}"
        )

    # A head that was saved replaces the base's, whatever the layers and classes of that one.
    weights = {name: tensor for name, tensor in saved.items() if _HEAD.fullmatch(name) and tensor.shape}
    replaced = tuple(f"{name.partition('.')[0]}." for name in weights)
    tensors = without(replaced, tensors) | saved

    alpha_of, stabilised = _alphas(settings), settings.get("use_rslora", bool, False)
    for layer, parts in layers.items():
        stored = name_in_files(f"{layer}.").removesuffix(".")
        tensors |= _merged_layer(tensors, stored, parts, alpha_of(layer), stabilised)
    return dataclasses.replace(
        base, tensors=tensors, classes=next((each.shape[0] for each in weights.values()), None)
    )
