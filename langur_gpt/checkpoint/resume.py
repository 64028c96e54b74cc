"""Deciding whether a run resumes a checkpoint in its directory or starts from step 0."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any

from gpt import GPT
from gptconfig import GPTConfig, get_field_names
from langur_gpt.checkpoint.migrations import get_data_change_hint, has_outdated_data_digest
from langur_gpt.checkpoint.serialization import CheckpointInfo
from langur_gpt.errors import UserError
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.modifications import is_compatible
from langur_gpt.runtime.distributed import broadcast_object, get_rank
from langur_gpt.runtime.folder import RunFolder
from options import format_flag
from tokenizer import Tokenizer

TUNABLE_OBJECTIVE_SETTINGS = ("group_size", "max_new_tokens", "chosen_weight")
CODE_CHANGED = "the code has changed what the model computes"
Checkpoint = dict[str, Any]  # without its tensors


@dataclass(frozen=True)
class RunIdentity:
    """What must match a checkpoint for it to be resumed."""

    model: GPT
    config: GPTConfig
    tokenizer: Tokenizer | None
    info: CheckpointInfo


class PreviousRun:
    """The directory's latest valid checkpoint, as `saved`, which is empty if there is none."""

    def __init__(self, directory: RunFolder, resume: bool = False, restart: bool = False) -> None:
        self.directory, self.resume, self.restart = directory, resume, restart
        if resume and restart:
            raise UserError("Choose either --resume or --restart.")
        self.resume_hint = "Run the same command to resume"
        if restart:
            self.resume_hint += ", but without --restart"
        saved, checkpoints = None, directory.checkpoints
        if get_rank() == 0 and checkpoints.exists():
            directory.lock()
            saved = directory.load_latest_checkpoint()
            if (count := len(directory.list_saved_steps())) and not (saved or restart):
                raise UserError(
                    f"All {count} checkpoints in {checkpoints} failed the integrity check. "
                    "Pass --restart to train from step 0."
                )
        self.saved: Checkpoint = broadcast_object(saved or {})
        if resume and not self.saved:
            raise UserError(f"There is no checkpoint in {checkpoints} to resume. Check --out.")
        self.info: CheckpointInfo = self.saved.get("info", {})
        self.is_resumable = bool(self.saved) and (resume or not self.saved["progress"]["finished"])

    def select_checkpoint(self, run: RunIdentity, allow_modified_code: bool) -> Checkpoint | None:
        """The checkpoint to resume, or None to start from step 0."""
        if self.restart:
            return None
        saved: Checkpoint | None = self.saved
        differences = list_differences(self.saved, run, self.resume) if self.is_resumable else []
        if self.resume and differences == [CODE_CHANGED]:
            if not allow_modified_code:
                raise UserError(
                    f"Cannot resume: {CODE_CHANGED}. Revert the change, or pass "
                    "--allow-modified-code."
                )
            differences = []
        reasons = "; ".join(differences[:3])
        if reasons and self.resume:
            raise UserError(f"Cannot resume: {reasons}. Revert that, or fine-tune it with --init.")
        if reasons or not self.is_resumable:
            saved = broadcast_object(self.restore_archived_run(run) if get_rank() == 0 else None)
        if not saved:
            if reasons:
                log_info(f"Starting from step 0, not resuming the unfinished run here: {reasons}.")
            return None
        state, config = saved["progress"], run.config
        is_at_limit = (
            state["step"] == config.max_steps or 0 < 60 * config.max_minutes <= state["seconds"]
        )
        if state["step"] > config.max_steps or (state["finished"] and is_at_limit):
            raise UserError(
                f"This run has completed {state['step']:,} steps. Raise --max-steps or --max-minutes."
            )
        return saved

    def restore_archived_run(self, run: RunIdentity) -> Checkpoint | None:
        """A mistyped command may have archived this run while it was unfinished."""
        for archive in self.directory.list_earlier_runs():
            saved = archive.load_latest_checkpoint(verify=False)
            if not saved or saved["progress"]["finished"] or list_differences(saved, run):
                continue
            if saved := archive.load_latest_checkpoint():
                log_info(f"Restoring this command's unfinished run from {archive.path}.")
                self.directory.restore_results(archive)
                return saved
        return None


def describe_file_change(old: dict[str, list[int]], new: dict[str, list[int]]) -> str:
    changes = [f": {name} was edited" for name in new if old.get(name, new[name]) != new[name]]
    changes += [f": {name} is new" for name in new if name not in old]
    changes += [f": {name} is missing" for name in old if name not in new]
    return changes[0] if changes else ""


def get_vocabulary(tokenizer_state: dict[str, Any] | None) -> list[Any]:
    return [(tokenizer_state or {}).get(key) for key in ("characters", "merges", "json")]


def list_data_differences(saved: Checkpoint, run: RunIdentity, resume: bool) -> list[str]:
    old, new = saved["info"], run.info
    if old["data_digest"] == new["data_digest"]:
        state = run.tokenizer.state if run.tokenizer else None
        is_same = get_vocabulary(saved["tokenizer"]) == get_vocabulary(state)
        return [] if is_same else ["the tokenizer has changed"]
    if resume and has_outdated_data_digest(saved):
        log_info("Note: the conversations are parsed or split differently since this run began.")
        return []
    detail = describe_file_change(old.get("files", new.get("files", {})), new.get("files", {}))
    return [f"the data or the tokenizer has changed{detail}{get_data_change_hint(saved)}"]


def list_differences(saved: Checkpoint, run: RunIdentity, resume: bool = False) -> list[str]:
    """With `resume`, tunable settings may differ. What `saved` did not record counts as equal."""
    new, old = run.info, run.info | saved["info"]
    differences = []
    if saved["info"].get("base", {}).get("hash") != new.get("base", {}).get("hash"):
        differences.append("--init was another model")
    differences += list_data_differences(saved, run, resume)
    ignored = get_field_names("routine") + (get_field_names("tunable") if resume else [])
    # A field that the user has added to GPTConfig since then had its default value.
    old_config = {field.name: field.default for field in fields(run.config)} | saved["config"]
    for name, value in asdict(run.config).items():
        if name not in ignored and old_config[name] != value:
            differences.append(f"{format_flag(name)} was {old_config[name]}")
    old_objective, new_objective = saved["info"].get("method", {}), new.get("method", {})
    for name in sorted(old_objective.keys() | new_objective.keys()):
        may_change = resume and name in TUNABLE_OBJECTIVE_SETTINGS
        if old_objective.get(name) != new_objective.get(name) and not may_change:
            label = "the objective" if name == "name" else format_flag(name)
            differences.append(f"{label} was {old_objective.get(name, 'another')}")
    if old["optimizer"] != new["optimizer"]:
        differences.append(f"the optimizer was {old['optimizer']}")
    if differences:
        return differences
    if not is_compatible(run.model, old.get("probe", {})):
        return [CODE_CHANGED]
    if resume:
        return []
    if old["rates"] != new["rates"]:
        return ["the optimizer had other settings"]
    if old["items_digest"] != new["items_digest"]:
        return ["the dataset returned other items"]
    if not math.isclose(old["loss_probe"] or 0, new["loss_probe"] or 0, rel_tol=1e-4):
        return ["the code has changed the loss"]
    return []
