"""The kinds of image file that are read, and those that must be converted first."""

import os

IMAGE_SUFFIXES = frozenset(
    [
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
        *(".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif"),
    ]
)
# Images that we cannot read, by what converts them.
_CONVERTERS = {
    "DICOM files, with pydicom or dcmj2pnm": ".dcm .dicom .ima",
    "volumes, one slice at a time, with nibabel or SimpleITK": ".nii .nii.gz .nrrd .mha .mhd",
    "camera raw files, with rawpy or darktable": ".cr2 .cr3 .nef .arw .dng .raf .orf .rw2 .pef",
    "microscope files, with Bio-Formats or OpenSlide": ".czi .nd2 .lif .lsm .svs .ndpi .mrxs",
    "pictures, with ImageMagick": ".psd .xcf .svg .exr .hdr .jxl .tga .pcx .dds .fits",
}
UNREADABLE = {suffix: how for how, suffixes in _CONVERTERS.items() for suffix in suffixes.split()}
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def suffix_of(name: str) -> str:
    return name[-7:] if name.lower().endswith(".nii.gz") else os.path.splitext(name)[1]
