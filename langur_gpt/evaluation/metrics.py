"""Score a completion with `exact`, `number`, or a user-defined function."""

import importlib.util
import math
import re
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from unicodedata import normalize

from langur_gpt.data.prompt_dataset import Task
from langur_gpt.errors import CheckpointAndExit, UserError, summarize_error

Metric = Callable[[str, str, str | None], float]  # (prompt, completion, answer); higher is better
DIGITS_PATTERN = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen is a minus sign unless it follows a word or a number, as in 10-3.
NUMBER_REGEX = re.compile(
    rf"(?:(?<![\w)])(-)[$€£]?)?((?:{DIGITS_PATTERN})(?:[eE][-+]?\d{{1,3}}(?!\w))?)(?:/([1-9]\d*))?"
)
# Also matches formats such as 1,5 or 1 200, which NUMBER_REGEX would split in two.
GROUPED_REGEX = re.compile(r"-?\d[\d.,'’\s]*\d")


def score_exact_match(prompt: str, completion: str, answer: str | None) -> float:
    """Compare the texts after stripping whitespace and applying Unicode NFC normalization."""
    return float(normalize("NFC", completion.strip()) == normalize("NFC", (answer or "").strip()))


def parse_last_number(text: str) -> Decimal | None:
    if not (matches := NUMBER_REGEX.findall(text.replace("\u2212", "-"))):
        return None
    sign, digits, divisor = matches[-1]
    value = Decimal(sign + digits.replace(",", ""))
    return value / Decimal(divisor) if divisor else value


def score_number_match(prompt: str, completion: str, answer: str | None) -> float:
    """Compare the last numbers: `1,200.0` equals `1200`, and `1/2` equals `0.5`."""
    expected = parse_last_number(answer or "")
    return float(expected is not None and parse_last_number(completion) == expected)


BUILT_IN_METRICS: dict[str, Metric] = {"exact": score_exact_match, "number": score_number_match}


def load_metric(spec: str) -> Metric:
    """FILE.py:NAME executes the file, so `spec` must come from the command line."""
    if spec in BUILT_IN_METRICS:
        return BUILT_IN_METRICS[spec]
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser()
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"{spec!r} is not exact, number, or FILE.py:NAME of an existing file.")
    module_spec = importlib.util.spec_from_file_location(f"reward_{path.stem}", path)
    assert module_spec and module_spec.loader
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    sys.path.append(str(path.resolve().parent))  # the file may import sibling modules
    try:
        module_spec.loader.exec_module(module)
    except Exception as error:
        reason = f"{type(error).__name__}: {summarize_error(error)}"
        raise UserError(f"Importing {file} raised {reason}. Fix the file.") from error
    if not callable(function := getattr(module, name, None)):
        raise UserError(
            f"{file} has no function {name!r}. Define {name}(prompt, completion, answer)."
        )
    return function


def check_references(metric: Metric, tasks: Sequence[Task]) -> None:
    """Raise if a built-in `metric` cannot use the reference of a task."""
    if metric not in BUILT_IN_METRICS.values():
        return
    is_numeric = metric is score_number_match
    for task in tasks:
        if task.answer is None or (is_numeric and parse_last_number(task.answer) is None):
            missing = "answer" if task.answer is None else "number in its answer"
            raise UserError(
                f"{task.location} has no {missing}. Add one, or score with FILE.py:NAME."
            )
        text = task.answer.strip()
        if is_numeric and GROUPED_REGEX.fullmatch(text) and not NUMBER_REGEX.fullmatch(text):
            raise UserError(
                f"{task.location}: answer={text[:40]!r} is not one number. Use a decimal point "
                "and no spaces, as in 1200.5."
            )


def score_completion(metric: Metric, task: Task, completion: str) -> float:
    try:
        value = metric(task.prompt, completion, task.answer)
        if not isinstance(value, str) and value is not None and math.isfinite(value):
            return float(value)
        failure = f"returned {value!r:.40}, not a finite number,"
    except Exception as error:
        failure = f"raised {type(error).__name__} ({summarize_error(error)})"
    raise CheckpointAndExit(
        f"{getattr(metric, '__name__', 'The reward')} {failure} for {task.location}: "
        f"prompt={task.prompt[:100]!r}, completion={completion[:100]!r}. Fix it and rerun the command."
    )
