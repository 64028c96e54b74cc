"""The baseline: a `transformers` Llama with our model's dimensions, in a standard training loop."""

import torch
import transformers

from gptconfig import GPTConfig
from langur_gpt.runtime.device import DTYPES


def create_baseline_model(config: GPTConfig) -> torch.nn.Module:
    moe_kwargs = {
        "num_local_experts": config.num_experts,
        "num_experts_per_tok": config.experts_per_token,
        "output_router_logits": True,
    }
    hf_config = transformers.AutoConfig.for_model(
        "mixtral" if config.num_experts else "llama",
        vocab_size=config.vocab_size,
        hidden_size=config.d_model,
        intermediate_size=config.ffn_hidden,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_heads,
        num_key_value_heads=config.num_kv_heads,
        max_position_embeddings=config.max_seq_len,
        tie_word_embeddings=True,
        use_cache=False,
        **(moe_kwargs if config.num_experts else {}),
    )
    return transformers.AutoModelForCausalLM.from_config(hf_config)


class TransformersTrainer:
    def __init__(
        self, config: GPTConfig, device: torch.device, precision: str, use_compile: bool
    ) -> None:
        self.model, self.device, self.precision = (
            create_baseline_model(config).to(device),
            device,
            precision,
        )
        self.forward = torch.compile(self.model) if use_compile else self.model
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True
        )
        self.scheduler = transformers.get_cosine_schedule_with_warmup(
            self.optimizer, config.warmup_steps, config.max_steps
        )

    def autocast(self) -> torch.autocast:
        return torch.autocast(
            self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32"
        )

    def train_step(self, windows: torch.Tensor, micro_batch_size: int) -> None:
        for micro_batch in windows.to(self.device, non_blocking=True).split(micro_batch_size):
            ids, targets = micro_batch[:, :-1].contiguous(), micro_batch[:, 1:].contiguous()
            with self.autocast():
                loss = self.forward(input_ids=ids, labels=targets, shift_labels=targets).loss
            (loss * len(micro_batch) / len(windows)).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()

    def compute_logits(self, ids: torch.Tensor) -> torch.Tensor:
        with self.autocast():
            return self.model(ids).logits
