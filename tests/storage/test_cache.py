import hashlib
import os
import warnings

import numpy as np
import pytest

from keras_vit.storage import cache as module
from keras_vit.storage.cache import Cache
from tests.stand_in_bucket import Bucket

pytestmark = pytest.mark.one_backend

ENTRIES = {hashlib.sha256(bytes([i])).digest(): bytes([i]) * 100 for i in range(9)}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_VIT_CACHE", str(tmp_path))
    monkeypatch.setattr(module, "_FILE_BYTES", 3 * 132)
    return tmp_path / "features"


def fill(folder=None, identity="model"):
    with Cache(folder, identity) as cache:
        for key, value in ENTRIES.items():
            cache.put(key, value)


def read(folder=None, identity="model"):
    with Cache(folder, identity) as cache:
        return dict(cache.get(ENTRIES))


def test_entries_serve_their_own_identity_on_a_disk_or_in_a_bucket(tmp_path):
    Bucket.empty()
    for folder in (None, tmp_path / "a [b]", "standin://bucket/labels"):
        assert read(folder) == {}
        fill(folder), fill(folder)
        assert read(folder) == ENTRIES and read(folder, "other") == {}


def test_any_damage_is_a_miss_that_the_next_run_mends(root):
    fill()
    path, random = next(root.glob("*/*")), np.random.default_rng(0)
    good = path.read_bytes()
    flipped = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in random.permutation(len(good))[:40]]
    for damaged in (*flipped, b"", good[:50], good[:-1], good + b"0", bytes(len(good))):
        path.write_bytes(damaged)
        assert len(found := read()) == 6 and found.items() <= ENTRIES.items()
    fill()
    assert read() == ENTRIES


@pytest.mark.skipif(os.name != "posix", reason="modes and size limits are POSIX's")
def test_it_is_private_and_a_full_disk_gives_its_reason_once(root):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with warnings.catch_warnings(record=True, action="always") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
        try:
            fill()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert ["File too large" in str(each.message) for each in caught] == [True] and not list(root.glob("*/*"))
    fill()
    assert {path.stat().st_mode & 0o777 for path in (root, *root.rglob("*"))} == {0o700, 0o600}


def test_pruning_deletes_our_longest_unused_files_and_nothing_else(root, tmp_path, monkeypatch):
    for age, name in enumerate("abc"):
        before = set(root.glob("*/*"))
        fill(None, name), fill(tmp_path / "own", name)
        for path in set(root.glob("*/*")) - before:
            os.utime(path, (age, age))
    (mine := path.with_name("mine.entries")).write_bytes(bytes(9999))
    for path in (mine, *tmp_path.glob("own/*/*")):
        os.utime(path, (0, 0))
    monkeypatch.setattr(module, "_MAX_BYTES", 2 * 9 * 132)
    assert [read(None, name) for name in "abc"] == [ENTRIES, {}, ENTRIES]
    monkeypatch.setattr(module, "_MAX_BYTES", 0)
    assert read(None, "a") == read(None, "c") == read(tmp_path / "own", "a") == ENTRIES
    assert mine.exists() and len(list(tmp_path.glob("own/*/*"))) == 9


def test_the_pictures_of_the_first_release_are_removed(root):
    names = [f"thumbnails_32_32_default/{'a' * 32}.npy", f"{'b' * 32}/{'c' * 32}.npy", f"{'b' * 32}/mine.npy"]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    read()
    assert [path.name for path in root.rglob("*")] == ["b" * 32, "mine.npy"]
