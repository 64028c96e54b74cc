"""Hugging Face Hub access that fails within seconds when the network is unavailable."""

import errno
import re
import threading
from pathlib import Path

from langur_gpt.errors import UserError, summarize_error

PROBE_TIMEOUT = 6.0  # seconds


class HubUnreachable(UserError):
    """The connection failed, or the Hub or a proxy does not serve the repository."""


def looks_like_hub_id(name: str) -> bool:
    """Return whether `name` has the form `owner/name` and is unlikely to be a mistyped path."""
    is_file = re.search(r"\.(pt|txt|raw|md|jsonl?|[ct]sv|parquet|gz|bz2|xz|zst|zip)$", name.lower())
    has_id_format = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    return bool(has_id_format) and not is_file and not Path(name).parent.exists()


def translate_hub_error(repo: str, error: BaseException) -> UserError:
    """Describe a failed request. Libraries wrap the cause, so search the exception chain."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    statuses = [getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes]
    status = next(filter(None, statuses), 0)
    if any(type(cause).__name__ == "GatedRepoError" for cause in causes):
        return UserError(
            f"{repo} is gated. Accept its terms on huggingface.co, then log in: hf auth login"
        )
    error_codes = [getattr(cause, "errno", 0) for cause in causes]
    if errno.ENOSPC in error_codes or any("disk space" in str(cause) for cause in causes):
        return UserError(
            f"Cannot download {repo}: the disk is full. Free space, or set HF_HOME to another disk."
        )
    if status == 429:
        return UserError(
            f"The Hub rate-limited {repo}: too many requests. Wait, or log in: hf auth login"
        )
    if status in (401, 403, 404):
        return HubUnreachable(
            f"The Hub does not serve {repo} (HTTP {status}). Check the name. If it is private, "
            "log in with `hf auth login`."
        )
    return UserError(f"Downloading {repo} failed ({summarize_error(causes[-1])}). Try again.")


def probe_repository(repo: str, repo_type: str) -> UserError | None:
    """Return an error unless the Hub serves `repo`. A download would retry for minutes."""
    from huggingface_hub import HfApi

    results: list[Exception | None] = []

    def send_request() -> None:
        try:
            if HfApi().repo_info(repo, repo_type=repo_type, timeout=PROBE_TIMEOUT).gated:
                HfApi().auth_check(repo, repo_type=repo_type)
            results.append(None)
        except Exception as error:  # the exception types depend on the huggingface_hub version
            results.append(error)

    thread = threading.Thread(target=send_request, daemon=True)  # DNS lookups have no timeout
    thread.start()
    thread.join(PROBE_TIMEOUT)
    error = results[0] if results else TimeoutError(f"timed out after {PROBE_TIMEOUT:.0f} s")
    if error is None or getattr(error, "response", None) is not None:
        return translate_hub_error(repo, error) if error else None
    return HubUnreachable(
        f"Cannot reach the Hub for {repo} ({summarize_error(error).rstrip('.')}). Check the network."
    )


def find_cached_model(repo: str, *required: str) -> Path | None:
    """Return the cached snapshot of `repo`, if it has all `required` files."""
    from huggingface_hub import try_to_load_from_cache

    paths = [try_to_load_from_cache(repo, name) for name in required]
    return Path(str(paths[0])).parent if all(isinstance(path, str) for path in paths) else None


def download_model_files(repo: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if probe_error := probe_repository(repo, "model"):
        raise probe_error
    try:
        return Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:
        raise translate_hub_error(repo, error) from error
