"""The released weights of releases.csv. A tag keeps its source; add new tags instead."""

from __future__ import annotations

import csv
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources

from keras_vit._utils.checks import check_choice
from keras_vit._utils.options import option
from keras_vit.checkpoints.formats import conventions
from keras_vit.config import VARIANTS, Preprocessing


@dataclass(frozen=True, kw_only=True)
class Release:
    """One published checkpoint, as `list_pretrained` describes it.

    Attributes:
        variant: The name of its constructor, such as `"ViTB16"`.
        tag: The value of `weights=` that loads it.
        source: A repository on the Hugging Face Hub, or the URL of a file.
        revision: The repository's commit. Only `verified` entries are pinned; the others load the cached
            copy, or else what the repository's main branch holds that day.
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


# What the column `preprocessing` of releases.csv stands for, at an image size.
_PREPROCESSING: dict[str, Callable[[int], Preprocessing]] = {
    "vit": lambda _: Preprocessing(),
    "google": lambda _: conventions.GOOGLE,
    "big_vision": conventions.big_vision,
    "timm_vit": conventions.timm_vit,
    "timm_deit": lambda size: conventions.timm_vit(size, deit=True),
    "timm_deit_uncropped": lambda _: conventions.timm_vit(384, deit=True),
    "timm_bit": conventions.timm_bit,
    "timm_efficientnet": conventions.timm_efficientnet,
    "squashed": lambda _: conventions.SQUASHED,
    "dino": lambda _: conventions.DINO,
    "siglip": lambda _: conventions.SIGLIP,
    "clip": lambda _: conventions.CLIP,
    "t2t": lambda _: conventions.T2T,
}
_RESTRICTED = ("cc-by-nc-4.0", "dinov3-license")

# The short tags of a variant that the paper lacks, or released at 384 px only, take the first of these.
_STAND_INS = {
    "i21k": ("augreg_i21k",),
    "imagenet": ("imagenet_384", "augreg_imagenet", "noisy_student"),
    "imagenet_384": ("augreg_imagenet_384",),
}


def _release(row: dict[str, str]) -> Release:
    """Only the files that were seen have a revision and a hash."""
    return Release(
        variant=row["variant"],
        tag=row["tag"],
        source=row["source"],
        revision=row["revision"] or None,
        sha256=row["sha256"] or None,
        license=row["license"],
        image_size=int(row["image_size"]),
        classes=int(row["classes"]),
        preprocessing=_PREPROCESSING[row["preprocessing"]](int(row["image_size"])),
        accuracy=float(row["accuracy"]) if row["accuracy"] else None,
        verified=bool(row["sha256"]),
        restricted=row["license"] in _RESTRICTED,
    )


def _by_tag(variant: str, published: list[Release]) -> dict[str, Release]:
    own = {release.tag: release for release in published if release.variant == variant}
    short = {}
    for tag, stand_ins in _STAND_INS.items():
        if found := next((own[name] for name in (tag, *stand_ins) if name in own), None):
            short[tag] = dataclasses.replace(found, tag=tag)
    return short | own


_ROWS = resources.files(__package__).joinpath("releases.csv").read_text("utf-8").splitlines()
_PUBLISHED = [_release(row) for row in csv.DictReader(_ROWS)]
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
    return [release.tag for release in list_pretrained(variant)]


def default_tag(variant: str, usual: str = "imagenet") -> str:
    """`usual`, or else the first tag of a variant that only a later family released."""
    tags = tags_of(variant)
    is_later = tags and "i21k" not in tags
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
