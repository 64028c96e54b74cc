"""Model inspection: layer summaries, prompt traces and their plots."""

from langur_gpt.inspection.model_summary import describe_layers
from langur_gpt.inspection.plots import draw_trace
from langur_gpt.inspection.tracing import Trace, trace

__all__ = ["Trace", "describe_layers", "draw_trace", "trace"]
