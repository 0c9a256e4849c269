"""What a command says on standard error. It is also used before Keras is loaded."""

from __future__ import annotations

import sys


def say(message: object) -> None:
    """Print one line, with any control character in a name shown as text."""
    print("".join(x if x.isprintable() else ascii(x)[1:-1] for x in str(message)), file=sys.stderr)
