"""The GPT: given some tokens, how likely is each possible next one?

    ids -> embedding -> blocks -> norm -> head -> logits

The logits are one score for each token in the vocabulary, at every position. Softmax turns
them into probabilities, and the loss is the mean of -ln(probability of the true next token).
The head is tied: it is the embedding matrix again, so a token's logit is the dot product of the
final vector with that token's embedding. In `tiny` that matrix is four fifths of the weights,
so a second one would nearly double the model.

The logits are also the largest tensor in training: 200 kB a token with GPT-2's vocabulary. So
train() passes `LossOptions`, and the loss is computed from a chunk of tokens at a time.

>>> model = GPT(GPTConfig(vocab_size=100, d_model=32, num_heads=4, num_layers=2))
>>> text = torch.randint(100, (4, 65))
>>> logits, loss = model(text[:, :-1], text[:, 1:])  # each token's target is the one after it
>>> logits.shape, abs(loss.item() - 4.6) < 0.1       # a uniform prediction costs ln(100) = 4.6
(torch.Size([4, 64, 100]), True)
>>> model.loss(text[:, :-1], text[:, 1:], LossOptions(chunk_size=50)).allclose(loss)
True
>>> model.generate(text[:, :3], max_new_tokens=5).shape
torch.Size([4, 8])
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attention import build_window_mask
from embedding import PositionEmbedding, TokenEmbedding
from gptconfig import GPTConfig
from initialization import init_embedding
from kv_cache import KVCache, get_context_start
from options import UserError
from rope import RotaryEmbedding
from sampling import Sampling, sample_token
from transformer import TransformerBlock, create_norm

IGNORE_INDEX = -100  # a target that is excluded from the loss, such as padding or a prompt


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean of -ln softmax(logits)[target], over the targets that are not IGNORE_INDEX.

    With a sampled softmax, `logits` has a column for each candidate, and `targets` index those.
    """
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())  # (B * T, V), (B * T,)


class Candidates(NamedTuple):
    """The subset of the vocabulary that a sampled softmax scores. It includes every target."""

    ids: Tensor  # sorted, (C,)
    log_weights: Tensor  # -ln(probability that the token was included), (C,)


class LossOptions(NamedTuple):
    """How train() computes the loss without storing all the logits."""

    chunk_size: int  # maximum number of tokens whose logits exist at once
    candidates: Candidates | None = None  # None for the exact softmax
    positions: Tensor | None = None  # for packed examples: see `GPT.features`
    compile: bool = False  # fuse the softmax's elementwise operations with torch.compile


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        with seeded_rng(config.seed):
            self.embedding = TokenEmbedding(config)
            # Attention alone ignores token order. One of these two supplies the positions.
            self.rope = RotaryEmbedding(config) if config.positions == "rope" else None
            self.position_embedding = None if self.rope else PositionEmbedding(config)
            self.dropout = nn.Dropout(config.dropout)
            self.blocks = nn.ModuleList(TransformerBlock(config) for _ in range(config.num_layers))
            self.final_norm = create_norm(config)  # the residual stream grows with every block
            self.head = None  # a tied head has no weights, so no copy or load can untie it
            if not config.tie_embeddings:
                self.head = nn.Linear(config.d_model, config.vocab_size, bias=False)
            self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.head:
            init_embedding(self.head.weight)
        # At first the final vector is mostly the input token's embedding, which a tied head
        # would match with itself, predicting that every token repeats. Gains of alternating
        # sign cancel that match, so the first loss is near ln(vocab_size). Their magnitude
        # of 2 lets the logits grow quickly from a small embedding matrix.
        nn.init.constant_(self.final_norm.weight[0::2], 2.0)
        nn.init.constant_(self.final_norm.weight[1::2], -2.0)

    def features(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Everything but the head: (B, T) -> (B, T, D).

        Positions count 0, 1, 2..., or continue from the tokens in `cache`. Pass `positions` to
        pack several examples into one row: where they restart at 0, earlier tokens are masked.
        An explicit `mask`, (B, 1, T, T), specifies which token attends to which.
        """
        length, window = ids.shape[1], self.config.sliding_window
        is_ragged = positions is not None or (cache is not None and cache.is_ragged)
        # A token's index is relative to its row, and its position to its own example.
        indices = torch.arange(length, device=ids.device).unsqueeze(0)  # (1, T)
        if cache:  # the row begins with the cached tokens
            indices = cache.advance(length, ids.device)  # (B, T)
            length = cache.length
        if positions is None:
            positions = indices
            if length > self.config.max_seq_len:
                raise UserError(f"{length} tokens exceed max_seq_len, {self.config.max_seq_len}.")
        # Usually each token attends to all earlier ones, which needs no explicit mask.
        if mask is None and (is_ragged or 0 < window < length):
            max_lookback = positions.clamp(max=window - 1) if window else positions
            mask = build_window_mask(indices, length, max_lookback)

        x = self.embedding(ids)
        if self.position_embedding:
            x = x + self.position_embedding(positions)
        x = self.dropout(x)
        rotation = self.rope(positions, length) if self.rope else None
        for layer, block in enumerate(self.blocks):
            if self.config.activation_checkpointing and torch.is_grad_enabled() and not cache:
                # Save memory: store only the block's input, and rerun the block in backward.
                x = checkpoint(block, x, rotation, mask, None, use_reentrant=False)
            else:
                x = block(x, rotation, mask, cache.layers[layer] if cache else None)
        return self.final_norm(x)

    def logits(self, features: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """The head: (..., D) -> (..., V). With `token_ids`, (C,), only their logits: (..., C)."""
        if token_ids is None:
            logits = self.head(features) if self.head else F.linear(features, self.embedding.weight)
        else:
            # On a CPU, train() sets `embedding.sparse`: the gradient then has only these rows.
            sparse = self.embedding.sparse and not self.head
            rows = F.embedding(token_ids, (self.head or self.embedding).weight, sparse=sparse)
            logits = F.linear(features, rows)
        return logits

    def forward(
        self,
        ids: Tensor,
        targets: Tensor | None = None,
        cache: KVCache | None = None,
        options: LossOptions | None = None,
    ) -> tuple[Any, Any]:
        """The logits, (B, T, V), and the loss if there are targets. With `options`, only the loss."""
        features = self.features(ids, positions=options.positions if options else None, cache=cache)
        if options and targets is not None:
            return None, self.compute_chunked_loss(features, targets, options)
        logits = self.logits(features)
        return logits, None if targets is None else cross_entropy(logits, targets)

    def loss(self, ids: Tensor, targets: Tensor, options: LossOptions | None = None) -> Tensor:
        """What training minimizes."""
        _, loss = self(ids, targets, options=options) if options else self(ids, targets)
        return loss

    def compute_head_loss(
        self, features: Tensor, targets: Tensor, candidates: Candidates | None
    ) -> Tensor:
        """The mean loss of one chunk of tokens: features (1, N, D) and targets (1, N)."""
        if candidates is None:
            logits = self.logits(features)  # (1, N, V)
        else:
            # Sampled softmax. The softmax divides by the sum of exp(logit) over the vocabulary.
            # A sum over random candidates, weighted by 1 / probability, is the same on average.
            logits = self.logits(features, candidates.ids) + candidates.log_weights  # (1, N, C)
            target_indices = torch.searchsorted(candidates.ids, targets)  # among the candidates
            targets = target_indices.where(targets != IGNORE_INDEX, IGNORE_INDEX)
        if logits.is_cpu:  # the same result, from smaller chunks that fit in the CPU's cache
            return ChunkedMean.apply(
                cross_entropy, max(1, 2**20 // logits.shape[2]), targets, logits
            )
        return cross_entropy(logits, targets)

    def compute_chunked_loss(
        self, features: Tensor, targets: Tensor, options: LossOptions
    ) -> Tensor:
        features, targets = features.flatten(0, 1), targets.flatten()  # (B * T, D), (B * T,)
        # Ignored targets need no logits. Selecting the rest makes the host wait for a GPU, which
        # is worthwhile only for packed examples, where the prompts are most of the tokens.
        if targets.is_cpu or options.positions is not None:
            has_target = targets != IGNORE_INDEX
            features, targets = features[has_target], targets[has_target]
        compute_loss = self.compute_head_loss
        if options.compile:
            compute_loss = torch.compile(compute_loss)
        head_loss = partial(compute_loss, candidates=options.candidates)
        parameters = [p for p in self.parameters() if p.requires_grad]
        return ChunkedMean.apply(
            head_loss, options.chunk_size, targets[None], features[None], *parameters
        )

    def generate(
        self,
        ids: Tensor,
        max_new_tokens: int = 50,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        eot_id: int | None = None,
        use_cache: bool = True,
        **kwargs: Any,
    ) -> Tensor:
        """Predict a token, append it, repeat: (B, T) -> (B, up to T + max_new_tokens).

        It stops when all sequences have reached `eot_id`, and pads those that ended sooner.
        `kwargs` takes the seed and the other fields of `Sampling`.
        """
        if ids.ndim != 2 or not ids.numel():
            raise UserError(f"ids must have the shape (batch, tokens), not {tuple(ids.shape)}.")
        sampling = Sampling(temperature, top_k, top_p, **kwargs)
        sequences, prompt_length = ids.tolist(), ids.shape[1]
        rngs = create_generators(sampling.seed, len(sequences))
        context = min(self.config.max_seq_len, prompt_length + max_new_tokens)
        cache = KVCache(len(self.blocks), len(sequences), context)
        cache_kwargs = {"cache": cache} if use_cache and accepts_cache(self) else {}
        with torch.no_grad(), evaluation_mode(self):
            for length in range(prompt_length, prompt_length + max_new_tokens):
                start = get_context_start(length, context)
                if start != get_context_start(length - 1, context):
                    cache.seek([0] * len(sequences))  # the context window moved: refill the cache
                uncached = ids.new_tensor([tokens[start + cache.length :] for tokens in sequences])
                logits, _ = self(uncached, **cache_kwargs)
                next_logits = logits[:, -1].float().cpu().numpy()  # (B, V)
                for tokens, row, rng in zip(sequences, next_logits, rngs, strict=True):
                    is_finished = length > prompt_length and tokens[-1] == eot_id
                    tokens.append(
                        eot_id if is_finished else sample_token(row, tokens, sampling, rng)
                    )
                if all(tokens[-1] == eot_id for tokens in sequences):
                    break
        return ids.new_tensor(sequences)


class ChunkedMean(torch.autograd.Function):
    """`mean_loss(inputs, targets)`, computed on at most `chunk_size` tokens at a time.

    Autograd would keep every chunk's logits until the backward pass. Here each chunk's gradient
    is taken immediately, which frees its logits. The backward pass only scales the results.
    """

    @staticmethod
    def forward(
        ctx: Any,
        mean_loss: Callable[[Tensor, Tensor], Tensor],
        chunk_size: int,
        targets: Tensor,  # (1, N)
        inputs: Tensor,  # (1, N, ...)
        *parameters: Tensor,
    ) -> Tensor:
        total_loss, input_grad = inputs.new_zeros((), dtype=torch.float32), torch.empty_like(inputs)
        parameter_grads: list[Any] = [None] * len(parameters)  # None if the loss does not use it
        chunk_count = max(1, math.ceil(targets.shape[1] / chunk_size))
        chunks = (
            x.detach().tensor_split(chunk_count, dim=1) for x in (inputs, targets, input_grad)
        )
        for chunk, chunk_targets, chunk_grad in zip(*chunks, strict=True):
            count = (chunk_targets != IGNORE_INDEX).sum()
            with torch.enable_grad():
                # A sum rather than a mean, so that fp16 gradients do not underflow.
                loss = mean_loss(chunk.requires_grad_(), chunk_targets) * count
            grads = torch.autograd.grad(loss, [chunk, *parameters], allow_unused=True)
            total_loss += loss.where(count > 0, 0)  # the mean over no targets is NaN
            chunk_grad.copy_(grads[0])
            parameter_grads = list(map(add_gradients, parameter_grads, grads[1:]))
            del grads  # before the next chunk allocates its own
        ctx.target_count = (targets != IGNORE_INDEX).sum().clamp(min=1)
        ctx.save_for_backward(input_grad, *parameter_grads)
        return total_loss / ctx.target_count

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        scale = grad_outputs[0] / ctx.target_count
        input_grad, *parameter_grads = ctx.saved_tensors
        parameter_grads = [None if grad is None else grad * scale for grad in parameter_grads]
        return (
            None,
            None,
            None,
            input_grad.mul_(scale),
            *parameter_grads,
        )  # by argument of `forward`


def add_gradients(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def create_generators(seed: int | None, count: int) -> list[np.random.Generator]:
    """One for each sequence, so that its tokens do not depend on the rest of the batch."""
    seed = int(torch.randint(2**62, ())) if seed is None else seed
    return [np.random.default_rng([seed, row]) for row in range(count)]


def accepts_cache(model: nn.Module) -> bool:
    """A subclass's `forward` may lack `cache`. It then rereads the sequence for each token."""
    return "cache" in signature(model.forward).parameters


@contextmanager
def seeded_rng(seed: int) -> Iterator[None]:
    """Seed the default device's random generator, and restore its state on exit."""
    device = torch.get_default_device()
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cuda_devices):
        torch.default_generator.manual_seed(seed)
        if cuda_devices:
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Disable dropout, and restore each module's mode on exit."""
    modes = [(module, module.training) for module in model.modules()]
    if any(was_training for _, was_training in modes):
        model.eval()
    try:
        yield
    finally:
        for module, was_training in modes:
            if module.training != was_training:
                module.training = was_training
