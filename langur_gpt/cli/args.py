"""Each command's options. Fields with help text are flags. `TrainArgs` is defined in planning."""

from dataclasses import dataclass, field
from typing import Any

from langur_gpt.inference.sampling_params import SamplingParams
from langur_gpt.planning import options as train_options
from langur_gpt.planning.options import CommonArgs, DataArgs, TrainArgs, string_option
from options import Options, UserError, option

MODEL_HELP = "a checkpoint, a run directory, a Hugging Face directory or a hub id"


def sampling_option(name: str, default: Any) -> Any:
    """Return the `SamplingParams` field `name` with another default."""
    return field(default=default, metadata=SamplingParams.__dataclass_fields__[name].metadata)


def precision_option() -> Any:
    return option("auto", "precision of the weights", choices=(*train_options.PRECISIONS, "int8"))


@dataclass
class ModelArgs(CommonArgs):
    model: str = string_option("MODEL", MODEL_HELP, "checkpoints/model.pt", nargs="?")
    base: str | None = string_option("MODEL", "an adapter's base model, if it has moved")
    allow_modified_code: bool = option(False, train_options.ALLOW_MODIFIED_CODE_HELP)


@dataclass
class GenerationArgs(SamplingParams, ModelArgs):
    temperature: float = sampling_option("temperature", 0.8)
    top_k: int | None = sampling_option("top_k", 50)
    precision: str = precision_option()
    system: str | None = string_option("TEXT", "system prompt for chat")
    stop: list[str] | None = string_option("TEXT", "stop string; may be repeated")
    draft: str | None = string_option("MODEL", "draft model for speculative decoding")


@dataclass
class GenerateArgs(GenerationArgs):
    """generate completions for prompts"""

    prompt: list[str] | None = string_option("TEXT", "may be repeated [the run's example prompts]")
    prompt_file: str | None = string_option(
        "FILE", "one prompt per line, or a tabular file; - for standard input"
    )
    prompt_column: str | None = string_option("NAME", "column with the prompt")
    encoding: str = string_option("NAME", "encoding of the prompt file", "utf-8")
    data: str | None = string_option(
        "FILE", "complete each row of this CSV, JSON, JSONL or Parquet file", once=True
    )
    out: str | None = string_option("FILE.jsonl", "new file for those rows and their completions")
    samples: int = option(1, "completions per prompt", 1)
    chat: bool | None = option(None, "apply the chat template [for a chat model]")

    def complete(self) -> None:
        train_options.check_encoding(self.encoding)
        if bool(self.data) != bool(self.out):
            raise UserError("--data FILE and --out FILE.jsonl require each other. Pass both.")
        if self.data and (self.prompt or self.prompt_file):
            raise UserError("--data supplies the prompts. Omit --prompt and --prompt-file.")
        if self.logprobs and not (self.json or self.out):
            raise UserError("--logprobs requires JSON output. Pass --json.")


@dataclass
class ChatArgs(GenerationArgs):
    """chat with a model interactively"""

    temperature: float = sampling_option("temperature", 0.6)
    max_new_tokens: int = option(512, "max tokens per completion", 0, 2**24)
    context: int = option(4096, "max tokens of chat history", 2)
    json: bool = False


@dataclass
class EvalArgs(ModelArgs, DataArgs):
    """evaluate a model on text, preference pairs or tasks"""

    data: str | None = string_option("SRC", train_options.SOURCE_HELP, once=True)
    metric: str | None = string_option(
        f"choice|{train_options.METRIC_METAVAR}",
        "complete each task, and score it with this metric",
    )
    task: list[str] | None = string_option("NAME", "lm-eval task or YAML file; may be repeated")
    limit: int | None = option(None, "evaluate only the first N tasks", 1)
    out: str | None = string_option("FILE.jsonl", "new file for each completion and its score")
    max_new_tokens: int = option(128, "max tokens per completion", 1, 2**24)
    temperature: float = option(0.0, "sampling temperature; 0 is greedy decoding")
    seed: int = option(0, "sampling seed")
    stop: list[str] | None = string_option("TEXT", "stop string; may be repeated")
    chat: bool | None = option(None, "apply the chat template to tasks [for a chat model]")
    system: str | None = string_option("TEXT", "system prompt for tasks")
    reference: str | None = string_option(
        "MODEL", "reference model for preference pairs [the base of a DPO model]"
    )
    precision: str = precision_option()
    context: int | None = option(None, "window length [max_seq_len, up to 1024; --task: 2048]")
    stride: int | None = option(None, "tokens between window starts [--context]")

    def complete(self) -> None:
        super().complete()
        if bool(self.data) == bool(self.task):
            raise UserError("Pass exactly one of --data and --task.")
        metric_flags, text_flags = ["out", "temperature", "stop"], ["stride", "reference"]
        if not self.task:
            metric_flags += ["limit", "system", "chat"]
            text_flags += ["context"]
        for name in metric_flags:
            if getattr(self, name) and not self.metric:
                raise UserError(f"--{name} applies only to tasks. Pass --metric.")
        for name in text_flags:
            if getattr(self, name) and (self.metric or self.task):
                raise UserError(
                    f"--{name} applies to text or preference pairs, not tasks. Omit it."
                )
        if self.metric and self.task:
            raise UserError("An lm-eval --task defines its metrics. Omit --metric.")


@dataclass
class ServeArgs(ModelArgs):
    """serve an OpenAI-compatible HTTP API"""

    host: str = string_option("ADDRESS", "address to listen on", "127.0.0.1")
    port: int = option(8000, "port to listen on; 0 for any free port", 0, 65535)
    api_key: str | None = string_option("KEY", "required API key [$LANGUR_GPT_API_KEY]")
    batch_size: int = option(16, "max sequences decoded concurrently", 1, 1024)
    max_queue: int = option(256, "max sequences queued beyond --batch-size")
    context: int = option(2048, "max context length in tokens", 2)
    precision: str = precision_option()
    compile: str = sampling_option("compile", "auto")
    json: bool = False


@dataclass
class ExportArgs(ModelArgs):
    """export a model for transformers, llama.cpp or peft"""

    format: str = option(None, "output format", choices=("hf", "gguf", "peft"), required=True)
    out: str = string_option("PATH", "a new directory, or for gguf a new file", required=True)
    precision: str | None = option(None, "precision of GGUF weights [f16]", choices=("f16", "q8_0"))
    device: str = "cpu"
    allow_modified_code: bool = False  # no flag: the export would differ from the saved model


@dataclass
class InspectArgs(ModelArgs):
    """list a model's layers, and plot their activations for a prompt"""

    prompt: str | None = string_option("TEXT", "also plot the forward pass on this prompt")
    layer: int = option(0, "layer whose attention heads are plotted in detail")
    out: str = string_option("DIR", "output directory for the plots", "inspection")


@dataclass
class PlotArgs(Options):
    """compare runs in a plot and a table"""

    runs: list[str] = string_option("RUN", "run directories, or their metrics.jsonl", nargs="+")
    out: str = string_option("FILE", "output image", "loss_curves.png")
    x: str = option("step", "quantity on the x-axis", choices=("step", "tokens", "time"))


COMMANDS: dict[str, type[Options]] = {
    "train": TrainArgs,
    "generate": GenerateArgs,
    "chat": ChatArgs,
    "serve": ServeArgs,
    "eval": EvalArgs,
    "export": ExportArgs,
    "inspect": InspectArgs,
    "plot": PlotArgs,
}
