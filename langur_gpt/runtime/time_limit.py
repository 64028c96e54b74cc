"""`--max-minutes`: resize the schedule to the remaining time, so the learning rate still decays."""

from typing import Any

from gptconfig import GPTConfig, get_default_warmup
from langur_gpt.errors import UserError

INITIAL_STEP_ESTIMATE = 1000  # until the throughput has been measured


class TimeLimit:
    def __init__(self, config: GPTConfig, scheduler: Any) -> None:
        if not hasattr(scheduler, "resize"):
            raise UserError("--max-minutes needs a scheduler with `resize`. Use --max-steps.")
        self.config, self.scheduler, self.max_steps = config, scheduler, config.max_steps
        self.start_step, self.start_seconds = 0, 0.0

    def update(self, step: int, seconds: float) -> None:
        config, remaining_seconds = self.config, 60 * self.config.max_minutes - seconds
        remaining_steps = INITIAL_STEP_ESTIMATE
        if step == 1:  # it may have included compilation, so throughput is measured from its end
            self.start_step, self.start_seconds = step, seconds
        elif step > 1:
            steps_per_second = (step - self.start_step) / (seconds - self.start_seconds)
            remaining_steps = round(remaining_seconds * steps_per_second)
        remaining_steps = remaining_steps if remaining_seconds > 0 else 0
        self.max_steps = min(config.max_steps, step + remaining_steps)
        warmup_steps = config.warmup_steps
        if warmup_steps == get_default_warmup(config.max_steps, config.recipe):
            warmup_steps = get_default_warmup(self.max_steps, config.recipe)
        self.scheduler.resize(warmup_steps, self.max_steps)
