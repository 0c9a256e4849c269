import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keras_vit.data import InputSpec, evaluation_batches, training_batches
from keras_vit.data.readers import tfds_index, tfds_records
from keras_vit.storage import locks
from tests.stand_in_bucket import Bucket, examples, write_shards
from tests.systems import RECORD_FORMATS, RECORDS, needs_array_record

pytestmark = [pytest.mark.one_backend, pytest.mark.usefixtures("tfds")]

FOLDER = "standin://bucket/set/1.0.0"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Setting its `name` gives the calling thread that host's own cache."""
    host = threading.local()
    monkeypatch.setattr(tfds_index, "cache_folder", lambda: tmp_path / getattr(host, "name", "first"))
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.5)
    return host


@pytest.fixture
def bucket(host):
    return Bucket.empty()


def test_hosts_that_start_together_read_the_records_once_between_them(bucket, host):
    open_dataset = write_shards(FOLDER, examples(40, 4), 4)

    def start(name):
        host.name = name
        return open_dataset().labels.tolist()

    with ThreadPoolExecutor(4) as pool:
        labels = list(pool.map(start, ["a", "a", "b", "c"]))
    assert [*labels, start("later")] == [[index % 10 for index in range(40)]] * 5
    assert list(bucket.scans.values()) == [1] * 4 and not bucket.glob(f"{FOLDER}/**/*.lock")

    # A damaged index and a rewritten file are both read again.
    bucket.pipe_file(bucket.glob(f"{FOLDER}/*/*.npz")[0], b"PK\x03\x04 cut short")
    assert start("d") == labels[0] and bucket.scans.total() == 5
    write_shards(FOLDER, reversed([*examples(40, 4)]), 4)
    assert start("a") == labels[0][::-1]


def test_a_read_only_bucket_is_indexed_into_the_cache(bucket):
    open_dataset = write_shards(FOLDER, examples(20, 4), 2)
    Bucket.read_only = True
    with pytest.warns(UserWarning, match="cannot be shared.*403"):
        first = open_dataset()
    assert first.fingerprint() == open_dataset().fingerprint() and bucket.scans.total() == 2


@pytest.mark.parametrize("batch_size", [8, 512])
def test_training_keeps_a_hundred_requests_open_and_gets_the_same_batches(bucket, tmp_path, batch_size):
    """At 40 ms each, 80 requests at once make 2,000 records a second."""
    remote, local = (write_shards(folder, examples(600, 4), 3)() for folder in (FOLDER, tmp_path))
    arrivals, enough, waited = itertools.count(1), threading.Event(), []

    def hold_until_a_hundred_wait():
        if next(arrivals) == 100:
            enough.set()
        waited.append(enough.wait(30))
        enough.set()

    def first_batches(data):
        stream = iter(training_batches(data, InputSpec(96), batch_size=batch_size, workers=2, uint8=True))
        with contextlib.closing(stream):
            return [part for batch in itertools.islice(stream, 2) for part in batch]

    Bucket.before_read = staticmethod(hold_until_a_hundred_wait)
    ours = first_batches(remote)
    assert all(waited) and ours[0].dtype == np.uint8
    assert all((left == right).all() for left, right in zip(ours, first_batches(local), strict=True))


def test_evaluation_asks_a_bucket_for_each_record_once(bucket):
    data, requests = write_shards(FOLDER, examples(1200, 4), 3)(), []
    Bucket.before_read = staticmethod(lambda: requests.append(1))
    targets = [batch[1] for batch in evaluation_batches(data, InputSpec(4), batch_size=50, workers=3)]
    assert (np.concatenate(targets).argmax(axis=1) == data.labels).all() and len(requests) == 1200


def test_a_worker_process_reads_records_as_threads_do(host, tmp_path):
    data = write_shards(tmp_path, examples(8, 4), 2, RECORDS)()
    threads, process = (
        next(iter(training_batches(data, InputSpec(4), batch_size=8, processes=count))) for count in (0, 1)
    )
    assert all((left == right).all() for left, right in zip(threads, process, strict=True))


@needs_array_record
def test_each_of_1024_files_is_opened_once_under_the_usual_limit(host, tmp_path, monkeypatch, request):
    resource = pytest.importorskip("resource")
    data = write_shards(tmp_path, [*examples(1, 2)] * 1024, 1024, "array_record")()
    opened, reader = [], tfds_records._reader
    monkeypatch.setattr(tfds_records, "_reader", lambda *names: opened.append(names) or reader(*names))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
    request.addfinalizer(tfds_records._open_readers.cache_clear)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    tfds_records._open_readers.cache_clear()
    assert len({data.raw(index % 1024) for index in range(3 * 1024)}) == 1 and len(opened) == 1024


@pytest.mark.parametrize("file_format", RECORD_FORMATS)
def test_a_file_of_records_that_goes_bad_can_be_skipped(host, tmp_path, file_format):
    data = write_shards(tmp_path, examples(8, 4), 4, file_format)()
    (shard := next(tmp_path.glob("*-00001"))).write_bytes(b"")
    with pytest.warns(UserWarning, match=f"set/train #[23] .*{shard.name}"):
        [(_, _, weights)] = evaluation_batches(data, InputSpec(4), batch_size=8, on_error="skip", pad=True)
    assert weights.tolist() == [1, 1, 0, 0, 1, 1, 1, 1]
