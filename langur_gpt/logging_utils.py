"""Terminal output. Results go to stdout, and everything else to stderr."""

import math
import os
import re
import sys
import threading
from contextlib import suppress

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
PIPE_CLOSED = threading.Event()  # set by e.g. `| head`; training then checkpoints and exits


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that the terminal does not interpret model or file text."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def log_info(message: str) -> None:
    """Print `message` to stderr, on rank 0 only. A closed stderr does not raise."""
    if is_main_process():
        try:
            print(escape_control_characters(message), file=sys.stderr, flush=True)
        except OSError as error:
            with suppress(OSError):  # otherwise Python flushes the buffer again at exit
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            if isinstance(error, BrokenPipeError):
                PIPE_CLOSED.set()


def format_duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours" if seconds > 7200 else f"{math.ceil(seconds / 60)} min"
