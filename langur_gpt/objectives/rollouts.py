"""Completions sampled from the weights that are being trained, with their rewards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from langur_gpt.data.collator import MAX_PACKED_TOKENS, Batch, create_completion_item, pad_items
from langur_gpt.data.prompt_dataset import Task
from langur_gpt.errors import CheckpointAndExit
from langur_gpt.evaluation.metrics import Metric, score_completion
from langur_gpt.inference.text import stream
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.heads import AutocastHead, TiedAutocastHead, center_rows
from langur_gpt.nn.properties import has_separable_head, is_head_linear
from langur_gpt.runtime.distributed import all_gather_object, get_rank, get_world_size
from langur_gpt.runtime.engine import Engine
from tokenizer import Tokenizer

BATCH_SIZE = 64


class Rollout(NamedTuple):
    task: Task
    ids: list[int]  # including any stop token
    text: str
    is_finished: bool
    reward: float


@contextmanager
def precast_weights(engine: Engine) -> Iterator[None]:
    """Autocast would convert each matrix to 16 bits again for every token."""
    if not engine.mixed_precision:
        yield
        return
    model, head = engine.model, engine.model.head
    layers = [m for m in model.blocks.modules() if isinstance(m, nn.Linear)]
    originals = {p: p.data for layer in layers for p in layer.parameters()}
    is_plain_head = head is None or type(head) in (nn.Linear, AutocastHead, TiedAutocastHead)
    can_swap_head = is_plain_head and has_separable_head(model) and is_head_linear(model)
    try:
        for parameter, values in originals.items():
            parameter.data = values.to(engine.dtype)
        if can_swap_head and getattr(head, "bias", None) is None:
            weight = center_rows((head or model.embedding).weight)[0].to(engine.dtype)
            model.head = nn.Linear(1, 1, bias=False, device="meta")
            model.head.weight = nn.Parameter(weight, requires_grad=False)
        yield
    finally:
        model.head = head
        for parameter, values in originals.items():
            parameter.data = values


def generate_rollouts(
    engine: Engine,
    tokenizer: Tokenizer,
    tasks: Sequence[Task],
    reward: Metric,
    max_new_tokens: int,
    temperature: float,
) -> list[Rollout]:
    """One rollout for each task. The ranks divide the work, and each gets all the results."""
    local_indices = np.array_split(range(len(tasks)), get_world_size())[get_rank()]
    local_tasks = [tasks[index] for index in local_indices]
    ids: list[list[int]] = [[] for _ in local_tasks]
    texts = [""] * len(local_tasks)
    token_budgets = [engine.config.train_seq_len + 1 - len(task.ids) for task in local_tasks]
    with engine.inference_context(), precast_weights(engine):
        for chunk in stream(
            engine.model,
            tokenizer,
            [task.ids.tolist() for task in local_tasks],
            max_new_tokens=min(max_new_tokens, max(token_budgets, default=0)),
            temperature=temperature,
            seed=None if temperature else 0,  # None uses torch's generator, seeded each step
            batch_size=BATCH_SIZE,
            speculate=0,
            compile="off",
        ):
            if len(ids[chunk.row]) < token_budgets[chunk.row]:
                ids[chunk.row].append(chunk.id)
                texts[chunk.row] += chunk.text
    results: list[Rollout | CheckpointAndExit] = []
    try:
        for task, completion_ids, text in zip(local_tasks, ids, texts, strict=True):
            is_finished = completion_ids[-1] in tokenizer.stop_ids
            score = score_completion(reward, task, text)
            results.append(Rollout(task, completion_ids, text, is_finished, score))
    except CheckpointAndExit as error:  # all ranks must stop together
        results.append(error)
    rollouts = []
    for result in chain.from_iterable(all_gather_object(results)):
        if isinstance(result, CheckpointAndExit):
            raise result
        rollouts.append(result)
    return rollouts


def collate_rollouts(weighted: Sequence[tuple[Rollout, float]], size: int) -> list[Batch]:
    """Collate rollouts with their advantages. If all are 0, the batches have zero weight."""
    groups: list[list[tuple[Rollout, float]]] = []
    token_count, previous_task = 0, None
    for rollout, advantage in weighted:
        # Rollouts of one task share their prompt.
        length = len(rollout.ids) + (0 if rollout.task is previous_task else len(rollout.task.ids))
        if not groups or token_count + length > MAX_PACKED_TOKENS * size:
            groups.append([])
            token_count = 0
        groups[-1].append((rollout, advantage))
        token_count, previous_task = token_count + length, rollout.task
    has_signal, batches = any(advantage for _, advantage in weighted), []
    for group in groups:
        items = [create_completion_item(r.task.ids.tolist(), r.ids) for r, _ in group]
        extra = torch.tensor([advantage for _, advantage in group])
        batches.append(pad_items(items)._replace(extra=extra, weight=None if has_signal else 0))
    return batches


def log_rollouts(rollouts: Sequence[Rollout]) -> None:
    for rollout in rollouts:
        suffix = "" if rollout.is_finished else ", truncated"
        prompt, completion = rollout.task.prompt[-60:], rollout.text[:100]
        log_info(f"  {prompt!r} -> {completion!r} (reward {rollout.reward:.3g}{suffix})")
