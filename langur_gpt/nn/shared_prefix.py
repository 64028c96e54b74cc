"""The log-probabilities of completions, where many rows share a prefix.

A token's features depend only on the tokens before it. Rows with a common system prompt or
question therefore form a trie, and each of its nodes is computed once.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt import GPT, IGNORE_INDEX
from langur_gpt.nn.properties import has_separable_head, supports_packing
from langur_gpt.nn.rowwise import map_chunks, map_rows

MAX_TRIE_NODES = 2048  # attention's cost grows with the square of a trie's size
Head = Callable[[Tensor], Tensor]


def build_tries(rows: list[list[int]]) -> Iterator[tuple[list[int], list[list[int]]]]:
    """Yield each trie's tokens, and the node indices of each of its rows."""
    nodes: dict[tuple[int, int], int] = {}  # by parent and token
    paths: list[list[int]] = []
    for row in rows:
        if paths and len(nodes) + len(row) > MAX_TRIE_NODES:
            yield [token for _, token in nodes], paths
            nodes, paths = {}, []
        path = [-1]
        for token in row:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        paths.append(path[1:])
    yield [token for _, token in nodes], paths


def compute_trie_features(model: GPT, ids: Tensor, has_target: Tensor) -> Tensor:
    """`model.features(ids)[has_target]`."""
    has_target, features = has_target.cpu(), []
    lengths = (has_target * torch.arange(1, ids.shape[1] + 1)).amax(dim=1).clamp(min=1).tolist()
    rows = [row[:length] for row, length in zip(ids.tolist(), lengths, strict=True)]
    target_masks = iter(has_target)
    for tokens, paths in build_tries(rows):
        positions = torch.zeros(len(tokens), dtype=torch.long)
        mask, target_nodes = torch.zeros(len(tokens), len(tokens), dtype=torch.bool), []
        for path in map(torch.tensor, paths):
            causal = torch.ones(len(path), len(path), dtype=torch.bool).tril()
            mask[path[:, None], path] = causal.triu(1 - (model.config.sliding_window or len(path)))
            positions[path] = torch.arange(len(path))
            target_nodes.append(path[next(target_masks)[: len(path)]])
        inputs = torch.tensor([tokens]), positions[None], mask[None, None], torch.cat(target_nodes)
        row, positions, mask, indices = (tensor.to(ids.device) for tensor in inputs)
        features.append(model.features(row, positions, mask=mask)[0].index_select(0, indices))
    return torch.cat(features)


def get_features_and_head(
    model: GPT, ids: Tensor, targets: Tensor, positions: Tensor | None = None
) -> tuple[Tensor, Head]:
    """A vector for each target that is not ignored, and the function that maps them to logits."""
    ids, has_target = ids.flatten(0, -2), targets.flatten(0, -2) != IGNORE_INDEX
    if not has_separable_head(model):
        return model(ids)[0][has_target], nn.Identity()
    shares_prefix = positions is None and bool(ids[1:, 0].eq(ids[:-1, 0]).any())
    if shares_prefix and not has_target.all() and supports_packing(model):
        features = compute_trie_features(model, ids, has_target)
    else:
        features = model.features(ids, positions)[has_target]
    return features, lambda rows: model.logits(rows[None])[0]


def compute_target_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float(), targets, reduction="none")


def compute_token_logprobs(
    model: GPT, ids: Tensor, targets: Tensor, positions: Tensor | None = None
) -> Tensor:
    """ln p(target), in the shape of `targets`, (..., T); 0 where a target is ignored."""
    features, head = get_features_and_head(model, ids, targets, positions)

    def compute_chunk(chunk: Tensor, chunk_targets: Tensor) -> Tensor:
        return map_rows(compute_target_logprobs, head(chunk), chunk_targets)

    has_target = targets != IGNORE_INDEX
    logprobs = map_chunks(compute_chunk, model.config.vocab_size, features, targets[has_target])
    return logprobs.new_zeros(targets.shape).masked_scatter(has_target, logprobs)
