import json
import subprocess
import sys
from pathlib import Path

import keras
import pytest


@pytest.mark.backends("jax", "torch")
def test_the_benchmark_checks_and_times_on_a_cpu(tmp_path):
    backend = keras.backend.backend()
    peers = ["timm"] if backend == "torch" and pytest.importorskip("timm") else []
    flags = ["--small", f"--json={tmp_path}/figures.json", f"--backends={backend}", "--peers", *peers]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.accelerator", *flags], cwd=Path(__file__).parents[2], check=True
    )
    figures = json.loads((tmp_path / "figures.json").read_text())
    checks = figures["checks"][backend]
    assert checks["resumed_bit_for_bit"]
    assert (
        checks["errors"]["remat float32 gradients"]
        < 1e-5
        < checks["errors"]["remat mixed_bfloat16 gradients"]
    )
    for work in ("predict", "train"):
        rows = figures["speeds"][work]
        assert list(rows) == [*peers, backend] and (rows[backend]["to_peer"] is None) == (not peers)
