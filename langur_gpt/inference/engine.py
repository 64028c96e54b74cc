"""Batched, speculative decoding of prompts of any lengths.

It calls the same model and the same sampler as `GPT.generate`, and gives the same tokens.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields

import numpy as np
import torch

import sampling
from gpt import GPT, create_generators, evaluation_mode
from langur_gpt.errors import UserError
from langur_gpt.inference.model_runner import ModelRunner
from langur_gpt.inference.sampling_params import SamplingParams
from langur_gpt.inference.speculative import NgramLookup, draft_with_model

MAX_SPECULATIVE_BATCH_SIZE = 4  # a larger batch already amortizes reading the weights


@dataclass
class SequenceState:
    """One sequence being generated. The consumer may set `finish` to end it."""

    index: int
    tokens: list[int]  # the prompt, then what was generated
    rng: np.random.Generator
    remaining_tokens: int
    params: SamplingParams
    finish: str | None = None  # "stop" or "length"
    logprob: float | None = None  # of the newest token
    top_logprob_count: int = 0
    alternatives: list[tuple[int, float]] = field(default_factory=list)  # top ids and logprobs
    draft_length: int = 3  # adapts to how many draft tokens were accepted
    lookup: NgramLookup = field(default_factory=NgramLookup)

    def append_token(
        self, token: int, logits: np.ndarray | None, stop_ids: Collection[int]
    ) -> None:
        self.tokens.append(token)
        self.remaining_tokens -= 1
        self.finish = "stop" if token in stop_ids else None if self.remaining_tokens else "length"
        if logits is not None:  # the raw probability, before temperature and truncation
            shifted = logits - logits.max()
            logprobs = shifted - np.log(np.exp(shifted).sum())
            self.logprob = float(logprobs[token])
            if count := min(self.top_logprob_count, len(logits)):
                values, ids = torch.from_numpy(logprobs).topk(count)
                self.alternatives = [*zip(ids.tolist(), values.tolist(), strict=True)]


def decode(
    model: GPT,
    prompts: Sequence[list[int]],
    params: SamplingParams,
    stop_ids: Collection[int] = (),
    draft_model: GPT | None = None,
    runner: ModelRunner | None = None,
    vocab_size: int | None = None,
) -> Iterator[SequenceState]:
    """Yield a sequence each time it gains a token. `vocab_size` excludes a model's padding ids.

    Pass a `runner` to keep its cache between calls.
    """
    if not all(prompts):
        raise UserError("A prompt is empty. To start a document, pass the end-of-text id.")
    if not prompts or not params.max_new_tokens:
        return
    rngs = create_generators(params.seed, len(prompts))
    waiting = deque(
        SequenceState(index, list(prompt), rngs[index], params.max_new_tokens, params)
        for index, prompt in enumerate(prompts)
    )
    max_length = max(map(len, prompts)) + params.max_new_tokens  # the cache's capacity
    batch_size = min(len(prompts), params.batch_size)
    if runner:
        runner.refresh()
    runner = runner or ModelRunner(model, batch_size, max_length, params.use_cache)
    if runner.forward.uses_model_generate:
        yield from decode_with_model_generate(runner, waiting, stop_ids)
        return
    runners = [runner]
    if draft_model:
        runners.append(ModelRunner(draft_model, batch_size, max_length))
    if batch_size > 1 and not runner.forward.can_batch:
        batch_size = 1
    running = [waiting.popleft() for _ in range(batch_size)]

    with evaluation_mode(model), evaluation_mode(draft_model) if draft_model else nullcontext():
        while running:
            yield from decode_step(running, runners, stop_ids, vocab_size)
            runner.forward.compile = params.compile  # only now, so that the first token never waits
            waiting_steps = len(waiting) * params.max_new_tokens // len(running)
            runner.forward.remaining_steps = running[0].remaining_tokens + waiting_steps
            # A finished sequence is replaced by a waiting one, or else by the last running one.
            for row in reversed(range(len(running))):
                if running[row].finish and waiting:
                    running[row] = waiting.popleft()
                elif running[row].finish:
                    running[row] = running[-1]
                    running.pop()
                    for model_runner in runners:
                        model_runner.copy_row(len(running), row)


def decode_step[S: SequenceState](
    batch: Sequence[S],
    runners: list[ModelRunner],
    stop_ids: Collection[int],
    vocab_size: int | None,
) -> Iterator[S]:
    """One forward pass, which adds one or more tokens to each sequence. Sequence i uses cache row i."""
    drafts = propose_drafts(batch, runners)
    inputs = [sequence.tokens + draft for sequence, draft in zip(batch, drafts, strict=True)]
    batch_logits = runners[0].compute_logits(inputs, [len(draft) + 1 for draft in drafts])
    for sequence, draft, sequence_logits in zip(batch, drafts, batch_logits, strict=True):
        # Every token is sampled from the target model's logits, with the same random numbers as
        # without speculation. An accepted draft token only means that the next logits are ready.
        for accepted, logits in enumerate(sequence_logits[:, :vocab_size]):
            token = sampling.sample_token(logits, sequence.tokens, sequence.params, sequence.rng)
            sequence.append_token(token, logits if sequence.params.logprobs else None, stop_ids)
            yield sequence
            if sequence.finish or draft[accepted : accepted + 1] != [token]:
                break
        if draft:
            sequence.draft_length = min(2 * accepted + 2, 64)


def propose_drafts(batch: Sequence[SequenceState], runners: list[ModelRunner]) -> list[list[int]]:
    counts = []
    for sequence in batch:
        limit = min(sequence.remaining_tokens - 1, runners[0].count_free_slots(sequence.tokens))
        counts.append(min(sequence.params.speculate, sequence.draft_length, limit))
    if len(runners) > 1:
        return draft_with_model(runners[1], [sequence.tokens for sequence in batch], counts)
    if len(batch) > MAX_SPECULATIVE_BATCH_SIZE:
        return [[] for _ in batch]
    return [s.lookup.propose(s.tokens, n) if n else [] for s, n in zip(batch, counts, strict=True)]


def decode_with_model_generate[S: SequenceState](
    runner: ModelRunner, sequences: Sequence[S], stop_ids: Collection[int]
) -> Iterator[S]:
    for sequence in sequences:
        params, tokens = sequence.params, sequence.tokens
        kwargs = {field.name: getattr(params, field.name) for field in fields(sampling.Sampling)}
        kwargs["eot_id"] = min(stop_ids, default=None)
        kwargs["use_cache"] = params.use_cache and runner.forward.can_cache
        kwargs["seed"] = None if params.seed is None else params.seed + sequence.index
        prompt = torch.tensor([tokens], device=runner.forward.device)
        output = runner.model.generate(prompt, sequence.remaining_tokens, **kwargs)
        new_tokens = output[0, len(tokens) :].tolist()
        sequence.remaining_tokens = len(new_tokens)
        while sequence.remaining_tokens and not sequence.finish:
            with evaluation_mode(runner.model):
                logits = runner.compute_logits([tokens], [1])[0][0] if params.logprobs else None
            sequence.append_token(new_tokens[-sequence.remaining_tokens], logits, stop_ids)
            yield sequence
