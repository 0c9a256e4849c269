"""Users' own pipelines as batches."""

import itertools

import grain
import numpy as np
import pytest

from keras_vit.data import InputSpec, from_arrays, prepare_image, streams
from keras_vit.data.streams import Stream, is_stream

pytestmark = pytest.mark.one_backend

SPEC = InputSpec((6, 5))
IMAGES = np.random.default_rng(0).integers(0, 256, (11, 6, 5, 3), "uint8")
LABELS = np.arange(11) % 3


def of_grain(*parts):
    return grain.MapDataset.source(list(zip(*parts, strict=True)))


def of_tf():
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((IMAGES, LABELS))


def of_torch():
    torch = pytest.importorskip("torch")
    tensors = torch.tensor(IMAGES).permute(0, 3, 1, 2).float(), torch.tensor(LABELS)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*tensors), batch_size=4)


SOURCES = {
    "grain": lambda: of_grain(IMAGES, LABELS).batch(4),
    "grain, one by one and one-hot": lambda: of_grain(IMAGES, np.eye(3)[LABELS]),
    "grain, of unknown length": lambda: of_grain(IMAGES, LABELS[:, None]).to_iter_dataset().batch(3),
    "tf.data": lambda: of_tf().batch(4),
    "tf.data, dicts": lambda: of_tf().filter(lambda *_: True).map(lambda x, y: {"image": x, "label": y}),
    "torch, channels first": of_torch,
}


@pytest.mark.parametrize("name", SOURCES)
def test_any_pipeline_gives_its_images_in_order_from_any_step(name, monkeypatch):
    source = SOURCES[name]()
    stream = Stream(source, SPEC, 3)
    assert is_stream(source) and stream.labelled and not stream.multi_label and stream.count in (11, 12)
    monkeypatch.setattr(streams, "_QUICK_READ", 12)  # The later starts skip whole passes.
    for start, index in itertools.product((0, 1, 3, 9), (0, 1)):
        batches = stream.training_batches(batch_size=6, start_step=start, shard=(index, 2))
        for step, (images, targets, weights) in enumerate(itertools.islice(batches, 3), start):
            rows = (6 * step + 3 * index + np.arange(3)) % 11
            np.testing.assert_array_equal(images, IMAGES[rows])
            np.testing.assert_array_equal(targets, np.eye(3)[LABELS[rows]])
            assert weights.tolist() == [1, 1, 1]
    images, _, weights = map(np.concatenate, zip(*stream.evaluation_batches(batch_size=8), strict=True))
    np.testing.assert_array_equal(images[:11], IMAGES)
    assert weights.tolist() == [1] * 11 + [0] * 5
    sample = stream.for_probe(6, "abc", multi_label=False)
    assert sample.labels.tolist() == LABELS[::2].tolist() and (sample.image(1) == IMAGES[2]).all()


def test_images_are_resized_and_rescaled_as_the_model_needs():
    for spec in (InputSpec((4, 4)), InputSpec((6, 5), rescale=True)):
        images, _, weights = next(iter(Stream(of_grain(IMAGES, LABELS, LABELS / 2).batch(2), spec, 3)))
        np.testing.assert_allclose(images, [prepare_image(image, spec) for image in IMAGES[:2]], atol=1e-6)
        assert weights.tolist() == [0, 0.5]


def test_an_endless_pipeline_has_no_count(monkeypatch):
    monkeypatch.setattr(streams, "_QUICK_READ", 30)
    endless = of_grain(IMAGES, LABELS).repeat().batch(4)
    assert Stream(endless, SPEC, 3).is_endless
    assert Stream(endless.to_iter_dataset(), SPEC, 3).count is None
    assert not any(map(is_stream, (IMAGES, [], "photos", from_arrays(IMAGES, LABELS))))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: of_grain(IMAGES, LABELS + 1), "index from 0 to 2"),
        (lambda: of_grain(IMAGES, LABELS - 1), "index from 0 to 2"),
        (lambda: of_grain(IMAGES, np.eye(4)[LABELS]), r"labels of shape \(11, 4\)"),
        (lambda: of_grain(IMAGES, ["cat"] * 11), "'cat'"),
        (lambda: of_grain(["a.jpg"] * 11, LABELS), "decoded images"),
        (lambda: of_grain(IMAGES, LABELS, IMAGES), "sample weight"),
        (lambda: of_grain(IMAGES).map(lambda x: {"photo": x[0]}), r"keys \['photo'\]"),
    ],
)
def test_what_cannot_be_read_is_named(source, message):
    with pytest.raises(ValueError, match=message):
        list(Stream(source().batch(11), SPEC, 3))


def test_rescaled_pixels_are_refused_unless_they_are_one_dark_image():
    Stream(of_grain(np.concatenate([IMAGES[:1] / 255, IMAGES[1:]]), LABELS), SPEC, 3)
    with pytest.raises(ValueError, match=r"must be 0\.\.255.*ToTensor"):
        Stream(of_grain(IMAGES / 255, LABELS), SPEC, 3)
