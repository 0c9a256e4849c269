import sys

import pytest

from benchmarks.parts import run_part

pytestmark = pytest.mark.one_backend


def test_a_command_lists_its_parts(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["accuracy", "--help"])
    with pytest.raises(SystemExit, match="0"):
        run_part("accuracy")
    assert "How often the 95% interval" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_part_gets_its_own_flags(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["accuracy", "interval", "--draws=1", "10x2"])
    run_part("accuracy")
    assert capsys.readouterr().out.split()[:2] == ["10x2", "true"]
