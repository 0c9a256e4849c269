"""Hugging Face transformers: ViT, DeiT and BiT, as base models or classifiers."""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import Tensor, Tensors, computed, under
from keras_vit.checkpoints.errors import brief
from keras_vit.checkpoints.formats.content import CONFIG, PREPROCESSOR, Content, Naming
from keras_vit.checkpoints.formats.conventions import TORCH_RESNET
from keras_vit.checkpoints.formats.infer_config import (
    I21K_CLASSES,
    Shapes,
    bit_widths,
    has_edge,
    infer_bit,
    infer_vit,
    rounded_width,
    warn_of_assumptions,
)
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import TORCH_SUFFIXES, Table
from keras_vit.checkpoints.formats.transformers_processor import read_processor, write_processor
from keras_vit.config import Config, Preprocessing, ResNetConfig, ViTConfig
from keras_vit.models import Checkpoint
from keras_vit.models.adapt import adapt

_EMBEDDINGS = {
    "patch_embedding": "embeddings.patch_embeddings.projection",
    "class_token/token": "embeddings.cls_token",
    "distillation_token/token": "embeddings.distillation_token",
    "position_embedding/table": "embeddings.position_embeddings",
    "encoder_norm": "layernorm",
    "pre_logits/dense": "pooler.dense",
}
# The names in files, and those of `state_dict()` since transformers 5.
_BLOCK = {
    "attention_norm": ("layernorm_before", "layernorm_before"),
    "attention/query": ("attention.attention.query", "attention.q_proj"),
    "attention/key": ("attention.attention.key", "attention.k_proj"),
    "attention/value": ("attention.attention.value", "attention.v_proj"),
    "attention/out": ("attention.output.dense", "attention.o_proj"),
    "mlp_norm": ("layernorm_after", "layernorm_after"),
    "mlp/hidden": ("intermediate.dense", "mlp.fc1"),
    "mlp/out": ("output.dense", "mlp.fc2"),
}
_VIT = _EMBEDDINGS | {
    f"block_{{i}}/{ours}": f"encoder.layer.{{i}}.{old}" for ours, (old, _) in _BLOCK.items()
}
_NEW_VIT = _EMBEDDINGS | {f"block_{{i}}/{ours}": f"layers.{{i}}.{new}" for ours, (_, new) in _BLOCK.items()}
_UNIT = "encoder.stages.{s}.layers.{u}"
_BIT = {
    "root/conv": "embedder.convolution",
    **{f"stage_{{s}}_unit_{{u}}/conv{n}": f"{_UNIT}.conv{n}" for n in (1, 2, 3)},
    **{f"stage_{{s}}_unit_{{u}}/norm{n}": f"{_UNIT}.norm{n}" for n in (1, 2, 3)},
    "stage_{s}_unit_{u}/projection": f"{_UNIT}.downsample.conv",
    "final_norm": "norm",
}
_HEADS = {
    "vit": {"head/dense": "classifier"},
    "deit": {"head/dense": "cls_classifier", "distillation_head/dense": "distillation_classifier"},
    "bit": {"head/dense": "classifier.1"},
}
_CLASSES = {
    "vit": ("ViTModel", "ViTForImageClassification"),
    "deit": ("DeiTModel", "DeiTForImageClassificationWithTeacher"),
    "bit": ("BitModel", "BitForImageClassification"),
}
_GELU = {"gelu": "exact", "gelu_python": "exact"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "tanh"
)
_NUMERICS: dict[str, Any] = dict(gelu="exact", norm_epsilon=1e-12, position_resize="bicubic")
_MULTI_LABEL = "multi_label_classification"


_PATCHES = "embeddings.patch_embeddings.projection.weight"
_VIT_HEADS = ("classifier", "cls_classifier", "distillation_classifier")
NAMINGS = (
    *(Naming(body + _PATCHES, body + _PATCHES, _VIT_HEADS, body) for body in ("vit.", "deit.", "")),
    *(
        Naming(f"{body}embedder.convolution.weight", f"{body}norm.weight", ("classifier.1",), body)
        for body in ("bit.", "")
    ),
)
_BODY = re.compile(r"(vit|deit|bit)\.")


def _table(model_type: str, body: str, new_names: bool = False) -> Table:
    """A classifier keeps its backbone under `body`."""
    names = _BIT if model_type == "bit" else _NEW_VIT if new_names else _VIT
    names = {ours: body + theirs for ours, theirs in names.items()} | _HEADS[model_type]
    return Table(names, TORCH_SUFFIXES, outputs_first=True)


def _body_of(tensors: Tensors) -> str:
    return next((found[0] for name in tensors if (found := _BODY.match(name))), "")


def name_in_files(name: str) -> str:
    """A name of `state_dict()` since transformers 5 as files spell it; any other name as it is."""
    if found := re.match(r"((?:vit\.|deit\.)?)layers\.(\d+)\.(.*)", name):
        for old, new in _BLOCK.values():
            if found[3].startswith(f"{new}."):
                return f"{found[1]}encoder.layer.{found[2]}.{old}{found[3].removeprefix(new)}"
    return name


def as_base_of(adapter: Tensors, tensors: Tensors) -> Tensors:
    """What `from_pretrained` keeps of a file for the class that an adapter was trained on."""
    tensors = {name_in_files(name): tensor for name, tensor in tensors.items()}
    have, wanted = _body_of(tensors), _body_of(adapter)
    if have == wanted or _model_type_of(tensors) is None:
        return tensors
    body = under(have, tensors)
    if not wanted and not any(name.startswith(("embed", "encoder.", "layers.")) for name in adapter):
        return tensors
    return {
        wanted + name: tensor for name, tensor in body.items() if not name.startswith("pooler.") or not wanted
    }


def _model_type_of(tensors: Tensors) -> str | None:
    marks = {
        "bit": "embedder.convolution.weight",
        "deit": "embeddings.distillation_token",
        "vit": "embeddings.patch_embeddings.projection.weight",
    }
    body = _body_of(tensors)
    return next((kind for kind, mark in marks.items() if body + mark in tensors), None)


def _vit_config(settings: Settings, distilled: bool) -> ViTConfig:
    image_size, patch_size = settings.pair("image_size", (224, 224)), settings.square("patch_size", 16)
    return ViTConfig(
        image_size=image_size,
        drop_edge=has_edge(image_size, patch_size),
        channels=settings.count("num_channels", 3),
        patch_size=patch_size,
        width=settings.count("hidden_size", 768),
        depth=settings.count("num_hidden_layers", 12),
        heads=settings.count("num_attention_heads", 12),
        mlp_width=settings.count("intermediate_size", 3072),
        qkv_bias=settings.get("qkv_bias", bool, True),
        distillation_token=distilled,
        gelu=settings.choice("hidden_act", _GELU, "gelu"),
        norm_epsilon=settings.get("layer_norm_eps", float, _NUMERICS["norm_epsilon"]),
        position_resize=_NUMERICS["position_resize"],
        dropout_rate=settings.get("hidden_dropout_prob", float, 0.0),
        attention_dropout_rate=settings.get("attention_probs_dropout_prob", float, 0.0),
    )


def _bit_config(settings: Settings) -> ResNetConfig:
    settings.require(
        layer_type="preactivation",
        hidden_act="relu",
        global_padding=None,
        embedding_dynamic_padding=False,
        output_stride=32,
    )
    factor = settings.get("width_factor", float, 1)
    stages = list(
        zip(
            settings.several("depths", int, (3, 4, 6, 3)),
            settings.several("hidden_sizes", int, (256, 512, 1024, 2048)),
            strict=False,
        )
    )
    # transformers dilates a fifth stage instead of striding.
    limits.at_most("ResNet stages", len(stages), 4)
    return ResNetConfig(
        channels=settings.count("num_channels", 3),
        units=tuple(units for units, _ in stages),
        groups=settings.count("num_groups", 32),
        drop_path_rate=settings.get("drop_path_rate", float, 0.0),
        **bit_widths(
            [rounded_width(width * factor) for _, width in stages], settings.count("embedding_size", 64)
        ),
        **TORCH_RESNET,
    )


_DESCRIBERS: dict[str, Callable[[Settings], Config]] = {
    "vit": functools.partial(_vit_config, distilled=False),
    "deit": functools.partial(_vit_config, distilled=True),
    "bit": _bit_config,
}


def describe(settings: Settings) -> Config:
    """The model of a `config.json`, whose head is yet to be decided by the tensors."""
    model_type = settings.get("model_type", str)
    if model_type not in _HEADS:
        raise ValueError(
            f"it is a {model_type[:80]!r} model, and of transformers' architectures only 'vit', 'deit' and "
            "'bit' are supported. Choose a checkpoint of one of those."
        )
    config = _DESCRIBERS[model_type](settings)
    limits.check_config(config)
    return config


def _class_names(settings: Settings) -> list[str] | None:
    """The values of `id2label`, in the order of its numbers."""
    if (labels := settings.get("id2label", dict)) is None:
        return None
    try:
        numbered = dict(sorted({int(key): str(name) for key, name in labels.items()}.items()))
    except ValueError:
        raise settings.refuse("id2label", "keyed by whole numbers") from None
    if list(numbered) != list(range(len(numbered))):
        warnings.warn(
            f"id2label in {settings.name} numbers its classes {brief(list(numbered))}, and the head's "
            "outputs count from 0. The names are given to the outputs in that order.",
            stacklevel=2,
        )
    return list(numbered.values())


def _head(settings: Settings, replaced: int | None) -> tuple[dict[str, Any], tuple[str, ...] | None]:
    """The head's config fields, and the class names unless they are placeholders."""
    names = _class_names(settings)
    classes = settings.count("num_labels", 2, minimum=0) if names is None else len(names)
    problem = settings.get("problem_type", str)
    if replaced is not None and replaced != classes:
        # The config's names and problem are those of a head that is gone.
        classes, names, problem = replaced, None, None
    multi_label = problem == _MULTI_LABEL if problem else classes == I21K_CLASSES
    head = dict(classes=classes, multi_label=multi_label, regression=problem == "regression")
    if not names or all(name == f"LABEL_{index}" for index, name in enumerate(names)):
        return head, None
    return head, tuple(names)


def _as_two_heads(name: str, tensor: Tensor) -> Tensors:
    """One classifier on DeiT's class token is exactly the average of twice that head and a zero head."""
    leaf = name.removeprefix("classifier.")
    doubled = dataclasses.replace(computed(tensor.shape, lambda: 2 * tensor.read()), dtype=tensor.dtype)
    zero = computed(tensor.shape, lambda: np.zeros(tensor.shape, np.float32))
    return {f"cls_classifier.{leaf}": doubled, f"distillation_classifier.{leaf}": zero}


def _with_two_heads(tensors: Tensors) -> Tensors:
    result: Tensors = {}
    for name, tensor in tensors.items():
        single = name.startswith("classifier.") and "cls_classifier.weight" not in tensors
        result |= _as_two_heads(name, tensor) if single else {name: tensor}
    return result


def _used_tensors(content: Content, model_type: str, has_head: bool) -> Tensors:
    """Without a pooler that nothing reads, and with DeiT's two heads."""
    body, pooling = _body_of(content.tensors), content.request.pooling
    unused = []
    if f"{body}pooler.dense.weight" in content.tensors:
        classes = str(content.config.values.get("architectures")) if content.config else ""
        if has_head and (pooling == "token" or "ForImageClassification" in classes):
            unused.append(f"{body}pooler.")
        elif has_head and pooling != "pooler":
            raise ValueError(
                "it has a pooler as well as a head, and does not show which the head reads. Pass "
                'pooling="token" for last_hidden_state[:, 0], or use '
                'load_pretrained(checkpoints.read(path, pooling="pooler")) for pooler_output.'
            )
        elif model_type == "deit" and not has_head:
            unused.append(f"{body}pooler.")
            warnings.warn(
                "DeiTModel's pooler is left out: DeiT does not train one, and a distilled model has no "
                "pre_logits.",
                stacklevel=2,
            )
    tensors = {name: tensor for name, tensor in content.tensors.items() if not name.startswith(tuple(unused))}
    return _with_two_heads(tensors) if model_type == "deit" else tensors


def _at_size(checkpoint: Checkpoint, size: tuple[int, int], keep_positions: bool) -> Checkpoint:
    """The model for the images that its processor gives."""
    config = checkpoint.config
    if size == config.image_size:
        return checkpoint
    changes: dict[str, Any] = {"image_size": size}
    if isinstance(config, ViTConfig):
        stated = f"{PREPROCESSOR} gives images of {size} and {CONFIG} has {config.image_size}."
        if config.grid[0] != config.grid[1] or min(size) < config.patch_size:
            warnings.warn(f"{stated} transformers cannot run that; the config's size is used.", stacklevel=2)
            return checkpoint
        changes["drop_edge"] = config.drop_edge or has_edge(size, config.patch_size)
        if keep_positions:
            del changes["image_size"]
        else:
            warnings.warn(
                f"{stated} The positions are resized to the former, as interpolate_pos_encoding=True does; "
                "input_shape= chooses another size.",
                stacklevel=2,
            )
    resized = dataclasses.replace(config, **changes)
    limits.check_config(resized)
    return adapt(checkpoint, resized)


def read(content: Content) -> Checkpoint:
    settings = content.config
    config = describe(settings) if settings else None
    model_type = settings.get("model_type", str) if settings else _model_type_of(content.tensors)
    assert model_type is not None
    has_head = any(name.startswith(_VIT_HEADS) for name in content.tensors)
    tensors, body = _used_tensors(content, model_type, has_head), _body_of(content.tensors)
    table = _table(model_type, body, any(name.startswith(f"{body}layers.") for name in tensors))
    shapes, class_names = Shapes(table, tensors), None

    if settings and config:
        head, class_names = _head(settings, content.classes) if has_head else ({"classes": 0}, None)
        if shapes.has("pre_logits/dense/kernel", "pre_logits/dense/bias"):
            settings.require(pooler_act="tanh")
            head["pre_logits"] = True
        config = dataclasses.replace(config, **head)
    elif model_type == "bit":
        config = infer_bit(shapes, **TORCH_RESNET)
    else:
        config = infer_vit(shapes, heads=content.request.heads, **_NUMERICS)
        config = dataclasses.replace(config, pooling="token", class_token=None, positions="learned")

    checkpoint = Checkpoint(config, table.read(config, tensors), Preprocessing(), class_names)
    if settings is None:
        warn_of_assumptions(f"The checkpoint has no {CONFIG} of transformers' beside it", checkpoint)
    elif content.preprocessor is None:
        warnings.warn(
            f"The checkpoint has no {PREPROCESSOR} beside it. Assuming images squashed to "
            f"{config.image_size[0]}x{config.image_size[1]} with mean and deviation 0.5.",
            stacklevel=2,
        )
    else:
        preprocessing, size = read_processor(content.preprocessor, model_type, config)
        checkpoint = dataclasses.replace(checkpoint, preprocessing=preprocessing)
        return _at_size(checkpoint, size, content.request.stored_size)
    return checkpoint


def _vit_settings(config: ViTConfig) -> dict[str, Any]:
    if config.stem:
        raise ValueError("transformers has no hybrid model.")
    if config.pre_logits and config.classes:
        raise ValueError("a transformers classifier has no place for pre_logits.")
    if config.pooling != "token" or config.positions != "learned":
        raise ValueError('transformers has only pooling="token" and positions="learned".')
    height, width = config.image_size
    return {
        "model_type": "deit" if config.distillation_token else "vit",
        "image_size": height if height == width else [height, width],
        "patch_size": config.patch_size,
        "hidden_size": config.width,
        "num_hidden_layers": config.depth,
        "num_attention_heads": config.heads,
        "intermediate_size": config.mlp_width,
        "qkv_bias": config.qkv_bias,
        "hidden_act": "gelu" if config.gelu == "exact" else "gelu_pytorch_tanh",
        "layer_norm_eps": float(config.norm_epsilon),
        "hidden_dropout_prob": float(config.dropout_rate),
        "attention_probs_dropout_prob": float(config.attention_dropout_rate),
    }


def _bit_settings(config: ResNetConfig) -> dict[str, Any]:
    return {
        "model_type": "bit",
        "layer_type": "preactivation",
        "embedding_size": config.root_channels,
        "hidden_sizes": [4 * config.inner_width(stage) for stage in range(len(config.units))],
        "depths": list(config.units),
        "num_groups": config.groups,
        "drop_path_rate": float(config.drop_path_rate),
    }


_SETTINGS: dict[str, Callable[[Any], dict[str, Any]]] = {"vit": _vit_settings, "resnet": _bit_settings}


def write(checkpoint: Checkpoint) -> Content:
    config = checkpoint.config
    values = _SETTINGS[config.family](config)
    model_type = values["model_type"]
    values = {
        "architectures": [_CLASSES[model_type][config.classes > 0]],
        "num_channels": config.channels,
        **values,
    }
    if config.classes:
        names = checkpoint.class_names or [f"LABEL_{index}" for index in range(config.classes)]
        values["id2label"] = {str(index): name for index, name in enumerate(names)}
        values["label2id"] = {name: index for index, name in enumerate(names)}
        if config.regression:
            values["problem_type"] = "regression"
        # transformers rejects a single-label problem of one class.
        elif config.multi_label or config.classes > 1:
            values["problem_type"] = _MULTI_LABEL if config.multi_label else "single_label_classification"
    tensors = _table(model_type, f"{model_type}." if config.classes else "").write(config, checkpoint.arrays)
    preprocessing = checkpoint.preprocessing.for_channels(config.channels)
    return Content(tensors, Settings(CONFIG, values), write_processor(preprocessing, config.image_size))
