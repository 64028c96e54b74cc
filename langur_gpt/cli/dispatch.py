"""Dispatching to a command, and converting expected errors to one-line messages."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from langur_gpt.errors import UserError
from langur_gpt.logging_utils import escape_control_characters
from langur_gpt.planning.options import TrainArgs
from options import Options

OPTIONAL_PACKAGES = {"gguf", "jinja2", "safetensors", "tensorboard", "tokenizers", "webencodings"}
SERVER_PACKAGES = ("starlette", "uvicorn", "pydantic")
OPTIONAL_PACKAGES |= {"lm_eval", "wandb", *SERVER_PACKAGES}
BASE_PACKAGES = {"torch", "tiktoken", "datasets", "numpy", "matplotlib", "filelock", "tqdm"}
TOKENIZERS_REQUIREMENT = '"tokenizers<1"'
PIP_ARGUMENTS = {"tokenizers": TOKENIZERS_REQUIREMENT}
PIP_ARGUMENTS |= dict.fromkeys(SERVER_PACKAGES, " ".join(SERVER_PACKAGES))


def run_command(options: Options, train: Callable[[TrainArgs], None]) -> None:
    from langur_gpt.runtime.device import tune_process

    tune_process()
    if hasattr(sys.stdout, "reconfigure"):  # the terminal may be unable to encode generated text
        sys.stdout.reconfigure(errors="backslashreplace")
    if isinstance(options, TrainArgs):
        train(options)
    else:
        command = type(options).__name__.removesuffix("Args").lower()
        import_module(f"langur_gpt.cli.{command}").run(options)
    sys.stdout.flush()


@contextmanager
def handle_user_errors() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # as in `generate | head`; the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if (message := format_error(error)) is None:
            raise
        print(f"error: {escape_control_characters(message)}", file=sys.stderr)
        sys.exit(1)


def format_error(error: Exception) -> str | None:
    """Return the message for an expected error, or None for a bug, which keeps its traceback."""
    version = getattr(sys.modules.get("tokenizers"), "__version__", "0")
    if type(error.__cause__ or error) in (AttributeError, ImportError) and version[0] != "0":
        return f"tokenizers {version} has an incompatible API: pip install {TOKENIZERS_REQUIREMENT}"
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        if error.name not in OPTIONAL_PACKAGES | BASE_PACKAGES:
            return None
        package = PIP_ARGUMENTS.get(error.name, error.name)
        return f"A required package is not installed: pip install {package}"
    if isinstance(error, OSError) and error.strerror:
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        return f"{cause}. Check the path, its permissions and the free disk space."
    from langur_gpt.runtime.device import is_out_of_memory

    if is_out_of_memory(error):
        return "Out of memory. Use a smaller model, context length or batch size."
    return None
