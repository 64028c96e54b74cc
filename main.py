"""Langur GPT from end to end: plan, tokenizer, dataset, model, train, plot, sample.

    python main.py                          train on WikiText-103, then generate text
    python main.py --data my_books/         train on your own text
    python main.py generate --prompt Once   generate with the trained model
    python main.py --help                   list all flags and commands

`train_and_sample` is the complete pipeline. Each stage is explained in the file that it calls.
The first stages turn text into (input, target) pairs, where each target is the next token:

>>> from tokenizer import CharTokenizer
>>> from training import TextDataset
>>> tokenizer = CharTokenizer.train(["to be or not"])
>>> inputs, targets = TextDataset(tokenizer.encode("to be or not"), seq_len=4)[0]
>>> tokenizer.decode(inputs), tokenizer.decode(targets)
('to b', 'o be')
"""

import sys

from langur_gpt.cli.dispatch import handle_user_errors, run_command
from langur_gpt.cli.parser import parse_command_line
from langur_gpt.planning.options import TrainArgs


def train_and_sample(options: TrainArgs) -> None:
    # Imported here because PyTorch takes seconds to load, and --help should not wait for it.
    from gpt import GPT
    from langur_gpt.cli.train import get_example_text, get_unsharded_model, log_plan, print_summary
    from langur_gpt.inference.text import generate
    from langur_gpt.logging_utils import log_info
    from langur_gpt.planning import plan_training
    from langur_gpt.runtime.device import choose_device
    from langur_gpt.runtime.distributed import get_rank, process_group
    from langur_gpt.runtime.engine import Engine, model_init_context
    from training import TextDataset, plot_loss, train

    device = choose_device(options.device)
    with process_group(device):  # does nothing unless torchrun started several processes
        # 1. Plan: choose what the flags leave unspecified, such as the number of steps.
        plan = plan_training(options, device=device)
        config, corpus = plan.config, plan.corpus

        # 2. Tokenizer: `encode` maps text to token ids. The plan depends on the token count, so
        #    it has already encoded the corpus this way, and held out a validation split.
        tokenizer, text = plan.tokenizer, get_example_text(corpus)
        log_info(f"Tokens:   {text!r} -> {tokenizer.encode(text)}")

        # 3. Dataset: cut the token ids into windows, each with its next-token targets.
        if plan.token_ids:
            train_ids, val_ids = plan.token_ids
            train_data = TextDataset(train_ids, config.train_seq_len)
            val_data = TextDataset(val_ids, config.train_seq_len)
        else:  # chat examples, or a mixture with one dataset for each source
            train_data, val_data = corpus.build_datasets(TextDataset, config.seed)

        with plan.open_run() as run:  # logs and checkpoints in --out; resumes an unfinished run
            # 4. Model: random weights from the seed, or the base model's with --init. The engine
            #    moves it to the device.
            with model_init_context(config, device, has_weights=plan.base is not None):
                model = GPT(config)
            weights = plan.iterate_base_weights(model)
            engine = Engine(model, device, plan.precision, weights)
            log_plan(plan, model)

            # 5. Train. `loss` is None, for `model.loss`, except in DPO, GRPO and distillation.
            #    The weights with the lowest validation loss are saved as model.pt.
            loss = plan.create_loss(engine, train_data, val_data)
            summary = train(model, train_data, val_data, engine, run, loss=loss)
            if get_rank() > 0:
                return

            # 6. Plot the training and validation loss.
            assert run.folder
            plot_loss({corpus.name: summary["history"]}, run.folder.plot)

            # 7. Sample: continue three prompts from the validation split.
            samples = []
            if unsharded_model := get_unsharded_model(plan, model):
                samples = generate(
                    unsharded_model,
                    tokenizer,
                    corpus.get_example_prompts(),
                    max_new_tokens=150 if tokenizer.state["kind"] == "char" else 50,
                    temperature=0.8,
                    top_k=50,
                    seed=config.seed,
                )
            print_summary(plan, summary, samples)


def main(argv: list[str] | None = None) -> None:
    with handle_user_errors():
        options = parse_command_line(sys.argv[1:] if argv is None else argv)
        run_command(options, train=train_and_sample)


if __name__ == "__main__":
    main()
