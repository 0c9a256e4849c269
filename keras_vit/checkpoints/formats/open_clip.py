"""The image towers of open_clip and OpenAI's CLIP, which share their names. They are only read."""

from __future__ import annotations

import dataclasses

from keras_vit.checkpoints.containers.tensor import Tensors, renamed, under, zeros
from keras_vit.checkpoints.formats import conventions, timm
from keras_vit.checkpoints.formats.content import Content, Naming
from keras_vit.checkpoints.formats.infer_config import Shapes, infer_vit, warn_of_assumptions
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.checkpoints.formats.name_table import Table, torch_attention
from keras_vit.config import Preprocessing, ViTConfig
from keras_vit.models import Checkpoint

CONFIG = "open_clip_config.json"
WEIGHT_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")

_TEXT = ("text.", "transformer.", "token_embedding.", "ln_final.", "text_projection")
# open_clip's SigLIPs wrap a model of timm's.
_TRUNK = "visual.trunk.attn_pool.latent"
NAMINGS = (
    Naming("visual.ln_post.weight", "visual.ln_post.weight", (), "visual.", unused=_TEXT),
    Naming("ln_post.weight", "ln_post.weight", ()),
    Naming(_TRUNK, "visual.trunk.norm.weight", (), "visual.", unused=_TEXT),
)

_BLOCK = "transformer.resblocks.{i}"
_TABLE = Table(
    {
        "patch_embedding": "conv1",
        "class_token/token": "class_embedding",
        "position_embedding/table": "positional_embedding",
        "embedding_norm": "ln_pre",
        "block_{i}/attention_norm": f"{_BLOCK}.ln_1",
        **torch_attention("block_{i}/attention", f"{_BLOCK}.attn"),
        "block_{i}/attention_scale/gamma": f"{_BLOCK}.ls_1.gamma",
        "block_{i}/mlp_norm": f"{_BLOCK}.ln_2",
        "block_{i}/mlp/hidden": f"{_BLOCK}.mlp.c_fc",
        "block_{i}/mlp/out": f"{_BLOCK}.mlp.c_proj",
        "block_{i}/mlp_scale/gamma": f"{_BLOCK}.ls_2.gamma",
        "encoder_norm": "ln_post",
        "projection/dense/kernel": "proj",
    },
    inputs_first=("projection/dense/kernel",),
)
# The width of a head in open_clip's H, g, bigG and e. All others have 64, as OpenAI's do.
_HEAD_WIDTHS = {1280: 80, 1408: 88, 1664: 104, 1792: 112}


def recognises(tensors: Tensors) -> bool:
    return any(name.endswith(naming.signature) for name in tensors for naming in NAMINGS)


def config_from_timm(settings: Settings) -> Settings:
    """timm reads these files beside its own config, which then says what the tensors cannot."""
    if not isinstance(config := timm.describe(settings), ViTConfig):
        raise settings.refuse("architecture", "a ViT for these tensors")
    vision = dict(head_width=config.width // config.heads, norm_kwargs={"eps": config.norm_epsilon})
    model = dict(vision_cfg=vision, quick_gelu=config.gelu == "quick" or timm.notes_quick_gelu(settings))
    return Settings(
        settings.name, dict(model_cfg=model, preprocess_cfg=settings.values.get("pretrained_cfg"))
    )


def check(settings: Settings) -> Settings:
    """Refuse the options that leave no trace in the tensors, and give the image tower's config."""
    vision = settings.section("model_cfg").section("vision_cfg")
    vision.require(pos_embed_type="learnable", act_kwargs=None)
    return vision


def _preprocessing(settings: Settings) -> Preprocessing:
    cfg = settings.section("preprocess_cfg")
    return Preprocessing(
        mean=cfg.several("mean", float, conventions.CLIP.mean, repeat=3),
        std=cfg.several("std", float, conventions.CLIP.std, repeat=3),
        keep_aspect=cfg.choice("resize_mode", {"shortest": True, "squash": False}, "shortest"),
        interpolation=cfg.choice(
            "interpolation", conventions.TIMM_FILTERS | {"random": "bicubic"}, "bicubic"
        ),
        round_crop_offset=True,
    )


def _read_trunk(content: Content, vision: Settings) -> Checkpoint:
    tensors = renamed(under("visual.", content.tensors), {r"^trunk\.": ""})
    if content.config is None or "timm_model_name" not in vision:
        return timm.read(dataclasses.replace(content, tensors=tensors, config=None))
    name, arguments = vision.get("timm_model_name", str, ""), vision.get("timm_model_kwargs", dict)
    values = dict(architecture=name, model_args=arguments, num_classes=0)
    checkpoint = timm.read(Content(tensors, Settings(CONFIG, values), request=content.request))
    return dataclasses.replace(checkpoint, preprocessing=_preprocessing(content.config))


def _has_quick_gelu(content: Content, tensors: Tensors) -> bool:
    """OpenAI's files hold their input's size, and its code keeps only the layer norms in float32."""
    if content.config:
        return content.config.section("model_cfg").get("quick_gelu", bool, False)
    mixed = (tensors["conv1.weight"].dtype, tensors["ln_post.weight"].dtype) == ("float16", "float32")
    named = "quickgelu" in str(content.arguments.values.get("name")).lower()
    return "input_resolution" in content.tensors or mixed or named


def read(content: Content) -> Checkpoint:
    settings = content.config or Settings(CONFIG)
    vision = check(settings)
    if _TRUNK in content.tensors:
        return _read_trunk(content, vision)
    tensors = under("visual.", content.tensors) or content.tensors
    shapes = Shapes(_TABLE, tensors)
    width = shapes.shape("patch_embedding/kernel", 4)[-1]
    if content.config is None and not shapes.has("embedding_norm/gamma", "embedding_norm/beta"):
        raise ValueError(
            f"it has no ln_pre, and such towers differ in their pooling. Put its {CONFIG} beside it."
        )
    head_width = vision.count("head_width", 64 if content.config else _HEAD_WIDTHS.get(width, 64))
    heads = None if width % head_width else width // head_width
    pooling = vision.choice("pool_type", {"tok": "token", "avg": "avg"}, "tok")
    config = infer_vit(
        shapes,
        vision.pair("image_size", ()) if "image_size" in vision else None,
        heads=heads if content.config else content.request.heads or heads,
        positions="learned",
        position_resize="bicubic_antialias",
        gelu="quick" if _has_quick_gelu(content, tensors) else "exact",
        norm_epsilon=vision.section("norm_kwargs").get("eps", float, 1e-5),
        pooling=pooling,
        norm_after_pooling=pooling == "avg" and vision.get("final_ln_after_pool", bool, False),
        projection_width=shapes.shape("projection/dense/kernel", 2)[1] if "proj" in tensors else None,
    )
    arrays = _TABLE.read(config, {"conv1.bias": zeros((width,))} | tensors)
    checkpoint = Checkpoint(config, arrays, _preprocessing(settings), self_supervised=True)
    if content.config is None:
        warn_of_assumptions(f"The checkpoint has no {CONFIG} beside it", checkpoint)
    return checkpoint
