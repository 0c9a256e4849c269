import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from keras_vit.data import (
    Augmentation,
    ImageError,
    InputSpec,
    RandAugment,
    evaluation_batches,
    from_arrays,
    from_folder,
    training_batches,
)
from keras_vit.data.pipeline import batches, workers

pytestmark = pytest.mark.one_backend

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 40, 50, 3), np.uint8)


@pytest.fixture
def photos(tmp_path):
    for index, pixels in enumerate(PIXELS):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "ab"[index % 2] / f"{index}.jpg")
    return from_folder(tmp_path)


def assert_same(ours, theirs):
    for left, right in zip(itertools.chain(*ours), itertools.chain(*theirs), strict=True):
        assert type(left) is np.ndarray
        np.testing.assert_array_equal(left, right, strict=True)


def test_processes_give_the_pixels_of_threads_also_after_a_resume(photos, monkeypatch):
    monkeypatch.setattr(batches, "_PIECE_BYTES", 120_000)
    os.remove(photos.source(4))
    augmentation = Augmentation(randaugment=RandAugment(), erasing=0.5, mixup=1, layers=[lambda x: x[::-1]])
    options = dict(batch_size=12, shard=(1, 2), augmentation=augmentation, seed=2, on_error="skip")
    others = set(multiprocessing.active_children())
    resumed = iter(training_batches(photos, InputSpec(64), start_step=3, processes=2, **options))
    assert len(set(multiprocessing.active_children()) - others) == 2
    with pytest.warns(UserWarning, match="8.jpg"), contextlib.closing(resumed):
        ours = list(itertools.islice(resumed, 5))
    assert set(multiprocessing.active_children()) <= others
    assert_same(ours, itertools.islice(training_batches(photos, InputSpec(64), **options), 3, 8))


def test_evaluation_in_processes_with_little_shared_memory(photos, monkeypatch):
    monkeypatch.setattr(batches, "_IMAGES_PER_PROCESS", 1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    options = dict(batch_size=4, uint8=True)
    threads = evaluation_batches(photos, InputSpec(96), **options)
    assert_same(evaluation_batches(photos, InputSpec(96), processes=1, **options), threads)


@pytest.mark.parametrize("system", ["win32", "linux"])
def test_on_windows_batches_come_through_pipes(system, monkeypatch):
    def stop(_, options):
        raise StopIteration(options.min_shm_size)

    monkeypatch.setattr(workers, "sys", SimpleNamespace(platform=system, maxsize=sys.maxsize))
    monkeypatch.setattr(workers, "signal", None)
    monkeypatch.setattr("grain.experimental.WithOptionsIterDataset", stop)
    with pytest.raises(StopIteration) as stopped:
        workers.InProcesses(int, 1, 1, 0, 1).start(range(1))
    assert (stopped.value.value == sys.maxsize) == (system == "win32")


def test_a_worker_has_the_parents_limits_and_its_error_names_the_file(photos, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ImageError, match=r"\d\.jpg: it has more than 200 pixels"):
        next(iter(training_batches(photos, InputSpec(8), batch_size=2, processes=1)))


def test_no_process_is_started_where_it_would_cost_more_than_it_saves(photos, monkeypatch):
    monkeypatch.setattr("keras_vit.data.pipeline.workers.InProcesses", None)
    assert len(list(evaluation_batches(photos, InputSpec(8), batch_size=5, processes=4))) == 2
    large = from_arrays(np.broadcast_to(PIXELS[0], (100_000, 40, 50, 3)), np.arange(100_000) % 2)
    with pytest.warns(UserWarning, match="would copy 2.2 GiB"):
        next(iter(training_batches(large.subset([0, 1]), InputSpec(8), batch_size=2, processes=4)))


@pytest.mark.parametrize(
    ("cores", "neighbours", "expected"), [(8, "", 0), (16, "", 12), (96, "", 32), (96, "8", 0), (96, "4", 18)]
)
def test_only_a_large_host_gets_processes(cores, neighbours, expected, monkeypatch):
    monkeypatch.setattr(batches.reading, "usable_cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", neighbours)
    assert batches.default_processes() == expected


SCRIPT = """
import json, os, signal, sys
import numpy as np
from keras_vit import data
from keras_vit.data.pipeline.workers import InProcesses

print("started", flush=True)
seen = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: seen.append(number))

def state(_):
    loaded = [name for name in ("tensorflow", "torch", "orbax") if name in sys.modules]
    started = sys.modules["jax._src.xla_bridge"].backends_are_initialized()
    return [os.getpid(), loaded, started, os.environ["CUDA_VISIBLE_DEVICES"]]

states = iter(InProcesses(state, 1000, processes=2, threads=0, item_bytes=100))
print(json.dumps([next(states), next(states)]), flush=True)
input()
print(len([next(states) for _ in range(40)]), sorted(seen), flush=True)
input()
"""


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="it looks processes up in /proc")
@pytest.mark.backends("jax")
@pytest.mark.parametrize("ending", ["kill", "exit"])
def test_workers_of_an_unguarded_script_outlive_signals_but_not_the_script(ending, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], start_new_session=True, **pipes
    ) as script:
        try:
            assert script.stdout.readline() == "started\n"
            workers = json.loads(script.stdout.readline())
            assert [worker[1:] for worker in workers] == [[[], False, "-1"]] * 2
            for number in (signal.SIGINT, signal.SIGTERM):
                os.killpg(script.pid, number)
            print(file=script.stdin, flush=True)
            assert script.stdout.readline() == "40 [2, 15]\n"
            assert all(is_running(worker[0]) for worker in workers)
            if ending == "exit":
                assert script.communicate("\n", timeout=120) == ("", None) and script.returncode == 0
        finally:
            script.kill()
    deadline = time.monotonic() + 60
    while any(is_running(worker[0]) for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.05)
