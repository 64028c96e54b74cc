"""Experiment trackers. They receive a run's metrics and hyperparameters, and no text or path."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from gptconfig import GPTConfig
from langur_gpt.checkpoint.manager import CheckpointManager
from langur_gpt.errors import UserError, summarize_error
from langur_gpt.runtime.distributed import get_rank
from langur_gpt.runtime.run import Run


class Tracker(Protocol):
    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoardTracker:
    def __init__(self, directory: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(directory), purge_step=step + 1, filename_suffix=".langur")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)

    def close(self) -> None:
        self.writer.close()


class WandbTracker:
    """Each launch is a separate W&B run. The launches of a resumed run share a group."""

    def __init__(self, directory: Path, config: GPTConfig, group: str) -> None:
        import wandb

        # By default, wandb also uploads the console output, the command line and the code.
        settings = wandb.Settings(
            console="off", disable_git=True, save_code=False, x_disable_meta=True, quiet=True
        )
        project = os.environ.get("WANDB_PROJECT", "langur-gpt")
        try:
            self.run = wandb.init(
                project=project,
                dir=directory,
                config=asdict(config),
                group=group,
                settings=settings,
            )
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases: {summarize_error(error)} Run `wandb login`, or set WANDB_MODE=offline."
            ) from error
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.run.log({"step": step, **metrics})

    def close(self) -> None:
        self.run.finish()


def create_trackers(run: Run, checkpoints: CheckpointManager, step: int) -> list[Tracker]:
    directory, trackers = checkpoints.directory, list[Tracker]()
    if run.tensorboard and get_rank() == 0:
        trackers.append(TensorBoardTracker(directory.tensorboard, step))
    if run.wandb and get_rank() == 0:
        run_id = checkpoints.info["run"]
        trackers.append(WandbTracker(directory.checkpoints, checkpoints.config, run_id))
    return trackers
