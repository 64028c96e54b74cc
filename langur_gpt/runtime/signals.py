"""Ctrl-C, SIGTERM, a closed terminal and a closed pipe, deferred until the run can be saved."""

import signal
import threading
from typing import Any

from langur_gpt.logging_utils import PIPE_CLOSED
from langur_gpt.runtime.distributed import all_reduce_max, get_world_size

SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
SIGPIPE = 13


class Interrupted(SystemExit):
    """A signal stopped the run, which has been saved."""


class ValidationInterrupted(Exception):
    """Aborts a validation, so that the run can be saved at once."""


class SignalHandler:
    def __init__(self) -> None:
        self.signal = 0
        self.previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                # Under nohup, SIGHUP stays ignored.
                if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:
                    self.previous_handlers[number] = signal.signal(number, self.handle_signal)

    def __exit__(self, *_: object) -> None:
        for number, handler in self.previous_handlers.items():
            signal.signal(number, handler)

    def get_pending(self) -> int:
        """The signal's number, or 0. A collective: every rank gets the same result."""
        number = self.signal or (SIGPIPE if PIPE_CLOSED.is_set() else 0)
        return int(all_reduce_max(number)[0])

    def handle_signal(self, number: int, _frame: Any) -> None:
        # Under torchrun one Ctrl-C can arrive twice: from the terminal, and forwarded by torchrun.
        if self.signal == number == signal.SIGINT and get_world_size() == 1:
            raise KeyboardInterrupt
        self.signal = number
