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

from keras_vit_cli import image_flags, messages, startup

COMMANDS = (
    *("classify", "embed", "predict", "finetune", "pretrain", "noisy_student"),
    *("evaluate", "fewshot", "vtab", "table2", "inspect"),
    *("convert", "export", "models"),
)


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        messages.say(f"{self.prog}: error: {message}; see {self.prog} --help")
        self.exit(2)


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
    try:
        image_flags.expand_wildcards(args)
        if args.check:
            args.check(args)
        if start:
            start(args)
        from keras_vit.training import command_line

        renamed, debug = {"templates": "template", **getattr(args, "renamed", {})}, logging.level_debug()
        with command_line(args.flags, off="--no_", renamed=renamed, prefix="keras-vit: ", traceback=debug):
            args.run(args)
        sys.stdout.flush()
        return 0
    except SystemExit as stop:
        return int(stop.code or 0)
    except BrokenPipeError:
        # The reader, such as `head`, has enough. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, ImportError) as error:  # From before the library was loaded.
        if logging.level_debug():
            raise
        messages.say(f"keras-vit: error: {error}")
        return 1


def main(argv: Sequence[str] | None = None) -> None:
    # absl would show every library's information lines; --verbosity=1 brings them back, with tracebacks.
    logging.set_verbosity(logging.WARNING)
    app.run(
        functools.partial(execute, start=startup.start),
        argv=None if argv is None else ["keras-vit", *argv],
        flags_parser=lambda arguments: build_parser().parse_args(arguments[1:]),
    )
