"""One case in its own process. It answers each line of standard input with a line of JSON."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.speed import devices
from benchmarks.speed.case import Case
from benchmarks.speed.subjects import open_subject


class Worker:
    def __init__(self, case: Case) -> None:
        self.case, self.subject, rng = case, open_subject(case), np.random.default_rng(0)
        self.x = self.subject.convert(
            255 * rng.random((case.batch_size, case.size, case.size, 3), np.float32)
        )
        self.y = rng.integers(0, 1000, case.batch_size)

    def _seconds(self, call: Callable[[], Any]) -> float:
        clock = time.process_time if self.case.cpu_time else time.perf_counter
        began = clock()
        call()
        return clock() - began

    def _step(self, x: np.ndarray, y: np.ndarray) -> Any:
        if self.case.work == "predict":
            return self.subject.predict(x)
        assert self.subject.train
        return self.subject.train(x, y)

    def warm_up(self) -> dict[str, Any]:
        """The outputs to check: logits, or the first loss and what one update takes off it."""
        outputs: list[Any] = []
        first_call = self._seconds(lambda: outputs.append(self._step(self.x, self.y)))
        first, second = outputs[0], self._step(self.x, self.y)
        if self.case.work == "predict":
            self.subject.predict(self.x[:1])
        if self.case.batches > 1:
            self.rate()
        device, peak = devices.device_and_peak(self.case.backend)
        packages = dict.fromkeys(
            [self.case.library, *sorted({"keras"} & set(sys.modules)), self.case.backend]
        )
        return {
            "outputs": [np.asarray(second, float).tolist()] if np.ndim(first) else [first, first - second],
            "first_call": first_call,
            "device": device,
            "peak_bytes": peak,
            "versions": ", ".join(
                f"{name} {getattr(sys.modules.get(name), '__version__', '')}" for name in packages
            ),
        }

    def rate(self) -> float:
        x, y = (np.concatenate([each] * self.case.batches) for each in (self.x, self.y))
        return len(x) / self._seconds(lambda: self._step(x, y))

    def single_rate(self) -> float:
        return 1 / min(self._seconds(lambda: self.subject.predict(self.x[:1])) for _ in range(2))

    def matrix_flops(self, device: str) -> float:
        product, flops = devices.matrix_product(self.case.backend, device, self.case.precision)
        return flops / min(self._seconds(product) for _ in range(3))


def main() -> None:
    # Libraries print as they like, so the answers get standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    worker = Worker(Case(**json.loads(sys.argv[1])))
    print("null", file=answers, flush=True)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
