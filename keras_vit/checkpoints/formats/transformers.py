"""Hugging Face transformers: its ViT families and BiT, as base models or classifiers."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import numpy as np

from keras_vit._utils.options import option
from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import Tensors, computed, under, without, zeros
from keras_vit.checkpoints.errors import read_with
from keras_vit.checkpoints.formats import transformers_families as families
from keras_vit.checkpoints.formats.content import CONFIG, PREPROCESSOR, Content, Naming
from keras_vit.checkpoints.formats.conventions import TORCH_RESNET
from keras_vit.checkpoints.formats.infer_config import (
    I21K_CLASSES,
    Shapes,
    bit_widths,
    has_edge,
    infer_bit,
    infer_vit,
    warn_of_assumptions,
)
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import Table, resnet_units
from keras_vit.checkpoints.formats.transformers_families import FAMILIES, TWO_TOWERS, name_in_files
from keras_vit.checkpoints.formats.transformers_processor import read_processor, write_processor
from keras_vit.config import Config, Preprocessing, ResNetConfig, ViTConfig
from keras_vit.config.convnets import rounded_width
from keras_vit.models import Checkpoint
from keras_vit.models.adapt import adapt
from keras_vit.models.shapes import weight_shapes
from keras_vit.models.weights import with_arrays

_BIT = {
    "root/conv": "embedder.convolution",
    **resnet_units("encoder.stages.{s}.layers.{u}."),
    "final_norm": "norm",
}
_MULTI_LABEL = "multi_label_classification"
# Our note in a DINOv2 classifier's config: its head reads only this half of its input.
_HALF = "keras_vit_pooling"

_PATCHES = "embeddings.patch_embeddings.projection.weight"
_TOWER_PATCHES, _DINOV3_PATCHES = "embeddings.patch_embedding.weight", "embeddings.patch_embeddings.weight"
_VIT_HEADS = ("classifier", "cls_classifier", "distillation_classifier")
_TEXT = ("text_model.", "text_projection.", "logit_scale", "logit_bias")
NAMINGS = (
    *(
        Naming(body + _PATCHES, body + _PATCHES, _VIT_HEADS, body, unused=("decoder.decoder_",))
        for body in ("vit.", "deit.", "dinov2.", "dinov2_with_registers.", "")
    ),
    Naming(_DINOV3_PATCHES, _DINOV3_PATCHES, ("classifier",)),
    *(
        Naming(
            body + _TOWER_PATCHES,
            body + _TOWER_PATCHES,
            ("classifier",),
            body,
            kept=(
                "visual_projection.",
                *(f"head.{part}" for part in ("probe", "attention.", "layernorm.", "mlp.")),
            ),
            unused=(*_TEXT, f"{body}embeddings.position_ids"),
        )
        for body in ("vision_model.", "")
    ),
    *(
        Naming(f"{body}embedder.convolution.weight", f"{body}norm.weight", ("classifier.1",), body)
        for body in ("bit.", "")
    ),
)
_BODY = re.compile(r"(vit|deit|bit|dinov2|dinov2_with_registers|vision_model)\.")
# The first of these that a file has shows its family.
_MARKS = {
    "embedder.convolution.weight": "bit",
    "embeddings.distillation_token": "deit",
    _DINOV3_PATCHES: "dinov3_vit",
    "embeddings.register_tokens": "dinov2_with_registers",
    "encoder.layer.0.layer_scale1.lambda1": "dinov2",
    _PATCHES: "vit",
    "embeddings.class_embedding": "clip",
    _TOWER_PATCHES: "siglip",
}


def _table(kind: str, body: str, swiglu: dict[str, str] | None = None) -> Table:
    """A classifier keeps its backbone under `body`."""
    names = _BIT if kind == "bit" else families.names_of(kind, swiglu)
    head = {"head/dense": "classifier.1"} if kind == "bit" else FAMILIES[kind].head
    flat = {
        "position_embedding/table": lambda shape, _: shape[1:],
        "class_token/*": lambda shape, _: shape[2:],
    }
    names = {ours: body + theirs for ours, theirs in names.items()} | head
    return Table(names, reshapes=flat if kind in TWO_TOWERS else {})


def _body_of(tensors: Tensors) -> str:
    return next((found[0] for name in tensors if (found := _BODY.match(name))), "")


def as_base_of(adapter: Tensors, tensors: Tensors) -> Tensors:
    """What `from_pretrained` keeps of a file for the class that an adapter was trained on."""
    tensors = {name_in_files(name): tensor for name, tensor in tensors.items()}
    have, wanted = _body_of(tensors), _body_of(adapter)
    if have == wanted or _kind_of(tensors) is None:
        return tensors
    if wanted:
        return {wanted + name: tensor for name, tensor in without("pooler.", under(have, tensors)).items()}
    on_base_model = any(name.startswith(("embed", "encoder.", "layers.", "layer.")) for name in adapter)
    return under(have, tensors) if on_base_model else tensors


def _kind_of(tensors: Tensors) -> str | None:
    body = _body_of(tensors)
    return next((kind for mark, kind in _MARKS.items() if body + mark in tensors), None)


def _kind_in(settings: Settings) -> str:
    model_type = settings.get("model_type", str)
    kind = re.sub(r"^(siglip2?|clip)_vision_model$", r"\1", model_type)
    if kind == "siglip2":
        raise ValueError(
            f"it is a {model_type!r} model, a NaFlex SigLIP 2, which gives each image its own number of "
            "patches and is not supported. Choose one of fixed size, such as google/siglip2-base-patch16-224."
        )
    if kind not in (known := (*FAMILIES, "bit")):
        raise ValueError(
            f"it is a {model_type[:80]!r} model, and of transformers' architectures only "
            f"{', '.join(map(repr, known))} are supported. Choose a checkpoint of one of those."
        )
    return kind


def _bit_config(settings: Settings) -> ResNetConfig:
    settings.require(
        layer_type="preactivation",
        hidden_act="relu",
        global_padding=None,
        embedding_dynamic_padding=False,
        output_stride=32,
    )
    factor = settings.get("width_factor", float, 1)
    depths = settings.several("depths", int, (3, 4, 6, 3))
    widths = settings.several("hidden_sizes", int, (256, 512, 1024, 2048))[: len(depths)]
    # transformers dilates a fifth stage instead of striding.
    limits.at_most("ResNet stages", len(widths), 4)
    return ResNetConfig(
        channels=settings.count("num_channels", 3),
        units=depths[: len(widths)],
        groups=settings.count("num_groups", 32),
        drop_path_rate=settings.get("drop_path_rate", float, 0.0),
        **bit_widths(
            [rounded_width(width * factor) for width in widths], settings.count("embedding_size", 64)
        ),
        **TORCH_RESNET,
    )


def check(settings: Settings) -> Config:
    """The model of a `config.json`, whose head is yet to be decided by the tensors."""
    kind = _kind_in(settings)
    config = _bit_config(settings) if kind == "bit" else families.vit_config(settings, kind)
    limits.check_config(config)
    return config


def _class_names(settings: Settings) -> list[str] | None:
    """The values of `id2label`, in the order of its numbers."""
    if (labels := settings.get("id2label", dict)) is None:
        return None
    try:
        numbered = {int(key): str(name) for key, name in labels.items()}
    except ValueError:
        raise settings.refuse("id2label", "keyed by whole numbers") from None
    return [numbered[number] for number in sorted(numbered)]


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


def _with_two_heads(tensors: Tensors) -> Tensors:
    """One classifier on DeiT's class token is exactly the average of twice that head and a zero head."""
    if "cls_classifier.weight" in tensors:
        return tensors
    result = without("classifier.", tensors)
    for leaf, tensor in under("classifier.", tensors).items():
        result[f"cls_classifier.{leaf}"] = tensor.changed(lambda values: 2 * values)
        result[f"distillation_classifier.{leaf}"] = zeros(tensor.shape)
    return result


def _is_classifier(content: Content) -> bool:
    """Whether the config names the library's classifier, even if its head is now left out."""
    return "ForImageClassification" in str(content.config and content.config.values.get("architectures"))


def _averages(content: Content, has_head: bool) -> bool:
    """Whether a CLIP or SigLIP is read as their classifiers are: by the mean of the patches."""
    pooling = content.request.pooling
    if has_head and not _is_classifier(content) and pooling not in ("avg", "pooler", "token"):
        raise ValueError(
            f"it does not show what its head reads. Pass {option('pooling', 'avg')} if it was trained as "
            f"transformers' ...ForImageClassification, or use {read_with('pooling', 'pooler')} for "
            "pooler_output."
        )
    return _is_classifier(content) or (has_head and pooling == "avg")


def _used_tensors(content: Content, kind: str, has_head: bool) -> Tensors:
    """Under the names in files, without the layers that nothing reads, and with DeiT's two heads."""
    body, pooling = _body_of(content.tensors), content.request.pooling
    unused = [f"{body}embeddings.mask_token"]
    if kind in TWO_TOWERS:
        unused += ["visual_projection."] * has_head
        if _averages(content, has_head):
            unused.append(f"{body}post_layernorm." if kind == "clip" else f"{body}head.")
    elif f"{body}pooler.dense.weight" in content.tensors:
        if has_head and (pooling == "token" or _is_classifier(content)):
            unused.append(f"{body}pooler.")
        elif has_head and pooling != "pooler":
            raise ValueError(
                "it has a pooler as well as a head, and does not show which the head reads. Pass "
                f"{option('pooling', 'token')} for last_hidden_state[:, 0], or use "
                f"{read_with('pooling', 'pooler')} for pooler_output."
            )
        elif kind == "deit" and not has_head:  # DeiT does not train its pooler.
            unused.append(f"{body}pooler.")
    tensors = {
        name_in_files(name): tensor
        for name, tensor in content.tensors.items()
        if not name.startswith(tuple(unused)) and (tensor.size or not name.endswith("register_tokens"))
    }
    return _with_two_heads(tensors) if kind == "deit" else tensors


def _inferred(shapes: Shapes, kind: str, heads: int | None) -> Config:
    """The model of a file that has no config: its family's usual one, at the sizes of its tensors."""
    if kind == "bit":
        return infer_bit(shapes, **TORCH_RESNET)
    found, usual = infer_vit(shapes, heads=heads), FAMILIES[kind].usual
    sizes = ("image_size", "channels", "patch_size", "width", "depth", "mlp_width", "registers", "classes")
    options = ("qkv_bias", "swiglu", "drop_edge", "pre_logits", "multi_label")
    return dataclasses.replace(
        usual,
        **{name: getattr(found, name) for name in (*sizes, *options)},
        heads=heads or (20 if (kind, found.width) == ("dinov3_vit", 1280) else found.heads),
        pooling="avg" if kind == "siglip" and found.pooling != "map" else usual.pooling,
    )


def _ending(content: Content, kind: str, config: ViTConfig, shapes: Shapes) -> dict[str, Any]:
    """The config fields between the last block and the head."""
    if kind in TWO_TOWERS and _averages(content, config.classes > 0):
        return dict(pooling="avg", class_token=kind == "clip", final_norm=kind != "clip")
    if shapes.has("projection/dense/kernel"):
        return dict(projection_width=shapes.shape("projection/dense/kernel", 2)[1])
    if not kind.startswith("dinov2"):
        return {}
    # A head of the user's own may read the class token alone.
    both = (
        shapes.shape("head/dense/kernel", 2)[0] != config.width if config.classes else _is_classifier(content)
    )
    return dict(pooling="token_avg" if both else "token", position_grid=config.grid)


def _absent_biases(settings: Settings | None, kind: str, config: Config, table: Table) -> Tensors:
    """Zeros for the biases that we have and the family, or this member of it, lacks."""
    absent = ["patch_embedding"] if kind == "clip" else []
    for layer, key in FAMILIES[kind].optional_biases.items():
        absent += [layer] if settings is None or not families.has_bias(settings, key) else []
    endings = tuple(f"{layer}/bias" for layer in absent)
    shapes = weight_shapes(config).items()
    return {str(table.stored_name(name)): zeros(shape) for name, shape in shapes if name.endswith(endings)}


def _halved(checkpoint: Checkpoint, pooling: str | None) -> Checkpoint:
    """Undoes `_as_dinov2_classifier`, unless the other half has been trained since."""
    config = checkpoint.config
    if pooling not in ("token", "avg") or config.head_pooling != "token_avg":
        return checkpoint
    halved = config.changed(pooling=pooling, class_token=True)
    if not config.classes:
        return dataclasses.replace(checkpoint, config=halved)
    used, other = np.split(checkpoint.arrays["head/dense/kernel"], 2)[:: 1 if pooling == "token" else -1]
    return checkpoint if other.any() else with_arrays(checkpoint, halved, {"head/dense/kernel": used})


def _at_size(checkpoint: Checkpoint, size: tuple[int, int], keep_positions: bool) -> Checkpoint:
    """The model for the images that its processor gives."""
    config = checkpoint.config
    if size == config.image_size:
        return checkpoint
    changes: dict[str, Any] = {"image_size": size}
    if isinstance(config, ViTConfig):
        any_size = config.position_grid is not None or config.positions == "rope"
        # transformers can run these only at the config's size.
        if (config.grid[0] != config.grid[1] and not any_size) or min(size) < config.patch_size:
            return checkpoint
        changes["drop_edge"] = config.drop_edge or has_edge(size, config.patch_size)
        if keep_positions and not any_size:
            del changes["image_size"]
    resized = dataclasses.replace(config, **changes)
    limits.check_config(resized)
    return adapt(checkpoint, resized)


def read(content: Content) -> Checkpoint:
    settings = content.config
    config = check(settings) if settings else None
    kind = _kind_in(settings) if settings else _kind_of(content.tensors)
    assert kind is not None
    has_head = any(name.startswith(_VIT_HEADS) for name in content.tensors)
    tensors = _used_tensors(content, kind, has_head)
    gates = (families.FUSED_SWIGLU, families.SPLIT_SWIGLU)
    swiglu = next((each for each in gates if any(each["mlp/gate"] in name for name in tensors)), None)
    table = _table(kind, _body_of(tensors), swiglu)
    shapes, class_names = Shapes(table, tensors), None

    if settings and config:
        head, class_names = _head(settings, content.classes) if has_head else ({"classes": 0}, None)
        if shapes.has("pre_logits/dense/kernel", "pre_logits/dense/bias"):
            settings.require(pooler_act="tanh")
            head["pre_logits"] = True
        config = dataclasses.replace(config, **head)
    else:
        config = _inferred(shapes, kind, content.request.heads)
    usual = Preprocessing()
    if isinstance(config, ViTConfig):
        config = dataclasses.replace(config, **_ending(content, kind, config, shapes))
        tensors = _absent_biases(settings, kind, config, table) | tensors
        usual = FAMILIES[kind].preprocessing.for_channels(config.channels)

    arrays = table.read(config, tensors)
    # A ViTModel without a pooler is how DINO was published.
    headless = kind != "bit" and not has_head and not shapes.has("pre_logits/dense/kernel")
    checkpoint = Checkpoint(config, arrays, usual, class_names, self_supervised=headless)
    if settings is None:
        warn_of_assumptions(f"The checkpoint has no {CONFIG} of transformers' beside it", checkpoint)
        return checkpoint
    checkpoint = _halved(checkpoint, settings.get(_HALF, str))
    if content.preprocessor is None:
        warn_of_assumptions(f"The checkpoint has no {PREPROCESSOR} beside it", checkpoint)
        return checkpoint
    # Our note holds what a processor that we wrote cannot.
    exact = not (content.request.own_pixels or content.note)
    preprocessing, size = read_processor(content.preprocessor, kind, config, exact)
    checkpoint = dataclasses.replace(checkpoint, preprocessing=preprocessing)
    return _at_size(checkpoint, size, content.request.stored_size)


def _bit_settings(config: ResNetConfig) -> dict[str, Any]:
    return {
        "architectures": ["BitForImageClassification" if config.classes else "BitModel"],
        "model_type": "bit",
        "num_channels": config.channels,
        "layer_type": "preactivation",
        "embedding_size": config.root_channels,
        "hidden_sizes": [4 * config.inner_width(stage) for stage in range(len(config.units))],
        "depths": list(config.units),
        "num_groups": config.groups,
        "drop_path_rate": float(config.drop_path_rate),
    }


def _as_dinov2_classifier(checkpoint: Checkpoint, config: ViTConfig) -> Checkpoint:
    """That head reads the class token beside the mean, so a head on one of them gets zeros for the other."""
    kernel = checkpoint.arrays["head/dense/kernel"]
    halves = [kernel, np.zeros_like(kernel)][:: 1 if config.pooling == "token" else -1]
    config = dataclasses.replace(config, pooling="token_avg", class_token=None, norm_after_pooling=False)
    return with_arrays(checkpoint, config, {"head/dense/kernel": np.concatenate(halves)})


def _vit_content(checkpoint: Checkpoint, config: ViTConfig) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the config, just as the family's class expects them."""
    kind = families.kind_for(config)
    family, values = FAMILIES[kind], families.vit_settings(config, kind)
    body = family.body if config.classes or kind in TWO_TOWERS else ""
    table = _table(kind, body, families.FUSED_SWIGLU if config.swiglu else None)
    arrays, dropped, added = checkpoint.arrays, [], {}
    if kind.startswith("dinov2"):
        added["embeddings.mask_token"] = zeros((1, config.width))
        if config.classes and config.pooling in ("token", "avg"):
            values[_HALF], checkpoint = config.pooling, _as_dinov2_classifier(checkpoint, config)
    elif kind == "dinov3_vit":
        added["embeddings.mask_token"] = zeros((1, 1, config.width))
        added["embeddings.register_tokens"] = zeros((1, 0, config.width))
        for key in dict.fromkeys(family.optional_biases.values()):
            endings = tuple(f"{layer}/bias" for layer, its in family.optional_biases.items() if its == key)
            biases = [name for name in arrays if name.endswith(endings)]
            values[key] = bool(biases) and (key != "key_bias" or any(arrays[name].any() for name in biases))
            dropped += [] if values[key] else biases
    elif kind == "clip":
        # CLIP has no patch bias, which fine-tuning here moves off zero. The patches' positions can hold it.
        positions = np.array(arrays["position_embedding/table"])
        positions[:, config.tokens.positioned :] += arrays["patch_embedding/bias"]
        checkpoint = with_arrays(checkpoint, config, {"position_embedding/table": positions})
        dropped.append("patch_embedding/bias")
        added["post_layernorm.weight"] = computed((config.width,), lambda: np.ones(config.width, np.float32))
        added["post_layernorm.bias"] = zeros((config.width,))
    tensors = {body + name: tensor for name, tensor in added.items()}
    tensors |= table.write(checkpoint.config, checkpoint.arrays)
    for name in dropped:
        del tensors[str(table.stored_name(name))]
    return tensors, values


def write(checkpoint: Checkpoint) -> Content:
    config = checkpoint.config
    if isinstance(config, ViTConfig):
        tensors, values = _vit_content(checkpoint, config)
    elif isinstance(config, ResNetConfig):
        tensors = _table("bit", "bit." if config.classes else "").write(config, checkpoint.arrays)
        values = _bit_settings(config)
    else:
        raise ValueError('an EfficientNet is written only as "timm".')
    if config.classes:
        names = checkpoint.class_names or [f"LABEL_{index}" for index in range(config.classes)]
        values["id2label"] = {str(index): name for index, name in enumerate(names)}
        values["label2id"] = {name: index for index, name in enumerate(names)}
        if config.regression:
            values["problem_type"] = "regression"
        # transformers rejects a single-label problem of one class.
        elif config.multi_label or config.classes > 1:
            values["problem_type"] = _MULTI_LABEL if config.multi_label else "single_label_classification"
    preprocessing = checkpoint.preprocessing.for_channels(config.channels)
    return Content(tensors, Settings(CONFIG, values), write_processor(preprocessing, config.image_size))
