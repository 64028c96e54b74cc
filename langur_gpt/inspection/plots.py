"""Plots of a `Trace`."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from langur_gpt.errors import UserError
from langur_gpt.inspection.plot_utils import create_figure, save_figure, select_fonts
from langur_gpt.inspection.tracing import Trace
from langur_gpt.logging_utils import escape_control_characters

# The maximum token counts at which each plot is legible.
MAX_LENS_TOKENS = 16
MAX_LAYER_TOKENS = 32
MAX_GRID_TOKENS = 64


def format_labels(tokens: Iterable[str]) -> list[str]:
    """Make whitespace visible, and escape characters that no installed font covers."""
    labels = []
    for token in tokens:
        label = "␣" + token[1:] if token.startswith(" ") else token
        labels.append(escape_control_characters(label.replace("\n", "↵").replace("\t", "→"))[:16])
    # `save_figure` cannot escape tick labels, because matplotlib regenerates them on each draw.
    _, escapes = select_fonts(labels)
    return [label.translate(escapes) for label in labels]


def plot_token_losses(trace: Trace) -> Any:
    figure = create_figure(max(6, 0.3 * len(trace.ids) + 1), 4)
    axes = figure.add_subplot(title="Negative log-likelihood per token [id]", ylabel="nats")
    axes.bar(range(len(trace.ids)), [loss or 0 for loss in trace.surprise])
    tokens = format_labels(trace.tokens)
    labels = [f"{token}  [{token_id}]" for token, token_id in zip(tokens, trace.ids, strict=True)]
    axes.set_xticks(range(len(labels)), labels, rotation=90)
    axes.set_xlim(-1, len(labels))
    return figure


def plot_next_tokens(trace: Trace) -> Any:
    figure = create_figure(6, 3.5)
    axes = figure.add_subplot(title="Most probable next tokens", xlabel="probability")
    tokens, probabilities = zip(*trace.next_tokens, strict=True)
    axes.barh(range(len(tokens)), probabilities, tick_label=format_labels(tokens))
    axes.invert_yaxis()
    return figure


def plot_logit_lens(trace: Trace) -> Any:
    rows = [row[-MAX_LENS_TOKENS:] for row in trace.by_layer]
    figure = create_figure(max(6, len(rows[0]) + 2), 0.3 * len(rows) + 1.8)
    axes = figure.add_subplot(title="Logit lens: top prediction per layer", xlabel="input token")
    probabilities = [[probability for _, probability in row] for row in rows]
    image = axes.imshow(probabilities, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for y, row in enumerate(rows):
        for x, label in enumerate(format_labels(token for token, _ in row)):
            color = "white" if probabilities[y][x] > 0.6 else "black"
            axes.text(x, y, label[:11], ha="center", va="center", size=8, color=color)
    input_labels = format_labels(trace.tokens[-MAX_LENS_TOKENS:])
    axes.set_xticks(range(len(input_labels)), input_labels, rotation=30)
    axes.set_yticks(range(len(rows)), [f"layer {layer}" for layer in range(len(rows))])
    figure.colorbar(image, label="probability")
    return figure


def plot_attention_grid(trace: Trace) -> Any:
    """Tile all heads into one image, because hundreds of subplots would take a minute."""
    weights = trace.attention[..., :MAX_GRID_TOKENS, :MAX_GRID_TOKENS].numpy()
    layer_count, head_count, length, _ = weights.shape
    gap = max(1, length // 12)
    tiles = np.pad(weights**0.5, [(0, 0), (0, 0), (0, gap), (0, gap)], constant_values=np.nan)
    figure = create_figure(max(6, 0.9 * head_count + 1), 0.9 * layer_count + 1)
    axes = figure.add_subplot(title="Attention (rows: queries, columns: keys)", frame_on=False)
    grid = tiles.transpose(0, 2, 1, 3).reshape(layer_count * (length + gap), -1)
    axes.imshow(grid, vmin=0, vmax=1, interpolation="nearest")
    centers = np.arange(max(head_count, layer_count)) * (length + gap) + length / 2
    axes.set_xticks(centers[:head_count], [f"head {head}" for head in range(head_count)])
    axes.set_yticks(centers[:layer_count], [f"layer {layer}" for layer in range(layer_count)])
    return figure


def plot_layer_attention(trace: Trace, layer: int) -> Any:
    weights = trace.attention[layer, :, :MAX_LAYER_TOKENS, :MAX_LAYER_TOKENS]
    labels = format_labels(trace.tokens[:MAX_LAYER_TOKENS])
    column_count, subplot_size = min(len(weights), 4), 1.6 + 0.13 * len(labels)
    row_count = math.ceil(len(weights) / column_count)
    figure = create_figure(max(5, subplot_size * column_count), subplot_size * row_count + 0.4)
    figure.suptitle(f"Attention in layer {layer} (rows: queries, columns: keys)")
    for head, matrix in enumerate(weights):
        axes = figure.add_subplot(row_count, column_count, head + 1, title=f"head {head}")
        axes.imshow(matrix.sqrt().numpy(), vmin=0, vmax=1)  # sqrt makes small weights visible
        x_labels = labels if head + column_count >= len(weights) else []
        y_labels = labels if head % column_count == 0 else []
        axes.set_xticks(range(len(x_labels)), x_labels, rotation=90, size=8)
        axes.set_yticks(range(len(y_labels)), y_labels, size=8)
    return figure


def draw_trace(trace: Trace, output_directory: str | Path, layer: int = 0) -> list[Path]:
    """Write five plots and return their paths. `layer` gets a detailed attention plot."""
    if not 0 <= layer < len(trace.attention):
        raise UserError(f"--layer must be from 0 to {len(trace.attention) - 1}, not {layer}.")
    figures = {
        "tokens": plot_token_losses(trace),
        "attention": plot_attention_grid(trace),
        f"attention_layer_{layer}": plot_layer_attention(trace, layer),
        "layers": plot_logit_lens(trace),
        "next": plot_next_tokens(trace),
    }
    paths = [Path(output_directory) / f"{name}.png" for name in figures]
    for path, figure in zip(paths, figures.values(), strict=True):
        save_figure(figure, path)
    return paths
