"""Conversation formats, chat templates, loss masks and stop tokens."""

import csv
import datetime
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from chat_support import (
    CPU_FP32_FLAGS,
    TEMPLATES,
    create_chat_tokenizer,
    create_exchange,
    create_sft_rows,
    decode_targets,
    write_rows,
)
from support import create_small_config, randomize_weights, save_random_model
from test_resume import run_until_interrupted
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from gpt import GPT
from langur_gpt.data import sft_dataset
from langur_gpt.data.chat_formats import Conversation, create_message
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.data.readers import Columns
from langur_gpt.data.sft_dataset import load_examples, read_conversations
from langur_gpt.data.sources import Source
from langur_gpt.errors import UserError
from langur_gpt.formats import base_resolver, export_model, load_model, save_model
from langur_gpt.formats.loader import open_model
from langur_gpt.inference.chat import Chat
from langur_gpt.inference.text import Detokenizer
from langur_gpt.planning import planner
from training import train

MESSAGES = [
    create_message("system", "be old"),
    *create_exchange("a cat?", "a dog"),
    *create_exchange('one, "two"\nthree', "2.50"),
]
SHAREGPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt"}
RECORDS_BY_FORMAT = {
    "openai": {"messages": MESSAGES},
    "parts": {
        "messages": [
            m
            | {
                "content": [
                    {"type": "text", "text": t} for t in (m["content"][:2], m["content"][2:])
                ]
            }
            for m in MESSAGES
        ]
    },
    "sharegpt": {
        "conversations": [
            {"from": SHAREGPT_ROLES[m["role"]], "value": m["content"]} for m in MESSAGES
        ]
    },
    "sharegpt with roles": {"System": "be old", "conversations": MESSAGES[1:]},
    **{
        f"{question} and {answer}": {
            "system": "be old",
            "history": [["a cat?", "a dog"]],
            question: MESSAGES[3]["content"],
            answer: "2.50",
            "label": True,
        }
        for question, answer in [
            ("instruction", "output"),
            ("prompt", "completion"),
            ("question", "answer"),
        ]
    },
}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
TOOL_CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "find", "arguments": '{"what": "cat"}'},
}
TOOL_MESSAGES = [
    *create_exchange("a cat?", "", tool_calls=[TOOL_CALL]),
    create_message("tool", "home"),
    create_message("assistant", "it's home"),
]


def load_conversations(path):
    return [conversation for _, conversation in read_conversations(Source(str(path)))]


def create_reference_encoder(tokenizer):
    kwargs = dict(eos_token="</s>", bos_token="<s>", chat_template=tokenizer.state["chat_template"])
    hf_tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=type(tokenizer.backend).from_str(tokenizer.state["json"]), **kwargs
    )

    def encode(messages, **kwargs):
        return hf_tokenizer.apply_chat_template(list(messages), **kwargs)["input_ids"]

    return encode


@pytest.mark.parametrize("record_format", RECORDS_BY_FORMAT)
def test_all_record_and_file_formats_parse_to_same_conversation(tmp_path, record_format):
    import pyarrow.parquet

    row = RECORDS_BY_FORMAT[record_format]
    write_rows(tmp_path / "a.jsonl", [row])
    (tmp_path / "a.json").write_text(json.dumps([row], indent=1).replace('"2.50"', "2.50"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(file, delimiter=";").writerows([row, cells])
    assert [load_conversations(path) for path in tmp_path.iterdir()] == [[MESSAGES]] * 4


def test_explicit_columns_and_message_lists_give_same_loss(cli):
    save_random_model(Path("m.pt"), create_chat_tokenizer(), max_seq_len=128)
    Path("a.csv").write_text("Frage,Antwort,Rolle\na cat?,a dog,be old\n")
    write_rows("b.jsonl", [{"dialog": MESSAGES[:3]}])
    results = [
        cli.json("eval", "m.pt", *CPU_FP32_FLAGS, "--data", *argv.split())
        for argv in (
            "a.csv --prompt-column Frage --answer-column antwort --system-column Rolle",
            "b.jsonl --messages-column dialog",
        )
    ]
    assert len({(r["loss"], r["tokens"]) for r in results}) == 1
    assert "--prompt-column" in cli.error("eval", "m.pt", "--data", "a.csv")
    assert "'fragen'" in cli.error(
        "eval", "m.pt", "--data", "a.csv", "--prompt-column", "Fragen", "--answer-column", "Antwort"
    )


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"text": "a", "label": 0, "system": "s"}, Columns(prompt="text", answer="label")),
        ({"instruction": "s", "input": "a", "output": 0}, Columns(system="instruction")),
        (
            {
                "instruction": "a",
                "input": float("nan"),
                "output": ["0"],
                "system": [{"text": "s"}],
                "tools": "null",
            },
            Columns(),
        ),
        (
            {
                "prompt": json.dumps([create_message("system", "s"), create_message("user", "a")]),
                "completion": json.dumps([create_message("assistant", "0")]),
            },
            Columns(),
        ),
    ],
)
def test_explicit_columns_take_precedence_and_cells_are_normalized(tmp_path, row, columns):
    [(_, conversation)] = read_conversations(
        Source(write_rows(tmp_path / "a.jsonl", [row]), columns=columns)
    )
    assert conversation == [create_message("system", "s"), *create_exchange("a", "0")]
    assert not conversation.tools


def test_skipped_records_and_unused_fields_are_logged_from_source_and_cache(cli, monkeypatch):
    save_random_model(Path("m.pt"), create_chat_tokenizer(), max_seq_len=64)
    rows = [row | {"id": 7} for row in create_sft_rows(9)]
    rows[2]["label"], rows[5]["label"], rows[4]["completion"] = False, "FALSE", None
    rows[7]["prompt"] *= 30
    rows[8] = {"messages": create_exchange("a", "b", reasoning_content="c", mood="d")}
    write_rows("a.jsonl", rows)
    for _ in range(2):  # the second run must read the cache
        cli("--init", "m.pt", "--data", "a.jsonl", "--max-steps", 1, *CPU_FP32_FLAGS)
        assert "a.jsonl: 5 examples" in cli.err
        assert "2 skipped: label is false (first at a.jsonl, line 3)" in cli.err
        assert "1 skipped: no completion to train on (first at a.jsonl, line 5)" in cli.err
        assert (
            "1 skipped: no completion starts within 64 tokens (first at a.jsonl, line 8)" in cli.err
        )
        assert cli.err.count("Unused fields: id, messages.mood, reasoning_content (the chat") == 1
        assert "assistant\n[[the dog runs<|im_end|>]]" in cli.err
        monkeypatch.setattr(
            sft_dataset, "write_examples", lambda *_, **__: pytest.fail("cache miss")
        )


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"messages": create_exchange([{"type": "image_url"}], "a")}], "image_url"),
        ([{"messages": create_exchange("a", "b", weight=0.5)}], "weight"),
        ([{"messages": [create_message("narrator", "a")]}], "narrator"),
        ([row | {"label": i} for i, row in enumerate(create_sft_rows(3))], "classes"),
    ],
)
def test_unsupported_record_error_names_line_and_cause(tmp_path, rows, expected):
    with pytest.raises(UserError, match=rf"line \d.*{expected}"):
        load_conversations(write_rows(tmp_path / "a.jsonl", rows))


def test_zero_weight_and_in_prompt_completions_are_masked(tmp_path):
    masked, scored = create_exchange("a cat?", "no", weight=0), create_exchange("a cat!", "a dog")
    rows = [
        {"messages": masked + scored},
        {"prompt": [*create_exchange("a cat?", "no"), scored[0]], "completion": scored[1:]},
    ]
    for conversation in load_conversations(write_rows(tmp_path / "a.jsonl", rows)):
        [(prompt_ids, text)] = decode_targets(create_chat_tokenizer(), conversation)
        assert text == "a dog<|im_end|>"
        assert "no<|im_end|>" in create_chat_tokenizer().decode(prompt_ids)


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("exchange_count", [1, 2, 19])
def test_completions_follow_inference_prompt_and_end_with_stop_token(
    template, exchange_count, metaspace
):
    tokenizer = create_chat_tokenizer(template, metaspace)
    messages = [create_message("system", "be old")]
    messages += [
        turn
        for i in range(exchange_count)
        for turn in create_exchange(f"a cat {i}?", f"the dog {i}")
    ]
    targets, hf_encode = decode_targets(tokenizer, messages), create_reference_encoder(tokenizer)
    end_token = "</s>" if template in ("system last", "no end token") else "<|im_end|>"
    assert [text.strip() for _, text in targets] == [
        f"the dog {i}{end_token}" for i in range(exchange_count)
    ]
    assert [ids for ids, _ in targets] == [
        hf_encode(messages[: 2 * i + 2], add_generation_prompt=True) for i in range(exchange_count)
    ]
    if template in ("chatml", "trims", "tools", "numbered turns"):
        [(ids, _)] = ChatTemplate(tokenizer).encode_for_training(messages)
        assert ids == hf_encode(messages)[: len(ids)] and len(hf_encode(messages)) - len(ids) <= 2


@pytest.mark.parametrize(
    ("template", "fields", "expected"),
    [
        ("reasoning", {"content": "a dog", "reasoning_content": "old"}, "<think>old</think>a dog"),
        (
            "strips reasoning",
            {"content": "<think>\nold</think>a dog"},
            "<think>\nold</think>a dog",
        ),
        ("forces reasoning", {"content": "<think>\nold</think>a dog"}, "old</think>a dog"),
    ],
)
def test_reasoning_is_scored_verbatim(template, fields, expected):
    targets = decode_targets(
        create_chat_tokenizer(template), create_exchange("a cat?", "", **fields) * 2
    )
    assert [text for _, text in targets] == [f"{expected}<|im_end|>"] * 2


def test_tool_messages_are_rendered_or_rejected_by_template(tmp_path):
    sharegpt = [
        ("human", "a cat?"),
        ("function_call", json.dumps({"name": "find", "arguments": {"what": "cat"}})),
        ("observation", "home"),
        ("gpt", "it's home"),
    ]
    rows = [
        {"messages": TOOL_MESSAGES, "tools": TOOLS},
        {
            "conversations": [{"from": f, "value": v} for f, v in sharegpt],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
    ]
    parsed_messages = [
        TOOL_MESSAGES[0],
        TOOL_MESSAGES[1] | {"tool_calls": [{"function": json.loads(sharegpt[1][1])}]},
        TOOL_MESSAGES[2],
    ]
    for conversation in load_conversations(write_rows(tmp_path / "a.jsonl", rows)):
        (_, call), (prompt_ids, completion) = decode_targets(
            create_chat_tokenizer("tools"), conversation
        )
        assert (call, completion) == (f"[{sharegpt[1][1]}]<|im_end|>", "it's home<|im_end|>")
        assert prompt_ids == create_reference_encoder(create_chat_tokenizer("tools"))(
            parsed_messages, tools=TOOLS, add_generation_prompt=True
        )
    with pytest.raises(UserError, match=r"line 1.*'tool_calls'"):
        load_examples(Source(str(tmp_path / "a.jsonl")), ChatTemplate(create_chat_tokenizer()), 999)
    with pytest.raises(UserError, match="'tool'"):
        decode_targets(
            create_chat_tokenizer("no end token").with_state(
                chat_template=TEMPLATES["no end token"].replace(
                    "messages", "messages if m.role != 'tool'"
                )
            ),
            [*MESSAGES[1:3], *TOOL_MESSAGES[2:]],
        )


def test_rendering_cost_is_linear_in_conversation_length():
    def count_rendered_messages(exchange_count):
        template, message_counts = ChatTemplate(create_chat_tokenizer()), []
        render = template.render
        template.render = lambda messages, add_generation_prompt=False: (
            message_counts.append(len(messages)) or render(messages, add_generation_prompt)
        )
        list(template.encode_for_training(Conversation(create_exchange("a", "b") * exchange_count)))
        return sum(message_counts)

    assert count_rendered_messages(500) < 11 * count_rendered_messages(50)


def generate_with_every_backend(cli, prompt, system=None):
    """Return the distinct completions from `generate`, `chat`, transformers and llama.cpp."""
    flags = ["--temperature", 0, "--max-new-tokens", 30, *CPU_FP32_FLAGS]
    [result] = cli.json("generate", "--prompt", prompt, *flags)["results"]
    chat = Chat(*load_model("."), temperature=0, max_new_tokens=30)
    completions = [result["text"], "".join(chat.reply(prompt))]
    hf_tokenizer, model = (
        auto_class.from_pretrained(Path("hf") if Path("hf").exists() else export_model(".", "hf"))
        for auto_class in (AutoTokenizer, AutoModelForCausalLM)
    )
    inputs = hf_tokenizer.apply_chat_template(
        [create_message("user", prompt)], add_generation_prompt=True, return_tensors="pt"
    )
    assert inputs["input_ids"][0].tolist() == chat.template.encode(
        [create_message("user", prompt)], True
    )
    assert system is None or system in hf_tokenizer.decode(inputs["input_ids"][0])
    ids = model.generate(**inputs, max_new_tokens=30, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    completions.append(hf_tokenizer.decode(ids, skip_special_tokens=True))
    if shutil.which("llama-completion"):
        command = [
            "llama-completion",
            "-m",
            export_model(".", "m.gguf", "gguf"),
            "--jinja",
            "-st",
            "-p",
            prompt,
            "--temp",
            "0",
            "-n",
            "30",
            "-t",
            "1",
            "--no-display-prompt",
        ]
        # Under load, llama.cpp can exit before flushing. Complete output ends in a blank line.
        kwargs = dict(text=True, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        outputs = (subprocess.check_output(command, **kwargs) for _ in range(30))
        complete_output = next(output for output in outputs if output.endswith("\n\n"))
        completions.append(complete_output.replace("[end of text]", ""))
    return {completion.strip() for completion in completions}


@pytest.mark.parametrize("template", ["chatml", "no end token"])
def test_finetuned_model_stops_and_keeps_system_prompt_in_every_backend(cli, template):
    tokenizer = create_chat_tokenizer(template, metaspace=False)
    save_model(
        GPT(create_small_config(vocab_size=tokenizer.vocab_size, max_seq_len=128)),
        tokenizer,
        "m.pt",
    )
    write_rows("a.jsonl", [row | {"system": 'be "old"\n{{ 猫 }}'} for row in create_sft_rows(30)])
    cli(
        "--init",
        "m.pt",
        "--data",
        "a.jsonl",
        "--max-steps",
        60,
        "--learning-rate",
        0.01,
        *CPU_FP32_FLAGS,
    )
    assert "becomes the model's default" in cli.err
    assert generate_with_every_backend(cli, "the cat sees 7", 'be "old"\n{{ 猫 }}') == {
        "the dog runs"
    }


def test_lora_learns_to_stop_when_base_has_untrained_end_of_turn_token(cli):
    tokenizer = create_chat_tokenizer(metaspace=False)
    base = GPT(
        create_small_config(
            vocab_size=tokenizer.vocab_size, max_seq_len=128, max_steps=60, learning_rate=0.01
        )
    )
    text = [*tokenizer.encode("the dog runs"), 2] * 9
    train(base, [(text[:-1], text[1:])])
    base.embedding.weight.data[-2:] = base.embedding.weight.data[200:202] = (
        base.embedding.weight.data[200] * 1.0
    )
    save_model(base, tokenizer, "m.pt")
    cli(
        "--init",
        "m.pt",
        "--data",
        write_rows("a.jsonl", create_sft_rows(30)),
        "--lora-rank",
        8,
        "--max-steps",
        80,
        "--learning-rate",
        0.02,
        *CPU_FP32_FLAGS,
    )
    assert "never learned <|im_end|>" in cli.err and "[[the dog runs</s>]]" in cli.err
    assert generate_with_every_backend(cli, "the cat sees 7") == {"the dog runs"}


def test_end_of_turn_token_is_kept_when_it_outscores_near_duplicates(tmp_path):
    """As in a chat model whose fine-tuning barely moved that token's output embedding."""
    tokenizer = create_chat_tokenizer()
    model = randomize_weights(
        GPT(
            create_small_config(
                vocab_size=tokenizer.vocab_size, max_seq_len=128, tie_embeddings=False
            )
        )
    )
    ids, _ = next(ChatTemplate(tokenizer).encode_for_training(base_resolver.PROBE_CONVERSATION))
    model.final_norm.weight.data *= 20
    features = model.features(torch.tensor([ids[:-1]]))[0, -1].detach()
    for margin, end_token in ((0.0, "</s>"), (0.1, "<|im_end|>")):
        model.head.weight.data[-1] = (
            model.head.weight.data[-2] + margin * features / features.norm()
        )
        base = open_model(save_model(model, tokenizer, tmp_path / "m.pt"))
        assert (
            tokenizer.decode([base_resolver.get_finetuning_tokenizer(base).state["end_id"]])
            == end_token
        )


def test_chat_stops_at_end_of_turn_token_missing_from_eos_ids(tmp_path):
    tokenizer = create_chat_tokenizer()
    model = randomize_weights(GPT(create_small_config(vocab_size=tokenizer.vocab_size)))
    end_of_turn_id = tokenizer.special_ids["<|im_end|>"]
    model.register_forward_hook(
        lambda _, __, y: (y[0].index_fill(-1, torch.tensor(end_of_turn_id), 99), None)
    )
    assert list(Chat(model, tokenizer, max_new_tokens=5).reply("a")) == [""]
    save_random_model(tmp_path / "m.pt", tokenizer)
    assert end_of_turn_id in load_model(tmp_path / "m.pt")[1].stop_ids


def test_template_with_date_resumes_on_later_day(cli, monkeypatch):
    save_random_model(Path("m.pt"), create_chat_tokenizer("dated"), max_seq_len=128)
    argv = [
        "--init",
        "m.pt",
        "--data",
        write_rows("a.jsonl", create_sft_rows(9)),
        "--max-steps",
        4,
        *CPU_FP32_FLAGS,
    ]
    run_until_interrupted(cli, argv, 2)

    class FutureDate(datetime.date):
        @classmethod
        def today(cls):
            return cls(2099, 1, 2)

    monkeypatch.setattr(planner, "date", FutureDate)
    cli(*argv)
    assert "Resuming from step 2" in cli.err
    cli(*argv)
    assert "2099-01-02" in cli.err


def test_special_tokens_in_plain_text_require_explicit_flag(cli):
    tokenizer, text = create_chat_tokenizer(), "<s><|im_start|>user\nthe cat<|im_end|></s>"
    save_random_model(Path("m.pt"), tokenizer)
    argv = ["eval", "m.pt", "--data", write_rows("a.jsonl", [{"text": text}])]
    assert "--special-tokens" in cli.error("--init", *argv[1:])
    assert (
        cli.json(*argv, "--special-tokens")["tokens"]
        == len(tokenizer.encode_with_special_tokens(text)) - 1
    )
    assert cli.json(*argv, "--no-special-tokens")["tokens"] == len(tokenizer.encode(text)) + 1


def test_detokenizer_decodes_byte_fallback_character_after_prompt():
    tokenizer = create_chat_tokenizer()
    prompt, full_ids = tokenizer.encode_prompt("鬱齉"), tokenizer.encode_prompt("鬱齉龘 the")
    detokenizer = Detokenizer(tokenizer, prompt, [])
    assert "".join(detokenizer.add([token], False) for token in full_ids[len(prompt) :]) == "龘 the"


def test_default_finetuning_covers_all_examples_and_logs_time_estimate(cli):
    save_random_model(Path("m.pt"), num_layers=1)
    argv = [
        "--init",
        "m.pt",
        "--data",
        write_rows("a.jsonl", create_sft_rows(900)),
        *CPU_FP32_FLAGS,
    ]
    assert 8 * cli.json(*argv)["steps"] >= 900 - 45 and "Time:     expect about" in cli.err
    assert "Trained on 9% of a.jsonl" in cli(*argv, "--max-steps", 10)


def test_prompt_file_is_read_by_column_and_long_prompt_warns(cli):
    save_random_model(Path("m.pt"))
    Path("a.csv").write_text('id,Prompt,other\n1,"a cat,\na dog",x\n2,the,y\n')
    write_rows("b.jsonl", [{"text": "a cat,\na dog"}, {"messages": create_exchange("the", "old")}])
    argv = ["generate", "m.pt", "--max-new-tokens", 1, "--prompt-file"]
    for name in ("a.csv", "b.jsonl"):
        assert [r["prompt"] for r in cli.json(*argv, name)["results"]] == ["a cat,\na dog", "the"]
    assert cli.json(*argv, "a.csv", "--prompt-column", "other")["results"][1]["prompt"] == "y"
    assert "exceed" not in cli.err
    cli(*argv[:-1], "--prompt", "a cat " * 99)
    assert "exceed the context of 48" in cli.err
