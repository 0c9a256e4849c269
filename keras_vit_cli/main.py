"""Parses the command line, runs a subcommand, and turns its errors into one line."""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from absl import app, logging
from absl.flags import argparse_flags

from keras_vit_cli import messages, startup

COMMANDS = (
    *("classify", "embed", "predict", "finetune", "pretrain", "noisy_student"),
    *("evaluate", "fewshot", "vtab", "table2", "inspect"),
    *("convert", "export", "models"),
)


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {messages.one_line(message)}; see {self.prog} --help\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="keras-vit",
        description="Vision Transformers on Keras 3. Run keras-vit COMMAND --help for a command's flags.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"keras_vit_cli.{name}")
        command = subparsers.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            allow_abbrev=False,  # One that works today would break when a later flag shares it.
            conflict_handler="resolve",  # absl adds the flags of whatever else is imported; ours win.
        )
        module.add_arguments(command)
        command.add_argument(
            "--json", action="store_true", help="print JSON, and nothing else, on standard output"
        )
        command.add_argument("--quiet", action="store_true", help="show only results, warnings and errors")
        flags = {flag[2:] for action in command._actions for flag in action.option_strings}
        command.set_defaults(run=module.run, check=getattr(module, "check", None), flags=flags)
    return parser


def execute(args: argparse.Namespace, start: Callable[[argparse.Namespace], None] | None = None) -> int:
    """Run a parsed command and return its exit status. `start` follows the checks that need no Keras."""
    wording = messages.Wording(args.flags, getattr(args, "renamed", {}))
    try:
        with wording.for_warnings("keras-vit: warning: "):
            if args.check:
                args.check(args)
            if start:
                start(args)
            with wording.for_options():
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


def main(argv: Sequence[str] | None = None) -> None:
    # absl would show every library's information lines; --verbosity=1 brings them back, with tracebacks.
    logging.set_verbosity(logging.WARNING)
    app.run(
        functools.partial(execute, start=startup.start),
        argv=None if argv is None else ["keras-vit", *argv],
        flags_parser=lambda arguments: build_parser().parse_args(arguments[1:]),
    )
