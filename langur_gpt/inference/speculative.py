"""Speculative decoding: proposing draft tokens, which the model verifies in one forward pass.

A pass over five tokens costs little more than a pass over one, because most of its time goes into
reading the weights. Drafts never change the output: see `engine.decode_step`.
"""

from langur_gpt.inference.model_runner import ModelRunner

NGRAM_SIZE = 3  # tokens that must repeat before what followed them is proposed


class NgramLookup:
    """Proposes the tokens that followed the latest n-gram at its previous occurrence."""

    def __init__(self) -> None:
        self.continuation_indices: dict[tuple[int, ...], int] = {}
        self.indexed_length = NGRAM_SIZE

    def propose(self, tokens: list[int], count: int) -> list[int]:
        for end in range(self.indexed_length, len(tokens)):
            self.continuation_indices[tuple(tokens[end - NGRAM_SIZE : end])] = end
        self.indexed_length = max(self.indexed_length, len(tokens))
        start = self.continuation_indices.get(tuple(tokens[-NGRAM_SIZE:]))
        if start is None:
            return []
        return (tokens[start : start + count] * count)[:count]  # a short cycle is assumed to repeat


def draft_with_model(
    runner: ModelRunner, sequences: list[list[int]], counts: list[int]
) -> list[list[int]]:
    """A smaller model's greedy continuations."""
    drafts: list[list[int]] = [[] for _ in sequences]
    for _ in range(max(counts)):
        extended = [tokens + draft for tokens, draft in zip(sequences, drafts, strict=True)]
        batch_logits = runner.compute_logits(extended, [1] * len(sequences))
        for draft, logits in zip(drafts, batch_logits, strict=True):
            draft.append(int(logits[0].argmax()))
    return [draft[:count] for draft, count in zip(drafts, counts, strict=True)]
