"""`distribute` on one device, and against stand-ins for a TPU."""

import importlib.util
import json
import math
import re
import sys
import types

import keras
import pytest
from absl import flags
from absl.testing import flagsaver

import keras_vit as kv
from keras_vit.devices import cluster, sharding
from keras_vit.models.shapes import weight_shapes
from keras_vit.training.engine import checks
from tests.tiny import randomized
from tests.training import jobs
from tests.training.launch import SCRIPT


@pytest.fixture(scope="module")
def script():
    spec = importlib.util.spec_from_file_location("train_tpu", SCRIPT)
    module, before = importlib.util.module_from_spec(spec), set(flags.FLAGS)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    yield module
    del sys.modules[spec.name]
    for name in set(flags.FLAGS) - before:
        delattr(flags.FLAGS, name)


@pytest.fixture
def train_tpu(script, tmp_path, monkeypatch):
    """Calls the script's main with flags, in a folder that holds photos/."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_VIT_RUN_DIR", "")  # The script sets it.
    monkeypatch.setitem(kv.config.VARIANTS, "ViTTi16", jobs.ONE_BLOCK)
    jobs.write_photos(tmp_path / "photos")

    def call(text):
        with flagsaver.flagsaver():
            script.main(flags.FLAGS(["train_tpu.py", *text.split()]))

    return call


SMALL = "--data=photos --model=ViTTi16 --weights=none --batch_size=4 --steps=2"


def test_one_device_needs_no_distribution(capsys):
    found = kv.training.distribute()
    assert capsys.readouterr().err == f"Training with {keras.backend.backend()} on 1 CPU device.\n"
    assert (found.replicas, found.shard) == (1, (0, 1))
    assert keras.distribution.distribution() is None


@pytest.mark.one_backend
def test_processes_that_share_a_replica_read_the_same_shard():
    shards = [cluster.Cluster("jax", "tpu", "tensor", 4, 2, rank, 4).shard for rank in range(4)]
    assert shards == [(0, 2), (0, 2), (1, 2), (1, 2)]


@pytest.mark.one_backend
def test_an_uneven_batch_is_named_as_the_recipe_gave_it(monkeypatch):
    eight = cluster.Cluster("jax", "tpu", "data", 8, 8, 0, 1)
    monkeypatch.setattr(cluster, "current", lambda: eight)
    with pytest.raises(ValueError, match=r"batch_size=16, cut by accumulate=4 .* use a multiple of 32"):
        checks.check_batch_size(4, accumulate=4)


@pytest.mark.backends("jax")
@pytest.mark.parametrize("layout", [sharding.FullySharded, sharding.TensorParallel])
def test_both_layouts_split_nearly_all_of_h14(layout):
    mesh = keras.distribution.DeviceMesh((8, 4), ["batch", "model"], [f"tpu:{i}" for i in range(32)])
    split = whole = 0
    for path, shape in weight_shapes(kv.config.VARIANTS["ViTH14"]).items():
        variable = types.SimpleNamespace(path=path, name=path.rpartition("/")[2], shape=shape)
        whole += (size := math.prod(shape))
        split += size * any(layout(mesh).get_variable_layout(variable).axes)
    assert split / whole > 0.995


def test_impossible_requests_are_refused_with_the_alternative():
    backend = keras.backend.backend()

    refused = [
        (dict(layout="pipeline"), "one of 'data', 'sharded', 'tensor'"),
        (dict(coordinator="127.0.0.1:1"), "all three"),
        (dict(layout="tensor"), 'use layout="data"'),
    ]
    if backend == "tensorflow":
        several = dict(coordinator="127.0.0.1:1", process_count=2, process_id=0)
        refused += [(dict(layout="sharded"), "jax or torch"), (several, "KERAS_BACKEND=jax")]
    else:
        refused.append((dict(tpu="local"), r"jax\[tpu\]" if backend == "jax" else "KERAS_BACKEND=jax"))
    for arguments, way_out in refused:
        with pytest.raises(ValueError, match=way_out):
            kv.training.distribute(**arguments)


@pytest.mark.backends("jax")
def test_tensor_parallelism_needs_blocks_that_it_can_split():
    mesh = keras.distribution.DeviceMesh((1, 3), ["batch", "model"], ["cpu:0"] * 3)
    kernel = randomized(jobs.ONE_BLOCK).get_layer("block_0").attention.query.kernel
    with pytest.raises(ValueError, match="tensor_devices=3 does not divide the 32 units of block_0"):
        sharding.TensorParallel(mesh).get_variable_layout(kernel)
    one = sharding.TensorParallel(keras.distribution.DeviceMesh((1, 1), ["batch", "model"]))
    with (
        one.scope(),
        pytest.raises(ValueError, match='no weight of this model to split; use layout="sharded"'),
    ):
        jobs.train_linear()


@pytest.mark.backends("jax")
def test_the_tpu_flag_joins_the_pod_on_jax(train_tpu, monkeypatch, capsys, tmp_path):
    pytest.importorskip("tensorboard")
    calls = []
    monkeypatch.setattr(keras.distribution, "initialize", lambda *address: calls.append(address))
    monkeypatch.setattr(cluster, "_devices", lambda: ["tpu:0"] if calls else pytest.fail("not joined"))
    train_tpu(f"{SMALL} --tpu=pod --run_dir=run --seed=5 --image_size=8 --checkpoint_every=1")
    assert calls == [(None, None, None)]  # JAX finds the other hosts itself.
    messages = capsys.readouterr().err
    assert "Training with jax on 1 TPU device." in messages and "No accelerator" not in messages
    config = kv.metadata_of(kv.load_pretrained("run")).config
    assert (config.image_size, config.pooling) == ((8, 8), "avg")  # From scratch, the recipe is plain_s16.
    assert json.loads((tmp_path / "run" / "settings.json").read_text())["settings"]["seed"] == 5
    assert len(list((tmp_path / "run" / "tensorboard").glob("events.out.tfevents.*"))) == 1

    with pytest.raises(SystemExit, match="1"):
        train_tpu(f"{SMALL} --tpu=pod --run_dir=run --image_size=8")
    assert re.search(r"\nerror: run holds a run .*seed was 5 and is now 0", capsys.readouterr().err)


@pytest.fixture
def tensorflow_tpu(monkeypatch):
    """Records the calls that start a TPU, and gives a strategy on the CPU in its place."""
    import tensorflow as tf

    calls = []

    class Strategy(tf.distribute.MirroredStrategy):
        hosts = 1

        def __init__(self, resolver):
            calls.append(("strategy", resolver))
            super().__init__(["CPU:0"])
            self.extended.num_hosts = self.hosts

    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", lambda tpu: f"resolved {tpu}")
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", lambda r: calls.append(("connect", r)))
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", lambda r: calls.append(("start", r)))
    monkeypatch.setattr(tf.distribute, "TPUStrategy", Strategy)
    yield calls
    tf.distribute.experimental_set_strategy(None)


@pytest.mark.backends("tensorflow")
def test_the_tpu_flag_resolves_and_starts_the_tpu_on_tensorflow(
    tensorflow_tpu, train_tpu, capsys, monkeypatch
):
    import tensorflow as tf

    train_tpu(f"{SMALL} --tpu=my-tpu")
    assert tensorflow_tpu == [(call, "resolved my-tpu") for call in ("connect", "start", "strategy")]
    assert "Training with tensorflow on 1 TPU device." in capsys.readouterr().err
    tf.distribute.experimental_set_strategy(None)
    assert kv.load_pretrained("runs/vit").output_shape == (None, 2)

    monkeypatch.setattr(tf.distribute.TPUStrategy, "hosts", 4)
    with pytest.raises(ValueError, match=r"TPU pod.*KERAS_BACKEND=jax"):
        kv.training.distribute(tpu="my-pod")

    def absent(resolver):
        raise tf.errors.NotFoundError(None, None, "TPUs not found in the cluster.")

    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", absent)
    with pytest.raises(ValueError, match=r"could not start the TPU 'local' \(TPUs not found"):
        kv.training.distribute(tpu="local")
