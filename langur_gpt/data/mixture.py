"""Train on several sources: sample them in fixed proportions, and validate each separately."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from langur_gpt.data.collator import Dataset, Item, TokenArray, get_permutation
from langur_gpt.data.corpus import Corpus
from langur_gpt.data.sft_dataset import contains_conversations
from langur_gpt.data.sources import Source
from langur_gpt.errors import UserError
from langur_gpt.file_utils import compute_digest

MIN_EPOCH_ITEMS = 1000  # per epoch, so that the proportions are accurate to 0.1%


class Mixture:
    """A dataset that interleaves `parts` in fixed proportions. Each part has its own epochs."""

    is_shuffled = True

    def __init__(self, parts: Sequence[Dataset], counts: Sequence[int], seed: int = 0) -> None:
        """One epoch of the mixture takes `counts[k]` items from `parts[k]`."""
        self.parts, self.counts, self.seed, self.epoch = parts, counts, seed, 0
        positions = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        self.order, self.starts = positions.argsort(kind="stable"), np.cumsum([0, *counts])
        self.permutation_getters = [lru_cache(maxsize=2)(get_permutation) for _ in parts]
        if context := max(getattr(part, "packed_seq_len", 0) for part in parts):
            self.packed_seq_len = context

    def __len__(self) -> int:
        return len(self.order)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __getitem__(self, index: int) -> Item:
        part_index = int(self.starts.searchsorted(self.order[index], side="right")) - 1
        part, offset = self.parts[part_index], self.order[index] - self.starts[part_index]
        epoch, item_index = divmod(int(self.epoch * self.counts[part_index] + offset), len(part))
        getattr(part, "set_epoch", lambda _: None)(epoch)
        permutation = self.permutation_getters[part_index](len(part), self.seed, epoch)
        return part[int(permutation[item_index])]


@dataclass
class ValidationSets:
    """Each set has a loss. `val_loss` is their mean, weighted by `weights` or by token count."""

    sets: dict[str, Dataset]
    weights: Sequence[float] | None = None


@dataclass
class MixedCorpus:
    parts: list[Corpus]
    mix: Sequence[float] | None
    shared_val: Corpus | None = None  # from a single --val-data; alone determines val_loss

    def __post_init__(self) -> None:
        self.name = " + ".join(part.name for part in self.parts)
        corpora = [*self.parts, *filter(None, [self.shared_val])]
        self.digest = compute_digest([[part.digest for part in corpora], self.mix])
        self.has_conversations = any(part.has_conversations for part in self.parts)
        self.counts = [part.items_per_epoch for part in self.parts]
        if self.mix:
            total = max(sum(self.counts), MIN_EPOCH_ITEMS) / sum(self.mix)
            self.counts = [max(1, round(total * weight)) for weight in self.mix]
        chat_tokenizers = [part.tokenizer for part in self.parts if part.has_conversations]
        self.tokenizer = (chat_tokenizers or [self.parts[0].tokenizer])[0]
        if len({tokenizer.state.get("system") for tokenizer in chat_tokenizers}) > 1:
            self.tokenizer = self.tokenizer.with_state()  # a copy, with no default system prompt
            self.tokenizer.state.pop("system", None)

    @property
    def items_per_epoch(self) -> int:
        """The number of items sampled until every source has been read at least once."""
        return round(1 / min(self.count_epochs(1)))

    def count_epochs(self, item_count: float) -> list[float]:
        """Return the number of epochs over each source after sampling `item_count` items."""
        pairs, total = zip(self.parts, self.counts, strict=True), sum(self.counts)
        return [item_count * count / total / part.items_per_epoch for part, count in pairs]

    def build_datasets(
        self, create_windows: Callable[[TokenArray, int], Dataset], seed: int = 0
    ) -> list[Dataset]:
        train, val = zip(*(part.build_datasets(create_windows) for part in self.parts), strict=True)
        sets = ValidationSets({part.name: data for part, data in zip(self.parts, val, strict=True)})
        sets.weights = self.mix
        if self.shared_val:
            sets.sets[self.shared_val.name] = self.shared_val.build_datasets(create_windows)[1]
            sets.weights = [0] * len(self.parts) + [1]
        return [Mixture(train, self.counts, seed), sets]

    def get_example_prompts(self) -> list[list[int]]:
        return [self.parts[i % len(self.parts)].get_example_prompts()[i] for i in range(3)]


def load_mixture(
    pairs: Sequence[tuple[Source, Source | None]],
    shared_val_source: Source | None,
    mix: Sequence[float] | None,
    load_part: Callable[[Source, Source | None], Corpus],
) -> MixedCorpus:
    """`pairs` holds each training source with its own validation source, if it has one."""
    parts = [load_part(train, val) for train, val in pairs]
    shared_val = None
    if shared_val_source:
        is_chat = contains_conversations(shared_val_source)
        same_kind = (train for train, _ in pairs if contains_conversations(train) == is_chat)
        shared_val = load_part(next(same_kind, pairs[0][0]), shared_val_source)
        shared_val.name = shared_val_source.name
    for part in parts:
        for other in filter(None, [*parts, shared_val]):
            if other is not part:
                part.exclude_overlap(other)
        if part.items_per_epoch < 1:
            raise UserError(f"All of {part.name} is validation data of another source. Omit it.")
    return MixedCorpus(parts, mix, shared_val)
