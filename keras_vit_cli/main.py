"""Parses the command line, runs a subcommand, and turns its errors into one line."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from absl import app, logging
from absl.flags import argparse_flags

from keras_vit_cli import backends, messages

COMMANDS = (
    *("classify", "embed", "predict", "finetune", "pretrain"),
    *("evaluate", "fewshot", "vtab", "table2", "inspect"),
    *("convert", "export", "models"),
)


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {messages.one_line(message)}; see {self.prog} --help\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="keras-vit", description="Vision Transformers on Keras 3.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"keras_vit_cli.{name}")
        # An abbreviation that works today would break when a later flag shares it.
        command = subparsers.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument(
            "--json", action="store_true", help="print JSON, and nothing else, on standard output"
        )
        command.add_argument("--quiet", action="store_true", help="show only results, warnings and errors")
        flags = {flag[2:] for action in command._actions for flag in action.option_strings}
        command.set_defaults(run=module.run, flags=flags)
    return parser


def execute(args: argparse.Namespace) -> int:
    """Run a parsed command and return its exit status."""
    wording = messages.Wording(args.flags, getattr(args, "renamed", {}))
    try:
        with wording.for_warnings("keras-vit: warning: "):
            status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, has enough. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        messages.say("keras-vit: error: interrupted")
        return 130
    except Exception as error:
        if (line := wording.error(error)) is None or logging.level_debug():
            raise
        messages.say(f"keras-vit: error: {line}")
        return 1


def _keep_compiled_programs() -> None:
    """Let JAX reuse what an earlier command compiled. Set JAX_ENABLE_COMPILATION_CACHE=0 to stop that."""
    # As keras_vit.files.cache_folder, whose import would load the backend before this is set.
    home = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "keras_vit")
    folder = os.path.expanduser(os.environ.get("KERAS_VIT_CACHE") or home)
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and os.access(folder, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(folder, "xla")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))


def main(argv: Sequence[str] | None = None) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # absl would show every library's information lines; --verbosity=1 brings them back, with tracebacks.
    logging.set_verbosity(logging.WARNING)

    def parse(arguments: list[str]) -> Any:
        args = build_parser().parse_args(arguments[1:])
        _keep_compiled_programs()
        if getattr(args, "trains", False):
            backends.prefer_for_training(args.run_dir)
        if args.quiet:
            os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        return args

    app.run(execute, argv=None if argv is None else ["keras-vit", *argv], flags_parser=parse)
