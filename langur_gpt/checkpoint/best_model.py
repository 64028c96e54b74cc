"""The weights with the best validation score: in `model.pt`, or in memory without a directory."""

import math
from contextlib import suppress

from torch import Tensor

from gpt import GPT
from langur_gpt.checkpoint.manager import (
    CheckpointManager,
    copy_into,
    gather_to_rank_0,
    get_trained_weights,
)
from langur_gpt.checkpoint.migrations import has_private_info
from langur_gpt.checkpoint.serialization import (
    CheckpointInfo,
    DamagedCheckpoint,
    load_checkpoint,
    strip_private_info,
)
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.shards import get_local_shard, unshard
from langur_gpt.runtime.distributed import barrier, broadcast_object, get_rank
from langur_gpt.runtime.validation import ValidationResult, Validator

MIN_SIGNIFICANT_GAIN = 0.01  # on a subset of the validation data; less may be noise
TIEBREAK_TOKENS = 2**18


def read_best_info(checkpoints: CheckpointManager) -> CheckpointInfo:
    """A resumed run's `model.pt` is still valid, even if it is newer than the checkpoint."""
    path = checkpoints.directory.model
    with suppress(DamagedCheckpoint):  # then the next validation writes a new one
        contents = load_checkpoint(path)
        info = contents["info"]
        if info.get("run") == checkpoints.info["run"]:
            if has_private_info(contents):
                info = strip_private_info(info) | {key: info[key] for key in ("step", "val_loss")}
                checkpoints.write_file(path, info, weights=contents["weights"])
            return info
        log_info(f"{path} belongs to another run, so this run will write a new one.")
        checkpoints.directory.archive_model(keep_original=False)
    return CheckpointInfo()


class BestModel:
    def __init__(self, model: GPT, checkpoints: CheckpointManager | None, rescore: bool) -> None:
        """With `rescore`, a stored score is not trusted, because the metric may have changed."""
        self.model, self.checkpoints = model, checkpoints
        self.in_memory: dict[str, Tensor] = {}
        self.result: ValidationResult | None = None  # the file stores only its score
        info = broadcast_object(
            read_best_info(checkpoints) if checkpoints and get_rank() == 0 else CheckpointInfo()
        )
        self.step: int = info.get("step", 0)
        self.score: float | None = info.get("val_loss")
        self.item_count: int = 0 if rescore else info.get("val_items", 0)  # used for `score`

    def update_best(self, step: int, validator: Validator, item_count: int) -> ValidationResult:
        """Validate the current weights, on more items if needed, and save them if they are better."""
        result = validator.evaluate(item_count)
        if self.score is not None and not result.score < self.score - MIN_SIGNIFICANT_GAIN:
            tiebreak_count = validator.count_items(TIEBREAK_TOKENS, item_count)
            if tiebreak_count != item_count:
                result = validator.evaluate(tiebreak_count)
        if self.score is not None and self.item_count != result.item_count:
            self.result = self.evaluate_saved(validator, result.item_count)
            self.score, self.item_count = self.result.score, result.item_count
        if result.score < (math.inf if self.score is None else self.score):
            self.save(step, result)
        return result

    def get_full_result(self, validator: Validator) -> ValidationResult:
        if self.result and self.item_count >= validator.item_count:
            return self.result
        return self.evaluate_saved(validator, validator.item_count)

    def evaluate_saved(self, validator: Validator, item_count: int) -> ValidationResult:
        tensors = [get_local_shard(tensor) for tensor in get_trained_weights(self.model).values()]
        current_values = [tensor.to("cpu", copy=True) for tensor in tensors]
        try:
            self.load()
            return validator.evaluate(item_count)
        finally:
            for tensor, value in zip(tensors, current_values, strict=True):
                tensor.copy_(value)

    def save(self, step: int, result: ValidationResult | None = None) -> None:
        self.step, self.result, tensors = step, result, get_trained_weights(self.model)
        self.score, self.item_count = (result.score, result.item_count) if result else (None, 0)
        if not self.checkpoints:
            self.in_memory = {name: unshard(t).to("cpu", copy=True) for name, t in tensors.items()}
        elif weights := gather_to_rank_0(tensors):
            info = strip_private_info(self.checkpoints.info)
            info |= {"step": step, "val_loss": self.score, "val_items": self.item_count}
            self.checkpoints.write_file(self.checkpoints.directory.model, info, weights=weights)

    def load(self) -> None:
        barrier()  # rank 0 may still be writing the file
        weights = self.in_memory
        if self.checkpoints:
            weights = load_checkpoint(self.checkpoints.directory.model)["weights"]
        copy_into(get_trained_weights(self.model), weights)
