"""Starting the cases' processes, checking their outputs, and timing them in turns."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from absl import flags, logging

from benchmarks.speed.case import KERAS_PEERS, OURS, Case, Result

PEER_PYTHON = flags.DEFINE_string("peer_python", None, "A Python with Keras 3.15, keras-hub and kimm.")
TURNS = flags.DEFINE_integer("turns", 7, "Timings of each case in a round.", lower_bound=1)
ROUNDS = flags.DEFINE_integer(
    "rounds",
    None,
    "Times that each case is started; by default once if all fit together, or else 3.",
    lower_bound=1,
)
TOGETHER = flags.DEFINE_integer(
    "together", None, "Processes alive at once; by default, what fits a CPU's memory, and 1 on others."
)
ROOT = Path(__file__).resolve().parents[2]
_turn_numbers = itertools.count()


def environment(backend: str) -> dict[str, str]:
    settings = {"KERAS_BACKEND": backend, "PYTHONPATH": str(ROOT), "TF_CPP_MIN_LOG_LEVEL": "2"}
    return os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | settings


def write_weights(folder: Path, backend: str, model: str, size: int) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.speed.weights", str(folder), model, str(size)]
    subprocess.run(command, env=environment(backend), check=True)
    return json.loads((folder / "facts.json").read_text())


class Process:
    def __init__(self, case: Case) -> None:
        python = case.library in KERAS_PEERS and PEER_PYTHON.value or sys.executable  # noqa: RUF021
        self.case, self.log = case, tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.child: Any = subprocess.Popen(
            [python, "-m", "benchmarks.speed.worker", json.dumps(dataclasses.asdict(case))],
            env=environment(case.backend),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )

    def answer(self) -> Any:
        if not (line := self.child.stdout.readline()):
            self.log.seek(0)
            sys.exit(f"{self.log.read()[-2000:]}\n{self.case.name} failed; mend it, or leave it out.")
        return json.loads(line)

    def ask(self, *request: object) -> Any:
        print(json.dumps(request), file=self.child.stdin, flush=True)
        return self.answer()

    def close(self) -> None:
        with self.child, self.log:
            self.child.kill()


def check(result: Result, outputs: list[Any], reference: list[Any]) -> None:
    """Stop unless the case computes what the first one does."""
    case = result.case
    pairs = zip(outputs, reference, strict=True)
    result.error = float(np.max([np.abs(np.subtract(a, b)).max() / np.abs(b).max() for a, b in pairs]))
    # Accelerators round float32 products, and a fall in the loss is a small difference of large numbers.
    limit = 0.2 if case.precision != "float32" else 2e-2 if result.device != "CPU" else 1e-3
    if not result.error <= limit:
        sys.exit(f"{case.name} differs from the first case by {result.error:.2g}, so it was not timed.")


def has_accelerator() -> bool:
    """Asking a backend would take the device, which a TPU gives to one process only."""
    return any(any(Path("/dev").glob(name)) for name in ("nvidia[0-9]*", "accel[0-9]*", "vfio/[0-9]*"))


def _together(case: Case, weight_bytes: int) -> int:
    if TOGETHER.value or has_accelerator():
        return TOGETHER.value or 1
    memory = psutil.virtual_memory().total
    return max(1, int(memory // (10**9 + weight_bytes * (7 if case.work == "train" else 3))))


def measure(cases: list[Case], weight_bytes: int) -> list[Result]:
    """Time cases of one model and one kind of work. The first is the reference for the others' outputs."""
    results, reference = [Result(case) for case in cases], list[Any]()
    size = _together(cases[0], weight_bytes)
    for _, start in itertools.product(
        range(ROUNDS.value or (1 if size >= len(cases) else 3)), range(0, len(cases), size)
    ):
        with contextlib.ExitStack() as stack:
            _measure_group(stack, results[start : start + size], reference)
    return results


def _measure_group(stack: contextlib.ExitStack, results: list[Result], reference: list[Any]) -> None:
    def start(result: Result) -> tuple[Result, Process]:
        process = stack.enter_context(contextlib.closing(Process(result.case)))
        process.answer()
        return result, process

    # Loading is not timed, so it may share the cores. From here on, one process works at a time.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        group = list(pool.map(start, results))
    for result, process in group:
        facts = process.ask("warm_up")
        outputs = facts.pop("outputs")
        vars(result).update(facts)
        if reference:
            check(result, outputs, reference)
        else:
            reference.extend(outputs)
        logging.info("%s is ready to %s", result.case.name, result.case.work)
    for turn in itertools.islice(_turn_numbers, TURNS.value):
        for result, process in random.Random(turn).sample(group, len(group)):
            case = result.case
            result.rates[turn] = process.ask("rate")
            if case.work == "predict":
                result.single_rates[turn] = process.ask("single_rate")
            if case.library == OURS:
                result.matrix_flops[turn] = process.ask("matrix_flops", result.device)
