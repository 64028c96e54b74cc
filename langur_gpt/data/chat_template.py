"""Render a conversation with the model's chat template, and encode it for inference or training."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from datetime import date, datetime
from functools import cached_property, partial
from typing import Any, NoReturn

from langur_gpt.data.chat_formats import Conversation, Message, create_message
from langur_gpt.data.loss_mask import CompletionSplitter, compile_token_pattern
from langur_gpt.errors import UserError, summarize_error
from tokenizer import END_OF_TEXT, BPETokenizer, Tokenizer

# For models without a template. It needs no new token: a completion ends with the end-of-text
# token, which the model already predicts. The generation prompt ends with a newline, because a
# trailing space would belong to the next token.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:\n{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
ESCAPE_CHARACTER = "\U0010fffd"  # private-use; breaks up special tokens in message content


def get_chat_template(tokenizer: Tokenizer) -> str:
    if template := tokenizer.state.get("chat_template"):
        return str(template)
    return ("" if tokenizer.bos_id is None else "{{ bos_token }}") + DEFAULT_TEMPLATE


def get_export_template(tokenizer: Tokenizer) -> str:
    """Embed the default system prompt in the template: export formats have no field for it."""
    if "system" not in tokenizer.state:
        return get_chat_template(tokenizer)
    system = json.dumps([create_message("system", tokenizer.state["system"])], ensure_ascii=False)
    return (
        "{%- if messages[0]['role'] != 'system' %}"
        f"{{%- set messages = {system} + messages %}}"
        "{%- endif %}" + get_chat_template(tokenizer)
    )


def get_completion_end_id(tokenizer: Tokenizer) -> int:
    """Return the EOS id: the end of a turn in a chat model, otherwise the end of a document."""
    eos_token = get_special_token_names(tokenizer)["eos_token"]
    return int(tokenizer.state.get("end_id", tokenizer.added_ids.get(eos_token, tokenizer.eot_id)))


def get_special_token_names(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the values of the template variables `eos_token` and `bos_token`."""
    eos_token = tokenizer.decode([tokenizer.eot_id]) or END_OF_TEXT
    defaults = {"eos_token": eos_token, "bos_token": tokenizer.decode([tokenizer.start_id])}
    return {name: tokenizer.state.get(name, token) for name, token in defaults.items()}


def raise_template_error(message: str) -> NoReturn:
    raise UserError(f"The model's chat template rejected this conversation: {message}")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, today: date | None = None) -> None:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        self.tokenizer = tokenizer
        self.special_token_pattern = compile_token_pattern(tokenizer.special_ids)
        # A downloaded template is untrusted code, so it runs in a sandbox.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        jinja.globals["raise_exception"] = raise_template_error
        jinja.globals["strftime_now"] = (today or datetime.now()).strftime
        jinja.globals.update(get_special_token_names(tokenizer), documents=None)
        # `generation` tags only mark completions, which CompletionSplitter locates without them.
        source = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", get_chat_template(tokenizer))
        source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
        try:
            self.template = jinja.from_string(source)
        except TemplateError as error:
            reason = summarize_error(error)
            raise UserError(f"The model's chat template is not valid: {reason}.") from error

    @cached_property
    def completion_splitter(self) -> CompletionSplitter:
        end_token = self.tokenizer.decode([get_completion_end_id(self.tokenizer)])
        return CompletionSplitter(self, end_token)

    def escape_special_tokens(self, value: Any) -> Any:
        """Return a copy of `value` in which special tokens will be encoded as plain text."""
        if isinstance(value, dict):
            return {key: self.escape_special_tokens(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_special_tokens(item) for item in value]
        if isinstance(value, str):
            pattern = self.special_token_pattern
            return pattern.sub(lambda m: m[0][0] + ESCAPE_CHARACTER + m[0][1:], value)
        return value

    def render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """With `add_generation_prompt`, append the text that opens the next assistant message."""
        tools = getattr(messages, "tools", None)
        variables = {"add_generation_prompt": add_generation_prompt, "tools": tools}
        default_system = self.tokenizer.state.get("system")
        if default_system and messages[0]["role"] != "system":
            messages = [create_message("system", default_system), *messages]
        messages = self.escape_special_tokens(messages)
        for message in messages:
            if "reasoning_content" in message:  # templates use either key
                message["thinking"] = message["reasoning_content"]
        parsed_text = self.render_with_parsed_arguments(messages, variables)
        try:
            text = self.template.render(messages=messages, **variables)
        except Exception as error:  # a template can raise any exception
            if parsed_text:
                return parsed_text
            if isinstance(error, UserError):
                raise
            raise_template_error(summarize_error(error))
        if parsed_text and "".join(parsed_text.split()) != "".join(text.split()):
            return parsed_text
        return text

    def render_with_parsed_arguments(
        self, messages: list[Message], variables: dict[str, Any]
    ) -> str | None:
        """Parse tool-call arguments given as JSON strings, which most templates would quote again.

        Returns None if there are none, or if the template expects strings.
        """
        if not any("tool_calls" in message for message in messages):
            return None
        messages = deepcopy(messages)
        calls = [call["function"] for m in messages for call in m.get("tool_calls", ())]
        with suppress(Exception):
            calls = [call for call in calls if isinstance(call.get("arguments"), str)]
            for call in calls:
                call["arguments"] = json.loads(call["arguments"] or "{}")
            text = self.template.render(messages=messages, **variables)
            if calls and not any(c["arguments"] and repr(c["arguments"]) in text for c in calls):
                return text
        return None

    def encode_rendered(self, rendered: str) -> list[int]:
        """Encode the template's special tokens as such, and escaped ones as plain text."""
        if isinstance(self.tokenizer, BPETokenizer) and ESCAPE_CHARACTER not in rendered:
            return self.tokenizer.encode_with_special_tokens(rendered)
        ids = []
        for index, part in enumerate(self.special_token_pattern.split(rendered)):
            if index % 2:  # `split` puts the matches at odd indices
                ids.append(self.tokenizer.special_ids[part])
            else:
                ids += self.tokenizer.encode(part.replace(ESCAPE_CHARACTER, ""))
        return ids

    def encode(self, messages: list[Message], add_generation_prompt: bool = False) -> list[int]:
        return self.encode_rendered(self.render(messages, add_generation_prompt))

    def encode_continuation(self, prefix: str, prefix_ids: list[int], text: str) -> list[int]:
        """Return the ids that `text` appends to `prefix_ids`. No token spans the boundary."""
        ids = self.encode_rendered(prefix + text)
        if ids[: len(prefix_ids)] == prefix_ids:
            return ids[len(prefix_ids) :]
        for separator in "\n1":  # some tokenizers prepend a space to text that has no prefix
            prefix_ids = self.encode_rendered(separator)
            ids = self.encode_rendered(separator + text)
            if ids[: len(prefix_ids)] == prefix_ids:
                return ids[len(prefix_ids) :]
        return self.encode_rendered(text)

    def encode_for_training(
        self, messages: list[Message]
    ) -> Iterator[tuple[list[int], list[bool]]]:
        """Yield ids and a loss mask that is true for completions and their end-of-turn tokens.

        Yields one example, or one per completion if the template rewrites earlier turns.
        """
        ids: list[int] = []
        loss_mask: list[bool] = []
        conversation = Conversation(messages, getattr(messages, "tools", None))
        exchanges = self.completion_splitter.split_exchanges(conversation)
        for prompt, completion, is_continuation in exchanges:
            if ids and not is_continuation:
                yield ids, loss_mask
                ids, loss_mask = [], []
            end_token = self.tokenizer.decode(ids[-1:])  # left context that no token merges with
            prompt_ids = self.encode_rendered(end_token + prompt)
            completion_ids = self.encode_continuation(end_token + prompt, prompt_ids, completion)
            if ids:
                prompt_ids = prompt_ids[len(self.encode_rendered(end_token)) :]
            ids += prompt_ids + completion_ids
            loss_mask += [False] * len(prompt_ids) + [True] * len(completion_ids)
        if ids:
            yield ids, loss_mask


def add_turn_end_stop_ids(tokenizer: Tokenizer) -> Tokenizer:
    """Add the template's end-of-turn token to the stop tokens, where the model omits it."""
    if tokenizer.state.get("chat_template") and "end_id" not in tokenizer.state:
        with suppress(UserError):  # an invalid template is reported when it is used
            end_token = ChatTemplate(tokenizer).completion_splitter.end_of_turn_token
            end_id = tokenizer.added_ids.get(end_token or "")
            if end_id not in (None, get_completion_end_id(tokenizer)):
                stop_ids = sorted({end_id, *tokenizer.stop_ids})
                return tokenizer.with_state(end_id=end_id, stop_ids=stop_ids)
    return tokenizer
