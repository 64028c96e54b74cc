"""`generate`: generate completions for prompts."""

import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from langur_gpt.cli.args import GenerateArgs
from langur_gpt.cli.batch_generate import generate_for_records
from langur_gpt.cli.common import get_generation_kwargs, load_model_from_args, print_json
from langur_gpt.data import chat_formats
from langur_gpt.data.chat_formats import Conversation, Message, RecordReader
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.data.prompt_dataset import parse_prompt_record
from langur_gpt.data.readers import RECORD_FORMATS, Columns, normalize_column_name, read_records
from langur_gpt.errors import UserError
from langur_gpt.file_utils import decode_blocks, get_file_format, read_blocks
from langur_gpt.inference.text import Chunk, Prompt, generate, repeat_prompts, stream
from langur_gpt.logging_utils import escape_control_characters, log_info


def read_record_prompts(path: Path, args: GenerateArgs) -> Iterator[Conversation]:
    """Yield each record's conversation without its final completion."""
    column = args.prompt_column and normalize_column_name(args.prompt_column)
    reader = RecordReader(Columns(prompt=column))
    alternatives = sorted(chat_formats.PROMPT_OR_MESSAGE_COLUMNS)
    for location, record in read_records(path, args.encoding, column or "text", alternatives):
        yield parse_prompt_record(reader, location, record).messages


def read_prompts(args: GenerateArgs) -> list[list[Message]]:
    """Return the prompts from --prompt and --prompt-file, each as a conversation."""
    texts, file_name = args.prompt or [], args.prompt_file
    if texts == ["-"]:
        texts, file_name = [], "-"
    prompts = [[chat_formats.create_message("user", text)] for text in texts]
    if not file_name:
        return prompts
    path, source = Path(file_name), "Standard input" if file_name == "-" else file_name
    if get_file_format(path) in RECORD_FORMATS:
        prompts += read_record_prompts(path, args)
    else:
        if file_name == "-":
            text = "".join(decode_blocks(sys.stdin.buffer, source, args.encoding))
        else:
            text = "".join(read_blocks(path, args.encoding))
        lines = filter(str.strip, text.split("\n"))
        prompts += [[chat_formats.create_message("user", line)] for line in lines]
    if len(prompts) == len(texts):
        raise UserError(f"{source} contains no prompts. Provide one per line.")
    return prompts


def print_completions(chunks: Iterator[Chunk], headings: list[str]) -> int:
    """Stream the first unfinished completion and buffer later ones. Return the token count."""
    buffers = [[heading] for heading in headings]
    finished, current, token_count = set(), 0, 0
    for chunk in chunks:
        token_count += 1
        buffers[chunk.row].append(chunk.text)
        if chunk.finish:
            finished.add(chunk.row)
        while current < len(buffers):
            print(escape_control_characters("".join(buffers[current])), end="", flush=True)
            buffers[current] = []
            if current not in finished:
                break
            current += 1
            print("\n---" if current < len(buffers) else "")
    for buffer in buffers[current:]:  # --max-new-tokens 0 produces no chunks
        print(escape_control_characters("".join(buffer)))
    return token_count


def run(args: GenerateArgs) -> None:
    if args.data:
        return generate_for_records(args)
    conversations = read_prompts(args)
    texts = [turns[-1]["content"] for turns in conversations]
    model, stored = load_model_from_args(args)
    tokenizer, kwargs = stored.tokenizer, get_generation_kwargs(args, stored)
    prompts: list[Prompt] = [*(texts or stored.info.get("prompts") or [""])]
    headings = [p if isinstance(p, str) else tokenizer.decode(p) for p in prompts]
    has_context = args.system is not None or any(len(turns) > 1 for turns in conversations)
    default_chat = has_context or stored.info.get("conversations")
    if texts and (default_chat if args.chat is None else args.chat):
        template = ChatTemplate(tokenizer)
        for turns in conversations:
            if args.system is not None and turns[0]["role"] != "system":
                turns.insert(0, chat_formats.create_message("system", args.system))
        prompts = [template.encode(turns, add_generation_prompt=True) for turns in conversations]
        headings = [f"{text}\n" for text in texts]

    start_time = time.perf_counter()
    if args.json:
        results = generate(model, tokenizer, prompts, samples=args.samples, **kwargs)
        speed = sum(len(result.ids) for result in results) / (time.perf_counter() - start_time)
        pairs = zip(results, repeat_prompts(texts or headings, args.samples), strict=True)
        rows = [asdict(result) | {"prompt": prompt} for result, prompt in pairs]
        print_json({"results": rows, "tokens_per_second": speed})
    else:
        chunks = stream(model, tokenizer, prompts, samples=args.samples, **kwargs)
        token_count = print_completions(chunks, repeat_prompts(headings, args.samples))
        speed = token_count / (time.perf_counter() - start_time)
        log_info(f"{token_count:,} tokens, {speed:,.0f} tokens/s")
