"""The released weights, by variant and tag. What a tag points to never changes; add new tags instead."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from keras_vit._utils.checks import check_choice
from keras_vit._utils.options import option
from keras_vit.checkpoints.formats import conventions
from keras_vit.checkpoints.formats.infer_config import I21K_CLASSES
from keras_vit.config import VARIANTS, Preprocessing


@dataclass(frozen=True, kw_only=True)
class Release:
    """One published checkpoint, as `list_pretrained` describes it.

    Attributes:
        variant: The name of its constructor, such as `"ViTB16"`.
        tag: The value of `weights=` that loads it.
        source: A repository on the Hugging Face Hub, or the URL of a file.
        revision: The repository's commit, where it is pinned.
        sha256: The hash of the file of weights, where it is pinned.
        license: The identifier of its licence, such as `"apache-2.0"`.
        image_size: The side of its input, in pixels.
        classes: The number of classes; 0 for a release without a usable head.
        preprocessing: How photos are resized and rescaled for it.
        accuracy: The published top-1 accuracy on ImageNet, in percent, or `None`.
        verified: Whether the real file was loaded and compared with its own library. The other entries follow
            the publishers' listings.
        restricted: The licence forbids commercial use or has terms of its own; read it before you ship.

    Example:

    ```python
    for release in kv.list_pretrained("ViTB16"):
        print(release.tag, release.accuracy, release.license)
    ```
    """

    variant: str
    tag: str
    source: str
    revision: str | None = None
    sha256: str | None = None
    license: str = "apache-2.0"
    image_size: int = 224
    classes: int = 1000
    preprocessing: Preprocessing
    accuracy: float | None = None
    verified: bool = False
    restricted: bool = False


_BUCKETS = "https://storage.googleapis.com"

# Revision and SHA-256 of model.safetensors, for the files that were seen.
_VERIFIED = {
    "google/vit-base-patch16-224": (
        "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
        "1cea07110a4a47edc51420b2dda6f3b8b58e7256e8f44b4ea6aa9696162ccb5d",
    ),
    "google/vit-base-patch16-224-in21k": (
        "b4569560a39a0f1af58e3ddaf17facf20ab919b0",
        "fd4e1169c7aa6c2dbfa8a6448be13b35abc0ee256190857c90009d12c094619b",
    ),
    "google/vit-large-patch16-224-in21k": (
        "6074eaf2211423e928c93b93ef773d5da618aa7e",
        "bb92f203dc94f76fa1eb2cd9e19016ab0cd8fef300da5cd2bf350800ef2a91b9",
    ),
    "facebook/dinov2-small": (
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    ),
    "google/siglip-base-patch16-224": (
        "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
        "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
    ),
    "facebook/vit-mae-base": (
        "25b184bea5538bf5c4c852c79d221195fdd2778d",
        "479dcef4bd5df06259399027b789f21e9d9a1b79f37155a64176d55bc26fdae8",
    ),
}

# The first release of google-research/vision_transformer: variant, tag, source, size, accuracy.
_ORIGINAL = [
    ("ViTB32", "i21k", "google/vit-base-patch32-224-in21k", 224, None),
    ("ViTB32", "imagenet_384", "google/vit-base-patch32-384", 384, 81.28),
    ("ViTB16", "i21k", "google/vit-base-patch16-224-in21k", 224, None),
    ("ViTB16", "imagenet", "google/vit-base-patch16-224", 224, 81.2),
    ("ViTB16", "imagenet_384", "google/vit-base-patch16-384", 384, 83.97),
    ("ViTB8", "original_i21k", f"{_BUCKETS}/vit_models/imagenet21k/ViT-B_8.npz", 224, None),
    (
        "ViTB8",
        "original_imagenet_384",
        f"{_BUCKETS}/vit_models/imagenet21k+imagenet2012/ViT-B_8.npz",
        384,
        None,
    ),
    ("ViTL32", "i21k", "google/vit-large-patch32-224-in21k", 224, None),
    ("ViTL32", "imagenet_384", "google/vit-large-patch32-384", 384, 80.99),
    ("ViTL16", "i21k", "google/vit-large-patch16-224-in21k", 224, None),
    ("ViTL16", "imagenet", "google/vit-large-patch16-224", 224, 82.7),
    ("ViTL16", "imagenet_384", "google/vit-large-patch16-384", 384, 85.15),
    ("ViTH14", "i21k", "google/vit-huge-patch14-224-in21k", 224, None),
    ("R26ViTB32", "i21k", f"{_BUCKETS}/vit_models/imagenet21k/R26+ViT-B_32.npz", 224, None),
    ("R50ViTB16", "i21k", "timm/vit_base_r50_s16_224.orig_in21k", 224, None),
    ("R50ViTB16", "imagenet_384", "timm/vit_base_r50_s16_384.orig_in21k_ft_in1k", 384, 84.99),
    ("R50ViTL32", "i21k", f"{_BUCKETS}/vit_models/imagenet21k/R50+ViT-L_32.npz", 224, None),
]

# timm's choice among the AugReg runs: its architecture, and accuracy at 224 and 384 px.
_AUGREG = {
    "ViTTi16": ("vit_tiny_patch16", 75.45, 78.44),
    "ViTS32": ("vit_small_patch32", 76.01, 80.48),
    "ViTS16": ("vit_small_patch16", 81.40, 83.81),
    "ViTB32": ("vit_base_patch32", 80.73, 83.36),
    "ViTB16": ("vit_base_patch16", 84.53, 86.01),
    "ViTB8": ("vit_base_patch8", 85.84, None),
    "ViTL16": ("vit_large_patch16", 85.86, 87.10),
    "RViTTi16": ("vit_tiny_r_s16_p8", 71.80, 75.96),
    "R26ViTS32": ("vit_small_r26_s32", 81.86, 84.07),
    "R50ViTL32": ("vit_large_r50_s32", 84.43, 86.19),
}
_AUGREG_I1K = {"ViTS16": (78.84, 81.13), "ViTB32": (74.91, 78.75), "ViTB16": (79.15, 81.10)}
_AUGREG2 = {"ViTB16": 85.11, "ViTB8": 86.25}

# Google's choice: model, augmentation, weight decay, dropout, fine-tuning rate, accuracy at 384 px.
_AUGREG_GOOGLE = {
    "ViTTi16": ("Ti_16", "none", 0.03, 0.0, 0.03, 78.22),
    "ViTS32": ("S_32", "none", 0.1, 0.0, 0.01, 79.58),
    "ViTS16": ("S_16", "light1", 0.03, 0.0, 0.03, 83.73),
    "ViTB32": ("B_32", "light1", 0.1, 0.0, 0.01, 83.59),
    "ViTB16": ("B_16", "medium1", 0.1, 0.0, 0.03, 85.49),
    "ViTB8": ("B_8", "medium2", 0.1, 0.0, None, None),
    "ViTL16": ("L_16", "strong1", 0.1, 0.0, 0.01, 85.59),
    "RViTTi16": ("R_Ti_16", "none", 0.03, 0.0, 0.03, 75.40),
    "R26ViTS32": ("R26_S_32", "light1", 0.1, 0.0, 0.01, 83.85),
    "R50ViTL32": ("R50_L_32", "medium1", 0.1, 0.1, 0.01, 85.99),
}

_SAM = [
    ("ViTS16", f"{_BUCKETS}/vit_models/sam/ViT-S_16.npz", None),
    ("ViTB32", "timm/vit_base_patch32_224.sam_in1k", 73.70),
    ("ViTB16", "timm/vit_base_patch16_224.sam_in1k", 80.25),
    ("ViTL32", f"{_BUCKETS}/vit_models/sam/ViT-L_32.npz", None),
    ("ViTL16", f"{_BUCKETS}/vit_models/sam/ViT-L_16.npz", None),
]
_PLAIN_S16 = {90: 76.5, 150: None, 300: 80.0}

# Variant, timm's size, resolution, and accuracy without and with distillation.
_DEIT = [
    ("ViTTi16", "tiny", 224, 72.19, 74.54),
    ("ViTS16", "small", 224, 79.86, 81.20),
    ("ViTB16", "base", 224, 81.98, 83.38),
    ("ViTB16", "base", 384, 83.11, 85.44),
]

# Resolution and accuracy of BiT-M fine-tuned on ImageNet.
_BIT = {
    "50x1": (448, 80.39),
    "50x3": (448, 83.98),
    "101x1": (448, 82.33),
    "101x3": (448, 84.43),
    "152x2": (448, 84.47),
    "152x4": (480, 84.94),
}

# DeiT III: timm's name, and accuracy at 224 px with and without pre-training on ImageNet-21k.
_DEIT3 = {
    "DeiT3S16": ("small_patch16", 83.1, 81.4),
    "DeiT3B16": ("base_patch16", 85.7, 83.8),
    "DeiT3L16": ("large_patch16", 87.0, 84.9),
    "DeiT3H14": ("huge_patch14", 87.2, 85.2),
}

# T2T-ViT: depth, resolution and accuracy, which is in each file's name. "t" marks the transformer kind.
_T2T = [
    *(("", depth, 224, top) for depth, top in ((7, 71.7), (10, 75.2), (12, 76.5))),
    *(("", depth, 224, top) for depth, top in ((14, 81.5), (19, 81.9), (24, 82.3))),
    ("", 14, 384, 83.3),
    *(("t", depth, 224, top) for depth, top in ((14, 81.7), (19, 82.4), (24, 82.6))),
]

# Noisy Student's EfficientNets, with their accuracy.
_NOISY_STUDENT = dict(B0=78.7, B1=81.4, B2=82.4, B3=84.1, B4=85.2, B5=86.1, B6=86.5, B7=86.9, L2=88.4)

_DINOV2 = {"DINOv2S14": "small", "DINOv2B14": "base", "DINOv2L14": "large", "DINOv2G14": "giant"}
_DINOV3 = {f"DINOv3{size}": size.lower() for size in ("S16", "S16Plus", "B16", "L16", "H16Plus")}
_SIGLIP = {
    "ViTB16": ("base-patch16", 224, 384),
    "ViTL16": ("large-patch16", 256, 384),
    "ViTSo400m14": ("so400m-patch14", 224, 384),
}
# Releases without a head: tag, source, each variant's name in it, licence and preprocessing.
_HEADLESS: list[tuple[str, str, dict[str, str], str, Preprocessing]] = [
    (
        "dino",
        "timm/vit_{}_224.dino",
        dict(ViTS16="small_patch16", ViTS8="small_patch8", ViTB16="base_patch16", ViTB8="base_patch8"),
        "apache-2.0",
        conventions.timm_vit(224, deit=True),
    ),
    (
        "mae",
        "facebook/vit-mae-{}",
        dict(ViTB16="base", ViTL16="large", ViTH14="huge"),
        "cc-by-nc-4.0",
        conventions.SQUASHED,
    ),
    ("dinov2", "facebook/dinov2-{}", _DINOV2, "apache-2.0", conventions.DINO),
    ("registers", "facebook/dinov2-with-registers-{}", _DINOV2, "apache-2.0", conventions.DINO),
    ("dinov3", "facebook/dinov3-vit{}-pretrain-lvd1689m", _DINOV3, "dinov3-license", conventions.SQUASHED),
    (
        "openai",
        "openai/clip-vit-{}",
        dict(CLIPB32="base-patch32", CLIPB16="base-patch16", CLIPL14="large-patch14"),
        "mit",
        conventions.CLIP,
    ),
]
_RESTRICTED = ("cc-by-nc-4.0", "dinov3-license")

# The short tags of a variant that the paper lacks, or released at 384 px only, take the first of these.
_STAND_INS = {
    "i21k": ("augreg_i21k",),
    "imagenet": ("imagenet_384", "augreg_imagenet", "noisy_student"),
    "imagenet_384": ("augreg_imagenet_384",),
}


def _preprocessing(source: str, size: int) -> Preprocessing:
    if source.startswith("timm/resnetv2"):
        return conventions.timm_bit(size)
    if source.startswith("timm/tf_efficientnet"):
        return conventions.timm_efficientnet(size)
    if source.startswith("timm/"):
        return conventions.timm_vit(size, deit=source.startswith("timm/deit"))
    if source.startswith(f"{_BUCKETS}/big_vision"):
        return conventions.big_vision(size)
    return conventions.GOOGLE if source.startswith(_BUCKETS) else Preprocessing()


def _release(
    variant: str, tag: str, source: str, size: int = 224, accuracy: float | None = None, **fields: Any
) -> Release:
    if source in _VERIFIED:
        fields |= dict(revision=_VERIFIED[source][0], sha256=_VERIFIED[source][1], verified=True)
    fields.setdefault("preprocessing", _preprocessing(source, size))
    fields |= dict(image_size=size, accuracy=accuracy, restricted=fields.get("license") in _RESTRICTED)
    return Release(variant=variant, tag=tag, source=source, **fields)


def _sized(tag: str, size: int) -> str:
    return tag if size == 224 else f"{tag}_{size}"


def _augreg() -> Iterator[Release]:
    for variant, (name, *accuracies) in _AUGREG.items():
        yield _release(variant, "augreg_i21k", f"timm/{name}_224.augreg_in21k", classes=I21K_CLASSES)
        runs: list[tuple[str, str, Sequence[float | None]]] = [
            ("augreg_imagenet", "augreg_in21k_ft_in1k", accuracies),
            ("augreg2_imagenet", "augreg2_in21k_ft_in1k", [_AUGREG2.get(variant)]),
            ("augreg_i1k", "augreg_in1k", _AUGREG_I1K.get(variant, ())),
        ]
        for tag, timm_tag, scores in runs:
            for size, accuracy in zip((224, 384), scores, strict=False):
                if accuracy:
                    yield _release(
                        variant, _sized(tag, size), f"timm/{name}_{size}.{timm_tag}", size, accuracy
                    )
    for variant, (model, augmentation, decay, dropout, rate, accuracy) in _AUGREG_GOOGLE.items():
        run = f"{model}-i21k-300ep-lr_0.001-aug_{augmentation}-wd_{decay}-do_{dropout}-sd_{dropout}"
        address = f"{_BUCKETS}/vit_models/augreg/{run}"
        yield _release(variant, "augreg_google_i21k", f"{address}.npz", classes=I21K_CLASSES)
        if rate:
            address += f"--imagenet2012-steps_20k-lr_{rate}-res_384.npz"
            yield _release(variant, "augreg_google_imagenet_384", address, 384, accuracy)


def _published() -> Iterator[Release]:
    for variant, tag, source, size, accuracy in _ORIGINAL:
        yield _release(variant, tag, source, size, accuracy, classes=0 if "i21k" in tag else 1000)
    yield from _augreg()
    for variant, source, accuracy in _SAM:
        yield _release(variant, "sam_i1k", source, 224, accuracy)
    for epochs, accuracy in _PLAIN_S16.items():
        address = f"{_BUCKETS}/big_vision/vit_s16_i1k_{epochs}ep.npz"
        yield _release("ViTS16", f"plain_i1k_{epochs}ep", address, 224, accuracy)
    for variant, name, size, *accuracies in _DEIT:
        for kind, accuracy in zip(("", "_distilled"), accuracies, strict=True):
            source = f"timm/deit_{name}{kind}_patch16_{size}.fb_in1k"
            yield _release(variant, _sized(f"deit{kind}_i1k", size), source, size, accuracy)
    for name, (size, accuracy) in _BIT.items():
        variant, repository = f"BiTR{name}", f"timm/resnetv2_{name}_bit.goog_in21k"
        yield _release(variant, "i21k", repository, classes=I21K_CLASSES)
        yield _release(variant, "imagenet", f"{repository}_ft_in1k", size, accuracy)
        yield _release(variant, "i1k", f"{_BUCKETS}/bit_models/BiT-S-R{name}.npz")


def _later_families() -> Iterator[Release]:
    for variant, (name, from_21k, alone) in _DEIT3.items():
        uncropped = conventions.timm_vit(384, deit=True)
        for size in (224,) if variant == "DeiT3H14" else (224, 384):
            source, known = f"timm/deit3_{name}_{size}.fb_", size == 224
            tuned = f"{source}in22k_ft_in1k", size, from_21k if known else None
            yield _release(variant, _sized("imagenet", size), *tuned, preprocessing=uncropped)
            yield _release(variant, _sized("i1k", size), f"{source}in1k", size, alone if known else None)
    for name, accuracy in _NOISY_STUDENT.items():
        variant, source = f"EfficientNet{name}", f"timm/tf_efficientnet_{name.lower()}.ns_jft_in1k"
        yield _release(variant, "noisy_student", source, VARIANTS[variant].image_size[0], accuracy)
    yield _release("EfficientNetL2", "noisy_student_475", "timm/tf_efficientnet_l2.ns_jft_in1k_475", 475)
    for tag, source, names, license, rule in _HEADLESS:
        for variant, name in names.items():
            yield _release(variant, tag, source.format(name), classes=0, license=license, preprocessing=rule)
    clip: dict[str, Any] = dict(classes=0, license="mit", preprocessing=conventions.CLIP)
    yield _release("CLIPL14", "openai_336", "openai/clip-vit-large-patch14-336", 336, **clip)
    for tag, rule in (("siglip", conventions.SIGLIP), ("siglip2", Preprocessing())):
        for variant, (name, *sizes) in _SIGLIP.items():
            for size in sizes:
                source = f"google/{tag}-{name}-{size}"
                yield _release(variant, _sized(tag, size), source, size, classes=0, preprocessing=rule)


def _t2t() -> Iterator[Release]:
    folder = "https://github.com/yitu-opensource/T2T-ViT/releases/download/main"
    shared: dict[str, Any] = dict(license="bsd-3-clause-clear", preprocessing=conventions.T2T)
    for kind, depth, size, accuracy in _T2T:
        tag = _sized("transformer_imagenet" if kind else "imagenet", size)
        source = f"{folder}/{accuracy}_T2T_ViT{kind}_{depth}.pth.tar"
        yield _release(f"T2TViT{depth}", tag, source, size, accuracy, **shared)


def _by_tag(variant: str, published: list[Release]) -> dict[str, Release]:
    own = {release.tag: release for release in published if release.variant == variant}
    short = {}
    for tag, stand_ins in _STAND_INS.items():
        if found := next((own[name] for name in (tag, *stand_ins) if name in own), None):
            short[tag] = dataclasses.replace(found, tag=tag)
    return short | own


_FIRST, _LATER = list(_published()), [*_later_families(), *_t2t()]
_PUBLISHED = _FIRST + _LATER
_CATALOG = {variant: _by_tag(variant, _PUBLISHED) for variant in VARIANTS}


def list_pretrained(variant: str | None = None) -> list[Release]:
    """List the released weights. Nothing is downloaded.

    Args:
        variant: The name of a constructor, such as `"ViTB16"`. By default all variants are listed.

    Returns:
        A list of `kv.checkpoints.Release`.

    Example:

    ```python
    [release.tag for release in kv.list_pretrained("BiTR50x1")]  # ["i21k", "imagenet", "i1k"]
    ```
    """
    if variant is not None:
        check_choice("variant", variant, tuple(VARIANTS))
    return [release for name in ([variant] if variant else VARIANTS) for release in _CATALOG[name].values()]


def tags_of(variant: str) -> list[str]:
    """List the tags of a variant's released weights.

    Args:
        variant: The name of a constructor, such as `"ViTB16"`.

    Returns:
        The strings that the constructor takes as `weights`.
    """
    return [release.tag for release in list_pretrained(variant)]


def default_tag(variant: str, usual: str = "imagenet") -> str:
    """`usual`, or else the first tag of a variant that only a later family released."""
    tags = tags_of(variant)
    is_later = tags and not any(release.variant == variant for release in _FIRST)
    return tags[0] if is_later and usual not in (*tags, "none") else usual


def find_release(variant: str, tag: str) -> Release:
    tags, given = tags_of(variant), option("weights", tag)
    if tag in tags:
        return _CATALOG[variant][tag]
    if "jft" in str(tag).lower():
        cause = f"{given}: Google never released weights pre-trained on JFT-300M, nor that data set."
    elif any(tag in releases for releases in _CATALOG.values()):
        cause = f"No {tag!r} weights were released for {variant}."
    else:
        cause = f"{given} is not a tag of {variant}."
    choices = (
        f"Its tags are {', '.join(map(repr, tags))}" if tags else f"{variant} has no released weights at all"
    )
    random = option("weights", None)
    raise ValueError(f"{cause} {choices}; {random} starts from random values, and a path loads your own.")


def release_at(source: str) -> Release | None:
    """The entry for a repository or address, if there is one."""
    return next((release for release in _PUBLISHED if release.source == source), None)
