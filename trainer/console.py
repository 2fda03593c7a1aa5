"""Where messages go: standard error, from the first rank only."""

import os
import re
import stat
from contextlib import suppress

from rich.console import Console


def is_relayed_to_terminal() -> bool:
    """Whether standard error is the pipe that single-process `accelerate launch` copies to a terminal."""
    with suppress(OSError):
        if "ACCELERATE_DYNAMO_BACKEND" in os.environ and stat.S_ISFIFO(os.fstat(2).st_mode):
            return os.readlink(f"/proc/{os.getppid()}/fd/2").startswith(("/dev/pts/", "/dev/tty"))
    return False


console = Console(
    stderr=True,
    force_terminal=is_relayed_to_terminal() or None,
    markup=False,
    highlight=False,
    emoji=False,
    soft_wrap=True,
)

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them instead of obeying them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_first_rank():
        with suppress(OSError):  # the terminal has hung up
            console.print(printable(message))
