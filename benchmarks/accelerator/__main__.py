"""Check and time keras_vit on the device present, with JAX and torch. It needs no network.

    python -m benchmarks.accelerator

It compares outputs and gradients with the CPU's, kills and resumes a run, and times B/16 in bfloat16 beside
a compiled peer. All subjects compile at once and are then timed in turns. Exits with 1 if a check fails.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
# The largest |device - CPU| / |CPU|. JAX multiplies float32 in TF32 on a GPU and in bfloat16 on a TPU.
TOLERANCES = {"float32": 2e-2, "mixed_bfloat16": 1e-1}
ON_THE_CPU = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "KERAS_TORCH_DEVICE": "cpu"}


def environment(library: str) -> dict[str, str]:
    # The processes share one GPU.
    shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}
    return os.environ | shared | {"KERAS_BACKEND": "jax" if library == "jax" else "torch"}


def start(stack: contextlib.ExitStack, env: dict[str, str], module: str, *arguments: object) -> Any:
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=env, **pipes))
    stack.callback(process.kill)
    return process


def check(backend: str, folder: str, small: bool) -> dict[str, Any]:
    """A backend's errors against its float32 on the CPU, and whether a killed run ends as a whole one."""
    cases, env = "remat" if small else "vit,remat,hybrid", environment(backend)
    paths = [Path(folder, f"{backend}_{where}.npz") for where in ("device", "cpu")]
    with contextlib.ExitStack() as stack:
        on_device = start(stack, env, "accelerator.gradients", paths[0], cases, *TOLERANCES)
        on_cpu = start(stack, env | ON_THE_CPU, "accelerator.gradients", paths[1], cases, "float32")
        if on_device.wait() or on_cpu.wait():
            sys.exit(f"{backend} could not compute the gradients; its error is above.")
        resumed = start(stack, env, "reliability.kill_and_resume", f"--kills={1 if small else 2}").wait() == 0
    found, reference = (dict(np.load(path)) for path in paths)
    errors, passed = {}, resumed
    for name, array in found.items():
        case, precision, kind = name.split()
        wanted = reference[f"{case} float32 {kind}"]
        errors[name] = float(np.linalg.norm(array - wanted) / np.linalg.norm(wanted))
        passed &= errors[name] < TOLERANCES[precision]
    return {"errors": errors, "resumed_bit_for_bit": resumed, "passed": passed}


def reply(library: str, process: Any) -> Any:
    if not (line := process.stdout.readline()):
        sys.exit(f"{library} stopped; its error is above. If memory ran out, lower --batch_size.")
    return json.loads(line)


def timings(libraries: list[str], work: str, args: argparse.Namespace) -> dict[str, Any]:
    """Each library's images a second, and its median ratio to the fastest peer of the same turn."""
    batch_size, steps, turns = (4, 2, 2) if args.small else (args.batch_size, 40, 5)
    with contextlib.ExitStack() as stack:
        arguments = work, batch_size, steps, int(args.small)
        running = {
            name: start(stack, environment(name), "accelerator.subjects", name, *arguments)
            for name in libraries
        }
        rows = {name: reply(name, process) | {"turns": []} for name, process in running.items()}
        for _ in range(turns):
            for name, process in running.items():
                print(file=process.stdin, flush=True)
                rows[name]["turns"].append(reply(name, process))
    peers = [row["turns"] for name, row in rows.items() if name in args.peers]
    for row in rows.values():
        row["images_per_second"] = statistics.median(row["turns"])
        row["to_peer"] = float(np.median(row["turns"] / np.max(peers, axis=0))) if peers else None
    return rows


def installed(*names: str) -> list[str]:
    return [name for name in names if importlib.util.find_spec(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backends", nargs="+", choices=["jax", "torch"], default=installed("jax", "torch"))
    parser.add_argument("--peers", nargs="*", choices=["timm", "transformers"])
    parser.add_argument("--batch_size", type=int, default=128, help="128 takes about 12 GB for each library.")
    parser.add_argument("--small", action="store_true", help="A tiny model without torch.compile, for a CPU.")
    parser.add_argument("--json", type=Path, help="Also write every figure to this file.")
    args, began = parser.parse_args(), time.monotonic()
    if args.peers is None:
        args.peers = installed("timm", "transformers")[:1] if installed("torch") else []

    with tempfile.TemporaryDirectory() as folder:
        checks = {backend: check(backend, folder, args.small) for backend in args.backends}
    for backend, result in checks.items():
        for name, error in result["errors"].items():
            print(f"{backend} {name}: {error:.1e} from the CPU")
        print(f"{backend} resumed bit for bit: {result['resumed_bit_for_bit']}", flush=True)
    speeds = {work: timings([*args.peers, *args.backends], work, args) for work in ("predict", "train")}
    print(
        "\n| Work | Library | Device | Images/s | To the peer | Start, s | Peak, GB |"
        + "\n"
        + "|---" * 7
        + "|"
    )
    for work, rows in speeds.items():
        for name, row in rows.items():
            library = name if name in args.peers else f"ours, {name}"
            ratio = f"{row['to_peer']:.2f}" if row["to_peer"] else "no peer"
            cells = (
                f"{row['images_per_second']:,.0f} | {ratio} | {row['start']:.0f} | {row['peak'] / 1e9:.1f}"
            )
            print(f"| {work} | {library} | {row['device']} | {cells} |")
    failed = [backend for backend, result in checks.items() if not result["passed"]]
    print(f"\n{time.monotonic() - began:.0f} s. Failed: {', '.join(failed) or 'none'}.")
    if args.json:
        args.json.write_text(json.dumps({"checks": checks, "speeds": speeds}, indent=1))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
