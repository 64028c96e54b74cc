"""Edits to a copy of the root files take effect in every command."""

import json
import shutil

import pytest
from processes import PythonProcess, run_python, run_two_ranks
from support import BOTTOM_LAYER, ROOT, TINY_TRAIN_ARGS, generate_prose, save_random_model

from tokenizer import CharTokenizer

USE_FORMULA = ("attention.py", "USE_SDPA = True", "USE_SDPA = False")
EDITS = {
    "activation": [("transformer.py", "F.silu(gate) * up)", "gate.relu().square() * up)")],
    "norm": [("norm.py", "x_fp32.square().mean(", "x_fp32.abs().mean(")],
    "rope": [("rope.py", "x * cos, swapped, sin)", "x * cos, swapped, -2 * sin)")],
    "embedding": [("embedding.py", "forward(ids) * self.scale", "forward(ids).tanh() * 40")],
    "soft-cap": [
        (
            "gpt.py",
            "F.linear(features, self.embedding.weight)",
            "F.linear(features, self.embedding.weight).tanh()",
        ),
    ],
    "alibi": [
        (
            "attention.py",
            "    if mask is None:\n",
            "    scores = scores + 0.7 * torch.arange(k.shape[2])\n    if mask is None:\n",
        ),
        USE_FORMULA,
    ],
    "sliding window": [
        (
            "attention.py",
            "build_causal_mask(q, k)\n    return",
            "build_causal_mask(q, k).triu(-12)\n    return",
        ),
        USE_FORMULA,
    ],
    "gate, buffer and field": [
        ("gptconfig.py", "    checkpoint_every:", "    gain: float = 1.0\n    checkpoint_every:"),
        (
            "transformer.py",
            "        self.ffn_norm = create_norm(config)\n",
            "        self.ffn_norm = create_norm(config)\n"
            "        self.gate = nn.Parameter(torch.tensor(config.gain))\n"
            "        self.register_buffer('offset', torch.rand(config.d_model), persistent=False)\n"
            "        self.register_buffer('noise', torch.rand(config.d_model))\n",
        ),
        (
            "transformer.py",
            "self.ffn(self.ffn_norm(x))",
            "self.ffn(self.ffn_norm(x + self.offset)) * self.gate * self.noise",
        ),
    ],
}
SOFT_CAP_FIELD = [
    ("gptconfig.py", "    checkpoint_every:", "    soft_cap: float = 1.0\n    checkpoint_every:"),
    ("gpt.py", "        return logits\n", "        return self.config.soft_cap * logits.tanh()\n"),
]
# Runs in the edited copy. The reference is a direct call to the edited model's forward.
CHECK_COMMANDS_SCRIPT = """
import contextlib, io, json, signal, sys, torch, main
from langur_gpt.formats import load_model
from langur_gpt.inference.chat import Chat
from langur_gpt.runtime.trainer import Trainer

def run_cli(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main.main([*argv])
    return out.getvalue()

def decode_greedily(ids):
    new_ids = []
    while len(new_ids) < 9 and tokenizer.eot_id not in new_ids:
        new_ids.append(model(torch.tensor([ids + new_ids]))[0][0, -1].argmax().item())
    return [i for i in new_ids if i != tokenizer.eot_id]

train_args = sys.argv[1:]
uninterrupted = json.loads(run_cli(*train_args, "--out", "uninterrupted", "--json"))
end_step = Trainer.end_step
def interrupt_at_step_5(self, *args):
    self.signals.signal = signal.SIGINT if self.state.step == 4 else 0
    end_step(self, *args)
Trainer.end_step = interrupt_at_step_5
run_cli(*train_args)
Trainer.end_step = end_step
assert json.loads(run_cli(*train_args, "--json"))["val_loss"] == uninterrupted["val_loss"]

model, tokenizer = load_model(".")
ids = torch.tensor([[tokenizer.eot_id, *tokenizer.encode(open("valid.txt").read()), tokenizer.eot_id]])
loss = model(ids[:, :-1], ids[:, 1:])[1].item()
eval_result = json.loads(run_cli("eval", "--data", "valid.txt", "--precision", "fp32", "--json"))
assert abs(uninterrupted["val_loss"] - loss) < 1e-5 and abs(eval_result["loss"] - loss) < 1e-5

torch.manual_seed(0)  # the commands decode with 16-bit weights, so a near tie could flip a token
with torch.no_grad():  # large weights, so that each edit changes the generated tokens
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 0.3)
from langur_gpt.formats import save_model
save_model(model, tokenizer, "m.pt")
flags = "m.pt --temperature 0 --max-new-tokens 9 --device cpu".split()
prompt_flags = "--prompt", "a cat", "--prompt", "The old dog"
results = json.loads(run_cli("generate", *flags, *prompt_flags, "--json"))
assert all(r["ids"] == decode_greedily(tokenizer.encode(r["prompt"])) for r in results["results"])
sys.stdin = io.StringIO("a cat\\n")
prompt = Chat(model, tokenizer, max_new_tokens=9).build_prompt({"role": "user", "content": "a cat"})
assert run_cli("chat", *flags) == tokenizer.decode(decode_greedily(prompt)) + "\\n"
from langur_gpt.inspection import trace
traced = trace(model, tokenizer, "a cat")
assert abs(traced.next_tokens[0][1] - model(torch.tensor([traced.ids]))[0][0, -1].softmax(0).max()) < 1e-5
run_cli("export", "--format", "hf", "--out", "hf")
print(json.dumps({"loss": loss, "gates": [p.item() for p in model.parameters() if not p.ndim]}))
"""
TRAIN_ARGS = [*TINY_TRAIN_ARGS, "--data", "book.txt", "--val-data", "valid.txt", "--max-steps", "8"]
TRAIN_ARGS += ["--max-seq-len", "64", "--sampled-tokens", "0"]


def create_edited_copy(directory, edits):
    shutil.copytree(ROOT / "langur_gpt", directory / "langur_gpt")
    for path in ROOT.glob("*.py"):
        shutil.copy(path, directory)
    for name, old, new in edits:
        text = (directory / name).read_text(encoding="utf-8")
        assert text.count(old) == 1, old
        (directory / name).write_text(text.replace(old, new), encoding="utf-8")
    (directory / "book.txt").write_text(generate_prose(5000) + "User: Assistant:", encoding="utf-8")
    (directory / "valid.txt").write_text("The cat sees a small dog.\nA river runs home.")
    return directory


@pytest.fixture(scope="module")
def unmodified_loss(tmp_path_factory):
    directory = create_edited_copy(tmp_path_factory.mktemp("unmodified"), [])
    return json.loads(run_python("main.py", *TRAIN_ARGS, "--json", cwd=directory).stdout)[
        "val_loss"
    ]


@pytest.mark.parametrize("name", EDITS)
def test_source_edit_takes_effect_in_every_command(tmp_path, name, unmodified_loss):
    gain_args = ["--gain", "-3"] if "field" in name else []
    process = run_python(
        "-c",
        CHECK_COMMANDS_SCRIPT,
        *TRAIN_ARGS,
        *gain_args,
        cwd=create_edited_copy(tmp_path, EDITS[name]),
    )
    result = json.loads(process.stdout)
    assert abs(result["loss"] - unmodified_loss) > 1e-4
    assert "Resuming from step 5" in process.stderr
    assert "Cannot export: " in process.stderr and "code is modified" in process.stderr
    assert not (tmp_path / "hf").exists()
    assert all(0 < abs(gate + 3) < 1 for gate in result["gates"])
    assert len(result["gates"]) == (2 if gain_args else 0)  # one for each block


def test_edits_and_hooks_under_ddp_match_single_process(tmp_path):
    hook = "model.blocks[0].attention.register_forward_hook(lambda _, __, y: -y)"
    edits = [
        edit
        for name in ("activation", "soft-cap", "alibi", "gate, buffer and field")
        for edit in EDITS[name]
    ]
    create_edited_copy(
        tmp_path,
        [*edits, ("main.py", "weights = plan", f"{hook}\n            weights = plan")],
    )
    single_process = run_python(
        "main.py", *TRAIN_ARGS, "--json", "--out", "single_process", cwd=tmp_path
    )
    two_ranks = run_two_ranks("main.py", *TRAIN_ARGS, "--json", cwd=tmp_path)
    assert json.loads(two_ranks.stdout)["val_loss"] == pytest.approx(
        json.loads(single_process.stdout)["val_loss"], abs=1e-4
    )


def test_edits_that_preserve_logits_take_effect_and_allow_export(tmp_path, unmodified_loss):
    edits = [
        (
            "transformer.py",
            "    def forward(self, x: Tensor) -> Tensor:\n        gate",
            '    def forward(self, x):\n        "A docstring."\n        # a comment\n        gate',
        ),
        ("initialization.py", "    std = 0.6 /", "    std = 0.1 /"),
        (
            "attention.py",
            "        self.reset_parameters()\n",
            "        self.reset_parameters()\n        nn.init.zeros_(self.out.weight)\n",
        ),
        ("sampling.py", "int(logits.argmax())", "5"),
    ]
    process = run_python("main.py", *TRAIN_ARGS, "--json", cwd=create_edited_copy(tmp_path, edits))
    assert json.loads(process.stdout)["val_loss"] != unmodified_loss
    run_python("main.py", "export", "--format", "hf", "--out", "hf", cwd=tmp_path)
    generation = run_python("main.py", "generate", "--temperature", "0", "--json", cwd=tmp_path)
    assert set(json.loads(generation.stdout)["results"][0]["ids"]) == {5}


def test_bottom_layer_doctests_pass_without_the_package(tmp_path):
    for name in BOTTOM_LAYER:
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    script = f"""
import doctest, importlib, sys
sys.modules["langur_gpt"] = None
for name in {BOTTOM_LAYER}:
    module = importlib.import_module(name)
    result = doctest.testmod(module)
    assert result.attempted and not result.failed and module.__file__.startswith({str(tmp_path)!r})
"""
    run_python("-c", script, cwd=tmp_path)


def test_checkpoint_is_rejected_under_different_code_unless_allowed(tmp_path):
    unmodified, edited = (
        create_edited_copy(tmp_path / "unmodified", []),
        create_edited_copy(tmp_path / "edited", SOFT_CAP_FIELD),
    )
    losses = {}
    for directory in (unmodified, edited):
        process = run_python("main.py", *TRAIN_ARGS, "--json", cwd=directory)
        losses[directory] = json.loads(process.stdout)["val_loss"]
    for run_directory, code_directory in ((unmodified, edited), (edited, unmodified)):
        command = [
            "main.py",
            "eval",
            run_directory,
            "--data",
            "valid.txt",
            "--precision",
            "fp32",
            "--json",
        ]
        rejected = PythonProcess(*command, cwd=code_directory).wait_for_result()
        assert rejected.returncode == 1 and "Traceback" not in rejected.stderr
        assert (
            "computes other logits" in rejected.stderr
            and "--allow-modified-code" in rejected.stderr
        )
        overridden = run_python(*command, "--allow-modified-code", cwd=code_directory)
        assert abs(json.loads(overridden.stdout)["loss"] - losses[run_directory]) > 1e-3
        matching = run_python(*command, cwd=run_directory)
        assert json.loads(matching.stdout)["loss"] == pytest.approx(losses[run_directory], abs=1e-5)

    resume_args = ["main.py", "--out", unmodified, "--resume", "--max-steps", "9"]
    assert (
        "--allow-modified-code" in PythonProcess(*resume_args, cwd=edited).wait_for_result().stderr
    )
    assert (
        "Resuming from step 8"
        in run_python(*resume_args, "--allow-modified-code", cwd=edited).stderr
    )


def test_print_statement_runs_in_training_and_is_not_a_modification(tmp_path):
    locations = {
        "attend": ("attention.py", "    if not USE_SDPA:\n"),
        "norm": ("norm.py", "        x_fp32 = x.float()"),
        "logits": ("gpt.py", "        if token_ids is None:\n"),
        "cross_entropy": ("gpt.py", "    return F.cross_entropy("),
    }
    edits = []
    for name, (file, line) in locations.items():
        indent = line[: len(line) - len(line.lstrip())]
        # The probes run without gradients, so only a real training step prints.
        statement = f"if torch.is_grad_enabled(): print('in {name}')"
        edits.append((file, line, f"{indent}{statement}\n{line}"))
    instrumented, unmodified = (
        create_edited_copy(tmp_path / "instrumented", edits),
        create_edited_copy(tmp_path / "unmodified", []),
    )
    output = run_python("main.py", *TRAIN_ARGS, cwd=instrumented).stdout
    assert all(output.count(f"in {name}\n") >= 8 for name in locations)
    run_python("main.py", "export", "--format", "hf", "--out", "hf", cwd=instrumented)
    run_python("main.py", "generate", instrumented, cwd=unmodified)


def test_commands_follow_a_token_ban_in_the_generate_loop(tmp_path):
    loop = "                for tokens, row, rng in zip("
    create_edited_copy(
        tmp_path, [("gpt.py", loop, f"                next_logits[:, 1] = -np.inf\n{loop}")]
    )
    save_random_model(tmp_path / "m.pt", CharTokenizer.train("abc"))
    flags = ["--prompt", "a", "--temperature", "99", "--samples", "40", "--json"]
    output = run_python("main.py", "generate", "m.pt", *flags, cwd=tmp_path).stdout
    assert {i for result in json.loads(output)["results"] for i in result["ids"]} == {0, 2}
