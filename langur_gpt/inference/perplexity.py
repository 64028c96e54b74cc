"""Scoring text: its negative log-likelihood per token, per word and per byte."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from gpt import GPT, IGNORE_INDEX, evaluation_mode
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.data.collator import Batch, collate_micro_batches, iterate_scoring_windows
from langur_gpt.data.sft_dataset import contains_conversations, has_preference_pairs, load_examples
from langur_gpt.data.sources import Source
from langur_gpt.data.store import iterate_text_chunks, load_tokens
from langur_gpt.errors import UserError
from langur_gpt.hardware import get_hardware
from langur_gpt.nn.fused_attention import fused_attention
from langur_gpt.nn.heads import CenteredHead, DecodingHead
from langur_gpt.nn.prepacked_linear import HalfLinear
from langur_gpt.nn.properties import is_head_linear, supports_packing
from langur_gpt.nn.shared_prefix import compute_target_logprobs, get_features_and_head
from langur_gpt.runtime.device import get_model_device
from tokenizer import Tokenizer

DEFAULT_CONTEXT = 1024


@torch.no_grad()
def score_tokens(model: GPT, batch: Batch, greedy: bool = False) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and, with `greedy`, whether it was the most likely token."""
    batch = batch.to(get_model_device(model))
    targets, vocab_size = batch.targets[batch.targets != IGNORE_INDEX], model.config.vocab_size
    # A prepacked head is as fast on few rows, and small logits cause no page faults.
    is_prepacked = isinstance(model.head, HalfLinear | CenteredHead)
    chunk_size = max(1, (2**22 if is_prepacked else 2**26) // vocab_size)
    block_size = max(1, 2**21 // vocab_size) if targets.is_cpu else chunk_size  # fits the CPU cache
    logprobs, is_greedy = [], []
    with evaluation_mode(model), fused_attention(model):
        features, head = get_features_and_head(model, batch.ids, batch.targets, batch.positions)
        uses_head = not isinstance(head, nn.Identity)
        if uses_head and isinstance(model.head, CenteredHead | DecodingHead):
            head = model.head.centered if is_head_linear(model) else head  # the same softmax
        chunks = features.split(chunk_size), targets.split(chunk_size)
        for chunk, chunk_targets in zip(*chunks, strict=True):
            blocks = head(chunk).split(block_size), chunk_targets.split(block_size)
            for logits, block_targets in zip(*blocks, strict=True):
                logprobs.append(compute_target_logprobs(logits, block_targets))
                is_greedy.append((logits.argmax(1) if greedy else -1) == block_targets)
    return torch.cat(logprobs), torch.cat(is_greedy)


def count_words_and_bytes(source: Source) -> tuple[int, int]:
    """Words (runs of non-space characters) and UTF-8 bytes."""
    word_count, byte_count, is_inside_word = 0, 0, False
    for text, is_first, _ in iterate_text_chunks(source, ignore_word_boundaries=True):
        continues_word = is_inside_word and not is_first and not text[0].isspace()
        word_count += len(text.split()) - continues_word
        byte_count += len(text.encode())
        is_inside_word = not text[-1].isspace()
    return word_count, byte_count


def compute_perplexity(loss: float) -> float | None:
    return math.exp(loss) if loss < 700 else None  # overflow: in Chinese, a "word" is a line


def evaluate(
    model: GPT,
    tokenizer: Tokenizer,
    data: str | Source,
    context: int | None = None,
    stride: int | None = None,
) -> dict[str, Any]:
    """Score every token once, in windows of `context` tokens that start `stride` apart.

    In conversations only the completions count, as in training.
    """
    source = data if isinstance(data, Source) else Source(str(data))
    max_seq_len = model.config.max_seq_len
    context = min(max_seq_len, DEFAULT_CONTEXT) if context is None else context
    stride = context if stride is None else stride
    if not 1 <= context <= max_seq_len:
        raise UserError(f"--context must be from 1 to the model's {max_seq_len}, not {context}.")
    if not 1 <= stride <= context:
        raise UserError(f"--stride must be from 1 to the context, {context}, not {stride}.")
    batch_tokens = get_hardware(get_model_device(model)).max_micro_batch_tokens or 16384
    batch_size = max(1, batch_tokens // context)

    if has_preference_pairs(source):
        raise UserError(
            f"{source.name} contains preference pairs. Use the eval command, or name an answer column."
        )
    batches: Iterator[Batch]
    if contains_conversations(source):
        examples, _ = load_examples(source, ChatTemplate(tokenizer), context)
        packed_seq_len = context if supports_packing(model) else 0
        groups = (examples[start : start + 64] for start in range(0, len(examples), 64))
        batches = (
            b for g in groups for b in collate_micro_batches(g, batch_size, 1, packed_seq_len)
        )
        completions = [e.targets[e.targets != IGNORE_INDEX].tolist() for e in examples]
        stop_ids = tokenizer.stop_ids
        texts = [tokenizer.decode([i for i in ids if i not in stop_ids]) for ids in completions]
        word_count = sum(len(text.split()) for text in texts)
        byte_count = sum(len(text.encode()) for text in texts)
        total = sum(map(len, completions))
    else:
        tokens = load_tokens(source, tokenizer).ids
        batches = iterate_scoring_windows(tokens, context, stride, batch_size)
        word_count, byte_count = count_words_and_bytes(source)
        total = len(tokens) - 1

    nats, token_count = 0.0, 0
    bar = tqdm(desc="Scoring", total=total, unit="tok", unit_scale=True, delay=2, disable=None)
    with bar:
        for batch in batches:
            if tokenizer.bos_id not in (None, *tokenizer.stop_ids):  # a BOS is given, not predicted
                batch.targets[batch.targets == tokenizer.bos_id] = IGNORE_INDEX
            logprobs, _ = score_tokens(model, batch)
            nats -= logprobs.cpu().double().sum().item()
            token_count += len(logprobs)
            bar.update(len(logprobs))
    return {
        "loss": nats / token_count,
        "perplexity": compute_perplexity(nats / token_count),
        "word_perplexity": compute_perplexity(nats / max(word_count, 1)),
        "bits_per_byte": nats / max(byte_count, 1) / math.log(2),
        "tokens": token_count,
        "words": word_count,
        "bytes": byte_count,
        "context": context,
        "stride": stride,
        "data": source.name,
    }
