"""The named recipes: ours for small jobs, the paper's Tables 3 and 4, and later work's for ImageNet alone."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from keras_vit.config import VARIANTS
from keras_vit.data import Augmentation, RandAugment
from keras_vit.training.recipes.recipe import Recipe

# The rate is low because the probe has put the head in place, and the first steps must not undo that.
_QUICK = Recipe(
    name="quick",
    epochs=1,
    batch_size=16,
    optimizer="momentum",
    learning_rate=0.001,
    warmup_fraction=0.1,
    clip_norm=1.0,
    augmentation=Augmentation(min_crop_area=0.6, crop_sampler="proportional", flip=None),
    probe=True,
    sweep_rates=(0.0003, 0.001, 0.003, 0.01),
    held_out=0.2,
)
_QUICK_ZERO_HEAD = _QUICK.replace(
    name="quick_zero_head", probe=False, learning_rate=0.03, sweep_rates=(0.003, 0.01, 0.03, 0.06)
)
_SMALL_IMAGES = Recipe(
    name="small_images",
    epochs=16,
    batch_size=32,
    learning_rate=1.5e-3,
    warmup_fraction=0.05,
    decay="linear",
    weight_decay=0.1,
    clip_norm=1.0,
    label_smoothing=0.1,
    augmentation=Augmentation(crop="resize", crop_margin=2, flip=None),
    architecture={"pooling": "avg", "positions": "sincos2d"},
)

# Google's code draws its crops with TensorFlow.
_GOOGLE = Recipe(epochs=1, augmentation=Augmentation(crop_sampler="tensorflow"))

# Table 3.
_PRETRAINING = _GOOGLE.replace(
    epochs=7, batch_size=4096, warmup_steps=10_000, loss="sigmoid", dropout_rate=0.0
)
_JFT = _PRETRAINING.replace(
    name="jft",
    learning_rate=8e-4,
    decay="linear",
    end_rate=1e-5,
    weight_decay=0.1,
    architecture={"pre_logits": True, "head_bias": -10.0},
)
_IMAGENET_21K = _JFT.replace(
    name="imagenet21k", epochs=90, learning_rate=1e-3, weight_decay=0.03, dropout_rate=0.1
)
_IMAGENET = _PRETRAINING.replace(
    name="imagenet",
    epochs=300,
    learning_rate=3e-3,
    weight_decay=0.3,
    clip_norm=1.0,
    dropout_rate=0.1,
    architecture={"pre_logits": True, "head_bias": -6.9},
)
_MASKED_PATCHES = _GOOGLE.replace(
    name="masked_patches",
    objective="masked_patches",
    steps=1_000_000,
    batch_size=4096,
    learning_rate=2e-4,
    warmup_steps=10_000,
)

# Table 4.
_CIFAR = _GOOGLE.replace(
    name="finetune_cifar",
    steps=10_000,
    warmup_steps=500,
    optimizer="momentum",
    learning_rate=0.01,
    clip_norm=1.0,
    image_size=384,
    sweep_rates=(0.001, 0.003, 0.01, 0.03),
    held_out=0.02,
)
_PETS = _CIFAR.replace(name="finetune_pets", steps=500, warmup_steps=100, held_out=0.1)
_TO_IMAGENET = _CIFAR.replace(
    name="finetune_imagenet",
    steps=20_000,
    learning_rate=0.03,
    sweep_rates=(0.003, 0.01, 0.03, 0.06),
    held_out=0.01,
)
_FINE_TUNING = (
    _CIFAR,
    _PETS,
    _PETS.replace(name="finetune_flowers"),
    _TO_IMAGENET,
    _TO_IMAGENET.replace(name="finetune_imagenet_polyak", image_size=512, polyak=0.9999),
    # Crops and flips would corrupt the labels of the tasks about position, count and distance.
    _PETS.replace(name="finetune_vtab", steps=2500, held_out=0.2, crop=False, flip=False),
)

# RandAugment's magnitude, if it is used, and mixup's alpha.
_AUGREG_STRENGTHS = {
    "none": (None, 0.0),
    "light1": (0, 0.0),
    "light2": (10, 0.2),
    "medium1": (15, 0.2),
    "medium2": (15, 0.5),
    "strong1": (20, 0.5),
    "strong2": (20, 0.8),
}
_AUGREG = tuple(
    _IMAGENET.replace(
        name=f"augreg_{strength}",
        learning_rate=1e-3,
        weight_decay=0.1,
        drop_path_rate=0.1,
        architecture={"head_bias": -6.9},
        randaugment=None if magnitude is None else RandAugment(2, magnitude),
        mixup=mixup,
    )
    for strength, (magnitude, mixup) in _AUGREG_STRENGTHS.items()
)
_PLAIN_S16 = _GOOGLE.replace(
    name="plain_s16",
    epochs=90,
    batch_size=1024,
    warmup_steps=10_000,
    weight_decay=0.1,
    clip_norm=1.0,
    dropout_rate=0.0,
    randaugment=RandAugment(2, 10),
    mixup=0.2,
    architecture={"pooling": "avg", "positions": "sincos2d", "pre_logits": True},
    held_out=0.01,
)
_DEIT = Recipe(
    name="deit",
    epochs=300,
    batch_size=1024,
    warmup_fraction=5 / 300,
    start_rate=1e-6,
    end_rate=1e-5,
    weight_decay=0.05,
    polyak=0.99996,
    label_smoothing=0.1,
    dropout_rate=0.0,
    drop_path_rate=0.1,
    augmentation=Augmentation(
        min_crop_area=0.08,
        interpolation="bicubic",
        randaugment=RandAugment(2, 9, "deit"),
        erasing=0.25,
        mixup=0.8,
        cutmix=1.0,
        repeats=3,
    ),
)

_DEIT_DISTILLED = _DEIT.replace(name="deit_distilled", architecture={"distillation_token": True})

# The last 10 of the authors' epochs stay at the end rate. Here the cosine runs through them.
_T2T = _DEIT.replace(
    name="t2t", epochs=310, batch_size=512, learning_rate=5e-4, warmup_fraction=10 / 310, repeats=1
)

# The authors' rate is 1.5e-4 for each 256 images of the batch.
_MAE = Recipe(
    name="mae",
    objective="mae",
    mask_rate=0.75,
    epochs=800,
    batch_size=4096,
    learning_rate=2.4e-3,
    warmup_fraction=40 / 800,
    weight_decay=0.05,
    beta_2=0.95,
    augmentation=Augmentation(min_crop_area=0.2, interpolation="bicubic"),
)

_ALL = (
    *(_QUICK, _QUICK_ZERO_HEAD, _SMALL_IMAGES),
    *(_JFT, _IMAGENET_21K, _IMAGENET, _MASKED_PATCHES, *_FINE_TUNING),
    *(*_AUGREG, _PLAIN_S16, _DEIT, _DEIT_DISTILLED, _MAE, _T2T),
)
RECIPES: Mapping[str, Recipe] = MappingProxyType({recipe.name: recipe for recipe in _ALL})

_JFT_RATES = {
    "ViTL32": 6e-4,
    "ViTL16": 4e-4,
    "R50ViTL32": 2e-4,
    "R50ViTL16": 4e-4,
    "BiTR50x1": 1e-3,
    "BiTR50x2": 1e-3,
    "BiTR152x1": 6e-4,
    "BiTR152x2": 6e-4,
}
_PATCH_14 = [name for name, config in VARIANTS.items() if config.stride == 14]
_BY_VARIANT: dict[tuple[str, str | None], dict[str, Any]] = {
    **{("jft", variant): {"learning_rate": rate} for variant, rate in _JFT_RATES.items()},
    ("jft", "ViTH14"): {"learning_rate": 3e-4, "epochs": 14},
    **{("t2t", f"T2TViT{depth}"): {"learning_rate": 1e-3, "weight_decay": 0.03} for depth in (7, 10, 12)},
    **{("t2t", f"T2TViT{depth}"): {"weight_decay": 0.065} for depth in (19, 24)},
    # Patches of 14 pixels divide neither 384 nor 512.
    **{(recipe.name, variant): {"image_size": 392} for recipe in _FINE_TUNING for variant in _PATCH_14},
    **{("finetune_imagenet_polyak", variant): {"image_size": 518} for variant in _PATCH_14},
}


def usual_settings(recipe: str | Recipe, train: Any) -> dict[str, Any]:
    """What the data changes in our own recipes. A crop would falsify a size, a count or a position."""
    is_ours = recipe in ("quick", "quick_zero_head")
    return {"crop": False} if is_ours and getattr(train, "regression", False) else {}


def get_recipe(recipe: str | Recipe, variant: str | None = None, **overrides: Any) -> Recipe:
    """Look up a named recipe, and change any of its settings.

    Args:
        recipe: A name from `RECIPES`, or a `Recipe` to change.
        variant: The name of a constructor, such as `"ViTL16"`. A named recipe then has the published values
            for that model where they differ.
        **overrides: Any field of `Recipe` or `kv.data.Augmentation`.

    Returns:
        A `Recipe`.

    Example:

    ```python
    kv.training.get_recipe("jft", "ViTL16", epochs=14).learning_rate  # 0.0004
    ```
    """
    if isinstance(recipe, Recipe):
        return recipe.replace(**overrides)
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(f"There is no recipe {recipe!r}; pass a Recipe or one of {', '.join(RECIPES)}.")
    return RECIPES[recipe].replace(**_BY_VARIANT.get((recipe, variant), {})).replace(**overrides)
