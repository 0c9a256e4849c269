import dataclasses
import math

import keras
import pytest

import keras_vit as kv
from keras_vit.config import VARIANTS, variant_of
from keras_vit.loading import CONSTRUCTORS
from keras_vit.models import cost
from keras_vit.models.graph.lookup import named_weights
from keras_vit.models.shapes import weight_shapes

pytestmark = pytest.mark.one_backend

# At 224 px with 1,000 classes; from the tests of Google's repositories, or derived from their code.
PARAMETERS = dict(
    ViTTi16=5_717_416, ViTS32=22_878_952, ViTS16=22_050_664, ViTB32=88_224_232, ViTB16=86_567_656,
    ViTB8=86_576_872, ViTL32=306_535_400, ViTL16=304_326_632, ViTH14=632_045_800, RViTTi16=6_337_704,
    R26ViTS32=36_431_912, R26ViTB32=101_383_976, R50ViTB32=110_945_832, R50ViTB16=98_659_112,
    R50ViTL32=328_994_856, R50ViTL16=316_483_624, BiTR50x1=25_549_352, BiTR50x2=97_988_712,
    BiTR50x3=217_319_080, BiTR101x1=44_541_480, BiTR101x3=387_934_888, BiTR152x1=60_185_128,
    BiTR152x2=236_335_208, BiTR152x4=936_533_224, BiTR200x3=568_633_000,
)  # fmt: skip
# timm's counts. Ours add the zeros that it leaves out: DeiT III's class position, DINOv3's key biases and
# CLIP's patch bias. Its So400m has no class token.
LATER = dict(
    ViTS8=22_055_272, ViTSo400m14=413_595_352 + 2 * 1152, DeiT3S16=22_059_496 + 384,
    DeiT3B16=86_585_320 + 768, DeiT3L16=304_374_760 + 1024, DeiT3H14=632_126_440 + 1280,
    DINOv2S14=22_013_800, DINOv2B14=86_493_928, DINOv2L14=304_252_904, DINOv2G14=1_136_306_664,
    DINOv3S16=21_981_160 + 12 * 384, DINOv3S16Plus=29_077_480 + 12 * 384, DINOv3B16=86_428_648 + 12 * 768,
    DINOv3L16=304_153_576 + 24 * 1024, DINOv3H16Plus=841_872_360 + 32 * 1280, CLIPB32=88_225_000 + 768,
    CLIPB16=86_568_424 + 768, CLIPL14=304_204_776 + 1024,
)  # fmt: skip
# What the authors' code trains with the performer, and the GMACs that they print for each kind of stem.
T2T = dict(
    T2TViT7=(4_255_694, 1.1, None), T2TViT10=(5_834_702, 1.5, None), T2TViT12=(6_887_374, 1.8, None),
    T2TViT14=(21_465_806, 4.8, 6.1), T2TViT19=(39_085_070, 8.5, 9.8), T2TViT24=(64_000_974, 13.8, 15.0),
)  # fmt: skip
# timm's counts, which leave out batch norm's statistics.
LATER |= dict(
    EfficientNetB0=5_288_548, EfficientNetB1=7_794_184, EfficientNetB2=9_109_994, EfficientNetB3=12_233_232,
    EfficientNetB4=19_341_616, EfficientNetB5=30_389_784, EfficientNetB6=43_040_704,
    EfficientNetB7=66_347_960, EfficientNetL2=480_309_308,
)  # fmt: skip
# The paper's Table 6: epochs on 303 million images, exaFLOPs by formula, and as printed.
TABLE_6 = [
    ("ViTB32", 7, 56.1, 55), ("ViTB16", 7, 223.5, 224), ("ViTL32", 7, 195.7, 196), ("ViTL16", 7, 783.3, 783),
    ("ViTL16", 14, 1566.7, 1567), ("ViTH14", 14, 4258.0, 4262), ("BiTR50x1", 7, 52.0, 50),
    ("BiTR50x2", 7, 205.1, 199), ("BiTR101x1", 7, 99.3, 96), ("BiTR152x1", 7, 146.5, 141),
    ("BiTR152x2", 7, 583.0, 563), ("BiTR152x2", 14, 1166.1, 1126), ("BiTR200x3", 14, 3419.4, 3306),
    ("R50ViTB32", 7, 107.6, 106), ("R50ViTB16", 7, 274.1, 274), ("R50ViTL32", 7, 247.1, 246),
    ("R50ViTL16", 7, 834.1, 859), ("R50ViTL16", 14, 1668.1, 1668),
]  # fmt: skip


def test_later_variants_have_timms_counts():
    assert {*PARAMETERS, *LATER, *T2T} == set(VARIANTS)
    for variant, count in LATER.items():
        assert (cost(VARIANTS[variant]).parameters, variant_of(VARIANTS[variant])) == (count, variant)


@pytest.mark.parametrize("variant", [*PARAMETERS, "DINOv3S16Plus"])
def test_parameter_counts_equal_the_reference(variant):
    # The scope gives variables their shapes and no values.
    with keras.StatelessScope(initialize_variables=False):
        model = CONSTRUCTORS[variant](weights=None)
    # Or Keras would draw them when the next such scope ends.
    keras.backend.clear_session(free_memory=False)
    config = VARIANTS[variant]
    assert model.count_params() == cost(config).parameters == (PARAMETERS | LATER)[variant]
    assert {name: tuple(v.shape) for name, v in named_weights(model).items()} == weight_shapes(config)
    assert variant_of(dataclasses.replace(config, image_size=448, classes=3)) == variant


@pytest.mark.parametrize("variant", T2T)
def test_t2t_vits_train_what_their_authors_train(variant):
    count, *printed = T2T[variant]
    for kind, fewer, gmacs in zip(("performer", "transformer"), (0, 384), printed, strict=True):
        config = dataclasses.replace(VARIANTS[variant], tokens_to_token=kind)
        frozen = 197 * config.width + 2 * 32 * 64 * (kind == "performer")
        assert (cost(config).parameters - frozen, variant_of(config)) == (count - fewer, variant)
        assert gmacs is None or cost(config).macs / 1e9 == pytest.approx(gmacs, rel=0.05)
        if variant == "T2TViT7":
            model = kv.T2TViT7(weights=None, tokens_to_token=kind)
            model.trainable = False
            model.trainable = True
            assert sum(math.prod(each.shape) for each in model.trainable_weights) == count - fewer


def test_options_change_the_count_as_the_reference_says():
    b16 = VARIANTS["ViTB16"]
    assert cost(dataclasses.replace(b16, image_size=384)).parameters == 86_859_496
    assert cost(dataclasses.replace(b16, pre_logits=True)).parameters == 86_567_656 + 768 * 769
    assert cost(dataclasses.replace(b16, pooling="avg")).parameters == 86_567_656 - 2 * 768


@pytest.mark.parametrize(("variant", "epochs", "formula", "printed"), TABLE_6)
def test_training_flops_reproduce_table_6(variant, epochs, formula, printed):
    exaflops = cost(VARIANTS[variant]).training_flops(303e6 * epochs) / 1e18
    assert exaflops == pytest.approx(formula, abs=0.051)
    assert exaflops == pytest.approx(printed, rel=0.045)
