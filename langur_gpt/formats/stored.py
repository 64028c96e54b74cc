"""A model on disk, in any format, as a config, a tokenizer and a stream of weights."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from gptconfig import GPTConfig
from langur_gpt.checkpoint.serialization import CheckpointInfo
from langur_gpt.nn.empty_init import build_empty_model
from tokenizer import Tokenizer


@dataclass
class StoredModel:
    source: str  # an absolute path or a hub id
    config: GPTConfig
    tokenizer: Tokenizer
    weights: Callable[[], Iterator[tuple[str, Tensor]]]  # one at a time, by state_dict key
    files: list[Path]  # that contain the weights
    info: CheckpointInfo = field(default_factory=CheckpointInfo)
    adapter: "Adapter | None" = None  # already merged into `weights`
    base_checkpoints: tuple[Path, ...] = ()  # those of its base, recursively

    @property
    def checkpoints(self) -> tuple[Path, ...]:
        """The files that an adapter for this model needs, except Hugging Face directories."""
        path = Path(self.source)
        return (*self.base_checkpoints, path) if path.is_file() else self.base_checkpoints

    @property
    def supports_chat(self) -> bool:
        return bool(self.tokenizer.state.get("chat_template") or self.info.get("conversations"))

    def shares_vocabulary(self, other: Tokenizer) -> bool:
        ids = range(self.tokenizer.vocab_size)
        return len(ids) == other.vocab_size and self.tokenizer.decode(ids) == other.decode(ids)

    @cached_property
    def hash(self) -> str:
        return hash_files(self.files)


def hash_files(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


@dataclass
class Adapter:
    base: StoredModel
    config: GPTConfig
    tensors: dict[str, Tensor]


def get_parameter_shapes(config: GPTConfig) -> dict[str, torch.Size]:
    return {name: p.shape for name, p in build_empty_model(config).named_parameters()}
