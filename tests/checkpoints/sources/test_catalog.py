import inspect
import re

import pytest

from keras_vit.checkpoints import list_pretrained
from keras_vit.checkpoints.reading import read_release
from keras_vit.checkpoints.sources.catalog import default_tag, tags_of
from keras_vit.config import VARIANTS
from keras_vit.loading import CONSTRUCTORS
from keras_vit_cli import models
from keras_vit_cli.main import build_parser

pytestmark = pytest.mark.one_backend

RELEASES = {(release.variant, release.tag): release for release in list_pretrained()}
HEADLESS = re.compile("dino|registers|mae|siglip|openai")


def test_short_tags_prefer_the_papers_release_at_its_lowest_resolution():
    expected = {
        ("ViTB16", "imagenet"): "google/vit-base-patch16-224",
        ("ViTB16", "i21k"): "google/vit-base-patch16-224-in21k",
        ("ViTL16", "i21k"): "google/vit-large-patch16-224-in21k",
        ("ViTL16", "imagenet"): "google/vit-large-patch16-224",
        ("ViTB32", "imagenet"): "google/vit-base-patch32-384",
        ("R50ViTB16", "imagenet"): "timm/vit_base_r50_s16_384.orig_in21k_ft_in1k",
        ("ViTS16", "imagenet"): "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
        ("ViTS16", "i21k"): "timm/vit_small_patch16_224.augreg_in21k",
        ("R50ViTL32", "imagenet"): "timm/vit_large_r50_s32_224.augreg_in21k_ft_in1k",
    }
    assert {key: RELEASES[key].source for key in expected} == expected


def test_only_files_that_were_seen_are_pinned():
    assert len(RELEASES) == len(list_pretrained())
    for release in RELEASES.values():
        assert release.verified == bool(release.revision) == bool(release.sha256)
        assert (release.classes == 1000) == ("i21k" not in release.tag and not HEADLESS.match(release.tag))
    assert [key for key, release in RELEASES.items() if release.verified] == [
        ("ViTB16", "i21k"),
        ("ViTB16", "imagenet"),
        ("ViTB16", "mae"),
        ("ViTB16", "siglip"),
        ("ViTL16", "i21k"),
        ("DINOv2S14", "dinov2"),
    ]


def test_restricted_licences_are_marked(capsys):
    restricted = {(release.tag, release.license) for release in RELEASES.values() if release.restricted}
    assert restricted == {("mae", "cc-by-nc-4.0"), ("dinov3", "dinov3-license")}
    assert {release.license for release in RELEASES.values() if not release.restricted} == {
        "apache-2.0",
        "mit",
        "bsd-3-clause-clear",
    }
    for arguments, text in ((["models"], "mae (restricted)"), (["models", "ViTB16"], "nc-4.0 (restricted)")):
        models.run(build_parser().parse_args(arguments))
        assert text in capsys.readouterr().out


def test_a_later_variant_needs_no_argument():
    defaults = {
        variant: inspect.signature(make).parameters["weights"].default
        for variant, make in CONSTRUCTORS.items()
    }
    assert list(defaults.values())[:25] == ["imagenet"] * 25
    for variant, tag in list(defaults.items())[25:]:
        assert tag in tags_of(variant) and default_tag(variant, "i21k") == tag
    assert (defaults["DINOv2S14"], defaults["DeiT3B16"]) == ("dinov2", "imagenet")


def test_weights_that_do_not_exist_are_explained():
    assert [variant for variant in VARIANTS if not tags_of(variant)] == [
        *("R50ViTB32", "R50ViTL16", "BiTR50x2", "BiTR152x1", "BiTR200x3")
    ]
    for variant, tag, message in [
        ("ViTL16", "JFT-300M", "never released weights pre-trained on JFT.*Its tags are 'i21k', 'imagenet'"),
        ("ViTH14", "imagenet", "No 'imagenet' weights were released for ViTH14. Its tags are 'i21k', 'mae';"),
        ("ViTB16", "imagenett", "not a tag of ViTB16"),
        ("BiTR200x3", "imagenet", "no released weights at all; weights=None"),
        ("ViT-B", "i21k", 'variant="ViT-B" is not known'),
    ]:
        with pytest.raises(ValueError, match=message):
            read_release(variant, tag)
