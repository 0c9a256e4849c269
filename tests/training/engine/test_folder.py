"""What a run does to its folder, and what it refuses."""

import json
import sys
import zipfile

import fsspec
import keras
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from keras_vit.storage import locks
from keras_vit.storage.folder import Folder
from keras_vit.training import Diverged
from keras_vit.training.engine import loop
from tests.systems import hold_open
from tests.training import jobs

pytestmark = pytest.mark.one_backend


@pytest.fixture(scope="module")
def expected():
    return jobs.weights(jobs.train_linear()[0])


def stop_after(batches, folder, **options):
    with pytest.raises(SystemExit):
        jobs.train_linear(run_dir=folder, callbacks=[jobs.after_batches(batches, jobs.terminate)], **options)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def test_a_finished_run_is_returned_untouched(tmp_path, expected):
    _, history = jobs.train_linear(run_dir=tmp_path)
    assert checkpoints(tmp_path) == ["final.npz"]
    before = contents(tmp_path)
    model, again = jobs.train_linear(run_dir=tmp_path, batch=pytest.fail, on_fresh_start=pytest.fail)
    assert contents(tmp_path) == before
    assert again.history == history.history and again.epoch == [0, 1]
    np.testing.assert_array_equal(jobs.weights(model), expected)

    (tmp_path / "model.keras").unlink()  # As after a kill between the last two writes.
    jobs.train_linear(run_dir=tmp_path, batch=pytest.fail)
    np.testing.assert_array_equal(jobs.weights(keras.saving.load_model(tmp_path / "model.keras")), expected)

    (tmp_path / "checkpoints" / "final.npz").unlink()
    with pytest.raises(ValueError, match=r"model\.keras exists.*overwritten"):
        jobs.train_linear(run_dir=tmp_path)


def test_changed_settings_are_refused_by_name(tmp_path):
    settings = {"recipe": {"rate": 0.1, "size": (8, 8)}}
    stop_after(3, tmp_path, settings=settings)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"steps was 6 and is now 9; recipe.rate was 0.1 and is now 0.2\. "):
        jobs.train_linear(run_dir=tmp_path, steps=9, settings={"recipe": {"rate": 0.2, "size": (8, 8)}})
    with pytest.raises(ValueError, match="trainable_parameters was 15 and is now 25"):
        jobs.train_linear(jobs.linear(width=5), run_dir=tmp_path, settings=settings)
    with pytest.raises(ValueError, match="another model or optimiser"):
        jobs.train_linear(jobs.linear(keras.optimizers.Adam()), run_dir=tmp_path, settings=settings)
    assert contents(tmp_path) == before

    stored = json.loads((tmp_path / "settings.json").read_text())
    for text, reason in ((json.dumps(stored | {"format": 3}), "format 3"), ("{", "missing or damaged")):
        (tmp_path / "settings.json").write_text(text)
        with pytest.raises(ValueError, match=reason):
            jobs.train_linear(run_dir=tmp_path, settings=settings)


def test_settings_may_change_until_something_is_saved(tmp_path):
    with pytest.raises(ZeroDivisionError):
        jobs.train_linear(run_dir=tmp_path, settings={"rate": 1}, on_fresh_start=lambda: 1 / 0)
    jobs.train_linear(run_dir=tmp_path, settings={"rate": 2}, steps=0)
    assert json.loads((tmp_path / "settings.json").read_text())["settings"]["rate"] == 2


@pytest.mark.parametrize("name", ["settings.json", "log.csv", "split.csv", "images.npz", "model.keras"])
def test_a_users_own_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=f"{name} exists.*overwritten"):
        jobs.train_linear(run_dir=tmp_path)
    assert (tmp_path / name).read_text() == "{}"


def test_a_second_run_in_the_folder_is_refused_and_the_first_goes_on(tmp_path, expected):
    refusals = []

    def intrude():
        with pytest.raises(OSError, match="Another run is using") as refusal:
            jobs.train_linear(run_dir=tmp_path)
        refusals.append(refusal)

    model, _ = jobs.train_linear(run_dir=tmp_path, callbacks=[jobs.after_batches(3, intrude)])
    assert len(refusals) == 1
    np.testing.assert_array_equal(jobs.weights(model), expected)


def test_a_full_disk_keeps_the_last_good_checkpoint(tmp_path):
    resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = jobs.after_batches(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1])))
    try:
        with pytest.raises(OSError, match=r"Could not write .*00000004\.npz.*Nothing already saved is lost"):
            jobs.train_linear(jobs.linear(width=5000), run_dir=tmp_path, callbacks=[fill])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(tmp_path) == ["00000002.npz"]
    resumed, _ = jobs.train_linear(jobs.linear(width=5000), run_dir=tmp_path, on_fresh_start=pytest.fail)
    whole, _ = jobs.train_linear(jobs.linear(width=5000))
    np.testing.assert_array_equal(jobs.weights(resumed), jobs.weights(whole))


def test_weights_spoilt_by_the_last_update_are_not_saved(tmp_path):
    """The loss of a step is computed before its update, so it is still finite."""
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([2], [0.1, float("inf")])
    with pytest.raises(Diverged, match="weights stopped being finite at step 4"):
        jobs.train_linear(jobs.linear(keras.optimizers.SGD(rates)), run_dir=tmp_path)
    assert checkpoints(tmp_path) == ["00000002.npz"]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, expected):
    stop_after(5, tmp_path)
    assert checkpoints(tmp_path) == ["00000004.npz", "00000005.npz"]
    older, newer = (tmp_path / "checkpoints" / name for name in checkpoints(tmp_path))
    good, flipped = older.read_bytes(), bytearray(newer.read_bytes())
    flipped[flipped.index(b"NUMPY") + 130] ^= 1
    newer.write_bytes(flipped)
    older.write_bytes(good[:-50])
    with pytest.warns(match="damaged"), pytest.raises(ValueError, match="Every checkpoint"):
        jobs.train_linear(run_dir=tmp_path)

    older.write_bytes(good)
    with pytest.warns(match=r"00000005\.npz is damaged"):
        model, _ = jobs.train_linear(run_dir=tmp_path)
    np.testing.assert_array_equal(jobs.weights(model), expected)


def test_a_checkpoint_is_plain_arrays_and_a_pickle_in_one_is_not_loaded(tmp_path):
    stop_after(1, tmp_path)
    path = tmp_path / "checkpoints" / "00000001.npz"
    with np.load(path, allow_pickle=False) as arrays:
        header = arrays["progress.json"]
        assert [list(arrays[str(i)].shape) for i in range(len(arrays) - 1)] == [
            shape for shape, _ in json.loads(header)["variables"]
        ]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("progress.json", header)
        with archive.open("0.npy", "w") as member:
            np.save(member, np.array([{}]))
    with pytest.raises(ValueError, match="allow_pickle=False"):
        jobs.train_linear(run_dir=tmp_path)


def test_bfloat16_variables_survive_a_checkpoint(tmp_path):
    def model():
        keras.utils.set_random_seed(0)
        result = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, dtype="bfloat16")])
        result.compile("sgd", "mse")
        return result

    first, _ = jobs.train_linear(model(), run_dir=tmp_path)
    second, _ = jobs.train_linear(model(), run_dir=tmp_path)
    assert jobs.weights(first).tobytes() == jobs.weights(second).tobytes()


def test_without_checkpoint_every_the_clock_decides(tmp_path, monkeypatch):
    seen = []
    look = jobs.after_batches(4, lambda: seen.extend(checkpoints(tmp_path)))
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    jobs.train_linear(run_dir=tmp_path, checkpoint_every=None, callbacks=[look])
    assert seen == ["00000002.npz", "00000003.npz"]


def test_no_steps_stores_the_result_of_the_fresh_start(tmp_path):
    model = jobs.linear()
    _, history = jobs.train_linear(
        model,
        steps=0,
        run_dir=tmp_path,
        on_fresh_start=lambda: model.layers[0].bias.assign([1, 1, 1]),
        validation=lambda shard: [jobs.rows_at(0)],
    )
    assert history.history == {"val_loss": [pytest.approx(np.mean((jobs.rows_at(0)[1] - 1) ** 2))]}
    assert keras.saving.load_model(tmp_path / "model.keras").get_weights()[1].tolist() == [1, 1, 1]


def test_early_stopping_sees_validation_and_finishes_the_run(tmp_path):
    options = dict(steps=40, run_dir=tmp_path, validation=lambda shard: [jobs.rows_at(99)])
    stop = keras.callbacks.EarlyStopping("val_loss", min_delta=1e9, patience=1)
    _, history = jobs.train_linear(callbacks=[stop], **options)
    assert history.epoch == [0, 1]
    assert jobs.train_linear(batch=pytest.fail, **options)[1].history == history.history


def test_progress_goes_to_stderr(capsys):
    jobs.train_linear(verbose="auto")
    out, err = capsys.readouterr()
    assert not out and "step 6/6, epoch 2: loss" in err
    jobs.train_linear(verbose=1)
    out, err = capsys.readouterr()
    assert not out and "100%" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(steps=-1), "steps=-1"),
        (dict(checkpoint_every=0), "checkpoint_every=0"),
        (dict(run_dir="nowhere://bucket/run"), "nowhere://bucket/run. cannot be opened"),
        (dict(run_dir=""), "run_dir is empty"),
        (dict(validation=lambda shard: []), "holds no batch"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jobs.train_linear(**options)


def test_data_that_runs_out_is_an_error():
    with pytest.raises(ValueError, match="ended after 3 of 6 batches"):
        jobs.run(
            jobs.linear(), lambda **_: map(jobs.rows_at, range(3)), steps=6, steps_per_epoch=6, batch_size=4
        )


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def test_tensorboard_reads_the_figures_of_the_log(tmp_path):
    pytest.importorskip("tensorboard")
    options = dict(tensorboard=True, validation=lambda shard: [jobs.rows_at(99)])
    stop_after(3, tmp_path, **options)
    jobs.train_linear(run_dir=tmp_path, **options)
    log, read = jobs.log_of(tmp_path), scalars(tmp_path / "tensorboard")
    assert [row["step"] for row in log] == [2, 3, 4, 6]
    assert set(read) == {"loss", "learning_rate", "images_per_second", "input_wait", "val_loss"}
    for tag, values in read.items():
        assert values == pytest.approx({row["step"]: row[tag] for row in log if tag in row})


def test_without_tensorboard_the_run_says_so_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.warns(match=r"\[scale\]"):
        jobs.train_linear(run_dir=tmp_path, tensorboard=True, steps=0)
    assert (tmp_path / "model.keras").exists()


class Bucket(MemoryFileSystem):
    """An object store: no rename, no copy, no append, and uploads that can break off."""

    protocol = "bucket"
    tear = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def mv(self, *args, **kwargs):
        pytest.fail("An object store cannot rename.")

    cp_file = mv

    def _open(self, path, mode="rb", **kwargs):
        assert mode in ("rb", "wb")
        return super()._open(path, mode, **kwargs)

    def put_file(self, source, target, **kwargs):
        super().put_file(source, target, **kwargs)
        if self.tear and target.endswith(self.tear):
            self.pipe_file(target, self.cat_file(target)[:300])
            raise ConnectionError("connection lost")


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr(Bucket, "store", {})
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.2)
    monkeypatch.chdir(tmp_path)
    return Bucket()


def test_a_run_in_a_store_without_rename_survives_torn_uploads(bucket, monkeypatch, tmp_path, expected):
    pytest.importorskip("tensorboard")
    options = dict(run_dir="bucket://b/run", tensorboard=True)
    monkeypatch.setattr(Bucket, "tear", "00000004.npz")
    with pytest.raises(OSError, match=r"bucket://b/run/checkpoints/00000004\.npz: connection lost"):
        jobs.train_linear(**options)
    monkeypatch.setattr(Bucket, "tear", "model.keras")
    with pytest.warns(match="incomplete"), pytest.raises(OSError, match=r"model\.keras: connection lost"):
        jobs.train_linear(**options, on_fresh_start=pytest.fail)
    monkeypatch.setattr(Bucket, "tear", "run/model.keras")  # Not while it is staged, but as it is published.
    with pytest.raises(OSError, match=r"run/model\.keras: connection lost"):
        jobs.train_linear(**options, batch=pytest.fail)
    monkeypatch.setattr(Bucket, "tear", None)
    jobs.train_linear(**options, batch=pytest.fail)

    assert not list(tmp_path.iterdir()) and not bucket.exists("b/run/.lock")
    bucket.get("b/run", str(tmp_path / "copy"), recursive=True)
    np.testing.assert_array_equal(jobs.weights(keras.saving.load_model("copy/model.keras")), expected)
    assert list(scalars("copy/tensorboard")["loss"]) == [2, 4, 6]


def test_a_store_that_refuses_is_named_before_any_training(bucket, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("401 Anonymous caller")

    monkeypatch.setattr(Bucket, "pipe_file", refuse)
    with pytest.raises(OSError, match=r"bucket://b/run cannot be used .*401 Anonymous caller"):
        jobs.train_linear(run_dir="bucket://b/run", batch=pytest.fail)


def test_a_lease_holds_while_its_run_lives_and_expires_when_it_dies(bucket):
    first, second = Folder("bucket://b/run"), Folder("bucket://b/run")
    first.lock()
    with pytest.raises(OSError, match=r"Another run \(process \d+ on .*\) is using bucket://b/run"):
        second.lock()
    left_by_a_kill = bucket.cat_file("b/run/.lock")
    first.unlock()

    bucket.pipe_file("b/run/.lock", left_by_a_kill)
    second.lock()
    second.write("log.csv", b"second")
    second.unlock()
    assert bucket.cat_file("b/run/log.csv") == b"second"


def test_a_run_that_lost_its_lease_writes_nothing_more(bucket):
    take_over = jobs.after_batches(3, lambda: bucket.pipe_file("b/run/.lock", b"process 1 on other\nx\n0\n"))
    with pytest.raises(OSError, match="process 1 on other"):
        jobs.train_linear(run_dir="bucket://b/run", callbacks=[take_over])
    assert bucket.ls("b/run/checkpoints", detail=False) == ["/b/run/checkpoints/00000002.npz"]
    assert bucket.exists("b/run/.lock")


def test_a_log_that_a_spreadsheet_holds_open_stops_no_run_and_is_completed_later(tmp_path, monkeypatch):
    log = tmp_path / "log.csv"
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="log.csv .*open in another program"):
        hold_open(patch, log)
        jobs.train_linear(run_dir=tmp_path)
    short = log.read_bytes()
    jobs.train_linear(run_dir=tmp_path, on_fresh_start=pytest.fail)
    jobs.train_linear(run_dir=tmp_path / "free")
    whole = (tmp_path / "free/log.csv").read_bytes()
    assert short.count(b"\n") < log.read_bytes().count(b"\n") == whole.count(b"\n")
