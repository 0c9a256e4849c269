"""The ViT architectures that timm names, and the arguments that each name stands for."""

from __future__ import annotations

import re
from typing import Any

# Width, depth, heads and MLP ratio.
_SIZES: dict[str, tuple[int, int, int, float]] = {
    "tiny": (192, 12, 3, 4),
    "xsmall": (256, 10, 4, 4),
    "wee": (256, 14, 4, 5),
    "little": (320, 14, 5, 5.6),
    "small": (384, 12, 6, 4),
    "medium": (512, 12, 8, 4),
    "mediumd": (512, 20, 8, 4),
    "betwixt": (640, 12, 10, 4),
    "base": (768, 12, 12, 4),
    "so150m2": (832, 21, 13, 34 / 13),
    "so150m": (896, 18, 14, 2.572),
    "intern300m": (1024, 24, 16, 4),
    "large": (1024, 24, 16, 4),
    "so400m": (1152, 27, 16, 3.7362),
    "huge": (1280, 32, 16, 4),
    "giant": (1408, 40, 16, 48 / 11),
    "giantopt": (1536, 40, 16, 4),
    "gigantic": (1664, 48, 16, 64 / 13),
    "7b": (4096, 40, 32, 2),
}

# Braces expand as in a shell. Of two names that fit a model equally well, the first is written.
_NAMES = """
    vit_{base,tiny,small,large}_patch16_{224,384}  vit_{base,small,large}_patch32_{224,384}
    vit_{base,small}_patch8_224  vit_{large,huge,giant,gigantic}_patch14_224
    deit_{tiny,small,base}{,_distilled}_patch16_224  deit_base{,_distilled}_patch16_384
    deit3_{small,base,large}_patch16_{224,384}  deit3_medium_patch16_224  deit3_huge_patch14_224
    vit_{tiny_r_s16_p8,small_r26_s32,base_r50_s16,large_r50_s32}_{224,384}  vit_base_r26_s32_224

    vit_{small,base,large,giant}_patch14{,_reg4}_dinov2
    vit_{small,small_plus,base,large,huge_plus}_patch16_dinov3{,_qkvb}
    vit_tiny_patch16_dinov3_qkvb  vit_7b_patch16_dinov3

    vit_{base_patch16,base_patch32,large_patch14,huge_patch14,gigantic_patch14}_clip{,_quickgelu}_224
    vit_{large_patch14_clip{,_quickgelu}_336,huge_patch14_clip{,_quickgelu}_378,huge_patch14_clip_336}
    vit_{xsmall_patch16,medium_patch16,medium_patch32,betwixt_patch32,giant_patch14}_clip_224
    vit_base_{patch16_clip_384,patch32_clip_{256,384,448},patch16_plus_clip_240}
    vit_gigantic_patch14_clip_378

    vit_{base,large,so400m}_patch16_siglip{,_gap}_{256,384,512}  vit_base_patch16_siglip{,_gap}_224
    vit_base_patch32_siglip{,_gap}_256  vit_giantopt_patch16_siglip{,_gap}_{256,384}
    vit_so400m_patch14_siglip{,_gap}_{224,378,384}  vit_so400m_patch14_siglip_gap_{448,896}

    vit_{huge_patch14,giant_patch16}_gap_224  vit_huge_patch16_gap_448  vit_medium_patch16_gap_{240,256,384}
    vit_{wee,little,medium,betwixt}_patch16_reg1_gap_256  vit_{little,medium}_patch16_reg4_gap_256
    vit_{mediumd,betwixt,so150m}_patch16_reg4_gap_{256,384}  vit_so150m2_patch16_reg1_gap_{256,384,448}
    vit_{base,large,so400m,giant}_patch14_reg1_tipsv2  vit_intern300m_patch14_448
    vit_{base,large,huge,giant}_patch16_radio_v3  vit_{huge,so400m}_patch16_radio_v4
    vit_base_patch16_224_miil  eva_large_patch14_{196,336}  flexivit_{small,base,large}
"""

# What a name that matches the pattern adds to its size, patch, registers and resolution. Later rows win.
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "_r26_|_r50_": dict(patch_size=1),
    "_p8_": dict(patch_size=8),
    "deit3": dict(init_values=1e-6, no_embed_class=True),
    "dinov2": dict(init_values=1e-5, img_size=518),
    "_reg._dinov2": dict(no_embed_class=True),
    "dinov3": dict(init_values=1e-5, img_size=256, global_pool="avg", qkv_bias=False),
    "_qkvb": dict(qkv_bias=True),
    "huge_plus": dict(num_heads=20),
    "_plus_patch16_dinov3": dict(swiglu_mlp=True, swiglu_align_to=8),
    "_7b_": dict(swiglu_mlp=True, swiglu_align_to=64),
    "_clip_": dict(pre_norm=True),
    "_plus_clip": dict(embed_dim=896, num_heads=14),
    "quickgelu": dict(act_layer="quick_gelu"),
    "siglip": dict(class_token=False, global_pool="map"),
    "(patch32|giantopt_patch16|so400m_patch16)_siglip|large.*siglip.*512": dict(act_layer="gelu_tanh"),
    "_gap_": dict(class_token=False, global_pool="avg", fc_norm=False),
    "medium_patch16_gap": dict(qkv_bias=False, init_values=1e-6),
    "(?<!so150m)_patch16_reg._gap": dict(init_values=1e-5, no_embed_class=True, fc_norm=None),
    "so150m2": dict(qkv_bias=False, no_embed_class=False),
    "tipsv2": dict(init_values=1.0, no_embed_class=True, img_size=448),
    "intern300m": dict(init_values=0.1, final_norm=False),
    "radio": dict(reg_tokens=7, no_embed_class=True, final_norm=False, img_size=512),
    "radio_v4": dict(reg_tokens=9),
    "(base|large).*radio": dict(init_values=1e-5),
    "giant.*radio": dict(embed_dim=1536, num_heads=24, mlp_ratio=4),
    # The ratio counts both halves of SwiGLU's first layer.
    "giant.*(dinov2|tipsv2)": dict(embed_dim=1536, num_heads=24, mlp_ratio=5.33334, act_layer="silu"),
    "_miil": dict(qkv_bias=False),
    "^eva_": dict(global_pool="avg"),
    "flexivit": dict(no_embed_class=True, img_size=240),
}

# What a name settles and no argument can change, as fields of `ViTConfig`. `units` are a hybrid's.
_FIELDS: dict[str, dict[str, Any]] = {
    "": dict(norm_epsilon=1e-6, position_resize="bicubic_antialias", swiglu=False, units=None),
    "_clip_|dinov3": dict(norm_epsilon=1e-5),
    "giant.*(dinov2|tipsv2)": dict(swiglu=True),
    "flexivit|radio": dict(position_resize="bilinear"),
    "(base|huge).*radio_v3": dict(position_resize="aligned_bilinear"),
    "_r_s16": dict(units=()),
    "_r26_s32": dict(units=(2, 2, 2, 2)),
    "_r50_s16": dict(units=(3, 4, 9)),
    "_r50_s32": dict(units=(3, 4, 6, 3)),
}

# Relatives that are not reproduced. The tensors of some look like those of a plain ViT.
_LACKING = {
    "^aimv2_": "RMS norms",
    "^beit3_": "norms inside attention and the MLP",
    "^vit_.*_rpn_": "norms behind each branch",
    r"^vit_(d?pwee_|.*_xp_|.*_18x2_)": "parallel branches",
    "^vit_d(wee|little)_": "differential attention",
    "^vit_.*_(mci|resnet..d)_": "a stem with batch norm",
    "^vit_.*(_rope|_lingbot)": "rotary positions of another kind",
}


def _expand(pattern: str) -> list[str]:
    if not (braces := re.search(r"\{([^{}]*)\}", pattern)):
        return [pattern]
    start, end = pattern[: braces.start()], pattern[braces.end() :]
    return [name for word in braces[1].split(",") for name in _expand(start + word + end)]


def _matching(rows: dict[str, dict[str, Any]], name: str) -> dict[str, Any]:
    return {
        key: value for pattern, row in rows.items() if re.search(pattern, name) for key, value in row.items()
    }


def _arguments(name: str) -> dict[str, Any]:
    found: dict[str, Any] = dict(patch_size=16)
    found |= zip(("embed_dim", "depth", "num_heads", "mlp_ratio"), _SIZES[name.split("_")[1]], strict=True)
    for key, pattern in dict(patch_size=r"_patch(\d+)", reg_tokens=r"_reg(\d)", img_size=r"_(\d{3})").items():
        if number := re.search(pattern, name):
            found[key] = int(number[1])
    return found | _matching(_ARGUMENTS, name)


ARGUMENTS = {name: _arguments(name) for pattern in _NAMES.split() for name in _expand(pattern)}
FIELDS = {name: _matching(_FIELDS, name) for name in ARGUMENTS}


def lacking(name: str) -> str | None:
    """What an architecture has that these models do not, if it is known."""
    return next((what for pattern, what in _LACKING.items() if re.search(pattern, name[:100])), None)
