"""`inspect`: summarize a model's layers, and trace a prompt through them."""

from dataclasses import asdict
from typing import Any

from langur_gpt.cli.args import InspectArgs
from langur_gpt.cli.common import print_json
from langur_gpt.formats.loader import open_model
from langur_gpt.formats.model_builder import build_model
from langur_gpt.inspection import describe_layers, draw_trace, trace
from langur_gpt.logging_utils import escape_control_characters, log_info
from langur_gpt.runtime.device import choose_device


def run(args: InspectArgs) -> None:
    stored = open_model(args.model, args.base)
    layers = describe_layers(stored.config)
    result: dict[str, Any] = {
        "layers": [asdict(layer) for layer in layers],
        "parameters": sum(layer.parameters for layer in layers),
        "flops_per_token": sum(layer.flops for layer in layers),
        "config": asdict(stored.config),
        "data": stored.info.get("data"),
    }
    lines = [f"{'layer':<36}{'shape':>14}{'copies':>8}{'parameters':>15}{'FLOPs/token':>16}"]
    for layer in layers:
        shape = " x ".join(map(str, layer.shape))
        counts = f"{layer.copies:>8}{layer.parameters:>15,}{layer.flops:>16,}"
        lines.append(f"{layer.name:<36}{shape:>14}{counts}")
    lines.append(f"{'total':<58}{result['parameters']:>15,}{result['flops_per_token']:>16,}")
    if result["data"]:
        lines.append(f"Trained on {result['data']}, to step {stored.info['step']:,}.")
    if args.prompt is not None:
        device = choose_device(args.device)
        model = build_model(stored, device, "fp32", allow_modified_code=args.allow_modified_code)
        traced = trace(model, stored.tokenizer, args.prompt)
        plot_paths = [str(path) for path in draw_trace(traced, args.out, args.layer)]
        result |= {name: value for name, value in vars(traced).items() if name != "attention"}
        result["pictures"] = plot_paths
        lines += ["", f"{'id':>7}  {'loss':>8}  token"]
        for token_id, loss, token in zip(traced.ids, traced.surprise, traced.tokens, strict=True):
            lines.append(f"{token_id:>7}  {'' if loss is None else f'{loss:.2f}':>8}  {token!r}")
        predictions = ", ".join(f"{token!r} {p:.1%}" for token, p in traced.next_tokens[:5])
        lines += ["", f"Next: {predictions}"]
        log_info("Plots: " + ", ".join(plot_paths))
    if args.json:
        print_json(result)
    else:
        print(escape_control_characters("\n".join(lines)))
