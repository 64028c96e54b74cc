"""A behavioral check of a tokenizer: the ids that it gives for a fixed text."""

from contextlib import suppress

from langur_gpt.file_utils import compute_digest
from tokenizer import CharTokenizer, Tokenizer

# Checkpoints store the digest, so this text must never change. It has only long-established
# characters, whose Unicode properties are the same in every library version.
PROBE_TEXT = (
    "The QUICK brown fox isn't McDonald's; we'll pay $1,234.50 (67890%) in 2024!\n\n"
    '    def f(x_1):\n\t\treturn {"a": [x_1 ** 2]}  # why?...   yes -- <b>no</b> \n'
    "Caf\u00e9 cafe\u0301 STRA\u00dfE \u0416\u0443\u043a \u732b\uff0c\u306d\u3053 "
    "\u201c\ufb01n\u201d\u00a0\u00b2 \U0001f600 the end."
)


def try_encode(tokenizer: Tokenizer, text: str) -> list[int] | None:
    with suppress(Exception):  # a subclass may raise any error for text outside its vocabulary
        return [int(token_id) for token_id in tokenizer.encode(text)]
    return None


def get_probe_text(tokenizer: Tokenizer) -> str:
    """Return `PROBE_TEXT`, restricted to the characters that `tokenizer` can encode."""
    if isinstance(tokenizer, CharTokenizer):
        characters = "".join(tokenizer.state["characters"])
        return "".join(filter(characters.__contains__, PROBE_TEXT)) + characters
    if try_encode(tokenizer, PROBE_TEXT) is not None:
        return PROBE_TEXT
    return "".join(char for char in PROBE_TEXT if try_encode(tokenizer, char) is not None)


def compute_tokenizer_probe(tokenizer: Tokenizer) -> str:
    """Return a digest of the ids of the probe text. It depends on nothing but those ids."""
    return compute_digest(try_encode(tokenizer, get_probe_text(tokenizer)))
