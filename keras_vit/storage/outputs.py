"""The one way to write a result outside a run folder: claim its files first, then publish them together.

A file is ours while it bears our seal, a hash of its purpose, its path and its content. So a file that was
edited, moved here, or written for something else is the user's, whatever it looks like.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from keras_vit._utils.options import option
from keras_vit.storage.files import cache_folder, replace, when_closed

Location = str | os.PathLike[str]

_ATTRIBUTE = "user.keras_vit"
# A hidden folder beside the result. It holds a "lock" and the "new" files, which are renamed "ready" once the
# earlier ones have all moved into "old".
_STAGE = ".keras_vit.{}.partial"


class Output:
    """The files of one result. Making it claims them, or raises a `FileExistsError`, so make it first.

    Args:
        folder: It is made if need be. Its other files are left alone.
        names: The result's files, the one that readers open first. An earlier result's go with it, also
            those that this one does not write.
        purpose: What writes them, in words, such as "classify".
        overwrite: Replace files that are not ours.
        inputs: Paths that the work reads. They count as the user's, whoever wrote them."""

    def __init__(
        self,
        folder: Location,
        names: Sequence[str],
        purpose: str,
        overwrite: bool = False,
        inputs: Iterable[Location | None] = (),
    ) -> None:
        self.folder, self._purpose, self._overwrite = Path(folder).expanduser(), purpose, overwrite
        self._names, self._claimed = list(names), dict[Path, tuple[int, ...]]()
        self._inputs = {os.path.realpath(os.path.expanduser(each)) for each in inputs if each}
        nearest = next(filter(os.path.lexists, (self.folder, *self.folder.absolute().parents)))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise (PermissionError if nearest.is_dir() else FileExistsError)(
                f"{nearest} is not a folder that can be written, so nothing was written. Choose another path."
            )
        _clear_leftovers(self.folder)
        self._claim()

    @classmethod
    def file(
        cls, path: Location, purpose: str, overwrite: bool = False, inputs: Iterable[Location | None] = ()
    ) -> Output:
        """A result of one file."""
        path = Path(path).expanduser()
        return cls(path.parent, [path.name], purpose, overwrite, inputs)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder. If the block succeeds, its files take the place of the earlier ones."""
        made = [each for each in (self.folder, *self.folder.parents) if not each.exists()]
        stage = self.folder / _STAGE.format(uuid.uuid4().hex[:8])
        try:
            stage.mkdir(parents=True)
            with _lock(stage):
                (stage / "new").mkdir()
                yield stage / "new"
                self._publish(stage / "new", stage / "old", stage / "ready")
        finally:
            _remove(stage)
            for folder in made:
                with contextlib.suppress(OSError):  # It goes only if it is empty.
                    folder.rmdir()

    @contextlib.contextmanager
    def writing_file(self) -> Iterator[Path]:
        """`writing`, but yield the path for the first file."""
        with self.writing() as stage:
            yield stage / self._names[0]

    def _claim(self) -> None:
        for path in filter(os.path.lexists, (self.folder / name for name in self._names)):
            status = path.lstat()
            state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if self._claimed.get(path) == state:
                continue
            if path.is_dir():
                raise FileExistsError(f"{path} is a folder, so nothing was written. Choose another path.")
            is_input = os.path.realpath(path) in self._inputs
            if not self._overwrite and (is_input or not is_ours(path, self._purpose)):
                cause = "also an input" if is_input else f"not from {self._purpose}, or has changed since"
                raise FileExistsError(
                    f"{path} is in the way: it is {cause}, so nothing was written. Choose another path, or "
                    f"pass {option('overwrite', True)} to replace it."
                )
            self._claimed[path] = state

    def _publish(self, new: Path, old: Path, ready: Path) -> None:
        written = _files_in(new)
        self._names += [name for name in written if name not in self._names]
        for name in written:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            _put_seal(new / name, _seal(self._purpose, self.folder / name, new / name))
        self._claim()  # The work may have taken hours.
        earlier = [name for name in self._names if os.path.lexists(self.folder / name)]
        if len({*written, *earlier}) == len(written) == 1:
            replace(new / written[0], self.folder / written[0])
            return
        # No system renames several files at once. All the old ones leave before a new one comes, and the
        # first file leaves first and comes last, so a reader never finds a mixture.
        moves = [(self.folder / name, old / name) for name in earlier] + [(new, ready)]
        moves += [(ready / name, self.folder / name) for name in reversed(self._names) if name in written]
        for name in earlier:
            (old / name).parent.mkdir(parents=True, exist_ok=True)
        done = []
        try:
            for source, target in moves:
                done.append((source, target))
                shown = target if source.is_relative_to(old.parent) else source
                when_closed(shown, functools.partial(os.replace, source, target))
        except BaseException:
            for source, target in reversed(done):
                if not os.path.lexists(source):
                    replace(target, source)
            raise


def is_ours(path: Path, purpose: str) -> bool:
    """Whether an `Output` wrote this very file, here, for `purpose`."""
    if path.is_symlink() or not path.is_file():
        return False
    seal = _seal(purpose, path, path)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.getxattr(path, _ATTRIBUTE) == seal.encode():
                return True
    return os.path.exists(cache_folder() / "outputs" / seal)


def _seal(purpose: str, path: Path, content: Path) -> str:
    digest = hashlib.sha256(ascii((purpose, os.path.realpath(path.parent), path.name)).encode())
    with open(content, "rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def _put_seal(path: Path, seal: str) -> None:
    """In an attribute of the file, which outlasts the cache; where there are none, as a name in the cache."""
    with open(path, "rb+") as file:
        os.fsync(file.fileno())
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.setxattr(path, _ATTRIBUTE, seal.encode())
    with contextlib.suppress(OSError):  # Without a seal the file counts as the user's, which loses nothing.
        for folder in (cache_folder(), cache_folder() / "outputs"):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / seal).touch(0o600)


def _files_in(folder: Path) -> list[str]:
    return sorted(each.relative_to(folder).as_posix() for each in folder.rglob("*") if not each.is_dir())


def _lock(stage: Path) -> filelock.BaseFileLock:
    """The system frees it when its process dies."""
    return filelock.FileLock(stage / "lock", timeout=0)


def _clear_leftovers(folder: Path) -> None:
    """Remove what killed processes were writing. A swap that one had begun is first undone or finished."""
    for stage in folder.glob(_STAGE.format("[0-9a-f]" * 8)):
        with contextlib.suppress(OSError):  # A live process holds the lock, or the folder is another user's.
            if stage.is_symlink() or not {"new", "old", "ready"} & set(os.listdir(stage)):
                continue  # Its process may be about to take the lock.
            with _lock(stage):
                whole = stage / ("ready" if (stage / "ready").exists() else "old")
                for name in _files_in(whole):
                    if not os.path.lexists(folder / name):
                        os.replace(whole / name, folder / name)
            _remove(stage)


def _remove(stage: Path) -> None:
    for folder in (stage / "old", stage):  # Left alone by a kill, "old" would be put back.
        shutil.rmtree(folder, ignore_errors=True)
