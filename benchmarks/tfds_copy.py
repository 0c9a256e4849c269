"""Build EuroSAT with TFDS's own builder from local files, and check what `from_vtab` reads of it.

    python -m benchmarks.tfds_copy --data=FOLDER --data_dir=tfds

FOLDER holds 2750/ and vtab1k/, as for `benchmarks.paper`. Nothing is downloaded. Afterwards, give the same
`--data_dir` to `keras-vit vtab --tasks=eurosat`, or to `examples/train_tpu.py --data=eurosat`.
"""

import argparse
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

import keras_vit as kv


def build(data: Path, data_dir: Path) -> None:
    """The builder takes `data` for the archive that it has downloaded and extracted."""
    with (
        mock.patch.object(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True),
        mock.patch.object(tfds.download.DownloadManager, "download_and_extract", return_value=data),
    ):
        tfds.builder("eurosat/rgb", data_dir=data_dir, file_format="array_record").download_and_prepare()


def check(data: Path, data_dir: Path) -> None:
    """VTAB's two slices must have the pixels and labels of the listed files, in their order."""
    slices = kv.data.from_vtab("eurosat", data_dir=data_dir, download=False)
    for split, images in zip(("train", "test"), slices, strict=True):
        rows = [line.split() for line in (data / f"vtab1k/eurosat_{split}.txt").read_text().splitlines()]
        np.testing.assert_array_equal(images.labels, [int(label) for _, label in rows])
        for index, (name, _) in enumerate(rows):
            with Image.open(data / name) as file:
                np.testing.assert_array_equal(images.image(index), file, err_msg=name)
        print(f"{split}: {len(rows):,} images have the pixels and labels of their files.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--data_dir", type=Path, required=True, help="TFDS's folder")
    args = parser.parse_args()
    for needed in ("2750", "vtab1k"):
        if not (args.data / needed).is_dir():
            parser.error(f"{args.data} has no folder {needed}; --help says what it must hold.")
    build(args.data, args.data_dir)
    check(args.data, args.data_dir)


if __name__ == "__main__":
    main()
