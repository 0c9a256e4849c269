"""What other systems lack, as reasons to skip, and their rules, imitated."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"
RECORDS = "array_record" if sys.platform == "linux" else "tfrecord"
needs_array_record = pytest.mark.skipif(RECORDS == "tfrecord", reason="TFDS brings ArrayRecord on Linux only")
RECORD_FORMATS = ["tfrecord", pytest.param("array_record", marks=needs_array_record)]


def not_on_windows(lacks):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {lacks}")


def _can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            os.symlink(folder, link := os.path.join(folder, "link"))
        except OSError:
            return False
        return os.path.islink(link)


needs_links = pytest.mark.skipif(not _can_link(), reason="this account cannot make symbolic links")


def hold_open(monkeypatch, path, tries=float("inf")):
    """As on Windows, the file cannot be moved or replaced, for that many tries."""
    real, refused = os.replace, []

    def replace(source, target):
        if len(refused) < tries and path.exists() and any(path == Path(x) for x in (source, target)):
            refused.append(error := PermissionError(13, "Access is denied"))
            error.winerror = 5
            raise error
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr("keras_vit.storage.files._PATIENCE_SECONDS", 0 if tries == float("inf") else 60)
    return refused


def slashed(path):
    return os.fspath(path).replace(os.sep, "/")
