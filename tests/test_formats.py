"""Import and export of Hugging Face, GGUF and PEFT models, and the lm-eval adapter."""

import copy
import json
import math
import os
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from chat_support import CPU_FP32_FLAGS, create_chat_tokenizer
from support import (
    assert_close,
    create_random_config,
    create_random_model,
    generate_edge_case_text,
    generate_prose,
    get_small_bpe,
    randomize_weights,
    save_random_model,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from langur_gpt.checkpoint.serialization import save_checkpoint
from langur_gpt.errors import UserError
from langur_gpt.formats import export_model, hf_io, load_model
from langur_gpt.formats.hf_io import build_tokenizer_json
from langur_gpt.inference.perplexity import evaluate
from tokenizer import BPETokenizer, CharTokenizer

transformers.logging.disable_progress_bar()
LLAMA3_ROPE = dict(
    rope_type="llama3", rope_theta=500.0, factor=8.0, original_max_position_embeddings=16
)
LLAMA3_ROPE |= dict(low_freq_factor=1.0, high_freq_factor=4.0)
HF_CONFIGS = [
    ("llama", {"tie_word_embeddings": True}),
    ("llama", {"rope_parameters": LLAMA3_ROPE, "head_dim": 16, "attention_bias": True}),
    ("llama", {"mlp_bias": True}),
    ("mistral", {"sliding_window": 7}),
    ("qwen2", {}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0}),
    ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    ("mixtral", {"num_local_experts": 8, "sliding_window": 9}),
    ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}),
    ("gpt2", {}),
]
GPT2_LAYERS = dict(norm="layer", ffn="gelu", positions="learned", qk_norm=False)
EXPORT_CONFIGS = {
    "qwen3": {"num_kv_heads": 2},
    "llama": {
        "qk_norm": False,
        "num_kv_heads": 2,
        "rope_stretch": 4.0,
        "rope_keep_below": 8.0,
        "rope_stretch_above": 32.0,
    },
    "llama biased": {"qk_norm": False, "bias": True, "tie_embeddings": False},
    "mixtral": {"qk_norm": False, "num_experts": 4},
    "qwen3_moe": {"num_experts": 4},
    "gpt2": GPT2_LAYERS | {"bias": True},
    "gpt2 unbiased": GPT2_LAYERS,
}


def save_random_hf_model(directory, family, padding=0, **overrides):
    tokenizer = get_small_bpe()
    config = dict(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=64
    )
    config |= {} if family == "gpt2" else dict(intermediate_size=48, num_key_value_heads=2)
    config |= dict(vocab_size=tokenizer.vocab_size + padding, bos_token_id=0, eos_token_id=0)
    model = randomize_weights(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config | overrides))
    )
    model.save_pretrained(directory, max_shard_size="60KB" if len(overrides) % 2 else "1GB")
    (directory / "tokenizer.json").write_text(tokenizer.state["json"], encoding="utf-8")
    return model


def edit_config(directory, **overrides):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


@pytest.mark.parametrize(("family", "overrides"), HF_CONFIGS)
def test_imported_families_match_transformers(tmp_path, family, overrides):
    reference, ids = (
        save_random_hf_model(tmp_path, family, **overrides),
        torch.randint(256, (2, 50)),
    )
    model, _ = load_model(tmp_path)
    assert_close(model(ids)[0], reference(ids).logits, 1e-4)
    assert (model.head is None) == reference.config.tie_word_embeddings


def test_import_handles_legacy_rope_keys_padding_rows_and_bos(tmp_path):
    from tokenizers import Tokenizer, processors

    reference, ids = (
        save_random_hf_model(tmp_path, "llama", 9, rope_parameters=LLAMA3_ROPE),
        torch.randint(256, (1, 50)),
    )
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_config(tmp_path, rope_parameters=None, rope_theta=500.0, rope_scaling=scaling)
    backend = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    model, tokenizer = load_model(tmp_path)
    assert_close(model(ids)[0], reference(ids).logits[..., :-9], 1e-4)
    assert (
        tokenizer.encode_prompt("a cat") == backend.encode("a cat").ids != tokenizer.encode("a cat")
    )


@pytest.mark.parametrize(
    ("overrides", "fragment"),
    [
        ({"model_type": "gemma"}, "gemma"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "code.Model"}}, "custom code"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"intermediate_size": 40}, "shape"),
    ],
)
def test_import_error_names_the_unsupported_setting(tmp_path, overrides, fragment):
    save_random_hf_model(tmp_path, "llama")
    edit_config(tmp_path, **overrides)
    with pytest.raises(UserError, match=fragment):
        load_model(tmp_path)


@pytest.mark.parametrize("variant", [*EXPORT_CONFIGS, "mistral"])
def test_hf_export_matches_transformers_and_round_trips(tmp_path, variant, monkeypatch):
    monkeypatch.setattr(hf_io, "SHARD_BYTES", 50_000 if "llama" in variant else 2**31)
    model = save_random_model(
        tmp_path / "m.pt", **EXPORT_CONFIGS.get(variant, {"qk_norm": False, "sliding_window": 7})
    )
    directory, ids = export_model(tmp_path / "m.pt", tmp_path / "hf"), torch.randint(256, (2, 48))
    reference, loading_info = AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True
    )
    assert reference.config.model_type == variant.split()[0] and not any(loading_info.values())
    assert_close(reference(ids).logits, model(ids)[0], 1e-4)
    assert_close(load_model(directory)[0](ids)[0], model(ids)[0], 1e-4)
    text = generate_prose(300) + "  12345 IT'S\n\n\n"
    assert AutoTokenizer.from_pretrained(directory)(text).input_ids == get_small_bpe().encode(text)


@pytest.mark.parametrize("tokenizer_name", ["char", "gpt2"])
def test_char_and_gpt2_tokenizers_round_trip_through_hf_export(tmp_path, tokenizer_name, request):
    text = generate_edge_case_text(random.Random(0), 500).replace("<|", "")
    tokenizer = (
        CharTokenizer.train([text])
        if tokenizer_name == "char"
        else request.getfixturevalue("gpt2_tokenizer")
    )
    save_random_model(tmp_path / "m.pt", tokenizer)
    hf_tokenizer = AutoTokenizer.from_pretrained(export_model(tmp_path / "m.pt", tmp_path / "hf"))
    assert (
        hf_tokenizer(text).input_ids
        == tokenizer.encode(text)
        == load_model(tmp_path / "hf")[1].encode(text)
    )
    assert (
        hf_tokenizer.decode(tokenizer.encode(text)) == text
        and hf_tokenizer.eos_token_id == tokenizer.eot_id
    )


def test_exported_character_tokenizer_rejects_unknown_characters(cli, tmp_path):
    tokenizer = CharTokenizer.train(["ab <|endoftext|>"])
    save_random_model(tmp_path / "m.pt", tokenizer)
    directory = export_model(tmp_path / "m.pt", tmp_path / "hf")
    with pytest.raises(Exception, match="unknown token"):
        AutoTokenizer.from_pretrained(directory)("aZb")
    assert "not in its vocabulary" in cli.error("generate", directory, "--prompt", "aZb")
    # A special token in the input remains plain text after the round trip.
    assert load_model(directory)[1].encode("<|endoftext|>") == tokenizer.encode("<|endoftext|>")


def test_legacy_character_bpe_is_exported_as_unigram():
    characters = CharTokenizer.train(["ab \n猫"])
    current = json.loads(build_tokenizer_json(characters))
    vocab = {symbol: index for index, symbol in enumerate(characters.symbols)}
    legacy = current | {"model": dict(type="BPE", vocab=vocab, merges=[], unk_token="<unk>")}
    imported = BPETokenizer({"json": json.dumps(legacy), "eot_id": characters.eot_id})
    assert json.loads(build_tokenizer_json(imported)) == current


@pytest.mark.parametrize("seed", range(30))
def test_random_model_round_trips_and_export_matches_or_raises(tmp_path, seed):
    overrides = [{}, GPT2_LAYERS, dict(norm="rms", ffn="swiglu", positions="rope")][
        min(seed % 5, 2)
    ]
    model = create_random_model(
        create_random_config(seed, vocab_size=get_small_bpe().vocab_size, **overrides)
    )
    save_checkpoint(
        tmp_path / "m.pt", model.config, get_small_bpe(), weights=model.state_dict(), info={}
    )
    ids = torch.randint(256, (1, 12))
    assert load_model(tmp_path / "m.pt")[0](ids)[0].equal(model(ids)[0])
    try:
        directory = export_model(tmp_path / "m.pt", tmp_path / "hf")
    except UserError as error:
        assert "Cannot export" in str(error) and os.listdir(tmp_path) == ["m.pt"]
    else:
        assert_close(
            AutoModelForCausalLM.from_pretrained(directory)(ids).logits, model(ids)[0], 1e-4
        )


def test_failed_export_neither_creates_nor_overwrites_files(cli, tmp_path):
    save_random_model(tmp_path / "m.pt", CharTokenizer.train(["abc"]))
    assert "character" in cli.error("export", "m.pt", "--format", "gguf", "--out", "m.gguf")
    assert "has no adapter" in cli.error("export", "m.pt", "--format", "peft", "--out", "adapter")
    assert "already exists" in cli.error("export", "m.pt", "--format", "hf", "--out", "m.pt")
    assert os.listdir(tmp_path) == ["m.pt"]


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp on the PATH")
@pytest.mark.parametrize(
    ("variant", "precision"), [*((variant, "f16") for variant in EXPORT_CONFIGS), ("qwen3", "q8_0")]
)
def test_llama_cpp_matches_token_ids_and_perplexity(tmp_path, variant, precision):
    model = save_random_model(
        tmp_path / "m.pt", d_model=64, max_seq_len=128, **EXPORT_CONFIGS[variant]
    )
    path, text = (
        export_model(tmp_path / "m.pt", tmp_path / "m.gguf", "gguf", precision),
        generate_prose(3000).strip(),
    )
    (tmp_path / "t.txt").write_text(text, encoding="utf-8")

    def run_llama_cpp(tool, *args):
        command = [f"llama-{tool}", "-m", path, "-f", tmp_path / "t.txt", *args]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)

    ids = get_small_bpe().encode(text)
    assert json.loads(run_llama_cpp("tokenize", "--ids", "--log-disable").stdout) == ids
    # Under load, llama-perplexity can exit before flushing its log, so read its logits file:
    # a header and the ids, then for each scored token a scale, an offset and 16-bit codes.
    logits_path = tmp_path / "scores"
    run_llama_cpp(
        "perplexity",
        *["-c", "128", "-b", "128", "-t", "1", "--chunks", "4"],
        "--save-all-logits",
        logits_path,
    )
    layout = [("scale", "<f4"), ("offset", "<f4"), ("codes", "<u2", model.config.vocab_size)]
    rows = np.fromfile(logits_path, layout, offset=20 + 4 * 512)
    windows = torch.tensor(ids[:512]).view(4, 128)  # llama.cpp scores each window's second half
    codes = rows["codes"][np.arange(4 * 63), windows[:, 65:].flatten().numpy()]
    perplexity = np.exp(-np.mean(rows["offset"] + rows["scale"] * codes))
    loss = F.cross_entropy(model(windows)[0][:, 64:-1].mT, windows[:, 65:])
    assert perplexity == pytest.approx(loss.exp().item(), rel=0.01)


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp on the PATH")
@pytest.mark.parametrize("metaspace", [False, True])
def test_llama_cpp_matches_sentencepiece_token_ids(tmp_path, metaspace):
    tokenizer, text = (
        create_chat_tokenizer(metaspace=metaspace),
        generate_prose(999) + generate_edge_case_text(random.Random(0), 999) + "a",
    )
    save_random_model(tmp_path / "m.pt", tokenizer)
    (tmp_path / "t.txt").write_text(text, encoding="utf-8")
    command = ["llama-tokenize", "-m", export_model(tmp_path / "m.pt", tmp_path / "m.gguf", "gguf")]
    command += ["-f", tmp_path / "t.txt", "--ids", "--log-disable"]
    assert json.loads(
        subprocess.run(command, capture_output=True, check=True).stdout
    ) == tokenizer.encode_prompt(text)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("gpt2", {"target_modules": "all-linear"}),
        (
            "qwen3",
            {
                "target_modules": "all-linear",
                "use_rslora": True,
                "rank_pattern": {"k_proj": 2},
                "alpha_pattern": {"1.mlp.up_proj": 3},
            },
        ),
        (
            "llama",
            {
                "target_modules": ["k_proj", "down_proj"],
                "use_dora": True,
                "layers_to_transform": [1],
            },
        ),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        ("gpt2", {"modules_to_save": ["lm_head"], "bias": "all"}),
    ],
)
def test_imported_peft_adapter_matches_peft(tmp_path, family, overrides):
    from peft import LoraConfig, get_peft_model

    save_random_hf_model(tmp_path / "base", family, padding=5)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    reference, ids = (
        get_peft_model(base, LoraConfig(r=4, lora_alpha=6, **overrides)).eval(),
        torch.randint(256, (2, 30)),
    )
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    reference.save_pretrained(tmp_path / "adapter")
    assert_close(load_model(tmp_path / "adapter")[0](ids)[0], reference(ids).logits[..., :-5], 1e-4)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="--base"):
        load_model(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(UserError, match="pissa"):
        load_model(tmp_path / "adapter", base=str(tmp_path / "moved"))


@pytest.mark.parametrize("base", ["llama", "gpt2", "checkpoint"])
def test_peft_export_round_trips(cli, book, base):
    if base == "checkpoint":
        save_random_model(Path("base"))
    else:
        save_random_hf_model(Path("base"), base)
    cli(
        "--init",
        "base",
        "--data",
        book,
        "--lora-rank",
        2,
        "--max-steps",
        3,
        "--learning-rate",
        0.02,
        *CPU_FP32_FLAGS,
    )
    assert_close(
        load_model(export_model(".", "other/adapter", "peft"))[0].state_dict(),
        load_model(".")[0].state_dict(),
    )


@pytest.mark.parametrize("archived_base_run", ["base", "adapter"])
def test_adapter_without_a_base_copy_finds_the_archived_base(
    cli, book, monkeypatch, archived_base_run
):
    """Release 0.1.0 recorded only the base's original path."""
    Path("base/checkpoints").mkdir(parents=True)
    base_path = Path("base/checkpoints/model.pt")
    save_random_model(base_path)
    cli("--init", "base", "--data", book, "--lora-rank", 2, "--max-steps", 1, "--out", "adapter")
    expected = copy.deepcopy(load_model("adapter")[0].state_dict())
    adapter_path = Path("adapter/checkpoints/model.pt")
    checkpoint = torch.load(adapter_path)
    checkpoint["info"]["base"]["source"] = str(base_path.resolve())
    torch.save(checkpoint, adapter_path)
    for path in [*adapter_path.parent.glob("base_*.pt"), adapter_path.with_name("run.json")]:
        path.unlink()
    monkeypatch.setenv("LANGUR_GPT_CACHE", str(Path("empty_cache").resolve()))
    assert_close(load_model("adapter")[0].state_dict(), expected, 0)

    base_path.rename("model.pt")  # an unrecorded location is not searched
    with pytest.raises(UserError, match="--base"):
        load_model("adapter")
    assert_close(load_model("adapter", base="model.pt")[0].state_dict(), expected, 0)

    archive = Path(archived_base_run, "earlier_runs/1/checkpoints")
    archive.mkdir(parents=True)
    shutil.move("model.pt", archive)
    assert_close(load_model("adapter")[0].state_dict(), expected, 0)


@pytest.mark.parametrize("stride", [20, 7])
def test_evaluate_matches_per_token_scoring(tmp_path, stride):
    tokenizer, text = get_small_bpe(), generate_prose(300)
    model = create_random_model(vocab_size=tokenizer.vocab_size)
    (tmp_path / "t.txt").write_text(text, encoding="utf-8")
    ids, total_loss = [0, *tokenizer.encode(text), 0], 0
    for target in range(1, len(ids)):
        start = max(0, math.ceil((target - 20) / stride)) * stride
        total_loss -= (
            model(torch.tensor([ids[start:target]]))[0][0, -1].log_softmax(0)[ids[target]].item()
        )
    result = evaluate(model, tokenizer, tmp_path / "t.txt", context=20, stride=stride)
    assert result["tokens"] == len(ids) - 1 and result["loss"] == pytest.approx(
        total_loss / (len(ids) - 1)
    )
    assert math.log(result["word_perplexity"]) == pytest.approx(total_loss / len(text.split()))
    assert result["bits_per_byte"] == pytest.approx(total_loss / len(text.encode()) / math.log(2))


def test_lm_eval_adapter_matches_hflm(tmp_path):
    import lm_eval
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from langur_gpt.formats.lm_eval import LangurLM

    save_random_model(tmp_path / "m.pt")
    model = LangurLM(str(tmp_path / "m.pt"), "cpu")
    reference = HFLM(str(export_model(tmp_path / "m.pt", tmp_path / "hf")), device="cpu")
    rows = [
        {"q": generate_prose(20, seed).strip(), "choices": ["cat", "old river"], "a": seed % 2}
        for seed in range(6)
    ]
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "test_split": "train",
        "output_type": "multiple_choice",
    }
    task |= {
        "dataset_kwargs": {
            "data_files": str(tmp_path / "task.jsonl"),
            "cache_dir": str(tmp_path / "c"),
        }
    }
    task |= {
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "a",
        "metric_list": [{"metric": "acc"}],
    }
    scores = []
    for adapter in (model, reference):
        result = lm_eval.simple_evaluate(
            adapter, tasks=[dict(task)], task_manager=TaskManager(include_defaults=False)
        )
        scores.append(
            [
                score
                for sample in result["samples"]["local"]
                for score, _ in sample["filtered_resps"]
            ]
        )
    assert len(scores[0]) == 12 and scores[0] == pytest.approx(scores[1], abs=1e-3)
    rolling_requests = [Instance("loglikelihood_rolling", {}, (generate_prose(30),), 0)]
    assert model.loglikelihood_rolling(rolling_requests) == pytest.approx(
        reference.loglikelihood_rolling(rolling_requests), abs=1e-3
    )
    greedy_requests = [
        Instance("generate_until", {}, ("A cat", {"until": ["\n"], "max_gen_toks": 6}), 0)
    ]
    greedy_requests += [
        Instance("generate_until", {}, (text, {"until": [], name: 3}), 0)
        for name in ("max_new_tokens", "max_tokens")
        for text in ("A cat", "The old dog")
    ]
    assert model.generate_until(greedy_requests) == reference.generate_until(greedy_requests)
    sampling_requests = [
        Instance("generate_until", {}, ("A cat", {"temperature": 2.0, "max_tokens": 9}), 0)
    ] * 4
    batch_sizes = []
    model.model.embedding.register_forward_hook(
        lambda _, inputs, __: batch_sizes.append(len(inputs[0]))
    )
    assert len(set(model.generate_until(sampling_requests))) == 4 == max(batch_sizes)
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    assert model.apply_chat_template(messages) == reference.apply_chat_template(messages)
    chat_requests = [Instance("loglikelihood", {}, (model.apply_chat_template(messages), "cat"), 0)]
    assert model.loglikelihood(chat_requests)[0][0] == pytest.approx(
        reference.loglikelihood(chat_requests)[0][0], abs=1e-3
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_run_of_each_format_version_loads_and_resumes(cli, tmp_path, version):
    shutil.copytree(
        Path(__file__).parent / "stored" / f"version_{version}", tmp_path, dirs_exist_ok=True
    )
    expected = json.loads(Path("expected.json").read_text())
    result = cli.json("eval", "--data", "text.txt", "--precision", "fp32")
    assert result["loss"] == pytest.approx(expected["loss"], abs=1e-4)
    assert (
        cli.json("--resume", "--data", "text.txt", "--max-steps", 12, "--device", "cpu")["steps"]
        == 12
    )
