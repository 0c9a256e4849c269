"""A package as one command, whose first argument names the module to run."""

import argparse
import ast
import runpy
import sys
from pathlib import Path


def run_part(package: str) -> None:
    files = sorted(Path(__file__).with_name(package).glob("[!_]*.py"))
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{package}")
    parts = parser.add_subparsers(dest="part", required=True, metavar="PART")
    for file in files:
        # Read, and not imported: each part has its own flags and dependencies.
        summary = str(ast.get_docstring(ast.parse(file.read_text("utf-8")))).splitlines()[0]
        parts.add_parser(file.stem, help=summary.replace("%", "%%"))
    part = parser.parse_args(sys.argv[1:2]).part
    del sys.argv[1]
    runpy.run_module(f"benchmarks.{package}.{part}", run_name="__main__", alter_sys=True)
