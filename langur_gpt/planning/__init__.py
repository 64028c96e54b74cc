"""From training options and data statistics to a frozen `TrainingPlan`."""

# Imported on first use, because --help needs `planning.options` and must not load PyTorch.
__lazy_modules__ = ["langur_gpt.planning.plan", "langur_gpt.planning.planner"]

from langur_gpt.planning.plan import TrainingPlan
from langur_gpt.planning.planner import plan_training

__all__ = ["TrainingPlan", "plan_training"]
