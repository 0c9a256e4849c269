"""What is read from each backend about a stand-in for its device, and TF32."""

import contextlib
import types
from random import Random

import keras
import numpy as np
import pytest

from keras_vit.data.augment.keras_layers import apply_layers
from keras_vit.devices import cluster, device, precision
from keras_vit.devices.device import Device

A100 = Device("gpu", "NVIDIA A100-SXM4-40GB", 30 * 2**30, 8)


def test_a_cpu_has_no_peak():
    assert device.current() == Device("cpu") and precision.peak_flops("float32") is None


def test_the_backend_describes_its_gpu(monkeypatch):
    backend, space = keras.backend.backend(), types.SimpleNamespace
    monkeypatch.setattr(cluster, "current", lambda: cluster.Cluster(backend, "gpu", "data", 1, 1, 0, 1))
    if backend == "jax":
        stats = {"bytes_limit": A100.memory}
        gpu = space(device_kind=A100.kind, compute_capability="8.0", memory_stats=lambda: stats)
        monkeypatch.setattr("jax.local_devices", lambda: [gpu])
    elif backend == "torch":
        monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (A100.memory - 5, 40 * 2**30))
        monkeypatch.setattr("torch.cuda.memory_reserved", lambda: 5)
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (8, 0))
        monkeypatch.setattr("torch.cuda.get_device_name", lambda: A100.kind)
    else:
        import tensorflow as tf

        details = {"device_name": A100.kind, "compute_capability": (8, 0)}
        listed = [space(device_type="CPU", memory_limit_bytes=1)]
        listed.append(space(device_type="GPU", memory_limit_bytes=A100.memory))
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["GPU:0"])
        monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: details)
        monkeypatch.setattr(tf.compat.v1.Session, "list_devices", lambda _: listed)
    assert device.current() == A100
    for allowed, peak in ((True, 156e12), (False, 19.5e12)):
        with precision.using_tf32(allowed):
            assert (precision.peak_flops("float32"), precision.peak_flops("bfloat16")) == (peak, 312e12)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("kind", "capability", "dtype", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 9, "bfloat16", 989.4),
        ("NVIDIA H100 PCIe", 9, "bfloat16", 756),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9, "bfloat16", None),
        ("NVIDIA L4", 8, "float16", 121),
        ("NVIDIA L40S", 8, "bfloat16", 362),
        ("NVIDIA RTX A4000", 8, "bfloat16", None),
        ("Tesla T4", 7, "float16", 65),
        ("Tesla T4", 7, "bfloat16", 8.1),
        ("TPU v3", None, "float32", 61.5),
        ("TPU v5 lite", None, "bfloat16", 197),
        ("TPU v5", None, "bfloat16", 459),
    ],
)
def test_a_name_finds_its_own_data_sheet(kind, capability, dtype, teraflops):
    found = Device("gpu" if capability else "tpu", kind, capability=capability).peak_flops(dtype)
    assert found == (teraflops and teraflops * 1e12)


@pytest.mark.one_backend
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("found", "dtype", "warns"),
    [
        (A100, "bfloat16", False),
        (Device("gpu", "Tesla T4", capability=7), "bfloat16", True),
        (Device("gpu", "Tesla T4", capability=7), "float16", False),
        (Device("tpu"), "float16", True),
        (Device("mps"), "bfloat16", False),
    ],
)
def test_only_half_precision_that_is_known_to_be_emulated_draws_a_warning(found, dtype, warns, monkeypatch):
    monkeypatch.setattr(device, "current", lambda: found)
    with pytest.raises(UserWarning, match=f"no {dtype}") if warns else contextlib.nullcontext():
        precision.warn_if_slower(dtype)


@pytest.mark.parametrize("allowed", [True, False, None])
def test_tf32_is_set_for_the_block_only(allowed):
    default = keras.backend.backend() != "torch"
    with precision.using_tf32(allowed):
        assert precision.tf32_allowed() == (default if allowed is None else allowed)
        assert float(keras.ops.sum(keras.ops.matmul(keras.ops.ones((2, 2)), keras.ops.ones((2, 2))))) == 8
    assert precision.tf32_allowed() == default


@pytest.mark.backends("torch")
def test_an_apple_gpu_tells_its_memory(monkeypatch):
    monkeypatch.setattr(cluster, "current", lambda: cluster.Cluster("torch", "mps", "data", 1, 1, 0, 1))
    monkeypatch.setattr("torch.mps.recommended_max_memory", lambda: 2**33)
    assert str(device.current()) == "Apple GPU with 8.0 GiB to use"


@pytest.mark.backends("torch")
def test_under_torchrun_augmentation_layers_run_on_the_gpu_of_their_process(monkeypatch):
    current, seen = [0], []

    @contextlib.contextmanager
    def on(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.device", on)
    apply_layers([lambda x: seen.append(current[-1]) or x], np.zeros((1, 2, 2, 3)), np.zeros(1), Random())
    assert (seen, current) == ([3], [0])
