"""Starting Python as one or several processes that talk over loopback only."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import keras
import pytest

from tests.systems import WINDOWS

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples" / "train_tpu.py"


def launch(arguments, folder, processes=1, **environment):
    """Run `python ARGUMENTS` in each process, and return the first one's output."""
    if "XLA_FLAGS" in environment:
        environment["XLA_FLAGS"] += " " + os.environ.get("XLA_FLAGS", "")
    environment = (
        os.environ | {"PYTHONPATH": str(ROOT), "KERAS_BACKEND": keras.backend.backend()} | environment
    )
    if processes > 1:
        if WINDOWS and keras.backend.backend() == "jax":
            pytest.skip("JAX has no collectives between processes on Windows")
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        environment |= {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
    logs = [folder / f"output_{rank}.txt" for rank in range(processes)]
    children = []
    with contextlib.ExitStack() as stack:
        for rank, log in enumerate(logs):
            own = _address(port, processes, rank) if processes > 1 else {}
            child = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=environment | own,
                cwd=folder,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(child.wait)
            stack.callback(child.kill)
            children.append(child)
        deadline = time.monotonic() + 600
        # One failure would leave the others waiting for it.
        while None in (codes := [child.poll() for child in children]) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
    assert codes == [0] * processes, "\n".join(log.read_text()[-4000:] for log in logs)
    return logs[0].read_text()


def _address(port, processes, rank):
    if keras.backend.backend() == "torch":  # What torchrun sets.
        return dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(processes), RANK=str(rank))
    return dict(
        JAX_COORDINATOR_BIND_ADDRESS=f"127.0.0.1:{port}",
        KERAS_DISTRIBUTION_JOB_ADDRESSES=f"127.0.0.1:{port}",
        KERAS_DISTRIBUTION_NUM_PROCESSES=str(processes),
        KERAS_DISTRIBUTION_PROCESS_ID=str(rank),
    )
