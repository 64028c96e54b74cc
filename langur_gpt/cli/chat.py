"""`chat`: an interactive conversation in the terminal."""

import sys
from contextlib import suppress

from langur_gpt.cli.args import ChatArgs
from langur_gpt.cli.common import get_generation_kwargs, load_model_from_args
from langur_gpt.errors import UserError
from langur_gpt.inference.chat import Chat
from langur_gpt.logging_utils import escape_control_characters, log_info

HELP_TEXT = "/reset clears the history, /system TEXT sets the system prompt, /quit or Ctrl-D exits."


def run(args: ChatArgs) -> None:
    model, stored = load_model_from_args(args)
    kwargs = get_generation_kwargs(args, stored)
    chat = Chat(model, stored.tokenizer, args.system, args.context, **kwargs)
    if is_interactive := sys.stdin.isatty():
        with suppress(ImportError):  # the Windows console has built-in line editing
            import readline  # noqa: F401
        log_info(HELP_TEXT)
    if not stored.supports_chat:
        log_info("Note: the model was not trained on conversations, so it only continues text.")
    while True:
        try:
            line = input("> " if is_interactive else "").encode().decode("utf-8-sig").strip()
        except EOFError:
            return
        except UnicodeError as error:
            raise UserError(f"The input is not {sys.stdin.encoding} text. Convert it.") from error
        command, _, argument = line.partition(" ")
        if command in ("/quit", "/exit"):
            return
        if command in ("/reset", "/system"):
            chat.reset(argument if command == "/system" else None)
            log_info("Started a new conversation.")
        elif command == "/help":
            log_info(HELP_TEXT)
        elif line:
            print_reply(chat, line, is_interactive)


def print_reply(chat: Chat, message: str, is_interactive: bool) -> None:
    previously_dropped = chat.dropped
    try:
        for text in chat.reply(message):
            print(escape_control_characters(text), end="", flush=True)
    except (KeyboardInterrupt, UserError) as error:  # abort the reply, keep the conversation
        if not is_interactive:
            raise
        log_info(str(error))
    print(flush=True)
    if chat.dropped > previously_dropped:
        log_info("(The context is full, so the oldest turns were dropped.)")
