"""Compare each objective's loss and gradient with trl's, on one fixed batch, in fp32."""

import argparse
import copy
import tempfile

import torch
import transformers
import trl
from datasets import Dataset
from torch import Tensor
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from benchmarks.common import SMOLLM, print_header, print_row
from langur_gpt.formats import load_model
from langur_gpt.objectives.distillation import DistillationLoss
from langur_gpt.objectives.dpo import DPOLoss
from langur_gpt.objectives.grpo import GRPOLoss, compute_advantages

PROMPT_LENGTH = 6
TRL_OPTIONS = dict(use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none")


def create_batch(vocab_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return tokens, attention mask and completion mask for 2 prompts with 2 completions each."""
    tokens = torch.randint(3, vocab_size, (4, 14), generator=torch.Generator().manual_seed(0))
    tokens[2:, :PROMPT_LENGTH] = tokens[:2, :PROMPT_LENGTH]
    attention_mask = torch.arange(14) < torch.tensor([[14], [9], [11], [12]])
    return tokens, attention_mask, attention_mask & (torch.arange(14) >= PROMPT_LENGTH)


def compare_objectives(model_path: str) -> dict[str, tuple[float, float, float]]:
    """Return, for each objective: our loss, trl's loss, and the max relative gradient error."""
    model, tokenizer = load_model(model_path)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained(model_path)
    hf_tokenizer.pad_token = hf_tokenizer.eos_token
    tokens, attention_mask, completion_mask = create_batch(tokenizer.vocab_size)
    ids, targets = tokens[:, :-1], tokens.masked_fill(~completion_mask, -100)[:, 1:]

    def compare_losses(loss: Tensor, trl_loss: Tensor) -> tuple[float, float, float]:
        weights = [block.ffn.down.weight for block in model.blocks]
        hf_weights = [layer.mlp.down_proj.weight for layer in hf_model.model.layers]
        gradients = torch.autograd.grad(loss, [*weights, model.embedding.weight])
        trl_gradients = torch.autograd.grad(trl_loss, [*hf_weights, hf_model.lm_head.weight])
        max_error = max(
            ((actual - expected).norm() / expected.norm()).item()
            for actual, expected in zip(gradients, trl_gradients, strict=True)
        )
        return loss.item(), trl_loss.item(), max_error

    teacher, hf_teacher = copy.deepcopy(model), copy.deepcopy(hf_model)
    for norm in (teacher.final_norm, hf_teacher.model.norm):  # perturb both teachers identically
        norm.weight.data[::2] *= 0.5
    trl_loss = _chunked_divergence_loss(
        hf_model.model(ids).last_hidden_state,
        hf_teacher.model(ids).last_hidden_state.detach(),
        hf_model.lm_head.weight,
        hf_teacher.lm_head.weight.detach(),
        completion_mask[:, 1:],
        0.0,
    )[0]
    loss = DistillationLoss(teacher, tokenizer.vocab_size)(model, ids, targets)
    results = {"distillation": compare_losses(loss, trl_loss)}

    with tempfile.TemporaryDirectory() as output_directory:
        data = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}] * 4)
        trainer_kwargs = dict(train_dataset=data, processing_class=hf_tokenizer)
        args = trl.DPOConfig(output_directory, precompute_ref_log_probs=True, **TRL_OPTIONS)
        trainer = trl.DPOTrainer(hf_model, args=args, **trainer_kwargs)
        reference_logprobs = torch.tensor([[-90.0, -70.0], [-40.0, -75.0]])
        inputs = {
            "input_ids": tokens,
            "attention_mask": attention_mask.long(),
            "completion_mask": completion_mask.long(),
            "ref_chosen_logps": reference_logprobs[:, 0],
            "ref_rejected_logps": reference_logprobs[:, 1],
        }
        pairs = (x.reshape(2, 2, -1).transpose(0, 1) for x in (ids, targets))  # (pairs, 2, T)
        loss = DPOLoss(chosen_weight=0)(model, *pairs, reference_logprobs)
        results["DPO"] = compare_losses(loss, trainer.compute_loss(hf_model, inputs))

        hf_model = transformers.AutoModelForCausalLM.from_pretrained(
            model_path, dtype=torch.float32
        )
        args = trl.GRPOConfig(
            output_directory, per_device_train_batch_size=4, num_generations=2, **TRL_OPTIONS
        )
        trainer = trl.GRPOTrainer(hf_model, lambda **_: [0.0], args=args, **trainer_kwargs)
        advantages = compute_advantages(torch.tensor([[1.0, 0.0], [0.2, 0.7]])).T.flatten()
        inputs = {
            "prompt_ids": tokens[:, :PROMPT_LENGTH],
            "prompt_mask": attention_mask[:, :PROMPT_LENGTH].long(),
            "completion_ids": tokens[:, PROMPT_LENGTH:],
            "completion_mask": attention_mask[:, PROMPT_LENGTH:].long(),
            "advantages": advantages,
            "num_items_in_batch": completion_mask.sum(),
        }
        loss = GRPOLoss(tokenizer, None)(model, ids, targets, advantages)
        results["GRPO"] = compare_losses(loss, trainer.compute_loss(hf_model.eval(), inputs))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=f"{SMOLLM}-Instruct")
    results = compare_objectives(parser.parse_args().model)
    print_header("Objective", "Our loss", "trl loss", "Relative gradient error")
    for name, (loss, trl_loss, gradient_error) in results.items():
        print_row(name, f"{loss:.6f}", f"{trl_loss:.6f}", gradient_error)


if __name__ == "__main__":
    main()
