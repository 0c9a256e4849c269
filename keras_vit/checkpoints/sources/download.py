"""Files fetched by address into a cache that only ever holds whole, checked files."""

from __future__ import annotations

import contextlib
import hashlib
import re
import urllib.parse
from pathlib import Path
from typing import Any

import filelock

from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.any_file import open_container
from keras_vit.checkpoints.errors import CheckpointError, blaming
from keras_vit.storage.files import atomic_path, cache_folder


def _stamp(path: Path, sha256: str) -> Path:
    """An empty file whose existence says that this very file was seen to have this hash."""
    status = path.stat()
    return cache_folder() / "verified" / f"{sha256}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _remember(stamp: Path) -> None:
    # A read-only cache still works; its files are hashed at every load.
    with contextlib.suppress(OSError):
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()


def has_hash(path: Path, sha256: str) -> bool:
    """Hashes the file once, and again only after it changes."""
    stamp = _stamp(path, sha256)
    if stamp.exists():
        return True
    with path.open("rb") as file:
        matches = hashlib.file_digest(file, "sha256").hexdigest() == sha256
    if matches:
        _remember(stamp)
    return matches


def _check_length(response: Any, **_: Any) -> None:
    limits.at_most("bytes", int(response.headers.get("Content-Length", 0)), limits.DOWNLOAD_BYTES)


def _damage_of(path: Path) -> str | None:
    """Most addresses have no known hash, but a page or a damaged archive can still be kept out."""
    try:
        if archive := open_container(path).archive:
            archive.verify()
    except CheckpointError as error:
        return str(error)  # Its traceback would keep the file open, and Windows could not delete that.
    return None


def _fetch(url: str, path: Path, sha256: str | None) -> None:
    import pooch

    # The hub's bar, so that one switch silences both kinds of download.
    from huggingface_hub.utils import tqdm

    # `pooch.retrieve` would cache a sign-in page, and leave a file that only its owner can read.
    with atomic_path(path) as partial, tqdm(desc=path.name, total=1, unit="B", unit_scale=True) as bar:
        transfer = pooch.HTTPDownloader(bar, limits.MIB, timeout=60, hooks={"response": _check_length})
        try:
            with blaming(url):
                transfer(url, partial, None)
        except OSError as error:
            cause = "the transfer was truncated" if "IncompleteRead" in str(error) else error
            raise OSError(
                f"Cannot download {url}: {cause}. Nothing was cached. Check the address and the connection "
                "and try again, or download the file yourself and pass its path."
            ) from error
        digest = pooch.file_hash(str(partial))
        if sha256 and digest != sha256:
            raise CheckpointError(
                f"{url} has the SHA-256 hash {digest} instead of {sha256}: it was damaged on the way, or "
                "replaced at its source. Nothing was cached; try again."
            )
        if damage := _damage_of(partial):
            raise CheckpointError(damage.replace(str(partial), url))
    _remember(_stamp(path, digest))


def download(url: str, sha256: str | None = None) -> Path:
    """The cached copy of a file of weights, fetched first if there is none."""
    from huggingface_hub import constants

    name = re.sub(r"[^\w.+-]", "_", urllib.parse.urlsplit(url).path.rpartition("/")[2])[-150:].lstrip(".")
    path = cache_folder() / "downloads" / hashlib.sha256(url.encode()).hexdigest()[:16] / (name or "weights")

    def cached() -> bool:
        return path.is_file() and (sha256 is None or has_hash(path, sha256))

    if cached():
        return path
    if constants.HF_HUB_OFFLINE:
        raise OSError(
            f"{url} is not in the cache, {cache_folder()}, and HF_HUB_OFFLINE is set. Unset it for one run, "
            "or download the file yourself and pass its path."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.parent / ".lock"):
        if not cached():
            for left_by_a_killed_process in path.parent.glob(".*.partial*"):
                left_by_a_killed_process.unlink(missing_ok=True)
            _fetch(url, path, sha256)
    return path
