"""Every option that the library advises is a flag, and the commands say what they read."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit_cli.main import build_parser, execute
from tests.tiny import randomized
from tests.training.toys import SHALLOW

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("always::UserWarning")]

LIBRARY = Path(kv.__file__).parent


# A command has flags of these names, which mean something else.
HOMONYMS = {"classes", "grid", "images", "vit"}


def plain_messages(path):
    """A module's strings but for docstrings and the arguments of `option` and `advice`."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    calls = [x for x in nodes if isinstance(x, ast.Call) and ast.unparse(x.func) in ("option", "advice")]
    others = {x.value for x in nodes if isinstance(x, ast.Expr)}
    others |= {x for call in calls for x in ast.walk(call)}
    texts = (x for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str))
    return [x for x in texts if x not in others and "```" not in x.value]


def test_no_message_spells_an_argument_that_is_a_flag():
    (commands,) = (x.choices for x in build_parser()._actions if x.dest == "command")
    flags = {name for each in commands.values() for name in each.get_default("flags")} - HOMONYMS
    assert {"on_error", "quantize", "run_dir"} <= flags
    found = [
        f"{path.relative_to(LIBRARY)}:{text.lineno}: {name}"
        for path in LIBRARY.rglob("*.py")
        for text in plain_messages(path)
        for name in re.findall(r"(?<![\w.-])(\w+)=(?!=)", text.value)
        if name in flags
    ]
    assert not found, "\n".join(found)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command with `tiny.keras` beside twelve 12-bit pictures, dark and bright in turn."""
    monkeypatch.chdir(tmp_path)
    randomized(SHALLOW["vit"], class_names=["dark", "bright", *"cde"]).save("tiny.keras")
    Path("scans").mkdir()
    rows = ["scan,dx,site,part"]
    for index in range(12):
        Image.fromarray(np.full((16, 16), 500 + index % 2 * 3000 + index, "uint16")).save(
            f"scans/s{index}.png"
        )
        rows.append(f"s{index}.png,{('dark', 'bright')[index % 2]},{'ab'[index % 3 // 2]},{index // 4}")
    Path("scans/all.csv").write_text("\n".join(rows))

    def run(line):
        return execute(build_parser().parse_args([*line.split(), "--model=tiny.keras"])), *capsys.readouterr()

    return run


def test_following_an_errors_advice_trains_and_the_command_says_what_it_read(command):
    line = "finetune scans/all.csv --run_dir=run --epochs=0 --json"
    status, _, errors = command(line)
    assert status == 1 and "Pass --label_columns=dx for labels such as 'dark'" in errors
    status, out, said = command(
        f"{line} --label_columns=dx --split_column=part --validation=0 --pixel_max=4095"
    )
    assert (status, json.loads(out)["val_images"]) == (0, 4) and "nearly black" not in said
    first, second = [each for each in said.splitlines() if "warning" not in each][:2]
    assert first.startswith("Training on 8 images in 2 classes: 'bright' 4, 'dark' 4")
    assert "'scan'" in first and "'dx'" in first and second.startswith("Holding out 4 images")
    assert kv.metadata_of(kv.load_pretrained("run")).preprocessing.pixel_max == 4095


def test_scoring_and_predicting_take_the_flags_and_say_what_they_read(command):
    line = "evaluate scans/all.csv --label_columns=dx --split_column=part --split=2 --json"
    status, _, said = command(f"{line} --on_error=skip")
    assert status and "Pass --pixel_max=" in said
    _, out, said = command(f"{line} --pixel_max=4095")
    assert [each["support"] for each in json.loads(out)["classes"]] == [2, 2, 0, 0, 0]
    assert said.startswith("Scoring 4 images in 2 classes")

    _, out, said = command("predict scans --pixel_max=4095 --json")
    expected = kv.predict(kv.load_pretrained("tiny.keras", pixel_max=4095), "scans")
    np.testing.assert_allclose([each["values"] for each in json.loads(out)], expected, atol=1e-6)
    assert said.startswith("Found 12 images in scans.\n")


def test_skipping_covers_rows_without_a_file_and_damaged_files(command):
    line = "finetune scans/all.csv --label_columns=dx --epochs=0 --on_error=skip --pixel_max=4095 --json"
    Path("scans/s3.png").write_text("damaged")
    assert command(f"{line} --run_dir=damaged")[0] == 0
    Path("scans/s4.png").unlink()
    result = json.loads(command(f"{line} --run_dir=missing")[1])
    assert result["train_images"] + result["val_images"] == 10
