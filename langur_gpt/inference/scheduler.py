"""One thread that decodes for all requests. A new one joins the batch between two steps."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpt import GPT
from langur_gpt.data.loss_mask import get_common_prefix_length
from langur_gpt.inference.engine import SequenceState, decode_step, decode_with_model_generate
from langur_gpt.inference.model_runner import ModelRunner
from tokenizer import Tokenizer


class Token(NamedTuple):
    index: int  # type: ignore[assignment]  # of its sequence in the request
    id: int
    finish: str | None
    logprob: float | None
    alternatives: list[tuple[int, float]]


@dataclass
class ScheduledSequence(SequenceState):
    on_output: Callable[[Token | Exception], object] = field(default=print)
    is_active: bool = True  # any thread may clear it
    cached: int = 0  # prompt tokens that were already in the KV cache


class Scheduler:
    def __init__(
        self, model: GPT, tokenizer: Tokenizer, rows: int, context: int, compile: str = "auto"
    ) -> None:
        self.runner = ModelRunner(model, rows, context)
        self.tokenizer, self.compile = tokenizer, compile
        self.size = rows if self.runner.forward.can_batch else 1
        self.waiting: deque[ScheduledSequence] = deque()
        # These use the cache's first rows. The other rows keep finished sequences' prefixes.
        self.running: list[ScheduledSequence] = []
        self.last_used_at, self.admitted_count = [0] * rows, 0  # for LRU eviction
        self.has_work, self.is_running = threading.Event(), True
        self.thread = threading.Thread(target=self.run_loop, daemon=True)

    def submit(self, sequences: list[ScheduledSequence]) -> None:
        self.waiting.extend(sequences)
        self.has_work.set()

    def close(self, error: Exception) -> None:
        """Stop the thread, and deliver `error` to every unfinished sequence."""
        self.is_running = False
        self.has_work.set()
        self.thread.join()
        for sequence in (*self.running, *self.waiting):
            sequence.on_output(error)
        self.running, self.waiting = [], deque()

    def run_loop(self) -> None:
        while self.is_running:
            self.has_work.clear()
            if not (self.waiting or self.running) and self.is_running:
                self.has_work.wait()
            try:
                self.step()
            except Exception as error:  # a failed batch must not stop the server
                for sequence in self.running:
                    sequence.on_output(error)
                self.running, self.runner.cached_tokens = [], [[] for _ in self.last_used_at]

    def step(self) -> None:
        for index in reversed(range(len(self.running))):
            if self.running[index].finish or not self.running[index].is_active:
                self.running[index] = self.running[-1]
                self.running.pop()
                self.swap_rows(index, len(self.running))
        while self.waiting and len(self.running) < self.size:
            if (sequence := self.waiting.popleft()).is_active:
                self.admit_sequence(sequence)
        if not self.running:
            return
        stop_ids, vocab_size = self.tokenizer.stop_ids, self.tokenizer.vocab_size
        if self.runner.forward.uses_model_generate:
            updated = decode_with_model_generate(self.runner, self.running, stop_ids)
        else:
            updated = decode_step(self.running, [self.runner], stop_ids, vocab_size)
        tokens = [
            (s, Token(s.index, s.tokens[-1], s.finish, s.logprob, s.alternatives)) for s in updated
        ]
        for sequence, token in tokens:  # together, so that the threads switch only once per step
            sequence.on_output(token)
        self.runner.forward.compile = self.compile

    def admit_sequence(self, sequence: ScheduledSequence) -> None:
        """Reuse the row that caches its prefix, or copy that prefix to the least recently used row."""
        index, cached_tokens = len(self.running), self.runner.cached_tokens
        prompt = sequence.tokens[:-1]
        prefix_lengths = [get_common_prefix_length(tokens, prompt) for tokens in cached_tokens]
        best = max(range(len(cached_tokens)), key=lambda row: (prefix_lengths[row], row))
        sequence.cached = prefix_lengths[best]
        self.admitted_count += 1
        self.running.append(sequence)
        if best >= index and prefix_lengths[best] > 0.9 * len(cached_tokens[best]):
            row = best
        else:
            row = min(range(index, len(cached_tokens)), key=self.last_used_at.__getitem__)
            self.runner.copy_row(best, row)
        self.swap_rows(row, index)
        self.last_used_at[index] = self.admitted_count

    def swap_rows(self, a: int, b: int) -> None:
        self.runner.swap_rows(a, b)
        self.last_used_at[a], self.last_used_at[b] = self.last_used_at[b], self.last_used_at[a]
