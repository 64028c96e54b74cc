"""All handling of earlier checkpoint format versions. The rest of the code sees only `VERSION`.

Migration happens in memory: an adapter identifies its base by the hash of the unchanged file.
"""

from typing import Any

import torch

from langur_gpt.file_utils import compute_digest
from langur_gpt.nn.modifications import UNVERIFIED_TOKENIZER, Probe
from langur_gpt.nn.shards import get_local_shard
from langur_gpt.optim.rowwise_rmsprop import gather_rows

VERSION = 3
Contents = dict[str, Any]

# Config fields that are newer than version 1, with the value that reproduces an older run.
ADDED_FIELDS = {"token_noise": 0.0, "average": 0.0, "exact_end": 0.0, "counted_start": False}
# On Python 3.15, version 2 recorded these unmodified constructors as edited.
FALSE_EDITS = [
    ["BPETokenizer.__init__", "is edited", "3a7fe3db19"],
    ["GPT2Tokenizer.__init__", "is edited", "fe744d7421"],
]
TOKENIZER_NAMES = ("Tokenizer", "byte_alphabet")


def migrate_version_1(contents: Contents) -> None:
    """Runs had no id. These values are the same in all files of one run."""
    config, info = contents["config"], contents["info"]
    fixed_fields = [config.get(name) for name in ("seed", "d_model", "num_layers", "lora_rank")]
    info["run"] = compute_digest([info.get("data_digest"), fixed_fields])


def migrate_version_2(contents: Contents) -> None:
    """Modifications were [location, description, source digest], and `config.max_passes` had no effect."""
    contents["config"] = ADDED_FIELDS | contents["config"] | {"max_passes": None}
    info, probe = contents["info"], Probe()
    info.pop("code", None)
    if "max_steps" in info.get("options", {}):  # it used to override --max-passes
        info["options"].pop("max_passes", None)
    for change in info.pop("changes", []):
        if change in FALSE_EDITS:
            continue
        location, description = change[:2]
        if description == "has a hook":
            probe["hook"] = f"{location} {description}"
        elif any(name in location for name in TOKENIZER_NAMES):
            probe["tokenizer"] = UNVERIFIED_TOKENIZER
        else:
            probe.setdefault("unverified", f"{location} {description}")
    info["probe"] = probe


MIGRATIONS = {1: migrate_version_1, 2: migrate_version_2}


def migrate_checkpoint(contents: Contents) -> None:
    """Upgrade `contents` in place. Its `version` remains that of the file."""
    for version in range(contents["version"], VERSION):
        MIGRATIONS[version](contents)


def migrate_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Version 1 trained the embedding with AdamW. Its state may be sharded, so this follows loading."""
    embeddings = [p for g in optimizer.param_groups if g.get("by_rows") for p in g["params"]]
    for embedding in embeddings:
        state = optimizer.state[embedding]
        if "exp_avg" in state:
            del state["exp_avg"]
            mean_square = get_local_shard(state.pop("exp_avg_sq")).mean(dim=1)
            state.update(size=gather_rows(mean_square, embedding), count=int(state["step"]))


def has_private_info(contents: Contents) -> bool:
    """Whether a `model.pt` contains the user's prompts and paths."""
    return contents["version"] == 1


def has_outdated_data_digest(contents: Contents) -> bool:
    """Version 1 parsed and split conversations differently."""
    return contents["version"] == 1 and bool(contents["info"].get("conversations"))


def get_data_change_hint(contents: Contents) -> str:
    if contents["version"] == 1:
        return " (a directory with train and valid files now needs --split all)"
    return ""
