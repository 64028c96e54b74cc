"""Chat templates that mimic published ones, and a SentencePiece-style tokenizer."""

import json
from functools import cache
from itertools import groupby
from pathlib import Path

from support import generate_prose

from langur_gpt.data.chat_formats import create_message
from langur_gpt.data.chat_template import ChatTemplate, add_turn_end_stop_ids
from tokenizer import BPETokenizer

CPU_FP32_FLAGS = ["--device", "cpu", "--precision", "fp32"]


def build_chatml_template(content_expression, prompt_suffix=""):
    message = "<|im_start|>{{ m.role }}\n{{ " + content_expression + " }}<|im_end|>\n"
    prompt = "{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt_suffix + "{% endif %}"
    return "{% for m in messages %}" + message + "{% endfor %}" + prompt


TOOL_CALL_EXPRESSION = (
    "m.content ~ (m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls else '')"
)
TEMPLATES = {
    "chatml": build_chatml_template("m.content"),
    "trims": build_chatml_template("m.content | trim"),
    "reasoning": build_chatml_template(
        "('<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content else '') ~ m.content"
    ),
    "strips reasoning": build_chatml_template("m.content.split('</think>') | last"),
    "forces reasoning": build_chatml_template("m.content.split('</think>') | last", "<think>\n"),
    "numbered turns": build_chatml_template(
        "(loop.index ~ ' ' if m.role == 'user' else '') ~ m.content"
    ),
    "tools": "{{ tools | tojson if tools else '' }}" + build_chatml_template(TOOL_CALL_EXPRESSION),
    "dated": "{{ strftime_now('%Y-%m-%d') }}\n" + build_chatml_template("m.content"),
    "system last": "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}Q: "
    "{{ messages[0].content ~ '. ' if loop.last and messages[0].role == 'system' }}{{ m.content }} A:"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
    "no end token": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}",
}


@cache
def build_sentencepiece_json(metaspace=False):
    from tokenizers import (
        Tokenizer,
        decoders,
        models,
        normalizers,
        pre_tokenizers,
        processors,
        trainers,
    )

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    lines = generate_prose(5000).replace("猫", "").replace("🙂", "").split("\n")
    trained.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=110, show_progress=False))
    trained_model = json.loads(trained.to_str())["model"]
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *trained_model["vocab"],
    ]
    vocab, merges = (
        {piece: i for i, piece in enumerate(pieces)},
        [*map(tuple, trained_model["merges"])],
    )
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    decoder_steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    backend.decoder = decoders.Sequence(decoder_steps)
    backend.add_special_tokens([*pieces[:3], "<|im_start|>", "<|im_end|>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend.to_str()


def create_chat_tokenizer(template="chatml", metaspace=True):
    """As in a base model, the EOS is </s> and <|im_end|> is not a stop token."""
    state = {"kind": "bpe", "json": build_sentencepiece_json(metaspace), "eot_id": 2, "bos_id": 1}
    return BPETokenizer(
        state | {"eos_token": "</s>", "bos_token": "<s>", "chat_template": TEMPLATES[template]}
    )


def create_exchange(prompt, completion, **fields):
    return [create_message("user", prompt), create_message("assistant", completion) | fields]


def decode_targets(tokenizer, conversation):
    """Return the preceding ids and the scored text of each completion."""
    tokenizer, targets = add_turn_end_stop_ids(tokenizer), []
    for ids, loss_mask in ChatTemplate(tokenizer).encode_for_training(conversation):
        end = 0
        for is_scored, group in groupby(loss_mask):
            start, end = end, end + len(list(group))
            if is_scored:
                prefix_length = len(tokenizer.decode(ids[:start]))
                targets.append((ids[:start], tokenizer.decode(ids[:end])[prefix_length:]))
    return targets


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def create_sft_rows(count, start=0):
    return [
        {"prompt": f"the cat sees {i}", "completion": "the dog runs"}
        for i in range(start, start + count)
    ]
