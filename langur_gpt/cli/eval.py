"""`eval`: score a model on text, preference pairs, tasks, or lm-eval tasks."""

import math
import statistics
import sys
import time
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from langur_gpt.cli import common
from langur_gpt.cli.args import EvalArgs
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.data.sft_dataset import PreferenceDataset, has_preference_pairs, load_examples
from langur_gpt.data.sources import Source
from langur_gpt.errors import UserError, summarize_error
from langur_gpt.evaluation.metrics import check_references, load_metric, score_completion
from langur_gpt.evaluation.tasks import add_class_choices, compute_pair_logprobs, evaluate_tasks
from langur_gpt.formats.loader import find_base
from langur_gpt.inference.perplexity import DEFAULT_CONTEXT, evaluate
from langur_gpt.logging_utils import escape_control_characters, log_info
from langur_gpt.objectives.dpo import compute_accuracy, compute_margins
from langur_gpt.planning.data_config import create_source, select_named_split


def run_text_eval(args: EvalArgs, source: Source) -> dict[str, Any]:
    if args.reference:
        raise UserError(f"--reference needs preference pairs, but {source.name} has none. Omit it.")
    model, stored = common.load_model_from_args(args)
    start_time = time.perf_counter()
    result = evaluate(model, stored.tokenizer, source, args.context, args.stride)
    return result | {"tokens_per_second": result["tokens"] / (time.perf_counter() - start_time)}


def run_preference_eval(args: EvalArgs, source: Source) -> dict[str, Any]:
    if args.stride:
        raise UserError(f"--stride needs text, but {source.name} has preference pairs. Omit it.")
    model, stored = common.load_model_from_args(args)
    max_length = min(args.context or DEFAULT_CONTEXT, model.config.max_seq_len)
    examples, _ = load_examples(source, ChatTemplate(stored.tokenizer), max_length)
    pairs = PreferenceDataset(examples, max_length)
    logprobs = compute_pair_logprobs(model, pairs)
    reference_name, reference_logprobs = args.reference, 0 * logprobs
    if not reference_name and stored.info.get("preferences"):
        if stored.adapter:
            reference_name = stored.adapter.base.source
        else:
            reference_name = find_base(stored.info["base"], Path(stored.source)).source
    if reference_name:
        del model  # keep one model in memory at a time
        reference_args = replace(args, model=reference_name, base=None)
        model, reference = common.load_model_from_args(reference_args)
        if not reference.shares_vocabulary(stored.tokenizer):
            raise UserError(
                f"{reference_name} has a different vocabulary. Pass the base model as --reference."
            )
        reference_logprobs = compute_pair_logprobs(model, pairs)
    accuracy = compute_accuracy(compute_margins(logprobs, reference_logprobs, 1))
    chosen_token_count = sum(int((example.targets >= 0).sum()) for example in examples[::2])
    return {
        "preference_accuracy": accuracy,
        "standard_error": math.sqrt(accuracy * (1 - accuracy) / len(pairs)),
        "reference": reference_name or "none",
        "likelihood_accuracy": compute_accuracy(compute_margins(logprobs, 0 * logprobs, 1)),
        "chosen_logprob": logprobs[:, 0].mean().item(),
        "loss": -logprobs[:, 0].sum().item() / chosen_token_count,
        "examples": len(pairs),
        "data": source.name,
    }


def run_task_eval(args: EvalArgs, source: Source) -> dict[str, Any]:
    output_path = Path(args.out).expanduser() if args.out else None
    if output_path:
        if output_path.exists():
            raise UserError(f"{output_path} exists. Choose another --out.")
        output_path.parent.mkdir(parents=True, exist_ok=True)
    is_classification = args.metric == "choice"
    metric = load_metric("exact" if is_classification else args.metric or "")
    model, stored = common.load_model_from_args(args)
    builder = common.create_prompt_builder(args, stored, source.columns)
    # The classes come from all tasks, including those beyond --limit.
    tasks = builder.load_tasks(source, None if is_classification else args.limit)
    check_references(metric, tasks)
    if is_classification:
        tasks = add_class_choices(tasks)[: args.limit]
    sampling = {name: getattr(args, name) for name in ("max_new_tokens", "temperature", "seed")}
    results = evaluate_tasks(model, builder, tasks, stop=args.stop or [], **sampling)
    scores = []
    try:
        for task, result in zip(tasks, results, strict=True):
            scores.append(score_completion(metric, task, result.text))
    finally:  # save the completions even if the metric raises
        if output_path:
            with output_path.open("xb") as stream:
                for task, result, score in zip_longest(tasks, results, scores):
                    row: dict[str, Any] = {"prompt": task.prompt, "answer": task.answer}
                    row |= {"completion": result.text, "finish": result.finish, "score": score}
                    stream.write(common.format_json_line(row))
    if truncated_count := sum(result.finish == "length" for result in results):
        log_info(
            f"Truncated completions: {truncated_count:,}. Raise --max-new-tokens or pass --stop."
        )
    standard_deviation = statistics.stdev(scores) if len(scores) > 1 else math.nan
    return {
        "score": statistics.fmean(scores),
        "standard_error": standard_deviation / len(scores) ** 0.5,
        "examples": len(scores),
        "cut_short": truncated_count,
        "metric": args.metric,
        "data": source.name,
    }


def run_lm_eval(args: EvalArgs, task_names: list[str]) -> dict[str, Any]:
    import lm_eval

    from langur_gpt.formats.lm_eval import LangurLM

    precision = "fp32" if args.precision == "auto" else args.precision
    model = LangurLM(
        args.model,
        args.device,
        precision,
        args.context or 2048,
        args.base,
        args.allow_modified_code,
    )
    try:
        with redirect_stdout(sys.stderr):
            report = lm_eval.simple_evaluate(
                model,
                tasks=task_names,
                limit=args.limit,
                apply_chat_template=bool(args.chat),
                system_instruction=args.system,
                log_samples=False,
            )
    except (KeyError, ValueError, OSError) as error:
        raise UserError(
            f"lm-eval cannot run {', '.join(task_names)}: {summarize_error(error)}. "
            "`lm_eval ls tasks` lists its tasks; each needs its dataset from the hub."
        ) from error
    return {
        f"{task}/{name.removesuffix(',none')}": value
        for task, metrics in report["results"].items()
        for name, value in metrics.items()
        if isinstance(value, int | float)
    }


def run(args: EvalArgs) -> None:
    if args.data:
        split = args.split or ("test" if args.data == "wikitext" else None)
        source = create_source(args, args.data, split, args.data_config)
        source = select_named_split(source, "test", "valid")
        if args.metric:
            result = run_task_eval(args, source)
        elif has_preference_pairs(source):
            result = run_preference_eval(args, source)
        else:
            result = run_text_eval(args, source)
    else:
        result = run_lm_eval(args, args.task or [])
    if args.json:
        common.print_json(result)
        return
    for name, value in result.items():
        if value is None:
            value = "too large"
        elif isinstance(value, float) and value < 1e9:
            value = f"{value:,.4f}"
        print(escape_control_characters(f"{name.replace('_', ' '):<20} {value}"))
