"""Run a model on tasks: generate a completion, or select the most likely choice."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from gpt import GPT, evaluation_mode
from langur_gpt.data.chat_formats import create_message
from langur_gpt.data.collator import Batch, Dataset, create_completion_item, pad_items
from langur_gpt.data.preference_dataset import collate_pairs
from langur_gpt.data.prompt_dataset import PromptBuilder, Task
from langur_gpt.errors import UserError
from langur_gpt.inference.text import Result, generate
from langur_gpt.nn.fused_attention import fused_attention
from langur_gpt.nn.shared_prefix import compute_token_logprobs
from langur_gpt.runtime.device import get_model_device

MAX_CLASSES = 200
TASKS_PER_CHUNK, PAIRS_PER_CHUNK, CHOICES_PER_BATCH = 256, 64, 32


@torch.no_grad()
def compute_completion_logprobs(model: GPT, batch: Batch) -> Tensor:
    batch = batch.to(get_model_device(model))
    with evaluation_mode(model), fused_attention(model):
        return compute_token_logprobs(model, batch.ids, batch.targets).sum(dim=-1).cpu()


def compute_pair_logprobs(model: GPT, pairs: Dataset) -> Tensor:
    """Return the log-probabilities of the chosen and rejected completions, as (pairs, 2)."""
    chunks = list(batched(range(len(pairs)), PAIRS_PER_CHUNK))
    logprobs = []
    for indices in tqdm(chunks, desc="Scoring", delay=2, disable=None):
        for batch in collate_pairs([pairs[i] for i in indices], row_count=2):
            logprobs.append(compute_completion_logprobs(model, batch))
    return torch.cat(logprobs)


def add_class_choices(tasks: Sequence[Task]) -> list[Task]:
    """Treat tasks without choices as classification over their distinct references."""
    classes = sorted({task.answer or "" for task in tasks if not task.choices})
    if len(classes) > MAX_CLASSES:
        raise UserError(
            f"The tasks have {len(classes):,} distinct answers, over the limit of {MAX_CLASSES} "
            "classes. Add a `choices` field, or use --metric exact."
        )
    return [task._replace(choices=task.choices or classes) for task in tasks]


def encode_choice(builder: PromptBuilder, task: Task, choice: str) -> list[int]:
    """A chat choice includes the end-of-turn token, or it would outscore all its extensions."""
    if builder.chat:
        messages = [create_message("user", "a"), create_message("assistant", choice)]
        ids, loss_mask = next(builder.template.encode_for_training(messages), ([], []))
        return [token for token, is_scored in zip(ids, loss_mask, strict=True) if is_scored]
    space = "" if task.prompt[-1:].isspace() or choice[:1].isspace() else " "
    prefix_ids = builder.template.encode_rendered("a")
    return builder.template.encode_continuation("a", prefix_ids, space + choice)


def select_choices(model: GPT, builder: PromptBuilder, tasks: Sequence[Task]) -> list[Result]:
    """Return the choice with the highest total log-probability for each task."""
    items, max_seq_len = [], model.config.max_seq_len
    for task in tasks:
        for choice in task.choices:
            choice_ids = encode_choice(builder, task, choice)
            if not choice_ids or len(task.ids) + len(choice_ids) > max_seq_len + 1:
                raise UserError(
                    f"{task.location}: a choice is empty or exceeds max_seq_len={max_seq_len}."
                )
            items.append(create_completion_item(task.ids.tolist(), choice_ids))
    batches = (pad_items(list(chunk)) for chunk in batched(items, CHOICES_PER_BATCH))
    logprobs = torch.cat([compute_completion_logprobs(model, batch) for batch in batches])
    return [
        Result(task.prompt, task.choices[scores.argmax()], finish="stop")
        for task, scores in zip(tasks, logprobs.split([len(t.choices) for t in tasks]), strict=True)
    ]


def evaluate_tasks(
    model: GPT, builder: PromptBuilder, tasks: Sequence[Task], seed: int = 0, **kwargs: Any
) -> list[Result]:
    """Return one result per task. `kwargs` are passed to `generate`."""
    results: list[Result] = []
    with tqdm(desc="Evaluating", total=len(tasks), delay=2, disable=None) as progress_bar:
        for chunk in batched(tasks, TASKS_PER_CHUNK):
            prompts = [task.ids.tolist() for task in chunk if not task.choices]
            kwargs["seed"] = seed + len(results)
            generated = iter(generate(model, builder.tokenizer, prompts, **kwargs))
            choice_tasks = [task for task in chunk if task.choices]
            selected = iter(select_choices(model, builder, choice_tasks) if choice_tasks else ())
            results += [next(selected if task.choices else generated) for task in chunk]
            progress_bar.update(len(chunk))
    return results
