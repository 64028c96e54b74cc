"""Compare generation speed with `transformers` and a native llama.cpp build (`llama-cpp-python`).

Each `prepare_*` function does the untimed setup and returns the call to time.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import SMOLLM, print_header, print_row, time_calls
from gpt import GPT
from gptconfig import GPTConfig
from langur_gpt.data.vocabulary import get_tokenizer
from langur_gpt.formats import export_model, load_model, save_model
from langur_gpt.inference.engine import decode
from langur_gpt.inference.sampling_params import SamplingParams
from langur_gpt.runtime.device import tune_process

NEW_TOKENS = 64


def prepare_ours(model, prompts: list[list[int]], new_tokens: int = NEW_TOKENS, **overrides):
    defaults = {"max_new_tokens": new_tokens, "temperature": 0, "speculate": 0, "compile": "on"}
    params = SamplingParams(**defaults | overrides)
    return lambda: sum(1 for _ in decode(model, prompts, params))


def prepare_transformers(
    model, prompts: list[list[int]], new_tokens: int = NEW_TOKENS, **overrides
):
    ids = torch.tensor(prompts, device=model.device)
    kwargs = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}
    kwargs |= {"do_sample": False, "pad_token_id": 0} | overrides
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **kwargs)


def prepare_llama_cpp(path: Path, prompt: list[int], new_tokens: int = NEW_TOKENS):
    """The returned call runs only forward passes, without sampling."""
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    model = Llama(str(path), n_ctx=1024, n_threads=threads, n_threads_batch=threads, verbose=False)

    def run_forward_passes() -> None:
        model.reset()
        model.eval(prompt)
        for _ in range(new_tokens - 1):
            model.eval(prompt[-1:])

    return run_forward_passes


def report_speeds(workload: str, token_count: int, calls: dict, rounds: int = 3) -> None:
    for name, seconds in time_calls(calls, rounds).items():
        print_row(workload, name, token_count / seconds)


def benchmark_presets(prompt: list[int], temp_directory: Path) -> None:
    sampling = {"temperature": 0.8, "top_p": 0.9}
    for preset in ("tiny", "small"):
        path = temp_directory / f"{preset}.pt"
        save_model(GPT(GPTConfig.from_preset(preset)), get_tokenizer("gpt2", []), path)
        baseline = AutoModelForCausalLM.from_pretrained(export_model(path, temp_directory / preset))
        calls = {
            "ours": prepare_ours(load_model(path, precision="auto")[0], [prompt], **sampling),
            "transformers float32": prepare_transformers(
                baseline, [prompt], do_sample=True, top_k=0, **sampling
            ),
        }
        report_speeds(f"{preset}, top-p", NEW_TOKENS, calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file to take the prompts from")
    parser.add_argument("--model", default=SMOLLM)
    args = parser.parse_args()
    tune_process()
    model, tokenizer = load_model(args.model, precision="auto")
    int8_model, _ = load_model(args.model, precision="int8")
    ids = tokenizer.encode(args.text.read_text(encoding="utf-8-sig")[:20_000])
    prompt, long_prompt = ids[:8], ids[:512]
    batch = [ids[start : start + 8] for start in range(0, 1600, 100)]
    baselines = {
        f"transformers {dtype}": AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        for dtype in ("bfloat16", "float32")
    }
    print_header("Workload", "Implementation", "Tokens/s")
    with tempfile.TemporaryDirectory() as temp_directory:
        gguf_paths = {
            dtype: export_model(args.model, Path(temp_directory, f"{dtype}.gguf"), "gguf", dtype)
            for dtype in ("f16", "q8_0")
        }
        calls = {
            "ours": prepare_ours(model, [prompt]),
            "ours, int8": prepare_ours(int8_model, [prompt]),
            "ours, uncompiled": prepare_ours(model, [prompt], compile="off"),
        }
        for dtype, path in gguf_paths.items():
            calls[f"llama.cpp {dtype}"] = prepare_llama_cpp(path, prompt)
        for name, baseline in baselines.items():
            calls[name] = prepare_transformers(baseline, [prompt])
        report_speeds("batch size 1", NEW_TOKENS, calls)

        calls = {
            "ours": prepare_ours(model, batch),
            "ours, uncompiled": prepare_ours(model, batch, compile="off"),
        }
        for name, baseline in baselines.items():
            calls[name] = prepare_transformers(baseline, batch)
        report_speeds("batch size 16", 16 * NEW_TOKENS, calls)

        calls = {
            "ours": prepare_ours(model, [long_prompt], 1),
            "llama.cpp f16": prepare_llama_cpp(gguf_paths["f16"], long_prompt, 1),
        }
        report_speeds("prefill of 512 tokens", 512, calls)

        # Remove line breaks, which the model would not copy at the same positions.
        passage = " ".join(tokenizer.decode(ids[20:150]).split())
        copy_prompt = f"Original:\n{passage}\n\nExact copy:\n{passage[:30]}".rstrip()
        prompts = [tokenizer.encode(copy_prompt)]
        calls = {
            "ours": prepare_ours(model, prompts, 110),
            "ours, speculative": prepare_ours(model, prompts, 110, speculate=12),
        }
        report_speeds("copying the prompt", 110, calls)

        benchmark_presets(prompt, Path(temp_directory))


if __name__ == "__main__":
    main()
