"""`plot`: compare the loss curves of several runs."""

from contextlib import suppress
from pathlib import Path

from langur_gpt.checkpoint.resume import get_vocabulary
from langur_gpt.checkpoint.serialization import load_checkpoint
from langur_gpt.cli.args import PlotArgs
from langur_gpt.errors import UserError
from langur_gpt.file_utils import compute_digest
from langur_gpt.inspection.run_comparison import RunRecord, format_table, group_runs, plot_groups
from langur_gpt.logging_utils import escape_control_characters, log_info
from langur_gpt.runtime.folder import RunFolder
from langur_gpt.runtime.metrics import MetricsRow, read_metrics


def run(args: PlotArgs) -> None:
    if Path(args.out).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--out {args.out} must end in .png, .svg or .pdf.")
    runs = {}
    for name in args.runs:
        path = Path(name) / "metrics.jsonl" if Path(name).is_dir() else Path(name)
        if not path.is_file() or not (rows := read_metrics(path)):
            raise UserError(f"There are no metrics at {path}. Pass a run's --out directory.")
        runs[path.resolve()] = load_run_record(name, path, rows)
    if len({record.validation_digest for record in runs.values()} - {None}) > 1:
        log_info("Note: the runs differ in tokenizer, data or loss, so they cannot be compared.")
    groups = group_runs(list(runs.values()))
    plot_groups(groups, args.x, args.out)
    print(escape_control_characters(f"{format_table(groups)}\n{args.out}"))


def load_run_record(name: str, metrics_path: Path, rows: list[MetricsRow]) -> RunRecord:
    directory = RunFolder(metrics_path.parent)
    if metrics_path == directory.metrics and (steps := directory.list_saved_steps()):
        with suppress(UserError):  # an active run may have just pruned the checkpoint
            checkpoint = load_checkpoint(directory.get_step_path(max(steps)), verify=False)
            info, config = checkpoint["info"], checkpoint["config"]
            flags = info.get("options") or config  # a run started from Python has no flags
            data, is_dpo = flags.get("val_data", flags.get("data")), bool(info.get("preferences"))
            digest = compute_digest([get_vocabulary(checkpoint["tokenizer"]), data, is_dpo])
            is_unfinished = not checkpoint["progress"]["finished"]
            return RunRecord(name, flags, rows, config, is_unfinished, digest)
    return RunRecord(name, None, rows, {}, False, None)
