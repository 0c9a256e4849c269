"""How many pretrained entries of timm's ViT, DeiT and hybrid modules can be read. Nothing is downloaded.

    python -m benchmarks.reliability timm_entries

An entry counts if the reader, given the entry's name and `pretrained_cfg`, accepts exactly the names and
shapes of timm's own model on the meta device, and its config has that model's numerics and pooling.
DINOv3, which is in another module, is counted apart. The exit status is 1 if the target is missed or an
entry is accepted with other numerics than timm's.
"""

from __future__ import annotations

import collections
import functools
import json
import re
import warnings
from typing import Any

import numpy as np
import timm
import torch
from absl import app

from keras_vit.checkpoints.containers.tensor import computed
from keras_vit.checkpoints.formats import timm as timm_format
from keras_vit.checkpoints.formats.content import CONFIG, Content
from keras_vit.checkpoints.formats.json_fields import Settings
from keras_vit.config import ViTConfig

MODULES, TARGET = ["vision_transformer", "vision_transformer_hybrid", "deit"], 300
_ACTIVATIONS = {"GELU": "exact", "GELUTanh": "tanh", "QuickGELU": "quick", "SiLU": "swiglu"}


class MismatchError(Exception):
    """The reader accepted an entry and would compute something else."""


def entries(pattern: str = "", modules: list[str] = MODULES) -> list[str]:
    return timm.list_models(pattern, modules, pretrained=True, include_tags=True)


def _ours(config: ViTConfig) -> dict[str, Any]:
    return dict(
        image_size=config.image_size,
        heads={config.heads},
        epsilon={config.norm_epsilon},
        activation={"swiglu" if config.swiglu else config.gelu},
        pooling=config.pooling,
        prefix_tokens=config.tokens.prefix,
        norm_after_pooling=config.norm_after_pooling,
        rope_base=config.rope_base if config.positions == "rope" else None,
        plain_blocks=True,
        pools_prefix=False,
    )


def _theirs(model: Any) -> dict[str, Any]:
    parts = [part for name, part in model.named_modules() if not name.startswith("patch_embed.")]
    return dict(
        image_size=tuple(model.patch_embed.img_size),
        heads={part.num_heads for part in parts if hasattr(part, "head_dim")},
        epsilon={part.eps for part in parts if isinstance(part, torch.nn.LayerNorm)},
        activation={_ACTIVATIONS.get(type(part.act).__name__) for part in parts if hasattr(part, "act")},
        pooling=model.global_pool,
        prefix_tokens=model.num_prefix_tokens,
        norm_after_pooling=not isinstance(model.fc_norm, torch.nn.Identity),
        rope_base=getattr(getattr(model, "rope", None), "temperature", None),
        plain_blocks={type(block).__name__ for block in model.blocks} <= {"Block", "EvaBlock"},
        pools_prefix=getattr(model, "pool_include_prefix", False),
    )


def check(entry: str) -> None:
    """Raises the reader's `ValueError` if it refuses the entry."""
    cfg = json.loads(json.dumps(timm.models.get_pretrained_cfg(entry).to_dict()))
    settings = Settings(CONFIG, {"architecture": entry.partition(".")[0], "pretrained_cfg": cfg})
    timm_format.describe(settings)
    with torch.device("meta"):
        model = timm.create_model(entry)
    tensors = {
        name: computed(tuple(value.shape), functools.partial(np.ones, value.shape, "float32"))
        for name, value in model.state_dict().items()
    }
    with warnings.catch_warnings(action="ignore"):
        config = timm_format.read(Content(tensors, settings)).config
    assert isinstance(config, ViTConfig)
    ours, theirs = _ours(config), _theirs(model)
    if wrong := [
        f"{key} is {ours[key]}, and timm's {theirs[key]}" for key in ours if ours[key] != theirs[key]
    ]:
        raise MismatchError("; ".join(wrong))


def count(title: str, names: list[str]) -> tuple[int, int]:
    """Prints what is not readable, and gives the numbers of readable and of misread entries."""
    causes, misread = collections.defaultdict(list), 0
    for entry in names:
        try:
            check(entry)
        except ValueError as error:
            lacking = re.search(r"which (has .*?), and only", str(error))
            unknown = "is not in the table of architectures" if "it is timm's" in str(error) else error
            causes[f"Refused, as it {lacking[1] if lacking else unknown}"].append(entry)
        except MismatchError as error:
            causes[f"MISREAD, as {error}"].append(entry)
            misread += 1
    readable = len(names) - sum(map(len, causes.values()))
    print(f"{title}: {readable} of {len(names)} pretrained entries of timm {timm.__version__} are readable.")
    for cause, found in causes.items():
        print(f"  {cause} ({len(found)}): {', '.join(dict.fromkeys(name.split('.')[0] for name in found))}")
    return readable, misread


def main(_: list[str]) -> int:
    readable, misread = count(f"ViT, DeiT and hybrids (target {TARGET})", entries())
    misread += count("DINOv3", entries("*dinov3*", ["eva"]))[1]
    return int(readable < TARGET or misread > 0)


if __name__ == "__main__":
    app.run(main)
