"""Whose files a run replaces, and that its results change together."""

import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from keras_vit.storage.folder import Folder
from keras_vit.storage.run import LEARNED, MODEL, REPORT_FILES, OtherRun, Run

pytestmark = pytest.mark.one_backend

RESULTS = (MODEL, LEARNED, *REPORT_FILES)


def publish(folder, version, overwrite=False):
    model = SimpleNamespace(save=lambda path: path.write_text(version))
    with Run(folder, "auto", overwrite) as run:
        run.begin(run.settings)
        run.publish(model, dict.fromkeys(RESULTS[1:], version.encode()), {"version": version})


def versions(folder):
    return {(folder / name).read_text() for name in RESULTS if (folder / name).exists()}


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_kill_at_any_moment_leaves_one_version_and_the_next_run_completes_it(tmp_path, monkeypatch):
    publish(folder := tmp_path / "run", "old")
    clean, moments = files(folder), []

    def photographing(real):
        def step(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return real(*args, **kwargs)

        return step

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", photographing(os.replace))
        patch.setattr(Folder, "remove", photographing(Folder.remove))
        publish(folder, "new")
    outcomes = set()
    for left in moments:
        assert len(versions(left)) == 1 and (left / MODEL).exists()
        with Run(left, "auto") as run:
            outcomes.add(version := run.settings["version"])
        assert versions(left) == {version} and files(left) == (clean if version == "old" else files(folder))
        assert version == "old" or versions(left / "earlier/1") == {"old"}
    assert outcomes == {"old", "new"}


@pytest.mark.parametrize("name", [*RESULTS, "settings.json"])
def test_a_full_disk_changes_nothing(tmp_path, monkeypatch, name):
    publish(tmp_path, "old")
    before, real = files(tmp_path), os.replace

    def replace(source, target):
        if Path(target).name == name and "earlier" not in Path(target).parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match="No space left"):
        publish(tmp_path, "new")
    assert files(tmp_path) == before and versions(tmp_path) == {"old"}


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.parametrize("edited", [False, True])
def test_a_users_file_is_refused_and_overwrite_only_moves_it(tmp_path, name, edited):
    if edited:
        publish(tmp_path, "old")
    (tmp_path / name).write_text("mine")
    for attempt in (Run(tmp_path, "auto").check, lambda: publish(tmp_path, "new")):
        with pytest.raises(OtherRun, match=f"{name} .*would be overwritten.*overwrite=True"):
            attempt()
    assert (tmp_path / name).read_text() == "mine"
    publish(tmp_path, "new", overwrite=True)
    assert versions(tmp_path) == {"new"} and (tmp_path / "earlier/1" / name).read_text() == "mine"


def test_an_evaluation_goes_with_the_model_that_it_scored(tmp_path):
    publish(tmp_path, "old")
    (tmp_path / "evaluation").mkdir()
    (tmp_path / "evaluation/report.json").write_text("old")
    publish(tmp_path, "new")
    assert not (tmp_path / "evaluation/report.json").exists()
    assert (tmp_path / "earlier/1/evaluation/report.json").read_text() == "old"


def test_another_kind_of_run_is_refused_or_moved_whole(tmp_path):
    publish(tmp_path, "old")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OtherRun, match='of the kind "auto"'), Run(tmp_path, "train"):
        pass
    with Run(tmp_path, "train", overwrite=True) as run:
        assert not run.record and not versions(tmp_path) and (tmp_path / "notes.txt").exists()
    assert Run(tmp_path / "earlier/1").read().settings == {"version": "old"}


def test_only_a_runs_own_files_are_deleted(tmp_path):
    theirs = [".notes.partial.txt", "checkpoints/best.npz", "fine_tuning/cat.png", "tensorboard/events.out"]
    with Run(tmp_path) as run:
        run.begin({})
        run.publish(SimpleNamespace(save=lambda path: path.write_text("ours")), {}, {})
        for name in (*theirs, "log.csv", "checkpoints/final.npz", "checkpoints/.final.0123abcd.partial.npz"):
            run.write(name, b"x")
    with Run(tmp_path) as run:
        pass
    (tmp_path / MODEL).write_text("changed")
    run.discard()
    assert files(tmp_path) == sorted([*theirs, MODEL])
