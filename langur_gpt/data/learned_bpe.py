"""Encode with tiktoken for a BPE from `BPETokenizer.train`: the same ids, ten times as fast."""

import json
from collections.abc import Sequence

import numpy as np

from langur_gpt.data.tokenizer_probe import get_probe_text
from tokenizer import BPETokenizer, GPT2Tokenizer, Tokenizer

PRE_TOKENIZER = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=True, use_regex=True)


def is_plain_learned_bpe(tokenizer: Tokenizer) -> bool:
    """Return whether it has the trainer's default settings, and one token per byte and merge."""
    if type(tokenizer) is not BPETokenizer or tokenizer.state.keys() != {"kind", "json", "eot_id"}:
        return False
    spec = json.loads(tokenizer.state["json"])
    settings = [value for name, value in spec["model"].items() if name not in ("vocab", "merges")]
    return (
        (spec["normalizer"], spec["pre_tokenizer"]) == (None, PRE_TOKENIZER)
        and len(spec["added_tokens"]) == 1
        and [*filter(None, settings)] == ["BPE"]
        and 257 < tokenizer.vocab_size == 257 + len(spec["model"]["merges"])
    )


def can_use_tiktoken(tokenizer: Tokenizer, sample_texts: Sequence[str]) -> bool:
    """Return whether `TiktokenBPE` matches `tokenizer` on the probe text and `sample_texts`."""
    if not is_plain_learned_bpe(tokenizer):
        return False
    texts = [get_probe_text(tokenizer), *sample_texts]
    expected, actual = tokenizer.encode_many(texts), TiktokenBPE(tokenizer).encode_many(texts)
    return all(map(np.array_equal, expected, actual))


class TiktokenBPE(GPT2Tokenizer):
    """Supports encoding only."""

    def __init__(self, learned: Tokenizer) -> None:
        model = json.loads(learned.state["json"])["model"]
        super().__init__({"kind": "gpt2", "merges": "\n".join(map(" ".join, model["merges"]))})
        self.id_by_rank = np.array([model["vocab"][symbol] for symbol in self.symbols], np.uint32)
        self.eot_id = learned.eot_id

    def encode_many(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.id_by_rank[ranks] for ranks in super().encode_many(texts)]
