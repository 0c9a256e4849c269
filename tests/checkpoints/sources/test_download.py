"""Downloads by address, against a local server."""

import concurrent.futures
import hashlib
import os
import subprocess
import sys
import threading
import time

import pytest
from huggingface_hub import constants

from keras_vit.checkpoints import CheckpointError, read
from keras_vit.checkpoints.sources.download import download
from tests.checkpoints.samples import VIT, assert_same_arrays, random_checkpoint, save_quietly

pytestmark = pytest.mark.one_backend

PATH = "/imagenet21k+imagenet2012/R50+ViT.npz"


@pytest.fixture
def url(server, tmp_path):
    server.files[PATH] = save_quietly(random_checkpoint(VIT), tmp_path / "served.npz", "npz").read_bytes()
    return server.address + PATH


def cached(tmp_path):
    return [path.name for path in (tmp_path / "cache/downloads").glob("*/*") if path.name != ".lock"]


def test_one_download_then_offline_use(server, url, tmp_path, monkeypatch, capsys):
    sha256 = hashlib.sha256(server.files[PATH]).hexdigest()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"not in the cache.*HF_HUB_OFFLINE"):
        read(url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    checkpoint = read(f"{url}#sha256={sha256}")
    assert (checkpoint.provenance.source, checkpoint.provenance.sha256) == (url, sha256)
    output = capsys.readouterr()
    assert "R50+ViT.npz: 100%" in output.err and not output.out

    assert_same_arrays(read(url).arrays, random_checkpoint(VIT).arrays)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read(f"{url}#sha256={sha256}").config == VIT
    assert server.requests == [("GET", PATH)] and cached(tmp_path) == ["R50+ViT.npz"]


@pytest.mark.parametrize(
    ("send", "cause"),
    [
        (lambda stream, body: stream.write(body[:5000]), "transfer was truncated"),
        (lambda stream, body: stream.write(b"<html>Sign in".ljust(len(body))), "HTML"),
        (lambda stream, body: stream.write(body[:1500] + b"\0" * 8 + body[1508:]), "checksum|CRC"),
    ],
    ids=["cut", "html", "damaged"],
)
def test_a_bad_transfer_is_refused_and_the_next_one_works(server, url, tmp_path, send, cause):
    server.faults[PATH] = send
    with pytest.raises((OSError, CheckpointError), match=cause) as error:
        read(url)
    assert url in str(error.value) and cached(tmp_path) == []
    assert read(url).config == VIT


def test_wrong_hashes_missing_files_and_absurd_lengths(server, url, tmp_path):
    with pytest.raises(CheckpointError, match=f"instead of {'0' * 64}"):
        read(f"{url}#sha256={'0' * 64}")
    with pytest.raises(ValueError, match="64 hexadecimal digits"):
        read(f"{url}#md5=00")
    with pytest.raises(OSError, match=r"Cannot download .*other\.npz: 404 Client Error"):
        read(f"{server.address}/other.npz")
    server.headers[PATH]["Content-Length"] = 10**15
    with pytest.raises(CheckpointError, match="claims 1,000,000,000,000,000 bytes"):
        read(url)
    assert cached(tmp_path) == []


def test_a_cached_file_that_no_longer_has_its_hash_is_fetched_again(server, url):
    sha256 = hashlib.sha256(server.files[PATH]).hexdigest()
    download(url, sha256).write_bytes(b"spoiled")
    assert download(url, sha256).read_bytes() == server.files[PATH]


def test_a_cache_of_the_first_release_is_still_used(server, url, tmp_path):
    folder = tmp_path / "cache/downloads" / hashlib.sha256(url.encode()).hexdigest()[:16]
    folder.mkdir(parents=True)
    (folder / "R50+ViT.npz").write_bytes(server.files[PATH])
    assert read(url).config == VIT and server.requests == []


def stall_until(event):
    def send(stream, body):
        stream.write(body[:100])
        if event.wait(60):
            stream.write(body[100:])

    return send


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_concurrent_downloads_share_one_transfer(server, url, tmp_path):
    go_on = threading.Event()
    server.faults[PATH] = stall_until(go_on)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        reads = [pool.submit(read, url) for _ in range(4)]
        wait_for(lambda: cached(tmp_path) and all(future.running() for future in reads))
        assert "R50+ViT.npz" not in cached(tmp_path)
        go_on.set()
        assert [future.result().config for future in reads] == [VIT] * 4
    assert server.requests == [("GET", PATH)] and cached(tmp_path) == ["R50+ViT.npz"]


def test_a_killed_download_leaves_neither_a_bad_file_nor_a_stale_lock(server, url, tmp_path):
    begun, go_on = threading.Event(), threading.Event()
    server.faults[PATH] = lambda stream, body: (stream.write(body[:100]), begun.set(), go_on.wait(120))
    script = "import sys, keras_vit; keras_vit.checkpoints.read(sys.argv[1])"
    environment = os.environ | {
        "HF_HUB_OFFLINE": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with subprocess.Popen([sys.executable, "-c", script, url], env=environment) as process:
        # The partial file exists before the request is made, and an unspent fault would hit the next one.
        wait_for(lambda: begun.is_set() or process.poll() is not None)
        process.kill()
    go_on.set()
    assert begun.is_set() and process.returncode and "R50+ViT.npz" not in cached(tmp_path)
    assert read(url).config == VIT and cached(tmp_path) == ["R50+ViT.npz"]
