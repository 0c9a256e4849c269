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
    assert len(seen) == 17
    expected = {"float64": False, "calls": [], "kept": 0, "uint8": True, "partitions": 4}
    for name, lowered in seen.items():
        assert lowered == {"tpu": expected, "cuda": expected}, name
