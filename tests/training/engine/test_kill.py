"""kill -9, by the benchmark that does it twenty times."""

import pytest

from tests.systems import not_on_windows
from tests.training.launch import ROOT, launch


# Five starts take minutes. Stopping and continuing are tested on each backend in test_fit.py.
@pytest.mark.one_backend
@not_on_windows("SIGSTOP, which catches a file half written")
def test_a_run_killed_three_times_ends_with_the_same_weights(tmp_path):
    output = launch([ROOT / "benchmarks/reliability/kill_and_resume.py", "--kills=3"], tmp_path)
    assert "3 kills {'checkpoint': 1, 'step': 1, 'model.keras': 1}" in output
    assert "weights equal bit for bit" in output
