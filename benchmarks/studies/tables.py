"""The runs of each study, at the paper's scale and at one that suits two cores."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras_vit as kv
from keras_vit.config import VARIANTS, Config
from keras_vit.training import Recipe, get_recipe


@dataclass(frozen=True)
class Run:
    """Pre-train on a fraction of the data, then fine-tune or, without that recipe, take the few-shot probe.

    The pre-training has the same number of steps on any fraction, so its `epochs` are of the whole data.
    `series` groups the runs in the plot.
    """

    name: str
    series: str
    config: Config
    pretraining: Recipe | None
    fine_tuning: Recipe | None = None
    fraction: float = 1.0
    shots: int = 5
    evaluations: int = 1


def _family(config: Config) -> str:
    return "BiT" if not isinstance(config, kv.ViTConfig) else "hybrid" if config.stem else "ViT"


def _by_fraction(models: dict[str, tuple[Config, Recipe]], **options: Any) -> list[Run]:
    """The paper's 9, 30, 90 and 300 million."""
    return [
        Run(f"{name}-{fraction:.0%}".replace("%", "pct"), name, config, recipe, fraction=fraction, **options)
        for name, (config, recipe) in models.items()
        for fraction in (0.03, 0.1, 0.3, 1.0)
    ]


def _paper_data_size() -> list[Run]:
    names = ("ViTB32", "ViTL32", "ViTL16", "BiTR50x1", "BiTR152x2")
    half = kv.ViTConfig(patch_size=32, width=384, heads=6, mlp_width=1536)  # The paper's ViT-b.
    models = {name: (VARIANTS[name], get_recipe("jft", name)) for name in names}
    return _by_fraction({"ViTB32-half": (half, get_recipe("jft")), **models}, evaluations=20)


def _paper_compute() -> list[Run]:
    seven = "ViTB32 ViTB16 ViTL32 ViTL16 BiTR50x1 BiTR50x2 BiTR101x1 BiTR152x1 BiTR152x2"
    seven += " R50ViTB32 R50ViTB16 R50ViTL32 R50ViTL16"
    rows = {7: seven.split(), 14: ["ViTL16", "ViTH14", "BiTR152x2", "BiTR200x3", "R50ViTL16"]}
    return [
        Run(
            f"{name}-{epochs}",
            _family(VARIANTS[name]),
            VARIANTS[name],
            get_recipe("jft", name, epochs=epochs),
            get_recipe("finetune_imagenet", name),
        )
        for epochs, names in rows.items()
        for name in names
    ]


def _objectives(
    config: Config, masked: Recipe, supervised: Recipe, scratch: Recipe, tuning: Recipe
) -> list[Run]:
    return [
        Run("scratch", "from scratch", config, None, scratch),
        Run("masked", "masked patches", config, masked, tuning),
        Run("supervised", "supervised", config, supervised, tuning),
    ]


def _paper_masked() -> list[Run]:
    recipes = map(get_recipe, ("masked_patches", "jft", "imagenet", "finetune_imagenet"))
    return _objectives(VARIANTS["ViTB16"], *recipes)


_SMALL = get_recipe("small_images", batch_size=64, learning_rate=2e-3)
_INPUT: dict[str, Any] = {"image_size": (32, 32)}


def _vit(width: int, depth: int, patch_size: int = 8, stem: kv.ResNetConfig | None = None) -> kv.ViTConfig:
    return kv.ViTConfig(
        width=width,
        depth=depth,
        heads=width // 16,
        mlp_width=2 * width,
        patch_size=patch_size,
        stem=stem,
        **_INPUT,
    )


def _bit(width_factor: float, *units: int) -> kv.ResNetConfig:
    return kv.ResNetConfig(units=units, width_factor=width_factor, groups=2, **_INPUT)


def _hybrid(width: int, depth: int, width_factor: float) -> kv.ViTConfig:
    return _vit(width, depth, 2, kv.hybrid_stem((1,), width_factor=width_factor, groups=2))


def _small_data_size() -> list[Run]:
    recipe, vit = _SMALL.replace(epochs=3), _vit(64, 3)
    t2t = dataclasses.replace(vit, tokens_to_token="performer", token_width=16)
    models: dict[str, tuple[Config, Recipe]] = {
        "ViT": (vit, recipe),
        "BiT": (_bit(0.25, 1, 1), recipe),
        "T2T": (t2t, recipe),
    }
    return _by_fraction(models, shots=10, evaluations=3)


def _small_compute() -> list[Run]:
    models: dict[str, Config] = {
        "ViT-32x2": _vit(32, 2),
        "ViT-64x3": _vit(64, 3),
        "ViT-96x4": _vit(96, 4),
        "BiT-8": _bit(0.125, 1, 1),
        "BiT-16": _bit(0.25, 1, 1),
        "hybrid-8+32x2": _hybrid(32, 2, 0.125),
        "hybrid-16+64x3": _hybrid(64, 3, 0.25),
    }
    return [Run(name, _family(c), c, _SMALL.replace(epochs=3), shots=10) for name, c in models.items()]


def _small_masked() -> list[Run]:
    pretraining, tuning = _SMALL.replace(steps=625), _SMALL.replace(epochs=6, learning_rate=1e-3)
    config, masked = _vit(96, 4), pretraining.replace(objective="masked_patches")
    # Equal time: on a CPU a step of masked patches takes as long as 1.8 of these.
    mae = _SMALL.replace(
        objective="mae", steps=1125, mask_rate=0.75, beta_2=0.95, decoder_width=64, decoder_depth=1
    )
    runs = _objectives(config, masked, pretraining, tuning, tuning)
    return [*runs[:2], Run("mae", "MAE", config, mae, tuning), runs[2]]


TABLES: dict[str, dict[str, Callable[[], list[Run]]]] = {
    "data_size": {"paper": _paper_data_size, "small": _small_data_size},
    "compute": {"paper": _paper_compute, "small": _small_compute},
    "masked": {"paper": _paper_masked, "small": _small_masked},
}


def with_settings(run: Run, **settings: Any) -> Run:
    """The run with those settings in each of its recipes."""
    recipes = {name: getattr(run, name) for name in ("pretraining", "fine_tuning")}
    return dataclasses.replace(run, **{k: r and r.replace(**settings) for k, r in recipes.items()})
