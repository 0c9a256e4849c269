"""What Windows' shells leave to a program, or read otherwise."""

import argparse
import io
import sys
import types

import pytest

from keras_vit._utils import text
from keras_vit.training import command_line
from keras_vit_cli import image_flags, output

pytestmark = pytest.mark.one_backend
WINDOWS = types.SimpleNamespace(platform="win32")


@pytest.mark.parametrize(
    ("word", "typed"),
    [
        ("--top=1", "--top=1"),
        (r"C:\my photos\été", r'"C:\my photos\été"'),
        ("R&D", '"R&D"'),
        ("a,b", '"a,b"'),
        ("", '""'),
        ("photos\\", r'"photos\\"'),
        (r"\\host\c$\a", r'"\\host\c$\a"'),
        ("$(calc)`", '"?(calc)?"'),
        ('a,"b, c"', '"a,""b, c"""'),
    ],
)
def test_a_printed_argument_suits_cmd_and_powershell(word, typed, monkeypatch):
    monkeypatch.setattr(text, "sys", WINDOWS)
    assert text.shell_word(word) == typed


def test_wildcards_are_expanded(tmp_path, monkeypatch):
    monkeypatch.setattr(image_flags, "sys", WINDOWS)
    monkeypatch.chdir(tmp_path)
    for name in ("b.jpg", "a.jpg", "c[1].png", "c1.png"):
        (tmp_path / name).touch()
    image_flags.expand_wildcards(args := argparse.Namespace(images=["*.jpg", "c[1].png", "*.gif"], tune=None))
    assert args.images == ["a.jpg", "b.jpg", "c[1].png", "*.gif"]


def test_a_code_page_stops_no_program_and_loses_no_name_in_a_csv(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.setattr(output, "sys", types.SimpleNamespace(platform="win32", stdout=pipe))
    with command_line([]):
        print("é猫")
        output.print_csv(["image"], [["é猫"]])
    assert pipe.buffer.getvalue() == b"\xe9\\u732b\n" + '"image"\n"é猫"\n'.encode()
