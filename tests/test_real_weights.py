"""The released weights against transformers, which reads the same files."""

import math
import warnings

import keras
import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit.labels import imagenet_names, imagenet_wnids
from tests.tiny import run

pytestmark = pytest.mark.real_weights


@pytest.fixture(scope="module")
def photos(shared_data):
    return sorted((shared_data / "imagenet").iterdir())


def theirs(model, kind, photos, **options):
    """What transformers makes of the same photos, from its own preprocessing on."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    provenance = kv.metadata_of(model).provenance
    source = {"pretrained_model_name_or_path": provenance.source, "revision": provenance.revision}
    size = dict(zip(("height", "width"), model.input_shape[1:3], strict=True))
    processor = transformers.ViTImageProcessorPil.from_pretrained(**source, size=size)
    inputs = processor([kv.load_image(photo) for photo in photos], return_tensors="pt")
    with torch.no_grad():
        model = getattr(transformers, kind).from_pretrained(**source, attn_implementation="eager")
        return model(**inputs, **options)


def assert_close(ours, expected, record_property):
    record_property("largest_difference", float(np.abs(ours - expected.numpy()).max()))
    np.testing.assert_allclose(ours, expected, atol=1e-3, rtol=0)


def test_imagenet_logits_equal_transformers(photos, record_property):
    model = kv.ViTB16(classifier_activation=None)
    expected = theirs(model, "ViTForImageClassification", photos[::100]).logits
    assert_close(run(model, kv.prepare(model, photos[::100])), expected, record_property)


@pytest.mark.one_backend
def test_classify_names_photos_as_transformers_does(photos):
    # benchmarks/speed/commands.py runs all 250.
    model, some = kv.ViTB16(), photos[::32]
    expected = theirs(model, "ViTForImageClassification", some).logits.topk(5).indices.tolist()
    assert [[index for index, _, _ in result.top] for result in kv.classify(model, some)] == expected
    truth = [int(photo.name[:3]) for photo in photos]
    assert [imagenet_wnids()[index] for index in truth] == [photo.name.split("_")[1] for photo in photos]
    assert [n.split(",")[0] for n in kv.metadata_of(model).class_names] == [
        n.split(",")[0] for n in imagenet_names()
    ]


@pytest.mark.parametrize(
    ("variant", "size"),
    [
        ("ViTB16", (256, 128)),
        pytest.param("ViTB16", (224, 976), marks=pytest.mark.one_backend),
        pytest.param("ViTL16", (224, 224), marks=pytest.mark.one_backend),
    ],
)
def test_21k_features_equal_transformers(variant, size, photos, record_property):
    with pytest.warns(UserWarning, match="no usable head"):
        model = getattr(kv, variant)(weights="i21k", input_shape=(*size, 3))
    expected = theirs(model, "ViTModel", photos[:1], interpolate_pos_encoding=True)
    assert_close(run(model, kv.prepare(model, photos[:1])), expected.pooler_output, record_property)
    with pytest.raises(ValueError, match="no head"):
        kv.classify(model, photos[0])


@pytest.mark.filterwarnings("error:.*usable head")
@pytest.mark.parametrize(
    ("source", "processor", "kind", "options"),
    [
        ("facebook/dinov2-small", "Bit", "Dinov2Model", {}),
        ("google/siglip-base-patch16-224", "Siglip", "SiglipVisionModel", {}),
        ("facebook/vit-mae-base", "ViT", "ViTMAEModel", {"mask_ratio": 0.0}),
    ],
)
def test_later_families_embed_as_transformers_does(source, processor, kind, options, photos, record_property):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, some = kv.load_pretrained(source), photos[::125]
    revision = kv.metadata_of(model).provenance.revision
    prepare = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(
        source, revision=revision
    )
    peer = getattr(transformers, kind).from_pretrained(source, revision=revision, **options)

    def expected(**sizes):
        with torch.no_grad():
            output = peer(
                **prepare([Image.open(photo).convert("RGB") for photo in some], return_tensors="pt", **sizes)
            )
        return output.get("pooler_output", output.last_hidden_state[:, 0])

    assert_close(kv.embed(model, some), expected(), record_property)
    if kind == "Dinov2Model":
        # The photo covers 128x224, which is the crop over 0.875.
        some = some[:1]
        height, width, _ = kv.load_image(some[0]).shape
        size = {"height": 224 * height // width, "width": 224}
        wide = expected(size=size, crop_size={"height": 112, "width": 196})
        assert_close(kv.embed(kv.with_resolution(model, (112, 196)), some), wide, record_property)


@pytest.mark.backends("torch")
def test_plain_fit_starts_at_ln_10_and_halves_it(shared_data):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no usable head")
        model = kv.ViTB16(weights="i21k", classes=10, input_shape=(64, 64, 3))
    with np.load(shared_data / "cifar10.npz") as cifar:
        x, y = kv.prepare(model, cifar["x_train"][:16]), cifar["y_train"][:16]
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=1)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    assert model.test_on_batch(x[:4], y[:4]) == pytest.approx(math.log(10), abs=1e-5)
    losses = model.fit(x, y, batch_size=4, epochs=6, shuffle=False, verbose=0).history["loss"]
    assert min(losses) < math.log(10) / 2
