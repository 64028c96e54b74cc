"""`export`: convert a model to the Hugging Face, GGUF or PEFT format."""

from langur_gpt.cli.args import ExportArgs
from langur_gpt.cli.common import print_json
from langur_gpt.errors import UserError
from langur_gpt.formats import export_model


def run(options: ExportArgs) -> None:
    if options.precision and options.format != "gguf":
        raise UserError("--precision requires --format gguf. The other formats are always fp32.")
    precision = options.precision or "f16"
    path = export_model(options.model, options.out, options.format, precision, options.base)
    if options.json:
        print_json({"format": options.format, "out": str(path)})
    else:
        print(path)
