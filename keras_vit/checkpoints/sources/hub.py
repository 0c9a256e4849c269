"""Folders of checkpoint files, on disk or on the Hugging Face Hub, behind one interface."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from keras_vit.checkpoints.errors import CheckpointError
from keras_vit.checkpoints.formats.content import CONFIG, WEIGHTS
from keras_vit.checkpoints.sources.download import has_hash
from keras_vit.storage.files import atomic_path, cache_folder


class Folder:
    revision: str | None = None

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        return sorted(path.name for path in self.path.iterdir())

    def find_unusual(self, name: str) -> Path | None:
        """A file that few checkpoints have."""
        return self.find([name])

    def find(self, names: Sequence[str], optional: bool = False) -> Path | None:
        """The first of `names` that exists. With `optional`, one that is out of reach counts as absent."""
        return next((self.path / name for name in names if (self.path / name).is_file()), None)


class HubRepository(Folder):
    """Files of one commit, fetched as they are asked for. What the cache can answer costs no request.

    Args:
        revision: A branch or tag, which is looked up anew; a commit; or `None` for the cached copy of
            the default branch, if there is one.
        sha256: The hash that the file of weights must have.
    """

    def __init__(self, name: str, revision: str | None = None, sha256: str | None = None) -> None:
        self.name, self.revision, self.hashes = name, revision, {WEIGHTS: sha256} if sha256 else {}
        self._online = False

    def names(self) -> list[str]:
        return []

    def find_unusual(self, name: str) -> Path | None:
        """Asked for along with the config, so that a model that others cached still costs no request."""
        import huggingface_hub

        if self.hashes:
            return None
        cached = huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        if isinstance(cached, str) or not self.find([CONFIG]) or self._online:
            return self.find([name], optional=True)
        return None

    def find(self, names: Sequence[str], optional: bool = False) -> Path | None:
        import huggingface_hub

        names = [name for name in names if name in self.hashes] or names
        cached = {}
        if self.revision is None or re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", self.revision):
            # A path, None if unknown, or a marker if the file is known not to exist.
            look_up = huggingface_hub.try_to_load_from_cache
            cached = {name: look_up(self.name, name, revision=self.revision) for name in names}
        found = next((path for path in cached.values() if isinstance(path, str)), None)
        for name in names:
            if found is None and cached.get(name) is None:
                found = self._download(name, optional)
        if found is None:
            return None
        path = Path(found)
        # Later files must come from the same commit, even if the branch moves meanwhile.
        self.revision = path.parent.name
        self._verify(path)
        return path

    def _download(self, name: str, optional: bool = False, again: bool = False) -> str | None:
        import huggingface_hub
        from huggingface_hub import errors

        self._online = True
        try:
            return huggingface_hub.hf_hub_download(
                self.name, name, revision=self.revision, library_name="keras_vit", force_download=again
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated. Accept its terms on its page of the Hugging Face Hub, then run "
                "`hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} is neither a path here nor a repository you can see on the Hugging Face Hub. "
                "Check the spelling; for a private one, run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} has no revision {self.revision!r}. Give a branch, a tag or a commit after the "
                "@."
            ) from error
        # Failures of the connection come as classes of an HTTP library that differs between hub releases.
        except Exception as error:
            # The hub reports a busy or refusing server as a missing entry, with the answer as its cause.
            answers = [each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError)]
            # Mirrors answer for an absent file without the hub's own error code.
            if (optional or name == CONFIG) and any(each.response.status_code == 404 for each in answers):
                return None
            cause = " ".join(str([*answers, error.__cause__ or error][0]).split())[:300].rstrip(".")
            if answers or getattr(error, "errno", None):
                raise OSError(
                    f"{name} of {self.name} cannot be fetched ({cause}). Fix that, or try again later."
                ) from error
            if optional and isinstance(error, errors.LocalEntryNotFoundError):
                return None
            raise OSError(
                f"{self.name} is not a path here, its {name} is {'damaged' if again else 'not'} in the "
                f"cache, and it cannot be downloaded ({cause}). Go online for one run, or pass a folder that "
                "holds the checkpoint."
            ) from error

    def _blob_name(self, path: Path) -> str:
        """Without symbolic links, as is usual on Windows, the cache forgets it, so the hub is asked once."""
        import huggingface_hub

        if path.is_symlink():
            return os.path.basename(os.readlink(path))
        kept = cache_folder() / "blob_names" / self.name / path.parent.name / path.name
        if kept.is_file():
            return kept.read_text("utf-8")
        name = ""
        with contextlib.suppress(Exception):  # A cached file still loads offline, or from a read-only cache.
            url = huggingface_hub.hf_hub_url(self.name, path.name, revision=self.revision)
            name = huggingface_hub.get_hf_file_metadata(url, library_name="keras_vit").etag or ""
            with atomic_path(kept) as partial:
                partial.write_text(name, "utf-8")
        return name

    def _verify(self, path: Path) -> None:
        """The hub checks only the length of a plain download. It names a large file's blob by its SHA-256."""
        sha256 = self.hashes.get(path.name) or self._blob_name(path)
        if not re.fullmatch(r"[0-9a-f]{64}", sha256) or _is_whole(path, sha256):
            return
        # Other libraries share the cache, so only the hub's own client changes it.
        self._download(path.name, again=True)
        if not _is_whole(path, sha256):
            raise CheckpointError(
                f"{path.name} of {self.name} does not have the SHA-256 hash {sha256}, even after a new "
                "download: it is damaged on the way, or was replaced at its source. Try again later."
            )


def _is_whole(path: Path, sha256: str) -> bool:
    """A SHA-256 repository names its small files by git's hash, which also covers a header."""
    if has_hash(path, sha256):
        return True
    as_git = hashlib.sha256(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: as_git).hexdigest() == sha256
