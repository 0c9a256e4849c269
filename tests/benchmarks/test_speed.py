"""The benchmark's logic. Speed itself is never asserted."""

import json
import subprocess
import sys

import pytest

from benchmarks.speed import report, turns
from benchmarks.speed.case import Case, Result, ratio

pytestmark = pytest.mark.one_backend


def result(library, backend, rates):
    return Result(
        Case(library, backend, "predict", "ViTB16", 224, 8, ""), "CPU", rates=dict(enumerate(rates))
    )


def test_ratios_are_taken_within_turns_and_against_the_right_peers():
    assert ratio({0: 2, 1: 20, 2: 6}, {0: 1, 1: 10, 2: 12}) == 2
    assert ratio({0: 2}, {1: 4}) == 0.5
    rates = {
        ("transformers", "torch"): 4,
        ("kimm", "jax"): 5,
        ("kimm", "torch"): 3,
        ("keras_vit", "torch"): 6,
    }
    ours = report.summarize([result(*case, [rate]) for case, rate in rates.items()], {})[-1]
    assert (ours["to_best_peer"], ours["to_transformers"], ours["to_keras_peer"]) == (1.2, 1.5, 2)


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_a_case_with_other_outputs_is_not_timed(wrong):
    turns.check(result("timm", "torch", []), [2, 1.0001], [2, 1])
    with pytest.raises(SystemExit, match="not timed"):
        turns.check(result("timm", "torch", []), [2, wrong], [2, 1])


def test_the_command_runs(tmp_path):
    pytest.importorskip("timm")
    flags = "--models=ViTTi16 --sizes=32 --libraries=timm,keras_vit --backends=torch --work=train"
    line = [
        sys.executable,
        "-m",
        "benchmarks.speed",
        f"--out={tmp_path}",
        *flags.split(),
        "--turns=1",
        "--batches=2",
    ]
    subprocess.run(line, cwd=turns.ROOT, check=True)
    theirs, ours = json.loads((tmp_path / "speed.json").read_text())["rows"]
    assert ours["error"] < 1e-3 and (tmp_path / "speed.png").exists()
    assert ours["to_best_peer"] == pytest.approx(ours["images_per_second"] / theirs["images_per_second"])
