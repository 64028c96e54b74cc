"""GGUF tokenizer metadata. A file can only name one of llama.cpp's built-in pre-tokenizers."""

import re
from typing import Any

from langur_gpt.data.chat_template import get_completion_end_id, get_export_template
from langur_gpt.data.vocabulary import get_merges
from langur_gpt.errors import UserError
from tokenizer import Tokenizer

# These two pre-tokenizers differ only in the digit pattern that is substituted into SPLIT_PATTERN.
DIGIT_PATTERNS = {"llama-bpe": r"\p{N}{1,3}", "qwen2": r"\p{N}"}
SPLIT_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s|"
SPLIT_PATTERN += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}


def get_pre_tokenizer_name(spec: dict[str, Any]) -> str | None:
    """Return llama.cpp's name for a byte-level BPE's pre-tokenizer, or None if unsupported."""
    pre_tokenizer = spec["pre_tokenizer"] or {"type": None}
    *steps, last = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    if spec["model"]["type"] != "BPE" or last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    if spec["normalizer"] not in (None, {"type": "NFC"}):
        return None
    if last.get("use_regex", True):
        if not steps:
            return "gpt-2"
        return "smollm" if len(steps) == 1 and steps[0].get("individual_digits") else None
    for name, digit_pattern in DIGIT_PATTERNS.items():
        if [step.get("pattern") for step in steps] == [{"Regex": SPLIT_PATTERN % digit_pattern}]:
            return name
    return None


def get_add_space_prefix(spec: dict[str, Any]) -> bool | None:
    """Return whether a SentencePiece-style BPE prepends a space, or None for other tokenizers."""
    steps = []
    for stage in (spec["normalizer"], spec["pre_tokenizer"]):
        if stage:
            steps += stage.get("normalizers", stage.get("pretokenizers", [stage]))
    if spec["model"]["type"] != "BPE" or not spec["model"].get("byte_fallback") or not steps:
        return None
    if not all(s in (REPLACE_SPACES, PREPEND_SPACE) or s["type"] == "Metaspace" for s in steps):
        return None
    return any(s == PREPEND_SPACE or s.get("prepend_scheme", "never") != "never" for s in steps)


def add_vocabulary(writer: Any, tokenizer: Tokenizer, spec: dict[str, Any]) -> None:
    """Write the tokenizer's metadata. `spec` is its parsed tokenizer.json."""
    from gguf import TokenType

    pre_tokenizer, add_space_prefix = get_pre_tokenizer_name(spec), get_add_space_prefix(spec)
    if add_space_prefix is None and (pre_tokenizer is None or not get_merges(spec)):
        raise UserError(
            "GGUF export requires a SentencePiece-style BPE, or a byte-level BPE with a llama.cpp "
            "pre-tokenizer (gpt2, bpe, SmolLM, Llama 3 or Qwen), not a character or other "
            "tokenizer. Use --format hf."
        )
    entries = {i: (text, TokenType.NORMAL) for text, i in spec["model"]["vocab"].items()}
    for token in spec["added_tokens"]:
        token_type = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        entries[token["id"]] = token["content"], token_type
    token_ids, merges = range(tokenizer.vocab_size), get_merges(spec)
    tokens = [entries.get(i, (f"[UNUSED{i}]", TokenType.UNUSED)) for i in token_ids]
    if add_space_prefix is None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_token_merges(merges)
    else:
        # llama.cpp merges the pair with the highest-scoring result, so score = -merge rank.
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(merges):
            ranks.setdefault(merge.replace(" ", "", 1), rank)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, 1e9)) for text, _ in tokens])
        writer.add_add_space_prefix(add_space_prefix)
        for i, (text, _) in enumerate(tokens):
            if text == spec["model"]["unk_token"]:
                tokens[i] = text, TokenType.UNKNOWN
                writer.add_unk_token_id(i)
            elif re.fullmatch("<0x[0-9A-F]{2}>", text):
                tokens[i] = text, TokenType.BYTE
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([token_type for _, token_type in tokens])
    eos_id = get_completion_end_id(tokenizer)
    if other_stop_ids := tokenizer.stop_ids - {eos_id}:
        writer.add_eot_token_id(max(other_stop_ids))
    writer.add_bos_token_id(tokenizer.start_id)
    writer.add_eos_token_id(eos_id)
    writer.add_add_bos_token(tokenizer.bos_id is not None)
    writer.add_chat_template(get_export_template(tokenizer))
