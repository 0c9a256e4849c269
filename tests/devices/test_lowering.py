"""The train step as a TPU's or a GPU's compiler would get it. See lowering.py."""

import json

import pytest

from tests.training.launch import launch


@pytest.mark.backends("jax")
def test_every_family_lowers_for_tpu_and_cuda_in_every_layout(tmp_path):
    flags = "--xla_force_host_platform_device_count=4"
    output = launch(["-m", "tests.devices.lowering"], tmp_path, XLA_FLAGS=flags)
    seen = json.loads(output.splitlines()[-1])
    assert "finds no weight of this model to split" in seen.pop("bit tensor")
    calls, error = seen.pop("cudnn")  # Two of the eight images, with five tokens padded to six.
    assert calls == [[name, "2x6x2x8xbf16"] for name in ("fmhaSoftmax", "fmhaSoftmaxBackward")]
    assert error < 0.02
    assert len(seen) == 17
    expected = {"float64": False, "calls": [], "kept": 0, "uint8": True, "partitions": 4}
    for name, lowered in seen.items():
        assert lowered == {"tpu": expected, "cuda": expected}, name
