"""The base model of a fine-tune: its location, the run's copy of it, and its tokenizer."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from langur_gpt.data.chat_formats import create_message
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.file_utils import (
    atomic_write,
    compute_digest,
    get_cache_directory,
    rename_with_retry,
)
from langur_gpt.formats.model_builder import build_model
from langur_gpt.formats.stored import StoredModel, hash_files
from langur_gpt.logging_utils import log_info
from tokenizer import Tokenizer

# Head rows of tokens that were never a target received identical gradients, so they are near
# duplicates. The threshold is a fraction of the median row norm.
DUPLICATE_ROW_DISTANCE = 0.2
MIN_LOGIT_MARGIN = 2.0
PROBE_CONVERSATION = [
    create_message("user", "What is the capital of France?"),
    create_message("assistant", "It is Paris."),
]


def get_record_path(base_hash: str) -> Path:
    return get_cache_directory() / f"{compute_digest(base_hash)}.place"


def record_base_path(base_hash: str, source: str) -> None:
    """Record `source` in the user's cache, because a model file stores only the base's hash."""
    with atomic_write(get_record_path(base_hash)) as stream:
        stream.write(source.encode(errors="surrogateescape"))


def iterate_base_paths(base_hash: str, source: str | None, adapter_path: Path) -> Iterator[str]:
    """Yield the run's copy of the base, then its recorded paths. The caller verifies the hash."""
    run_directory = adapter_path.parent.parent
    if run_directory.parent.name == "earlier_runs":  # archived runs share their parent's copies
        run_directory = run_directory.parent.parent
    for directory in (adapter_path.parent, run_directory / "checkpoints"):
        yield str(directory / f"base_{base_hash[:12]}.pt")
    with suppress(OSError):
        yield get_record_path(base_hash).read_text("utf-8", "surrogateescape")
    if source:
        yield source
        # Release 0.1.0 made no copy, and a later run in the base's directory archives the base.
        pattern = f"earlier_runs/*/checkpoints/{Path(source).name}"
        for directory in (Path(source).parent.parent, run_directory):
            yield from map(str, sorted(directory.glob(pattern)))


def copy_base_checkpoint(checkpoint: Path, directory: Path) -> Path:
    """Copy `checkpoint` into `directory`, because an active run may replace or prune it."""
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / ".base.pt"
    with checkpoint.open("rb") as source, atomic_write(temporary_path) as stream:
        shutil.copyfileobj(source, stream)
    base_hash = hash_files([temporary_path])
    copy_path = directory.resolve() / f"base_{base_hash[:12]}.pt"
    rename_with_retry(os.replace, temporary_path, copy_path)
    record_base_path(base_hash, str(copy_path))
    return copy_path


def get_finetuning_tokenizer(base: StoredModel) -> Tokenizer:
    """Return the base's tokenizer, with end-of-text replacing an untrained end-of-turn token.

    A typical fine-tune is too short to separate that token from other untrained tokens, and
    LoRA does not update the head at all.
    """
    tokenizer, template = base.tokenizer, ChatTemplate(base.tokenizer)
    end_token = template.completion_splitter.end_of_turn_token
    if not end_token or (end_id := tokenizer.added_ids[end_token]) == tokenizer.eot_id:
        return tokenizer
    head_name = "embedding.weight" if base.config.tie_embeddings else "head.weight"
    head = next(tensor for name, tensor in base.weights() if name == head_name)
    chunks, end_row = head.split(4096), head[end_id].float()
    distances = torch.cat([(chunk.float() - end_row).norm(dim=1) for chunk in chunks])
    norms = torch.cat([chunk.float().norm(dim=1) for chunk in chunks])
    duplicate_ids = (distances < DUPLICATE_ROW_DISTANCE * norms.median()).nonzero()[:, 0].tolist()
    if len(duplicate_ids) == 1 and norms[end_id] > 0.5 * norms.median():
        return tokenizer
    # An earlier fine-tune may have changed the row only slightly, so also check the logits.
    ids, _ = next(template.encode_for_training(PROBE_CONVERSATION))
    with torch.no_grad():
        model = build_model(
            base, torch.device("cpu"), "auto", decoding=False, allow_modified_code=True
        )
        logits = model(torch.tensor([ids[:-1][-base.config.max_seq_len :]]))[0][0, -1]
    competing_ids = [i for i in duplicate_ids if i != end_id] or [tokenizer.eot_id]
    margin = logits[end_id] - logits[competing_ids].max()
    if margin > MIN_LOGIT_MARGIN or tokenizer.eot_id in duplicate_ids:
        return tokenizer
    eot_token = tokenizer.decode([tokenizer.eot_id])
    log_info(f"The base model never learned {end_token}, so completions end with {eot_token}.")
    stop_ids = sorted({end_id, *tokenizer.stop_ids})
    return tokenizer.with_state(end_id=tokenizer.eot_id, stop_ids=stop_ids)
