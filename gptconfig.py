"""Every hyperparameter, in one validated dataclass.

Each field is also a flag (`d_model` is `--d-model`) and a key in a `--config` TOML file. So is
any that you add, such as `gain: float = 1.0`, and it counts as part of the model.
A field that defaults to None is derived from the others, so that one changed number, such as
d_model, still gives a model that is well proportioned and trains well.

A field reads `option(default, help, minimum, maximum)`. On a first reading, stop after "The
model's size": the other files explain the rest.

>>> config = GPTConfig.from_preset("tiny", num_kv_heads=2)
>>> config.head_dim, config.ffn_hidden, config.tokens_per_step
(64, 704, 1024)
>>> from dataclasses import replace
>>> replace(config, d_model=512).ffn_hidden
1408
"""

import math
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from options import Options, UserError, option

# A field's scope. By default it is part of the architecture, and fixed once there are weights.
per_run = partial(option, scope="run")  # fixed from a run's first step to its last
tunable = partial(option, scope="tunable")  # may change with --resume
routine = partial(option, scope="routine")  # does not affect the result

# A preset lists only what differs from the defaults below, which are `small`: 124M parameters.
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": dict(d_model=256, num_heads=4, num_layers=4, max_seq_len=128)
    | dict(grad_accum_steps=2, max_steps=500),
    "small": {},
    "medium": dict(d_model=1024, num_heads=16, num_layers=24, grad_accum_steps=16),
    "classic": dict(d_model=128, num_heads=4, num_layers=4, ffn_hidden=256, max_seq_len=64)
    | dict(norm="layer", ffn="gelu", positions="learned", bias=True, qk_norm=False)
    | dict(batch_size=32, grad_accum_steps=1, max_steps=500),
}


def get_default_warmup(steps: int, recipe: str = "plain") -> int:
    # Muon's updates have the right size from the first step, so it needs less.
    return min(steps // (25 if recipe == "fast" else 10), 2000)


@dataclass
class GPTConfig(Options):
    # The model's size.
    vocab_size: int = option(50257, "tokens in the vocabulary; set by the tokenizer", 1)
    d_model: int = option(768, "hidden size: length of a token's vector", 1, 2**16)
    num_layers: int = option(12, "transformer blocks", 1, 1024)
    num_heads: int = option(12, "attention heads", 1)
    num_kv_heads: int = option(None, "key/value heads, shared by groups of queries (num_heads)", 1)
    head_dim: int = option(None, "size of one head (d_model / num_heads)", 1)
    ffn_hidden: int = option(None, "feed-forward size (about 8/3 d_model; GELU: 4 d_model)", 1)
    max_seq_len: int = option(1024, "context: how many tokens the model sees at once", 1)

    # Its architecture. In these four, the default is Llama's choice, and the other one GPT-2's.
    norm: str = option("rms", "RMSNorm or LayerNorm", choices=("rms", "layer"))
    ffn: str = option("swiglu", "type of feed-forward layer", choices=("swiglu", "gelu"))
    positions: str = option("rope", "rotary or learned positions", choices=("rope", "learned"))
    bias: bool = option(False, "biases in the blocks' linear layers")

    # Details in which model families differ.
    qkv_bias: bool = option(None, "a bias in the QKV projection (as --bias)")
    qk_norm: bool = option(None, "normalize queries and keys (on in the fast recipe)")
    tie_embeddings: bool = option(True, "use the embedding matrix as the output head too")
    scale_embeddings: bool = option(True, "multiply token embeddings by sqrt(d_model)")
    norm_eps: float = option(1e-6, "keeps the norms from dividing by zero", above=0)
    sliding_window: int = option(0, "attend to this many recent tokens only; 0 for all")
    rope_theta: float = option(10000.0, "base of RoPE's wavelengths", 1)
    rope_stretch: float = option(1.0, "Llama 3's scaling: divisor of the low frequencies", 1)
    rope_keep_below: float = option(2048.0, "wavelength below which no scaling applies", above=0)
    rope_stretch_above: float = option(8192.0, "wavelength above which scaling is full", above=0)

    # A mixture of experts (experts.py), and adapters for fine-tuning (langur_gpt/nn/lora.py).
    num_experts: int = option(0, "experts in each feed-forward layer; 0 for a dense model", 0, 1024)
    experts_per_token: int = option(2, "experts that each token is routed to", 1)
    renormalize_experts: bool = option(None, "chosen experts' weights sum to 1 (if more than one)")
    lora_rank: int = per_run(0, "with --init, train adapters of this rank on a frozen model")
    lora_alpha: float = per_run(None, "adapters are scaled by alpha / rank (2 rank)")

    # Training length. One step learns from batch_size * grad_accum_steps sequences.
    train_seq_len: int = per_run(None, "tokens in a training sequence (max_seq_len)", 1)
    batch_size: int = per_run(4, "sequences in a batch", 1, 2**16)
    grad_accum_steps: int = per_run(8, "batches in one step, over all processes", 1, 2**16)
    max_steps: int = tunable(50_000, "optimizer steps", 1)
    max_minutes: float = tunable(0.0, "train for this long instead; 0 for no time limit")
    max_passes: float | None = tunable(None, "maximum epochs (by preset)", above=0)
    seed: int = per_run(0, "seed of the weights, the data order and dropout", 0, 2**63 - 1)

    # Optimization.
    recipe: str = per_run("fast", "plain is AdamW, exact softmax", choices=("fast", "plain"))
    optimizer: str = per_run(None, "for the blocks (by recipe)", choices=("muon", "adamw"))
    sampled_tokens: int = tunable(None, "size of the sampled softmax; 0 is exact (by recipe)")
    exact_end: float = tunable(None, "final fraction of steps with an exact softmax", 0, 1)
    learning_rate: float = tunable(None, "peak (by optimizer, d_model and batch)", above=0)
    warmup_steps: int = tunable(None, "steps of learning rate warm-up (by recipe and length)")
    beta1: float = per_run(None, "decay of AdamW's first moment (by batch)", 0, 0.9999)
    beta2: float = per_run(None, "decay of its second moment (by batch)", 0, 0.99999)
    grad_clip: float = tunable(1.0, "maximum gradient norm; 0 for no clipping")
    balance_weight: float = tunable(0.01, "weight of the experts' balancing loss")

    # Regularization. main.py overrides these defaults, more strongly the more epochs a run has:
    # see `derive_regularization` in langur_gpt/planning/hyperparameters.py.
    min_lr_ratio: float = tunable(0.1, "final over peak learning rate (by epochs)", 0, 1)
    weight_decay: float = tunable(0.1, "shrinks the matrices towards zero (by epochs)")
    dropout: float = tunable(0.0, "probability of zeroing an activation (by epochs)", 0, 0.99)
    token_noise: float = tunable(0.0, "probability of replacing an input token", 0, 0.99)
    average: float = tunable(0.0, "weight EMA over this final fraction of the steps", 0, 1)
    counted_start: bool = per_run(False, "initialize the embedding from co-occurrence counts")

    # Execution.
    eval_every: int = routine(None, "steps between validations (a tenth, 10 to 1000)", 1)
    checkpoint_every: int = routine(5000, "steps between checkpoints", 1)
    checkpoint_minutes: float = routine(5.0, "minutes between checkpoints, at most", above=0)
    keep_checkpoints: int = routine(2, "checkpoints kept", 1)
    micro_batch: int = routine(0, "sequences in one forward pass; 0 is automatic")
    activation_checkpointing: bool = routine(False, "recompute activations to save memory")
    compile: str = routine("auto", "auto compiles long runs", choices=("auto", "on", "off"))
    parallel: str = routine("ddp", "with torchrun; fsdp shards weights", choices=("ddp", "fsdp"))

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> "GPTConfig":
        if name not in PRESETS:
            raise UserError(f"There is no preset {name!r}. Choose from {', '.join(PRESETS)}.")
        return cls(**PRESETS[name] | changes)

    @property
    def sequences_per_step(self) -> int:
        return self.batch_size * self.grad_accum_steps

    @property
    def tokens_per_step(self) -> int:
        return self.sequences_per_step * self.train_seq_len

    def complete(self) -> None:
        if self.head_dim is None and self.d_model % self.num_heads:
            raise UserError(
                f"--d-model {self.d_model} must be divisible by --num-heads {self.num_heads}."
            )
        fast, d_model = self.recipe == "fast", self.d_model
        self.derive(train_seq_len=self.max_seq_len)
        large_sample_size = min(max(self.tokens_per_step // 2, 6000), 20_000)
        self.derive(
            num_kv_heads=self.num_heads,
            head_dim=d_model // self.num_heads,
            # SwiGLU has three matrices to GELU's two, so 8/3 costs what 4 does. Matrix
            # multiplication is fastest on multiples of 64.
            ffn_hidden=4 * d_model if self.ffn == "gelu" else 64 * math.ceil(8 * d_model / 3 / 64),
            qkv_bias=self.bias,
            qk_norm=fast,
            # A single expert's weight would always be 1, and the router would learn nothing.
            renormalize_experts=self.experts_per_token > 1,
            lora_alpha=2.0 * self.lora_rank,
            optimizer="muon" if fast else "adamw",
            # In a narrow model the head is most of the FLOPs. A wide one can afford a larger
            # sample, and the exact softmax for its last steps.
            sampled_tokens=(3000 if d_model <= 512 else large_sample_size) if fast else 0,
            exact_end=0.0 if d_model <= 512 else 0.05,
            warmup_steps=get_default_warmup(self.max_steps, self.recipe),
            # In small batches a rare token's gradient is a single spike, best applied at once,
            beta1=0.7 if fast and self.tokens_per_step <= 4096 else 0.9,
            # and estimating its typical magnitude takes many such batches.
            beta2=max(0.95, 0.995 ** (self.tokens_per_step / 1024)),
            eval_every=min(max(self.max_steps // 10, 10), 1000),
        )
        # A wider layer sums more updated weights, so each must move less. A larger batch gives
        # a more reliable gradient, so each may move a little more.
        scale = 256 / max(d_model, 128) * min(self.tokens_per_step / 1024, 256) ** 0.125
        self.derive(learning_rate=scale * (4e-3 if self.optimizer == "muon" else 1e-3))
        self.check_consistency()

    def check_consistency(self) -> None:
        if self.train_seq_len > self.max_seq_len:
            raise UserError(f"--train-seq-len must be at most --max-seq-len, {self.max_seq_len}.")
        if self.num_heads % self.num_kv_heads:
            raise UserError(f"--num-heads {self.num_heads} must be divisible by --num-kv-heads.")
        if self.positions == "rope" and self.head_dim % 2:
            raise UserError(
                f"RoPE rotates pairs of channels: --head-dim {self.head_dim} must be even."
            )
        if self.rope_keep_below >= self.rope_stretch_above:
            raise UserError("--rope-keep-below must be less than --rope-stretch-above.")
        if 0 < self.num_experts < self.experts_per_token:
            raise UserError(
                f"--experts-per-token must be at most --num-experts, {self.num_experts}."
            )


def get_field_names(scope: str) -> list[str]:
    """The names of the fields of the "model", or of a scope from the top of this file."""
    return [f.name for f in fields(GPTConfig) if f.metadata.get("scope", "model") == scope]
