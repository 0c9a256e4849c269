import errno
import itertools
import os
import shutil

import pytest

from keras_vit.storage.outputs import Output
from tests.systems import hold_open

pytestmark = pytest.mark.one_backend
NAMES = ["graph", "weights/a", "extra"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_VIT_CACHE", str(tmp_path / "cache"))


def write(folder, text, names=NAMES, purpose="export", **options):
    with Output(folder, NAMES, purpose, **options).writing() as stage:
        for name in names:
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_text(text)


def contents(folder):
    return {
        each.relative_to(folder).as_posix(): each.read_text() for each in folder.rglob("*") if each.is_file()
    }


@pytest.mark.parametrize("attributes", [True, False])
def test_only_our_unchanged_files_of_the_same_purpose_are_replaced(tmp_path, monkeypatch, attributes):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if not attributes:
        monkeypatch.setattr(os, "setxattr", unsupported, raising=False)
    write(out := tmp_path / "out", "one")
    (out / "notes").write_text("mine")
    write(out, "two", NAMES[:2])
    assert contents(out) == {"graph": "two", "weights/a": "two", "notes": "mine"}
    shutil.copytree(out, tmp_path / "kept")
    for folder, options in (
        (out, dict(purpose="embed")),
        (out, dict(inputs=[out / "graph"])),
        (tmp_path / "kept", {}),
    ):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            write(folder, "new", **options)
    (out / "weights/a").write_text("own")
    with pytest.raises(FileExistsError, match="has changed since"):
        Output(out, NAMES, "export")
    write(out, "new", overwrite=True)
    assert contents(out) == dict.fromkeys(NAMES, "new") | {"notes": "mine"}


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(FileExistsError), Output.file(tmp_path / "out/a", "embed").writing_file() as staged:
        staged.write_text("new")
        (tmp_path / "out/a").write_text("mine")
    assert contents(tmp_path / "out") == {"a": "mine"}


@pytest.mark.parametrize("step", range(7))
def test_a_kill_leaves_no_mixture_and_the_next_run_mends_it(tmp_path, monkeypatch, step):
    write(out := tmp_path / "out", "old")
    calls, replace = itertools.count(), os.replace

    def interrupted(source, target):
        replace(source, target)
        if next(calls) == step:
            shutil.copytree(out, tmp_path / "killed")
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "replace", interrupted)
        write(out, "new")
    assert contents(out) == dict.fromkeys(NAMES, "old")

    visible = {name: text for name, text in contents(tmp_path / "killed").items() if name in NAMES}
    assert len(set(visible.values())) <= 1 and ("graph" not in visible or len(visible) == 3)
    Output(tmp_path / "killed", ["other"], "embed")
    assert contents(tmp_path / "killed") == dict.fromkeys(NAMES, "old" if step < 3 else "new")


def test_the_work_of_a_live_process_is_no_leftover(tmp_path):
    with Output.file(tmp_path / "out/a", "embed").writing_file() as staged:
        staged.write_text("a")
        write(tmp_path / "out", "b", ["graph"])
    assert contents(tmp_path / "out") == {"a": "a", "graph": "b"}


@pytest.mark.parametrize("name", NAMES)
def test_a_scanner_is_waited_for_and_a_file_that_stays_open_is_named(tmp_path, monkeypatch, name):
    write(out := tmp_path / "out", "first")
    with monkeypatch.context() as patch:
        refused = hold_open(patch, out / name, tries=2)
        write(out, "second")
    hold_open(monkeypatch, out / name)
    with pytest.raises(PermissionError, match=f"out.{name.replace('/', '.')} is .*open in another program"):
        write(out, "third")
    assert len(refused) == 2 and contents(out) == dict.fromkeys(NAMES, "second")
