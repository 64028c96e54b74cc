"""Model serialization: checkpoints, Hugging Face directories, GGUF and PEFT."""

from langur_gpt.formats.exporting import export_model
from langur_gpt.formats.loader import load_model
from langur_gpt.formats.saving import save_model

__all__ = ["export_model", "load_model", "save_model"]
