"""Exporting a model. The output is written atomically, and never overwrites anything."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from langur_gpt.errors import UserError
from langur_gpt.file_utils import rename_with_retry
from langur_gpt.formats.compatibility import check_exportable, iterate_matching_weights
from langur_gpt.formats.gguf_writer import write_gguf
from langur_gpt.formats.hf_io import write_hf
from langur_gpt.formats.loader import open_model
from langur_gpt.formats.peft_io import write_peft
from langur_gpt.nn.empty_init import build_empty_model


def export_model(
    source: str | Path,
    out: str | Path,
    format: str = "hf",
    precision: str = "f16",
    base: str | None = None,
) -> Path:
    """`format` is hf, gguf or peft. `precision`, f16 or q8_0, is for gguf."""
    from safetensors import SafetensorError

    if format not in ("hf", "gguf", "peft") or precision not in ("f16", "q8_0"):
        raise UserError(
            f"Cannot export as {format} ({precision}). Choose hf, peft, or gguf with f16 or q8_0."
        )
    out = Path(out).expanduser().absolute()
    if os.path.lexists(out) and not (format != "gguf" and out.is_dir() and not any(out.iterdir())):
        raise UserError(f"{out} already exists. Choose another --out, or remove it.")
    model = open_model(source, base)
    empty_model = build_empty_model(model.config)
    check_exportable(model, empty_model)
    model = replace(model, weights=partial(iterate_matching_weights, model, empty_model, False))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as temporary_directory:
        temporary_path = Path(temporary_directory) / out.name
        try:
            if format == "gguf":
                write_gguf(model, temporary_path, precision)
            else:
                (write_hf if format == "hf" else write_peft)(model, temporary_path)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot write {out}: {error}. Free some disk space, or choose another --out."
            ) from error
        if out.is_dir():
            out.rmdir()  # fails unless it is still empty
        elif os.path.lexists(out):
            raise UserError(f"{out} appeared during the export. Choose another --out.")
        rename_with_retry(os.rename, temporary_path, out)
    return out
