"""No command replaces a file that it did not write."""

from pathlib import Path

import pytest

from tests.cli.test_commands import command, model  # noqa: F401

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("classify photos --out a.csv --model MODEL", "a.csv"),
        ("embed photos --out a.npz --model MODEL", "a.npz"),
        ("evaluate photos --out . --model MODEL", "predictions.csv"),
        ("inspect photos --out . --max_figures 0 --model MODEL", "filters.png"),
        ("convert MODEL . --format transformers", "preprocessor_config.json"),
        ("convert MODEL a.keras", "a.keras"),
    ],
)
def test_a_users_file_is_refused_before_the_model_is_opened(command, line, name):  # noqa: F811
    if line.startswith("inspect"):
        pytest.importorskip("matplotlib")
    Path(name).write_text("mine")
    status, _, errors = command(line.replace("MODEL", "absent.keras"))
    assert status == 1 and name in errors and "--overwrite" in errors and Path(name).read_text() == "mine"
    line = line.replace("MODEL", "tiny.keras")
    assert command(f"{line} --overwrite")[0] == command(line)[0] == 0 and Path(name).read_bytes() != b"mine"
