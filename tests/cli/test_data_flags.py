"""Every option that the library advises is a flag, and the commands say what they read."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit_cli import messages
from keras_vit_cli.main import build_parser, execute
from tests.tiny import randomized
from tests.training.toys import SHALLOW

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("always::UserWarning")]

LIBRARY = Path(kv.__file__).parent
ADVICE = re.compile(r"\b(?i:pass|try|take|use|with|or) ([a-z_]+)=")
# Advice that only a Python program can follow.
PYTHON_ONLY = {"download", "file_format", "include_preprocessing"}


def messages_in(*patterns):
    """The library's strings, other than docstrings, with x for each value that is filled in."""
    for path in (path for pattern in patterns for path in LIBRARY.glob(pattern)):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        inner = {node.value for node in nodes if isinstance(node, ast.Expr)}
        inner |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in nodes:
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            if node not in inner and isinstance(node, ast.JoinedStr | ast.Constant):
                yield "".join(str(part.value) if isinstance(part, ast.Constant) else "x " for part in parts)


READING = ("data/readers/*.py", "data/images/*.py", "data/dataset.py", "data/labels.py")
PREDICTING = (
    "checkpoints/**/*.py",
    "inference.py",
    "applications.py",
    "data/images/de*.py",
    "models/graph/description.py",
)
TRAINING = (*READING, "data/*.py", "data/augment/*.py", "training/*.py", "training/[dr]*/*.py")


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("finetune x --run_dir=x", TRAINING),
        ("pretrain x --run_dir=x", TRAINING),
        ("evaluate x", (*READING, *PREDICTING, "evaluation/scoring.py", "models/graph/classes.py")),
        ("fewshot x", (*READING, "models/views.py")),
        ("classify x", PREDICTING),
        ("predict x", PREDICTING),
        ("embed x", (*PREDICTING, "models/views.py")),
        ("inspect x --out=x", (*PREDICTING, "inspection/*.py")),
        ("export x", (*PREDICTING, "export/*.py")),
    ],
)
def test_every_option_that_a_message_advises_is_a_flag(line, files):
    args = build_parser().parse_args(line.split())
    wording = messages.Wording(args.flags, getattr(args, "renamed", {}))
    advising = [text for text in messages_in(*files) if ADVICE.search(text)]
    left = [text for text in map(wording.line, advising) if set(ADVICE.findall(text)) - PYTHON_ONLY]
    assert advising
    assert not left, "\n".join(left)


def test_each_reworded_message_is_still_the_librarys():
    everything = "\n".join(messages_in("**/*.py"))
    assert not [text for text in messages.REWORDED if text not in everything]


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
    assert status == 1 and "pass --label_columns=..." in errors
    status, out, said = command(
        f"{line} --label_columns=dx --split_column=part --validation=0 --pixel_max=4095"
    )
    assert (status, json.loads(out)["val_images"]) == (0, 4) and "nearly black" not in said
    first, second = [each for each in said.splitlines() if "warning" not in each][:2]
    assert first.startswith("Training on 8 images in 2 classes: 'bright' 4, 'dark' 4")
    assert "'scan'" in first and "'dx'" in first and second.startswith("Holding out 4 images")
    assert kv.metadata_of(kv.load_pretrained("run")).preprocessing.pixel_max == 4095


def test_scoring_and_predicting_take_the_flags_and_say_what_they_read(command):
    _, out, said = command("evaluate scans/all.csv --label_columns=dx --split_column=part --split=2 --json")
    assert [each["support"] for each in json.loads(out)["classes"]] == [2, 2, 0, 0, 0]
    assert said.startswith("Scoring 4 images in 2 classes") and "pass --pixel_max=4095" in said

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
