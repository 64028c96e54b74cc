"""Compare pretrained models with `transformers` in fp32: logits, greedy output and loss.

Also report our loss in int8.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import SMOLLM, print_header, print_row, write_excerpt
from benchmarks.scoring import compute_transformers_loss, load_token_ids
from langur_gpt.formats import load_model
from langur_gpt.inference.perplexity import evaluate
from langur_gpt.runtime.device import tune_process


@torch.no_grad()
def compare_model(name: str, text_path: Path) -> None:
    model, tokenizer = load_model(name)
    reference = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ids = load_token_ids(text_path, tokenizer)
    window, prompt = ids[None, 1:513], ids[None, 1:21]
    logit_error = (model(window)[0] - reference(window).logits).abs().max().item()
    expected_ids = reference.generate(prompt, max_new_tokens=40, do_sample=False, pad_token_id=0)
    outputs_match = model.generate(prompt, 40, temperature=0).equal(expected_ids)
    losses = [
        evaluate(model, tokenizer, text_path, 1024)["loss"],
        compute_transformers_loss(reference, ids),
        evaluate(*load_model(name, precision="int8"), text_path, 1024)["loss"],
    ]
    print_row(name, logit_error, outputs_match, len(ids) - 1, *(f"{loss:.5f}" for loss in losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--characters", type=int, default=0, help="max characters; 0 uses all")
    parser.add_argument("--models", nargs="+", default=[SMOLLM, "openai-community/gpt2"])
    args = parser.parse_args()
    tune_process()
    loss_columns = ("Our loss", "transformers loss", "Our int8 loss")
    print_header("Model", "Max logit difference", "Same greedy output", "Tokens", *loss_columns)
    with tempfile.TemporaryDirectory() as temp_directory:
        text_path = write_excerpt(args.text, args.characters, Path(temp_directory, "text.txt"))
        for name in args.models:
            compare_model(name, text_path)


if __name__ == "__main__":
    main()
