"""Made-up examples, written by TFDS's own builders under their own feature definitions."""

import numpy as np

from tests.systems import RECORDS


def prepare(tfds, name, data_dir, splits, fields=lambda split, index: {}):
    """`splits` gives each split's size, and `fields` the values that are not to be random."""
    builder = tfds.builder(name, data_dir=data_dir, file_format=RECORDS)
    rng = np.random.default_rng(0)

    def examples(split):
        for index in range(splits[split]):
            yield index, _random(tfds, builder.info.features, rng) | fields(split, index)

    builder._split_generators = lambda _: {split: examples(split) for split in splits}
    builder.info._disable_shuffling = builder.info.as_proto.disable_shuffling = True
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def _random(tfds, feature, rng):
    kinds = tfds.features
    if isinstance(feature, kinds.Sequence):
        return [_random(tfds, feature.feature, rng) for _ in range(rng.integers(3, 11))]
    if isinstance(feature, kinds.FeaturesDict):
        return {key: _random(tfds, inner, rng) for key, inner in feature.items()}
    if isinstance(feature, kinds.Image):
        shape = [side or default for side, default in zip(feature.shape, (20, 24, 3), strict=True)]
        return np.full(shape, rng.integers(2), "uint8")
    if isinstance(feature, kinds.ClassLabel):
        return int(rng.integers(feature.num_classes))
    if isinstance(feature, kinds.Text):
        return "text"
    if isinstance(feature, kinds.BBoxFeature):
        return kinds.BBox(0.1, 0.1, 0.5, 0.5)
    return rng.uniform(0, 30, feature.shape).astype(feature.np_dtype)
