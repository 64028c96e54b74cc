"""Headless matplotlib figures that change no global setting and render user text literally."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from langur_gpt.file_utils import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POINTS = 200
# Fallbacks, if installed, for characters that matplotlib's default font lacks.
CJK_FONTS = (
    "Noto Sans CJK",
    "WenQuanYi",
    "PingFang",
    "Hiragino Sans",
    "Microsoft YaHei",
    "Arial Unicode",
)


def create_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def smooth_series(rows: list[dict[str, Any]], x: str, y: str) -> np.ndarray | None:
    """Return columns `x` and `y` as (2, points), averaged into at most MAX_POINTS bins."""
    points = [(row[x], row[y]) for row in rows if x in row and row.get(y) is not None]
    if not points:
        return None
    bins = np.array_split(np.array(points), min(len(points), MAX_POINTS))
    return np.array([values.mean(axis=0) for values in bins]).T


def plot_rewards(runs: Mapping[str, list[dict[str, Any]]], path: str | Path) -> None:
    """Plot the reward and the completion length, where reward hacking usually appears first."""
    figure = create_figure(10, 4)
    for axes, key in zip(figure.subplots(1, 2), ("reward", "length"), strict=True):
        series = [(key, "sampled", "", 0.45), (f"val_{key}", "validation, greedy", "o", 1.0)]
        for index, (name, rows) in enumerate(runs.items()):
            for column, label, marker, alpha in series:
                if (points := smooth_series(rows, "step", column)) is not None:
                    label = f"{name}: {label}" if len(runs) > 1 else label
                    axes.plot(*points, label=label, color=f"C{index}", marker=marker, alpha=alpha)
        axes.set(xlabel="step", ylabel="reward" if key == "reward" else "completion tokens")
        axes.grid(alpha=0.25)
    figure.axes[0].legend()
    save_figure(figure, path)


def select_fonts(texts: list[str]) -> tuple[list[str], dict[int, str]]:
    """Return the fonts that cover `texts`, and escapes for the characters that none covers."""
    from matplotlib import font_manager

    fonts, missing = [], {ord(character) for character in "".join(texts) if character != "\n"}
    installed = sorted({font.name for font in font_manager.fontManager.ttflist})
    for name in ["DejaVu Sans", *(name for name in installed if name.startswith(CJK_FONTS))]:
        if missing:
            path = font_manager.findfont(font_manager.FontProperties(family=[name]))
            if covered := missing & font_manager.get_font(path).get_charmap().keys():
                fonts.append(name)
                missing -= covered
    return fonts or ["DejaVu Sans"], {code: f"\\u{code:04x}" for code in missing}


def save_figure(figure: "Figure", path: str | Path) -> None:
    from matplotlib.text import Text

    path, texts = Path(path), figure.findobj(Text)
    fonts, escapes = select_fonts([text.get_text() for text in texts])
    for text in texts:
        text.set(text=text.get_text().translate(escapes), fontfamily=fonts, parse_math=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as stream:
        figure.savefig(stream, format=path.suffix[1:].lower() or "png")
