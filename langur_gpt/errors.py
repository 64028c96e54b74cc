"""Errors that the command line prints without a traceback."""

from options import UserError as UserError


class CheckpointAndExit(UserError):
    """Raised between optimizer steps, to save a checkpoint and then exit."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, truncated for use inside another message."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__
