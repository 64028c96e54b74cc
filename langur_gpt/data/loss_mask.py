"""Split a conversation into prompts, which the loss masks, and completions, which it scores.

Each completion follows the exact prompt that inference would render for it, even if the chat
template rewrites that turn once later turns follow it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from langur_gpt.data.chat_formats import Conversation, Message, create_message, is_scored
from langur_gpt.errors import UserError
from tokenizer import Tokenizer

PLACEHOLDER = "\U0010fffc"  # a private-use character, rendered to locate a message's content
COMPLETIONS_PER_WINDOW = 8


class Renderer(Protocol):
    tokenizer: Tokenizer

    def render(self, messages: list[Message], add_generation_prompt: bool = False) -> str: ...
    def escape_special_tokens(self, value: Any) -> Any: ...


class Exchange(NamedTuple):
    prompt: str  # if `is_continuation`, only the text after the previous exchange
    completion: str  # includes the end-of-turn token
    is_continuation: bool


def get_common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:  # the common case needs no Python loop
        return length
    return next(i for i in range(length) if first[i] != second[i])


def contains_ignoring_whitespace(text: str, substring: str) -> bool:
    return substring in text or "".join(substring.split()) in "".join(text.split())


def compile_token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Capture any of `tokens`, longest first. With no tokens, the pattern never matches."""
    alternatives = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")


class CompletionSplitter:
    """`default_end_token` ends completions if the template has no end-of-turn token."""

    def __init__(self, template: Renderer, default_end_token: str) -> None:
        self.render, self.escape = template.render, template.escape_special_tokens
        tokenizer, user_message = template.tokenizer, create_message("user", "a")
        prompt = self.render([user_message], add_generation_prompt=True)
        text = self.render([user_message, create_message("assistant", PLACEHOLDER)])
        if PLACEHOLDER not in text:
            raise UserError("The model's chat template does not render assistant messages.")
        # The template puts `prefix` and `suffix` around the content of an assistant message.
        before, _, self.suffix = text.partition(PLACEHOLDER)
        self.prefix = before[get_common_prefix_length(prompt, before) :]
        match = compile_token_pattern(tokenizer.special_ids).search(self.suffix)
        match = match or compile_token_pattern(tokenizer.added_ids).search(self.suffix)
        self.end_of_turn_token = match[0] if match else None
        self.default_end_token = default_end_token
        special_ids, stop_ids = tokenizer.special_ids, tokenizer.stop_ids
        self.stop_tokens = tuple(token for token, i in special_ids.items() if i in stop_ids)
        self.ignored_fields: set[str] = set()  # present in the data, but not rendered

    def render_completion(self, conversation: Conversation, prompt: str) -> str:
        """Return the text that the last message appends to `prompt`."""
        *history, message = conversation
        full_text = self.render(conversation)
        if full_text.startswith(prompt):
            text = full_text[len(prompt) :]
        else:
            probe = conversation.with_messages([*history, create_message("assistant", PLACEHOLDER)])
            before = self.render(probe).partition(PLACEHOLDER)[0].removesuffix(self.prefix)
            text = full_text[get_common_prefix_length(full_text, before) :]
        content = self.escape(message["content"])
        # A prompt may end with an opening tag such as <think>, which must not be repeated.
        match = re.search(r"(<[^<>]+>)(\s*)\Z", prompt[-40:])
        tag, whitespace = match.groups() if match else ("", "")
        repeats_tag = tag and content.lstrip().startswith(tag)
        if repeats_tag or not contains_ignoring_whitespace(text, content):
            # The template may have stripped the reasoning, so insert the content verbatim.
            probe = conversation.with_messages([*history, message | {"content": PLACEHOLDER}])
            leading_spaces = text.removesuffix(text.lstrip(" "))
            text = leading_spaces + content + self.render(probe).partition(PLACEHOLDER)[2]
        if tag and text.lstrip().startswith(tag):
            text = text.lstrip().removeprefix(tag).removeprefix(whitespace)
        reasoning = self.escape(message.get("reasoning_content", ""))
        if not contains_ignoring_whitespace(text, reasoning):
            self.ignored_fields.add("reasoning_content")
        return self.terminate_completion(text)

    def terminate_completion(self, text: str) -> str:
        """Make `text` end with the end-of-turn token or another stop token."""
        if self.end_of_turn_token and text.endswith(self.suffix):
            return text.removesuffix(self.suffix.partition(self.end_of_turn_token)[2])
        if text.rstrip().endswith(self.stop_tokens):  # tool calls may use a different one
            return text.rstrip()
        return text.removesuffix(self.suffix) + (self.end_of_turn_token or self.default_end_token)

    def check_tools(self, conversation: Conversation) -> None:
        """Raise if the template drops tool calls or results, which the model would never see."""
        function = {"name": PLACEHOLDER, "arguments": "{}"}
        call = {"id": "abcdefghi", "type": "function", "function": function}
        overrides: Message = {
            "tool_calls": {"tool_calls": [call]},
            "tool": {"content": PLACEHOLDER},
        }
        for kind, override in overrides.items():
            indices = [i for i, m in enumerate(conversation) if kind in m or m["role"] == kind]
            for index in indices[:1]:
                messages = [*conversation[:index], conversation[index] | override]
                if PLACEHOLDER not in self.render(conversation.with_messages(messages)):
                    raise UserError(
                        f"The model's chat template does not render {kind!r} messages. "
                        "Remove them, or use a model whose template supports tools."
                    )
        if conversation.tools and self.render(conversation) == self.render(list(conversation)):
            self.ignored_fields.add("tools")

    def split_with_full_history(self, conversation: Conversation) -> Iterator[Exchange]:
        """Render all earlier messages for each completion, in quadratic time."""
        previous_text = ""
        for index in get_scored_indices(conversation):
            history = conversation.with_messages(conversation[:index])
            prompt = self.render(history, add_generation_prompt=True)
            history.append(conversation[index])
            completion = self.render_completion(history, prompt)
            if not previous_text and conversation[0]["role"] == "system":
                system_prompt = self.escape(conversation[0]["content"])
                if not contains_ignoring_whitespace(prompt, system_prompt):
                    self.ignored_fields.add("system")
            is_continuation = bool(previous_text) and prompt.startswith(previous_text)
            yield Exchange(prompt.removeprefix(previous_text), completion, is_continuation)
            previous_text = prompt + completion

    def split_exchanges(self, conversation: Conversation) -> Iterable[Exchange]:
        """Render a long conversation in overlapping windows, in linear time.

        Falls back to the full history if the windows do not concatenate to the same text.
        """
        self.check_tools(conversation)
        scored = get_scored_indices(conversation)
        if len(scored) <= COMPLETIONS_PER_WINDOW:
            return self.split_with_full_history(conversation)
        system = [message for message in conversation[:1] if message["role"] == "system"]
        window = conversation.with_messages(conversation[: scored[0] + 1])
        exchanges = list(self.split_with_full_history(window))
        for offset in range(0, len(scored) - 1, COMPLETIONS_PER_WINDOW):
            overlap, *new_indices = scored[offset : offset + COMPLETIONS_PER_WINDOW + 1]
            user_indices = (i for i in range(overlap, -1, -1) if conversation[i]["role"] == "user")
            start = next(user_indices, len(system))
            window = conversation.with_messages(system + conversation[start : new_indices[-1] + 1])
            exchanges += list(self.split_with_full_history(window))[-len(new_indices) :]
        history = conversation.with_messages(conversation[: scored[-1]])
        prompt = self.render(history, add_generation_prompt=True)
        text = "".join(exchange.prompt + exchange.completion for exchange in exchanges)
        if text == prompt + exchanges[-1].completion:
            return exchanges
        return self.split_with_full_history(conversation)


def get_scored_indices(conversation: Conversation) -> list[int]:
    """The first message has no prompt, so it is never scored."""
    return [i for i in range(1, len(conversation)) if is_scored(conversation[i])]
