"""A conversation with a model, with a KV cache that persists across turns."""

from collections.abc import Iterator
from typing import Any

from gpt import GPT
from langur_gpt.data.chat_formats import Message
from langur_gpt.data.chat_template import ChatTemplate, add_turn_end_stop_ids
from langur_gpt.errors import UserError
from langur_gpt.inference.model_runner import ModelRunner
from langur_gpt.inference.text import stream
from tokenizer import Tokenizer


class Chat:
    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        system: str | None = None,
        context: int = 4096,
        **settings: Any,
    ) -> None:
        tokenizer = add_turn_end_stop_ids(tokenizer)
        self.model, self.tokenizer, self.template = model, tokenizer, ChatTemplate(tokenizer)
        self.settings: dict[str, Any] = {"max_new_tokens": 512} | settings
        self.runner = ModelRunner(model, 1, context, self.settings.get("use_cache", True))
        self.system: list[Message] = []
        self.messages: list[Message] = []
        self.dropped = 0  # messages that no longer fit, and are omitted from the prompt
        self.reset(system)

    def reset(self, system: str | None = None) -> None:
        """Clear the conversation. The system prompt stays, unless a new one is given."""
        self.messages, self.dropped = [], 0
        if system is not None:
            self.system = [{"role": "system", "content": system}] if system else []

    def build_prompt(self, message: Message) -> list[int]:
        """The system prompt, as many recent turns as leave room for a completion, and `message`."""
        context = self.runner.context
        max_prompt_length = context - min(self.settings["max_new_tokens"], context // 4)
        for dropped in range(self.dropped, len(self.messages) + 1, 2):
            messages = [*self.system, *self.messages[dropped:], message]
            ids = self.template.encode(messages, add_generation_prompt=True)
            if dropped == len(self.messages):  # no history is left to drop
                limit = max(max_prompt_length, context - 1)
            elif dropped == self.dropped:
                limit = max_prompt_length
            else:  # dropping a turn invalidates the cache, so drop enough for several turns
                limit = int(0.6 * max_prompt_length)
            if len(ids) <= limit:
                self.dropped = dropped
                return ids
        raise UserError(
            f"The prompt has {len(ids)} tokens, and the context is {context}. Shorten the message."
        )

    def reply(self, text: str) -> Iterator[str]:
        """Stream the reply. If it is interrupted, the partial reply stays in the history."""
        message, reply = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        ids = self.build_prompt(message)
        self.messages += [message, reply]
        for chunk in stream(self.model, self.tokenizer, [ids], runner=self.runner, **self.settings):
            reply["content"] += chunk.text
            yield chunk.text
