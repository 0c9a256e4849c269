"""The backend that training takes, on made-up machines."""

import importlib.metadata
import importlib.util
import json
import sys
import types

import pytest

from keras_vit._utils import accelerators
from keras_vit._utils.backend_choice import check_keras, choose_backend

pytestmark = pytest.mark.one_backend

NVIDIA = {"dev/nvidiactl": ""}
TPU = {"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x0063\n"}
NETWORK_CARD = TPU | {"sys/bus/pci/devices/0/device": "0x0042\n"}
CUDA_TORCH = {"torch/version.py": "cuda: Optional[str] = '13.0'\nhip: Optional[str] = None"}
CPU_TORCH = {"torch/version.py": "cuda: Optional[str] = None\nhip: Optional[str] = None"}
ROCM_TORCH = {"torch/version.py": "cuda: Optional[str] = None\nhip: Optional[str] = '7.0'"}
# What Colab had before and after pip lifted its JAX.
COLAB = "jax=0.11.2 jaxlib=0.11.2 jax-cuda13-plugin=0.11.2"
LIFTED = "jax=0.11.2 jaxlib=0.11.2 jax-cuda12-plugin=0.7.2 libtpu=0.0.21.1"
RUN = {"run/settings.json": json.dumps({"run": {"backend": "tensorflow"}})}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the backend that a training command takes, and what it would say if that ran on the CPU."""

    def call(files, packages, system="linux", **environment):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        environment["KERAS_HOME"] = str(tmp_path)
        packages = {name: version or "1" for name, _, version in (x.partition("=") for x in packages.split())}
        installed = [types.SimpleNamespace(metadata={"Name": n, "Version": v}) for n, v in packages.items()]

        def find_spec(name):
            return types.SimpleNamespace(origin=tmp_path / name / "__init__.py") if name in packages else None

        with monkeypatch.context() as patch:
            patch.setattr(accelerators, "_ROOT", tmp_path)
            patch.setattr(sys, "platform", system)
            patch.setattr("platform.machine", lambda: "arm64")
            patch.setattr("os.environ", environment)
            patch.setattr(importlib.util, "find_spec", find_spec)
            patch.setattr(importlib.metadata, "distributions", lambda: installed)
            patch.setattr(importlib.metadata, "requires", lambda _: ['libtpu==0.0.48.*; extra == "tpu"'])
            patch.delitem(sys.modules, "keras")
            environment.setdefault("KERAS_VIT_RUN_DIR", str(tmp_path / "run"))
            choose_backend()
            backend = environment.get("KERAS_BACKEND")
            return backend, accelerators.why_on_cpu(backend)

    return call


@pytest.mark.parametrize(
    ("files", "packages", "environment", "expected"),
    [
        (TPU, "tensorflow jax libtpu", {}, "jax"),
        ({"dev/accel0": ""}, "tensorflow jax libtpu-nightly", {}, "jax"),
        (NETWORK_CARD, "tensorflow jax libtpu", {}, "tensorflow"),
        (NVIDIA, "tensorflow jax jax_cuda12_plugin nvidia-cuda-nvcc-cu12", {}, "jax"),
        (NVIDIA | CUDA_TORCH, "tensorflow jax torch", {}, "torch"),
        (NVIDIA | CUDA_TORCH, "tensorflow nvidia-cuda-nvcc-cu12 torch", {}, "tensorflow"),
        (NVIDIA | CPU_TORCH, "jax torch", {}, "jax"),
        ({"dev/kfd": ""} | ROCM_TORCH, "jax jax-cuda13-plugin torch", {}, "torch"),
        (CUDA_TORCH, "tensorflow jax jax-cuda13-plugin torch", {}, "tensorflow"),
        (NVIDIA | CUDA_TORCH, "jax torch", {"CUDA_VISIBLE_DEVICES": ""}, "jax"),
        (NVIDIA | CUDA_TORCH, "jax jax-cuda13-plugin torch", {"JAX_PLATFORMS": "cpu"}, "torch"),
        (NVIDIA | CUDA_TORCH, "jax jax-cuda13-plugin torch", {"TORCHELASTIC_RUN_ID": "none"}, "torch"),
        (NVIDIA | CUDA_TORCH, f"{COLAB} torch", {}, "jax"),
        (NVIDIA | CUDA_TORCH, f"{LIFTED} torch", {}, "torch"),
        (TPU, "tensorflow jax=0.11.2 jaxlib=0.11.2 libtpu=0.0.50", {}, "jax"),
        ({}, "tensorflow tensorflow-metal torch", {"system": "darwin"}, "torch"),
        # The user's choice stands, and so does that of a run with something to continue.
        (TPU, "tensorflow jax libtpu", {"KERAS_BACKEND": "tensorflow"}, "tensorflow"),
        (TPU | {"keras.json": '{"backend": "torch"}'}, "torch jax libtpu", {}, None),
        (TPU | RUN | {"run/checkpoints/00000002.npz": ""}, "tensorflow jax libtpu", {}, "tensorflow"),
        (TPU | RUN, "tensorflow jax libtpu", {}, "jax"),
        (TPU, "tensorflow jax libtpu", {"KERAS_VIT_RUN_DIR": None}, "tensorflow"),  # It does not train.
    ],
)
def test_training_takes_a_backend_that_has_the_accelerator(machine, files, packages, environment, expected):
    assert machine(files, packages, **environment)[0] == expected


@pytest.mark.parametrize(
    ("files", "packages", "environment", "advice"),
    [
        (
            {},
            "jax",
            {},
            'No accelerator was found. On a machine with an NVIDIA GPU, run pip install "jax[cuda',
        ),
        (TPU, "tensorflow jax", {}, 'No installed backend can drive it: run pip install "jax[tpu]"'),
        (NVIDIA | CUDA_TORCH, "jax torch", {"KERAS_BACKEND": "jax"}, "Set KERAS_BACKEND=torch"),
        (NVIDIA, LIFTED, {}, 'pip install "jax[cuda12]==0.11.2", since jax-cuda12-plugin 0.7.2 does not'),
        (TPU, LIFTED, {}, 'pip install "jax[tpu]==0.11.2", since libtpu 0.0.21.1 does not'),
        (NVIDIA, "jax", {"system": "win32"}, "can drive it: install a CUDA build of torch"),
        (NVIDIA, "jax jax-cuda12-plugin", {}, "check the driver"),
        (NVIDIA, "jax jax-cuda12-plugin", {"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS=cpu keeps"),
    ],
)
def test_a_run_on_the_cpu_says_how_to_get_an_accelerator(machine, files, packages, environment, advice):
    assert advice in machine(files, packages, **environment)[1]


@pytest.mark.parametrize("version", ["3.13.2", "3.9.0", "2.15.0"])
def test_an_old_keras_that_is_loaded_already_is_refused(monkeypatch, version):
    monkeypatch.setattr("keras.__version__", version)
    with pytest.raises(ImportError, match=f"has loaded {version}.*restart the runtime"):
        check_keras()
