"""Encoding a request's prompts, and building OpenAI response objects from generated tokens."""

import re
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from langur_gpt.data.chat_formats import Conversation, FieldReader, RecordReader
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.data.readers import Columns, get_text_field
from langur_gpt.errors import UserError
from langur_gpt.inference.scheduler import ScheduledSequence, Token
from langur_gpt.inference.text import Detokenizer
from langur_gpt.serving.protocol import MAX_SEQUENCES, APIError, BaseRequest, ChatRequest
from tokenizer import BPETokenizer, GPT2Tokenizer, Tokenizer, get_byte_alphabet

BYTE_ALPHABET = get_byte_alphabet()


def encode_messages(messages: list[dict[str, Any]], template: ChatTemplate) -> list[int]:
    if not all("content" in message or message.get("tool_calls") for message in messages):
        raise UserError('Every message requires a "content" field.')
    turns = RecordReader(Columns()).read_messages(
        FieldReader("The request", {"messages": messages}), "messages"
    )
    if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
        template.completion_splitter.check_tools(Conversation(turns))
    return template.encode(turns, add_generation_prompt=True)


def encode_prompts(request: BaseRequest, template: ChatTemplate, context: int) -> list[list[int]]:
    tokenizer = template.tokenizer
    param = "messages" if isinstance(request, ChatRequest) else "prompt"
    value = getattr(request, param)
    is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
    inputs = value if is_batch else [value]
    if len(inputs) * request.n > MAX_SEQUENCES:
        raise APIError(400, f"The number of prompts times n exceeds {MAX_SEQUENCES}.", param)
    prompts = []
    try:
        for prompt in inputs:
            if param == "messages":
                prompt = encode_messages(prompt, template)
            elif isinstance(prompt, str):
                text = get_text_field("The request", {param: prompt}, param)
                prompt = tokenizer.encode_prompt(text)
            prompts.append(prompt)
    except UserError as error:
        raise APIError(400, str(error), param) from None
    except (TypeError, RecursionError):
        raise APIError(400, f"{param} does not match the OpenAI schema.", param) from None
    for ids in prompts:
        if len(ids) > context:
            message = f"The prompt has {len(ids):,} tokens; the context limit is {context:,}."
            raise APIError(400, f"{message} Shorten it.", param, "context_length_exceeded")
        if not ids or not 0 <= min(ids) <= max(ids) < tokenizer.vocab_size:
            raise APIError(400, f"A prompt needs token ids in [0, {tokenizer.vocab_size}).", param)
    return prompts


def get_token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """Return the token's bytes, which for a BPE may be an incomplete UTF-8 sequence."""
    text = tokenizer.decode([token_id])
    if "\ufffd" in text and isinstance(tokenizer, GPT2Tokenizer):
        return tokenizer.encoding.decode_single_token_bytes(token_id)
    if isinstance(tokenizer, BPETokenizer):
        symbol = tokenizer.backend.id_to_token(token_id) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", symbol):  # SentencePiece byte fallback
            return bytes.fromhex(symbol[3:5])
        if symbol.startswith("▁"):  # a SentencePiece space, which `decode` strips at the start
            return symbol.replace("▁", " ").encode()
        if "\ufffd" in text and set(symbol) <= BYTE_ALPHABET.keys():
            return bytes(BYTE_ALPHABET[character] for character in symbol)
    return text.encode()


@dataclass
class ChoiceState:
    detokenizer: Detokenizer
    unsent_text: str = ""
    unsent_tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None
    token_count: int = 0
    text_offset: int = 0


class ResponseBuilder:
    def __init__(
        self,
        request: BaseRequest,
        sequences: list[ScheduledSequence],
        tokenizer: Tokenizer,
        model_name: str,
    ) -> None:
        self.request, self.sequences, self.tokenizer = request, sequences, tokenizer
        self.is_chat, self.stop_ids = isinstance(request, ChatRequest), tokenizer.stop_ids
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        self.choices = [ChoiceState(Detokenizer(tokenizer, s.tokens, stops)) for s in sequences]
        self.prompt_tokens = sum(len(sequence.tokens) for sequence in sequences[:: request.n])
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self.metadata = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }

    @property
    def is_finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def add_token(self, token: Token) -> bool:
        """Append `token` to its choice. Return False if it was generated after a stop string."""
        if (choice := self.choices[token.index]).finish_reason:
            return False
        ids = [] if token.id in self.stop_ids else [token.id]
        choice.unsent_text += choice.detokenizer.add(ids, last=bool(token.finish))
        if ids:
            choice.unsent_tokens.append(token)
        choice.finish_reason = "stop" if choice.detokenizer.stopped else token.finish
        choice.token_count += 1
        if choice.finish_reason:
            self.sequences[token.index].is_active = False
        return True

    def flush_choice(self, index: int) -> dict[str, Any]:
        """Return the choice's unsent output as a response object, and clear it."""
        choice = self.choices[index]
        body: dict[str, Any] = {"index": index, "finish_reason": choice.finish_reason}
        body["logprobs"] = self.format_logprobs(choice)
        if not self.is_chat:
            body["text"] = choice.unsent_text
        elif not self.request.stream:
            body["message"] = {"role": "assistant", "content": choice.unsent_text}
        else:
            body["delta"] = {"content": choice.unsent_text}
            if choice.token_count == 1:
                body["delta"]["role"] = "assistant"
        choice.unsent_text, choice.unsent_tokens = "", []
        return body

    def format_token(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        data = get_token_bytes(self.tokenizer, token_id)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob or 0.0, -9999.0), "bytes": list(data)}

    def format_logprobs(self, choice: ChoiceState) -> dict[str, Any] | None:
        if self.request.get_top_logprob_count() is None:
            return None
        entries: list[dict[str, Any]] = []
        for token in choice.unsent_tokens:
            top = [self.format_token(*alternative) for alternative in token.alternatives]
            entries.append(self.format_token(token.id, token.logprob) | {"top_logprobs": top})
        if self.is_chat:
            return {"content": entries}
        offsets, top_logprobs = [], []
        for entry in entries:
            offsets.append(choice.text_offset)
            # Count characters by skipping UTF-8 continuation bytes.
            choice.text_offset += sum(not 128 <= byte < 192 for byte in entry["bytes"])
            candidates = [*reversed(entry["top_logprobs"]), entry]
            top_logprobs.append({item["token"]: item["logprob"] for item in candidates})
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

    def get_usage(self) -> dict[str, Any]:
        completion_tokens = sum(choice.token_count for choice in self.choices)
        cached_tokens = sum(sequence.cached for sequence in self.sequences[:: self.request.n])
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self.prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
