"""Training: measure the model's loss on some text, and adjust every weight to reduce it.

    loss     = mean of -ln p(next token)
    gradient = how the loss changes with each weight        (backward pass)
    weight  -= learning rate * a normalized gradient        (optimizer)

`train` is that loop, and the optimization step is in this file. Around it, the `Engine` knows the
device, the `MicroBatcher` loads each step's batches, and the `Trainer` logs, validates, saves
and keeps any moving average of the weights.

>>> config = GPTConfig(vocab_size=8, d_model=32, num_heads=2, num_layers=1, max_seq_len=8, max_steps=40)
>>> counting = TextDataset(list(range(8)) * 50, config.max_seq_len)
>>> counting[0]
(tensor([0, 1, 2, 3, 4, 5, 6, 7]), tensor([1, 2, 3, 4, 5, 6, 7, 0]))
>>> model = GPT(config)
>>> train(model, counting, counting)["val_loss"] < 0.5
True
>>> model.generate(torch.tensor([[2]]), max_new_tokens=4, temperature=0)
tensor([[2, 3, 4, 5, 6]])
"""

import math
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from experts import compute_balance_loss
from gpt import GPT, LossOptions
from gptconfig import GPTConfig
from langur_gpt.data.collator import (
    Batch,
    Dataset,
    TokenArray,
    check_dataset,
    collate_micro_batches,
    count_tokens,
    sample_tokens,
)
from langur_gpt.hardware import get_hardware
from langur_gpt.inspection.plot_utils import create_figure, plot_rewards, save_figure, smooth_series
from langur_gpt.logging_utils import log_info
from langur_gpt.nn.modifications import compute_loss_probe
from langur_gpt.nn.pmi_init import init_embedding_from_pmi
from langur_gpt.nn.properties import (
    supports_chunked_loss,
    supports_packing,
    supports_sampled_softmax,
)
from langur_gpt.nn.sampled_softmax import CandidateSampler
from langur_gpt.objectives.base import Loss, to_objective
from langur_gpt.optim.muon import MuonAdamW
from langur_gpt.optim.rowwise_rmsprop import get_clippable_parameters
from langur_gpt.runtime.distributed import get_world_size
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.micro_batching import MicroBatcher
from langur_gpt.runtime.objective import Objective
from langur_gpt.runtime.run import Run
from langur_gpt.runtime.trainer import Summary, Trainer


class TextDataset(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """One long array of token ids, split into windows. The targets are the ids shifted by one."""

    def __init__(self, tokens: TokenArray | list[int] | Tensor, seq_len: int) -> None:
        # A corpus is a memory-mapped file, so only the windows in use are ever in memory.
        self.tokens = np.asarray(tokens) if isinstance(tokens, list | Tensor) else tokens
        self.seq_len, self.shift, self.keep_tail = seq_len, 0, False

    def __len__(self) -> int:
        windows = (len(self.tokens) - 1) / self.seq_len
        return max(1, math.ceil(windows) if self.keep_tail else int(windows))

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = range(len(self))[index] * self.seq_len  # past the end, an IndexError as in a list
        remaining = len(self.tokens) - (start + self.seq_len + 1)  # tokens after this window
        start += min(self.shift, max(remaining, 0))
        window = torch.from_numpy(self.tokens[start : start + self.seq_len + 1].astype(np.int64))
        return window[:-1], window[1:]

    def set_epoch(self, epoch: int) -> None:
        # Each epoch (one pass over the data) shifts the windows, so no token always lacks context.
        # Multiples of the golden ratio spread the shifts evenly, for any number of epochs.
        self.shift = int(epoch * 0.618 * self.seq_len) % self.seq_len

    def with_tail(self) -> "TextDataset":
        """For validation, which scores every token: include the short last window."""
        dataset = copy(self)
        dataset.keep_tail = True
        return dataset


class CosineWarmupScheduler:
    """The learning rate rises linearly, then decays along half a cosine to a floor.

    It starts low because the optimizer's averages mean little at first. It ends low because
    noisy steps must shrink before the weights can settle.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int, max_steps: int, floor: float = 0.1
    ) -> None:
        self.optimizer, groups = optimizer, optimizer.param_groups
        self.peak_lrs = [group.setdefault("initial_lr", group["lr"]) for group in groups]
        self.warmup_steps, self.max_steps, self.floor = warmup_steps, max_steps, floor
        self.set_step(0)

    def factor(self, step: int) -> float:
        """The fraction of the peak learning rate at `step`, counted from 0."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        progress = min(1.0, (step - self.warmup_steps) / max(1, self.max_steps - self.warmup_steps))
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2

    def set_step(self, step: int) -> None:
        self.current_step = step
        for group, peak in zip(self.optimizer.param_groups, self.peak_lrs, strict=True):
            group["lr"] = peak * self.factor(step)

    def resize(self, warmup_steps: int, max_steps: int) -> None:
        """For `max_minutes`, where the run's length is known only as it proceeds."""
        self.warmup_steps, self.max_steps = warmup_steps, max_steps
        self.set_step(self.current_step)

    def step(self) -> None:
        self.set_step(self.current_step + 1)


def create_optimizer(model: GPT, config: GPTConfig) -> Optimizer:
    """AdamW divides each weight's average gradient by its typical size, so every weight moves at
    about the learning rate, whether its gradients are large or tiny.

    The default recipe adds two more, both in langur_gpt/optim/. Muon, for the blocks' matrices,
    orthogonalizes the update, so that it moves equally far in every direction. RMSprop, for an
    embedding of which a step uses few rows, updates only those rows.
    """
    trained = [p for p in model.parameters() if p.requires_grad]
    # Muon suits matrices that map vectors to vectors: those of the blocks' linear layers.
    layers = [
        m for n, m in model.blocks.named_modules() if isinstance(m, nn.Linear) and "router" not in n
    ]
    linear_weights = {p for layer in layers for p in layer.parameters() if p.ndim == 2}
    matrices = [p for p in trained if p in linear_weights]
    embeddings = [
        p for p in trained if p.ndim >= 2 and p not in linear_weights
    ]  # such as the embedding
    vectors = [p for p in trained if p.ndim < 2]  # gains, biases and single numbers
    use_muon, lr = config.optimizer == "muon", config.learning_rate
    is_sparse = config.vocab_size >= 2 * config.tokens_per_step
    hardware = get_hardware(trained[0].device)
    groups: list[dict[str, Any]] = [
        {"params": matrices, "muon": use_muon},
        {
            "params": embeddings,
            "by_rows": use_muon and is_sparse and all(p.ndim == 2 for p in embeddings),
        },
        # Decay pulls weights to zero, which is no neutral value for a norm's gain. Gains are
        # also far larger than other weights, so beside Muon they get a higher learning rate.
        {"params": vectors, "weight_decay": 0.0, "lr": lr * (5 if use_muon else 1)},
    ]
    return (MuonAdamW if use_muon else torch.optim.AdamW)(
        [group for group in groups if group["params"]],
        lr=lr,
        betas=(config.beta1, config.beta2),
        weight_decay=config.weight_decay,
        fused=hardware.supports_fused_optimizer,  # one pass over the weights, not ten
    )


class NextTokenLoss(Objective):
    """The default objective: `model.loss`, with the `LossOptions` that the model supports.

    Each `supports_` function runs the model once on a small input. A modified model that fails
    the test gets the plain computation, which is slower but gives the result that its code defines.
    """

    def __init__(self, engine: Engine, data: Dataset, compile: bool = False) -> None:
        model, config = engine.model, engine.config
        self.compile = compile and engine.hardware.is_cuda
        self.packed_seq_len = getattr(data, "packed_seq_len", 0)  # nonzero for conversations
        self.stores_all_logits = not supports_chunked_loss(model)
        self.sampler, self.step, self.is_sampling = None, 0, False
        # A sampled softmax saves time only if it omits most of the vocabulary.
        should_sample = 0 < config.sampled_tokens < config.vocab_size / 2
        if self.stores_all_logits:
            log_info("Computing all logits at once: forward or loss is modified or has a hook.")
        elif should_sample and not supports_sampled_softmax(model):
            log_info(
                "Using the exact softmax: the modified logits or loss need the full vocabulary."
            )
        elif should_sample:
            token_counts = count_tokens(data, config.vocab_size)
            self.sampler = CandidateSampler(token_counts, config.sampled_tokens, config.seed)
        self.exact_end = config.exact_end

    def set_step(self, step: int, max_steps: int) -> None:
        self.step, self.is_sampling = step, step < (1 - self.exact_end) * max_steps

    def micro_batches(self, engine: Engine, items: list[Any], size: int) -> list[Batch]:
        model = engine.model
        can_chunk = supports_chunked_loss(model)  # in every step, since a hook may be added
        can_pack = self.packed_seq_len and can_chunk and supports_packing(model)
        context = self.packed_seq_len if can_pack else 0
        batches = collate_micro_batches(items, size, get_world_size(), context)
        candidates, logit_count = None, model.config.vocab_size
        if can_chunk and self.sampler and self.is_sampling:
            targets = torch.cat([batch.targets.flatten() for batch in batches])
            candidates = self.sampler.draw(self.step, targets)
            logit_count = len(candidates.ids)
        self.figures = {"train_loss_is_estimate": candidates is not None}
        if not can_chunk:
            return batches
        chunk_size = max(1, engine.hardware.max_logits // logit_count)
        return [
            batch._replace(extra=LossOptions(chunk_size, candidates, batch.positions, self.compile))
            for batch in batches
        ]

    def __call__(self, model: GPT, ids: Tensor, targets: Tensor, options: Any = None) -> Tensor:
        return model.loss(ids, targets, options) if options else model.loss(ids, targets)

    def compute_probe(self, model: GPT) -> float | None:
        return compute_loss_probe(model, self)


def add_token_noise(ids: Tensor, probability: float) -> Tensor:
    """Replace random input tokens with others from the batch, which hinders memorization."""
    replacements = ids.flatten()[torch.randint_like(ids, ids.numel())]
    return torch.where(torch.rand(ids.shape, device=ids.device) < probability, replacements, ids)


def accumulate_gradients(
    batcher: MicroBatcher, optimizer: Optimizer, scaler: GradScaler, step: int
) -> Tensor:
    """Gradient accumulation: a batch too large for memory runs as several micro-batches.

    Each backward pass adds to `.grad`. With each loss weighted by its fraction of the step's
    targets, the sum is exactly the gradient of the full batch. The split depends on the device,
    not on `grad_accum_steps`: about 1,024 tokens on a CPU, and as many as fit on a GPU.
    """
    engine, model, config = batcher.engine, batcher.engine.model, batcher.engine.config
    optimizer.zero_grad()  # or the previous step's gradients would be added too
    mean_loss = torch.zeros((), device=engine.device)
    # In a long run, the blocks run inside this loop as torch.compile compiled them from their code.
    for batch, weight in batcher.iterate_batches(step):
        ids = add_token_noise(batch.ids, config.token_noise) if config.token_noise else batch.ids
        # Automatic mixed precision (AMP): matmuls run in 16 bits, which is several times as
        # fast. The weights stay in fp32, because 16 bits would round small updates away.
        with torch.autocast(engine.device.type, engine.dtype, enabled=engine.mixed_precision):
            # The forward pass: objective(model, ids, targets, extra).
            loss = engine.call(batcher.objective, ids, batch.targets, batch.extra)
        total_loss = loss + config.balance_weight * compute_balance_loss(model)  # 0 without experts
        # Loss scaling: fp16 rounds tiny gradients to zero, so the scaler multiplies the loss by
        # a large number first. bf16 has the range of fp32, and then the scaler does nothing.
        scaler.scale(total_loss * weight).backward()
        mean_loss += loss.detach() * weight
    return mean_loss


def train(
    model: GPT,
    data: Dataset,
    val_data: Dataset | None = None,
    engine: Engine | None = None,
    run: Run | None = None,
    *,
    optimizer: Optimizer | None = None,
    loss: Loss | None = None,
    on_step: Callable[[int, float], Any] | None = None,
) -> Summary:
    """Train until a limit in the config is reached, and end with the best-validating weights.

    `data` is any Dataset of (ids, targets). You may pass your own `optimizer`, your own
    `loss(model, ids, targets)`, and an `on_step(step, loss)` to be called after each update.
    """
    config, engine, run = model.config, engine or Engine(model), run or Run()
    check_dataset(data, expect_pairs=loss is None)
    if config.max_passes:  # a limit in epochs
        steps = math.ceil(config.max_passes * len(data) / config.sequences_per_step)
        config = replace(config, max_steps=min(steps, config.max_steps), max_passes=None)
    if config.counted_start:  # tokens that occur in similar contexts get similar embeddings
        init_embedding_from_pmi(model, sample_tokens(data, 2**22))

    compile = engine.should_compile(config)
    objective = NextTokenLoss(engine, data, compile) if loss is None else to_objective(loss)
    optimizer = optimizer or create_optimizer(model, config)
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    batcher = MicroBatcher(engine, data, objective, optimizer, compile)
    scheduler = CosineWarmupScheduler(
        optimizer, config.warmup_steps, config.max_steps, config.min_lr_ratio
    )
    scaler = GradScaler(engine.device.type, enabled=engine.precision == "fp16")

    with Trainer(config, run, batcher, scheduler, scaler, val_data, on_step) as trainer:
        for step in trainer.iterate_steps():  # from 0, or from the checkpoint of a resumed run
            forward_backward = partial(accumulate_gradients, batcher, optimizer, scaler, step)
            mean_loss = batcher.run_with_oom_retry(forward_backward)

            scaler.unscale_(optimizer)  # back to the gradients' true magnitude
            # An unusual batch can have a huge gradient. Clipping keeps its direction, not its norm.
            clippable = get_clippable_parameters(parameters)
            grad_norm = clip_grad_norm_(clippable, config.grad_clip or math.inf)

            if engine.should_step(optimizer, grad_norm):  # a NaN would spread to every weight
                optimizer.step()
            scaler.update()  # halve the loss scale on overflow; double it after many finite steps
            scheduler.step()

            # The loss on text that is never trained on distinguishes learning from memorization.
            trainer.end_step(mean_loss, grad_norm)  # logs; validates and saves periodically
        return trainer.finish()


def plot_loss(runs: Mapping[str, list[dict[str, Any]]], path: str | Path) -> None:
    """Draw the rows of one or more runs' `metrics.jsonl`, by name. Diverging curves mean overfitting."""
    if any("reward" in rows[0] for rows in runs.values() if rows):
        return plot_rewards(runs, path)
    figure = create_figure(8, 4.5)
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats)")
    for index, (name, rows) in enumerate(runs.items()):
        prefix = f"{name}: " if len(runs) > 1 else ""
        is_estimate = any(row.get("train_loss_is_estimate") for row in rows)
        training = "training (sampled estimate)" if is_estimate else "training"
        for key, label, style in (
            ("train_loss", training, {"alpha": 0.45}),
            ("val_loss", "validation", {"marker": "o", "markersize": 4}),
        ):
            if (points := smooth_series(rows, "step", key)) is not None:
                axes.plot(*points, label=prefix + label, color=f"C{index}", **style)
    axes.set_title(next(iter(runs)) if len(runs) == 1 else "Loss")
    axes.grid(alpha=0.25)
    axes.legend()
    save_figure(figure, path)
