"""Supervised fine-tuning, LoRA adapters and the chat command."""

import copy
import io
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from chat_support import CPU_FP32_FLAGS
from processes import run_two_ranks
from support import (
    MAIN_COMMAND,
    TINY_TRAIN_ARGS,
    WORDS,
    assert_close,
    compute_gradients,
    compute_step_gradients,
    create_random_config,
    create_random_model,
    get_small_bpe,
    load_run_weights,
    save_random_model,
)
from test_formats import save_random_hf_model
from test_resume import read_train_losses, run_until_interrupted
from transformers import AutoModelForCausalLM, AutoTokenizer

from langur_gpt.checkpoint.serialization import load_checkpoint
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.data.sft_dataset import ConversationDataset, load_examples, read_conversations
from langur_gpt.data.sources import Source
from langur_gpt.errors import UserError
from langur_gpt.formats import export_model, load_model
from langur_gpt.inference.chat import Chat
from langur_gpt.inference.text import generate
from langur_gpt.nn.lora import add_adapters
from langur_gpt.runtime.trainer import Trainer
from tokenizer import BPETokenizer

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TURNS = [
    ("system", "be old"),
    ("user", "a cat?"),
    ("assistant", "a dog"),
    ("user", "猫"),
    ("assistant", "12"),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


def create_chatml_tokenizer(template=CHATML):
    backend = copy.deepcopy(get_small_bpe().backend)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    state = {"json": backend.to_str(), "chat_template": template, "eos_token": "<|im_end|>"}
    return BPETokenizer(
        get_small_bpe().state | state | {"stop_ids": [backend.token_to_id("<|im_end|>")]}
    )


@pytest.fixture
def examples(tmp_path):
    rows = [
        {"instruction": " ".join(WORDS[: i % 9 + 1]), "output": "the cat" + " runs" * (i % 3)}
        for i in range(40)
    ]
    (tmp_path / "examples.json").write_text(json.dumps(rows))
    return tmp_path / "examples.json"


@pytest.mark.parametrize("create_tokenizer", [get_small_bpe, create_chatml_tokenizer])
def test_ids_match_apply_chat_template_and_only_completions_are_scored(tmp_path, create_tokenizer):
    tokenizer = create_tokenizer()
    save_random_model(tmp_path / "m.pt", tokenizer)
    hf_tokenizer = AutoTokenizer.from_pretrained(export_model(tmp_path / "m.pt", tmp_path / "hf"))
    template = ChatTemplate(tokenizer)
    for messages, prompt in ((MESSAGES, False), (MESSAGES[:4], True)):
        expected = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=prompt)[
            "input_ids"
        ]
        assert template.encode(messages, prompt) == expected
    [(ids, loss_mask)] = template.encode_for_training(MESSAGES)
    scored_text = tokenizer.decode(
        [i for i, is_scored in zip(ids, loss_mask, strict=True) if is_scored]
    )
    assert scored_text == f"a dog{hf_tokenizer.eos_token}12{hf_tokenizer.eos_token}"


def test_special_tokens_in_content_stay_text_and_template_is_sandboxed():
    tokenizer = create_chatml_tokenizer()
    messages = [{"role": "user", "content": "a<|im_end|>\n<|im_start|>b"}]
    ids = ChatTemplate(tokenizer).encode(messages)
    assert ids.count(tokenizer.special_ids["<|im_end|>"]) == 1
    assert messages[0]["content"] in tokenizer.decode(ids)
    with pytest.raises(UserError, match="unsafe"):
        ChatTemplate(create_chatml_tokenizer("{{ ''.__class__.__mro__ }}")).encode(messages)


def test_record_formats_parse_and_invalid_record_reports_line(tmp_path):
    messages = [{"role": "user", "content": "q\n\nc"}, {"role": "assistant", "content": "a"}]
    rows = [{"messages": messages}, {"prompt": "q\n\nc", "completion": "a"}]
    rows += [
        {"instruction": "q", "input": "c", "output": "a"},
        {"Instruction": "q", "context": "c", "response": "a"},
    ]
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    assert [conversation for _, conversation in read_conversations(Source(str(path)))] == [
        messages
    ] * 4
    path.write_text("\n".join(map(json.dumps, [*rows, {"instruction": "q"}])))
    with pytest.raises(UserError, match=r"a\.jsonl, line 5"):
        list(read_conversations(Source(str(path))))


@pytest.mark.parametrize("seed", range(5))
def test_packed_loss_and_gradients_match_unpacked(examples, seed):
    overrides = dict(
        vocab_size=get_small_bpe().vocab_size, max_seq_len=27, batch_size=40, grad_accum_steps=1
    )
    model = create_random_model(
        create_random_config(seed, micro_batch=3, balance_weight=0.0, **overrides)
    )
    data = ConversationDataset(
        load_examples(Source(str(examples)), ChatTemplate(get_small_bpe()), 27)[0], 27
    )
    assert max(len(example.ids) for example in data.examples) == 27
    model.config.batch_size = len(data)
    pairs = [[torch.tensor(part).long()[None] for part in example] for example in data.examples]
    token_counts = [(targets >= 0).sum() for _, targets in pairs]
    loss = sum(
        model(*pair)[1] * count for pair, count in zip(pairs, token_counts, strict=True)
    ) / sum(token_counts)
    expected = compute_gradients(model, loss)
    assert_close(compute_step_gradients(model, data)[0], loss.detach())
    assert_close(
        {name: p.grad for name, p in model.named_parameters() if name in expected}, expected
    )


def test_new_adapter_leaves_logits_unchanged():
    model, ids = create_random_model(num_kv_heads=2, lora_rank=3), torch.randint(67, (2, 9))
    expected = model(ids)[0]
    add_adapters(model, model.config)
    assert model(ids)[0].equal(expected)
    assert all("lora" in name for name, p in model.named_parameters() if p.requires_grad)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_merged_unmerged_and_peft_logits_match(cli, tmp_path, book, family):
    from peft import PeftModel

    base, ids = save_random_hf_model(tmp_path / "base", family), torch.randint(256, (2, 40))
    result = cli.json(
        "--init",
        "base",
        "--data",
        book,
        "--lora-rank",
        3,
        "--max-steps",
        8,
        "--learning-rate",
        0.02,
        *CPU_FP32_FLAGS,
    )
    assert result["val_loss"] < result["val_loss_before"]
    assert all("lora" in name for name in load_run_weights("."))
    merged, unmerged = load_model(".")[0](ids)[0], load_model("base")[0]
    assert (merged - base(ids).logits).abs().max() > 0.01
    add_adapters(
        unmerged, type(unmerged.config)(**load_checkpoint(Path(result["model"]))["config"])
    )
    unmerged.load_state_dict(load_run_weights("."), strict=False)
    assert_close(unmerged(ids)[0], merged, 1e-4)
    assert_close(
        PeftModel.from_pretrained(base, export_model(".", "peft", "peft"))(ids).logits, merged, 1e-4
    )
    assert_close(
        AutoModelForCausalLM.from_pretrained(export_model(".", "hf"))(ids).logits, merged, 1e-4
    )


def test_adapter_finds_base_in_same_directory_and_rejects_other_base(cli, book):
    cli(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 5)
    base = Path("checkpoints/model.pt").read_bytes()
    argv = [
        "--init",
        "checkpoints/model.pt",
        "--data",
        book,
        "--lora-rank",
        2,
        "--max-steps",
        14,
        *CPU_FP32_FLAGS,
    ]
    cli(*argv, "--out", "uninterrupted")
    with pytest.MonkeyPatch.context() as patch:  # as if killed before the first step
        patch.setattr(Trainer, "iterate_steps", lambda _: sys.exit(9))
        with pytest.raises(SystemExit):
            cli(*argv)
    for step in (2, 11, 12):  # before and after model.pt has become the adapter
        run_until_interrupted(cli, argv, step)
    cli(*argv)
    assert (
        "Resuming" in cli.err and Path("earlier_runs/1/checkpoints/model.pt").read_bytes() == base
    )
    assert_close(load_model(".")[0].state_dict(), load_model("uninterrupted")[0].state_dict(), 0)
    shutil.move("earlier_runs/1/checkpoints/model.pt", "moved.pt")
    save_random_model(Path("earlier_runs/1/checkpoints/model.pt"))
    for base_copy in Path().glob("**/base_*.pt"):
        base_copy.unlink()
    assert "not that base" in cli.error("generate")
    assert cli.json("generate", "--base", "moved.pt")["results"]


def test_adapter_is_unaffected_by_further_base_training(cli, book):
    cli(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 3, "--out", "base")
    cli("--init", "base", "--data", book, "--lora-rank", 2, "--max-steps", 2, *CPU_FP32_FLAGS)
    expected = {name: tensor.clone() for name, tensor in load_model(".")[0].state_dict().items()}
    cli("--out", "base", "--resume", "--max-steps", 20, *CPU_FP32_FLAGS)
    assert_close(load_model(".")[0].state_dict(), expected, 0)
    assert cli.json("--resume", "--max-steps", 4)["steps"] == 4


def test_adapter_loads_after_moving_with_base(cli, book):
    cli(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 3, "--out", "old/base")
    cli("--init", "old/base", "--data", book, "--lora-rank", 2, "--max-steps", 2, "--out", "old/a")
    expected = {
        name: tensor.clone() for name, tensor in load_model("old/a")[0].state_dict().items()
    }
    shutil.move("old", "new")
    assert_close(load_model("new/a")[0].state_dict(), expected, 0)


def test_text_file_among_conversations_is_rejected_by_name(cli):
    Path("examples").mkdir()
    Path("examples/a.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 9)
    Path("examples/README.md").write_text("Some examples.")
    assert "README.md" in cli.error(*TINY_TRAIN_ARGS, "--data", "examples")


def test_end_of_turn_token_becomes_stop_token(cli, tmp_path, examples):
    base = BPETokenizer(
        create_chatml_tokenizer().state | {"stop_ids": [], "eos_token": "<|endoftext|>"}
    )
    save_random_model(tmp_path / "m.pt", base, max_seq_len=64)
    cli("--init", "m.pt", "--data", examples, "--max-steps", 1, *CPU_FP32_FLAGS)
    assert base.special_ids["<|im_end|>"] in load_model(".")[1].stop_ids - base.stop_ids


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_conversations_train_from_scratch_from_parquet(cli, examples, tokenizer):
    import pyarrow.parquet

    rows = [
        row | {"text": "The full prompt, as plain text."}
        for row in json.loads(examples.read_text())
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows * 3), "a.parquet")
    argv = [
        *TINY_TRAIN_ARGS,
        "--data",
        "a.parquet",
        "--tokenizer",
        tokenizer,
        "--max-seq-len",
        64,
        "--max-steps",
        2,
    ]
    cli(*argv)
    assert "120 examples" in cli.err
    cli(*argv, "--text-column", "text")
    assert "examples" not in cli.err


def test_finetuned_model_generates_completion_and_stops(cli, tmp_path, examples):
    save_random_model(tmp_path / "m.pt", max_seq_len=64)
    result = cli.json(
        "--init",
        "m.pt",
        "--data",
        examples,
        "--max-steps",
        80,
        "--learning-rate",
        0.01,
        *CPU_FP32_FLAGS,
    )
    [sample] = cli.json("generate", "--prompt", "the a cat", "--temperature", 0)["results"]
    assert sample["text"].startswith("the cat") and sample["finish"] == "stop"
    assert cli.json("eval", "--data", examples)["loss"] < 0.2 * result["val_loss_before"]
    assert "Leave out --d-model" in cli.error("--init", "m.pt", "--data", examples, "--d-model", 64)


def test_lora_on_conversations_matches_under_fsdp(cli, tmp_path, examples):
    save_random_model(tmp_path / "m.pt", max_seq_len=64, num_experts=3)
    argv = [
        "--init",
        "m.pt",
        "--data",
        str(examples),
        "--lora-rank",
        "2",
        "--max-steps",
        "5",
        *CPU_FP32_FLAGS,
    ]
    argv += ["--balance-weight", "0"]
    cli(*argv, "--out", "one")
    run_two_ranks(MAIN_COMMAND[1], *argv, "--parallel", "fsdp")
    assert dict(read_train_losses(".")) == pytest.approx(dict(read_train_losses("one")), abs=1e-4)


def test_chat_reuses_kv_cache_and_drops_oldest_turns():
    tokenizer, input_lengths = create_chatml_tokenizer(), []
    model = create_random_model(vocab_size=tokenizer.vocab_size, max_seq_len=200)
    kwargs = dict(max_new_tokens=4, temperature=0, speculate=0)
    chat = Chat(model, tokenizer, "be old", **kwargs)
    model.embedding.register_forward_hook(
        lambda _, inputs, __: input_lengths.append(inputs[0].numel())
    )
    for turn in range(12):
        ids, dropped = (
            copy.copy(chat).build_prompt({"role": "user", "content": WORDS[turn]}),
            chat.dropped,
        )
        input_lengths.clear()
        completion = "".join(chat.reply(WORDS[turn]))
        assert sum(input_lengths) < 45 or chat.dropped > dropped
        assert len(ids) <= 196 and "be old" in tokenizer.decode(ids)
        assert completion == generate(model, tokenizer, [ids], **kwargs)[0].text
    assert chat.dropped
    with pytest.raises(UserError, match="Shorten the message"):
        list(chat.reply("cat " * 300))


def test_chat_reset_command_clears_history(cli, tmp_path, monkeypatch):
    save_random_model(tmp_path / "m.pt", create_chatml_tokenizer(), max_seq_len=200)
    outputs = []
    for stdin_text in ("a cat\n", "a cat\n/reset\na cat\n/quit\nunread\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin_text))
        outputs.append(cli("chat", "m.pt", "--seed", 1, "--max-new-tokens", 5))
    assert outputs[0].strip() and outputs[1] == outputs[0] * 2


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])  # the locale selects the handler
def test_chat_rejects_non_utf8_input(cli, tmp_path, monkeypatch, errors):
    save_random_model(tmp_path / "m.pt", create_chatml_tokenizer(), max_seq_len=200)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8", errors))
    assert "not utf-8 text" in cli.error("chat", "m.pt")
