"""Test selection and shared fixtures.

A test that does not apply to this backend is deselected. A test that lacks a package or data skips,
and with KERAS_VIT_TEST_STRICT=1, as in CI, a skip fails the run.
"""

import gc
import importlib.metadata
import os
import signal
import uuid
from pathlib import Path

import pytest

# Nothing in the tests may look for a TPU, a cluster or a cloud bucket.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    ORT_DISABLE_TELEMETRY="1",
    TF_CPP_MIN_LOG_LEVEL="2",
)
# The commands would keep compiled programs in the user's cache.
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "0")
# Idle torch threads spin, which is ruinous when tests share the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Tiny models spend their time compiling, not running.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tracing makes millions of small objects, and each full collection walks all that three backends imported.
gc.set_threshold(100_000, 20, 50)

import keras_vit  # noqa: E402, F401  (picks a backend before Keras loads)

# isort: split
import keras  # noqa: E402

from keras_vit.data import learned  # noqa: E402
from keras_vit.storage import lineage  # noqa: E402
from keras_vit_cli.main import build_parser  # noqa: E402

# This older code generator compiles a third faster. XLA aborts on a flag that it does not know.
if keras.backend.backend() == "jax" and importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

# This imports every subcommand. One that was first imported while a test patches a name would keep the patch.
build_parser()


def _applies(item):
    backend = keras.backend.backend()
    if (marker := item.get_closest_marker("backends")) and backend not in marker.args:
        return False
    if (
        item.get_closest_marker("one_backend")
        and backend != "jax"
        and os.environ.get("KERAS_VIT_TEST_STRICT")
    ):
        return False
    if "shared_data" in item.fixturenames and os.environ.get("KERAS_VIT_TEST_DATA") == "none":
        return False
    return not item.get_closest_marker("keras_cv") or keras.__version__.startswith("3.15.")


def pytest_runtest_logreport(report):
    # CI runs the tests with JAX alone first; beside the peers it then runs only those that skipped.
    path = os.environ.get("KERAS_VIT_TEST_PASSED")
    if path and report.when == "call" and report.passed and "PYTEST_XDIST_WORKER" not in os.environ:
        with open(path, "a", encoding="utf-8") as file:
            print(report.nodeid, file=file)


def pytest_collection_modifyitems(config, items):
    path = os.environ.get("KERAS_VIT_TEST_PASSED")
    passed = set(Path(path).read_text("utf-8").splitlines()) if path else set()
    kept = {item for item in items if _applies(item) and item.nodeid not in passed}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_weights") and os.environ.get("KERAS_VIT_TEST_WEIGHTS") != "1":
        pytest.skip("set KERAS_VIT_TEST_WEIGHTS=1 to download released weights")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("KERAS_VIT_TEST_STRICT") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nKERAS_VIT_TEST_STRICT is set, so the skipped tests fail this run.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def _no_other_tests_runs(monkeypatch, tmp_path_factory):
    """Many tests train equal weights, and would be taken for each other's ancestors."""
    index = tmp_path_factory.getbasetemp() / f"index_{uuid.uuid4().hex}"
    monkeypatch.setattr(lineage, "cache_folder", lambda: index)
    monkeypatch.setattr(lineage, "_OPENED", {})
    monkeypatch.setattr(learned, "_RUNS", {})


@pytest.fixture(scope="session")
def shared_data():
    """The folder with imagenet/, exif/, cifar10.npz and cifar100.npz."""
    folder = os.environ.get("KERAS_VIT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set KERAS_VIT_TEST_DATA to the folder of real test images")
    return Path(folder)


@pytest.fixture(scope="session")
def tfds():
    """TensorFlow Datasets, kept away from its cloud bucket."""
    tfds = pytest.importorskip("tensorflow_datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        yield tfds
