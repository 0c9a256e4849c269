"""Which backend can use this machine's accelerator, judged from files alone and before Keras is imported."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import sys
from pathlib import Path

_ROOT = Path(os.environ.get("SYSTEMDRIVE", "") + "/")
# Google's other PCI devices are network cards and disks.
_GOOGLE, _TPU_CHIPS = "0x1ae0", {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_NVIDIA_FILES = ("dev/nvidiactl", "dev/nvidia0", "usr/lib/wsl/lib/libcuda.so", "Windows/System32/nvcuda.dll")
# For each accelerator, the backends in order of preference, and a pattern of the package that drives it. On
# Linux every TensorFlow is built for CUDA, but only its and-cuda extra brings the compiler.
_DRIVEN_BY = {
    "TPU": {"jax": "libtpu.*", "tensorflow": "tensorflow-tpu"},
    "NVIDIA GPU": {
        "jax": r"jax-cuda\d+-plugin",
        "tensorflow": r"nvidia-cuda-nvcc-cu\d+",
        "torch": "torch-cuda",
    },
    "AMD GPU": {"jax": r"jax-rocm\d+-plugin", "tensorflow": "tensorflow-rocm", "torch": "torch-hip"},
    "Apple GPU": {"torch": "torch"},  # tensorflow-metal is older than the TensorFlow that we need.
}
_INSTALL = {
    "TPU": 'run pip install "jax[tpu]"',
    "NVIDIA GPU": 'run pip install "jax[cuda12]", or install a CUDA build of torch',
    "AMD GPU": "install a ROCm build of torch or JAX",
    "Apple GPU": "run pip install torch",
}


def accelerator() -> str | None:
    """The kind of accelerator that this machine has, if any."""
    chips = (_ROOT / "sys/bus/pci/devices").glob("*")
    if any(_text(chip / "vendor") == _GOOGLE and _text(chip / "device") in _TPU_CHIPS for chip in chips):
        return "TPU"
    if (_ROOT / "dev/accel0").exists():
        return "TPU"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if any((_ROOT / name).exists() for name in _NVIDIA_FILES):
        return "NVIDIA GPU"
    if (_ROOT / "dev/kfd").exists():
        return "AMD GPU"
    return "Apple GPU" if (sys.platform, platform.machine()) == ("darwin", "arm64") else None


def able_backends(kind: str) -> list[str]:
    """The installed backends that can drive that accelerator, the best first."""
    packages = _packages()
    usable = packages.keys() - _unfit_plugins(packages)
    return [
        backend
        for backend, pattern in _DRIVEN_BY[kind].items()
        if importlib.util.find_spec(backend)
        and any(re.fullmatch(pattern, name) for name in usable)
        and (backend != "jax" or os.environ.get("JAX_PLATFORMS") != "cpu")
    ]


def backend_for_training(run_dir: str) -> str | None:
    """That of the run to continue, of `torchrun`, or the best that can drive the accelerator."""
    backend = (run_dir and _backend_of_run(run_dir)) or (
        "torch" if "TORCHELASTIC_RUN_ID" in os.environ else None
    )
    if backend is None and (kind := accelerator()):
        backend = next(iter(able_backends(kind)), None)
    return backend


def why_on_cpu(backend: str) -> str:
    """For a run on the CPU: what to do to get an accelerator."""
    if (kind := accelerator()) is None:
        return (
            f"No accelerator was found. On a machine with an NVIDIA GPU, {_install('NVIDIA GPU')}; "
            f"on a TPU VM, {_install('TPU')}."
        )
    unused = f"This machine's {kind} is not used by {backend}."
    able = able_backends(kind)
    if backend == "jax" and os.environ.get("JAX_PLATFORMS") == "cpu":
        return f"{unused} JAX_PLATFORMS=cpu keeps JAX off it."
    if others := [name for name in able if name != backend]:
        return f"{unused} Set KERAS_BACKEND={others[0]} to train on it."
    if able:
        return (
            f"{unused} Its packages are installed, so check the driver, and that no other program holds it."
        )
    return f"{unused} No installed backend can drive it: {_install(kind)}, and leave KERAS_BACKEND unset."


def _install(kind: str) -> str:
    packages = _packages()
    for name, extra in _unfit_plugins(packages).items():
        if re.fullmatch(_DRIVEN_BY[kind].get("jax", ""), name):
            command = f'pip install "jax[{extra}]=={packages["jax"]}"'
            return f"run {command}, since {name} {packages[name]} does not match that JAX"
    if (kind, sys.platform) == ("NVIDIA GPU", "win32"):
        return "install a CUDA build of torch, the only backend that has one for Windows"
    return _INSTALL[kind]


def _packages() -> dict[str, str]:
    """The version of each, by name. Of two copies, that which Python would import."""
    found = (each.metadata for each in reversed(list(importlib.metadata.distributions())))
    versions = {re.sub(r"[_.]", "-", each["Name"] or "").lower(): each["Version"] for each in found}
    # torch's builds share one name, and importing it takes seconds.
    if (spec := importlib.util.find_spec("torch")) and spec.origin:
        text = _text(Path(spec.origin).with_name("version.py"))
        versions |= {f"torch-{build}": "" for build in re.findall(r"(?m)^(cuda|hip)\b.*= ['\"]", text)}
    return versions


def _unfit_plugins(packages: dict[str, str]) -> dict[str, str]:
    """Those that an upgrade of JAX left behind, each with the extra of JAX that brings a fitting one."""
    if not {"jax", "jaxlib"} <= packages.keys():
        return {}
    unfit = {
        name: cuda[1]
        for name, version in packages.items()
        if (cuda := re.fullmatch(r"jax-(cuda\d+)-plugin", name))
        and release(version) != release(packages["jaxlib"])
    }
    # A later libtpu than JAX asks for works, and Colab has one.
    asked = re.search(r"libtpu==([\d.]+)", " ".join(importlib.metadata.requires("jax") or ()))
    if asked and "libtpu" in packages and release(packages["libtpu"]) < release(asked[1]):
        unfit["libtpu"] = "tpu"
    return unfit


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _backend_of_run(run_dir: str) -> str | None:
    """A run can only continue on the backend that it began with."""
    folder = Path(run_dir).expanduser()
    for run in (folder, *folder.glob("round_*")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if any((run / "checkpoints").iterdir()):
                return str(json.loads(_text(run / "settings.json"))["run"]["backend"])
    return None


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8").strip()
    except OSError:
        return ""
