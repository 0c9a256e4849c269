import io
import struct

import numpy as np
import pytest
import tifffile
from PIL import Image

from keras_vit.data import ImageError, from_arrays, likeness, load_image
from keras_vit.data.images.decode import decode, snapshot, to_array

pytestmark = pytest.mark.one_backend

BANDS = np.random.default_rng(0).integers(0, 256, (20, 24, 13), np.uint8)
RGB, GREY = BANDS[..., :3], BANDS[..., 0]


def tiff(values, **options):
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def by_pillow(image, **options):
    image.save(buffer := io.BytesIO(), "TIFF", **options)
    return buffer.getvalue()


def layouts(values):
    first = np.moveaxis(values, -1, 0)
    grey = {"photometric": "minisblack"}
    with tifffile.TiffWriter(one_by_one := io.BytesIO()) as writer:
        for band in first:
            writer.write(band)
    return [
        tiff(values, planarconfig="contig", **grey),
        tiff(values, planarconfig="contig", tile=(16, 16), compression="zstd", bigtiff=True, **grey),
        tiff(first, planarconfig="separate", compression="lzw", byteorder=">", **grey),
        tiff(first, metadata=None, **grey),
        tiff(first, **grey),
        tiff(values, **grey),
        tiff(values, metadata={"axes": "YXC"}, **grey),
        one_by_one.getvalue(),
        tiff(np.stack([first, first // 2]), imagej=True, metadata={"axes": "ZCYX"}),
        tiff(np.stack([first, first // 2], axis=1), ome=True, metadata={"axes": "CZYX"}, **grey),
    ]


@pytest.mark.parametrize("count", [2, 3, 4, 13])
@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(257), np.float32(1 / 255)], ids=str)
def test_any_number_of_bands_in_any_layout(count, factor):
    for index, file in enumerate(layouts(BANDS[..., :count] * factor)):
        with snapshot(file) as copy:
            np.testing.assert_array_equal(to_array(decode(copy, count)), BANDS[..., :count], str(index))


def test_many_bands_are_valid_but_do_not_fit_a_colour_model():
    file = layouts(BANDS)[0]
    assert len(from_arrays([file], [0]).readable()) == 1
    assert likeness.signature(file).any()
    with pytest.raises(ImageError, match=r"13 bands and the model takes 3.*input_shape"):
        load_image(file)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *(("RGB", x) for x in ("tiff_lzw", "packbits", "tiff_adobe_deflate", "jpeg", "lzma")),
        *(("1", x) for x in ("raw", "group3", "group4")),
        *((x, "tiff_lzw") for x in ("L", "P", "CMYK", "LA", "RGBA", "RGBX", "YCbCr")),
        *((x, "jpeg") for x in ("L", "YCbCr", "CMYK")),
    ],
)
def test_what_pillow_writes_is_read_as_pillow_reads_it(mode, compression):
    file = by_pillow(Image.fromarray(RGB).convert(mode), compression=compression)
    np.testing.assert_array_equal(load_image(file), Image.open(io.BytesIO(file)).convert("RGB"))


def test_white_may_be_zero_and_a_file_may_state_its_bits():
    for file, white in (
        (tiff(255 - GREY, photometric="miniswhite"), None),
        (tiff((255 - GREY).astype(np.uint16) * 4, photometric="miniswhite"), 1020),
        (tiff(np.rint(GREY / 255 * 4095).astype(np.uint16), bitspersample=12), None),
    ):
        np.testing.assert_array_equal(load_image(file, pixel_max=white)[..., 0], GREY)


def test_frames_and_slices_are_no_colours():
    frames = np.moveaxis(BANDS, -1, 0)
    for count, axes in ((3, "ZYX"), (13, "TYX")):
        file = tiff(frames[:count], imagej=True, metadata={"axes": axes})
        np.testing.assert_array_equal(load_image(file), GREY[..., None].repeat(3, axis=-1))
    with pytest.raises(ImageError, match="13 pages"):  # They may as well be bands.
        load_image(tiff(frames, metadata=None))


def test_infrared_that_is_tagged_as_alpha_is_a_band_and_a_mask_is_not():
    values = BANDS[..., :4].copy()
    values[:14, :, 3], values[14, :, 3] = 0, 255  # A border without data, and bright roofs.
    file = tiff(values, photometric="rgb", extrasamples=["unassalpha"])
    np.testing.assert_array_equal(load_image(file), RGB)
    np.testing.assert_array_equal(decode(file, 4), values)
    values[14:, :, 3] = 255
    assert (load_image(tiff(values, photometric="rgb", extrasamples=["unassalpha"]))[:14] == 255).all()
    premultiplied = np.array([[[200, 0, 0, 255], [80, 0, 0, 102], [0, 0, 0, 0]]], np.uint8)
    file = tiff(premultiplied, photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_allclose(load_image(file), [[[200, 0, 0], [233, 153, 153], [255] * 3]], atol=1)


@pytest.mark.parametrize("missing", ["-9999", "nan"])
def test_what_a_map_declares_missing_is_black(missing):
    file = tiff(np.float32([[float(missing), 1, 1]]), extratags=[("GDAL_NODATA", "s", 0, missing)])
    assert load_image(file)[0, :, 0].tolist() == [0, 255, 255]


def test_a_kind_that_is_not_read_is_not_called_damaged():
    with pytest.raises(ImageError, match="16-bit CFA TIFF") as caught:
        load_image(tiff(GREY.astype(np.uint16), photometric="cfa"))
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(("side", "bands"), [(50_000, 2), (9_000, 13)])
def test_a_huge_file_is_refused_from_its_header(side, bands):
    data = bytearray(tiff(BANDS[..., :bands], photometric="minisblack", planarconfig="contig"))
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        for name in ("ImageWidth", "ImageLength"):
            struct.pack_into("<I", data, file.pages.first.tags[name].valueoffset, side)
    with pytest.raises(ImageError, match="more than 178,956,970 pixels"):
        load_image(bytes(data))
