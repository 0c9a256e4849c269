import json
import subprocess
import sys
from pathlib import Path

import pytest


# Both backends run the same code here, and test_kill.py kills a run on JAX.
@pytest.mark.backends("torch")
def test_the_benchmark_checks_and_times_on_a_cpu(tmp_path):
    pytest.importorskip("timm")
    flags = ["--small", f"--json={tmp_path}/figures.json", "--backends=torch", "--peers=timm"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.accelerator", *flags], cwd=Path(__file__).parents[2], check=True
    )
    figures = json.loads((tmp_path / "figures.json").read_text())
    checks = figures["checks"]["torch"]
    assert checks["resumed_bit_for_bit"]
    assert (
        checks["errors"]["remat float32 gradients"]
        < 1e-5
        < checks["errors"]["remat mixed_bfloat16 gradients"]
    )
    for work in ("predict", "train"):
        rows = figures["speeds"][work]
        assert list(rows) == ["timm", "torch"] and rows["timm"]["to_peer"] == 1 != rows["torch"]["to_peer"]
