"""Checkpoints of every format version load, export and resume."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_close, save_random_model
from transformers import AutoModelForCausalLM

from gpt import GPT
from langur_gpt.checkpoint.migrations import VERSION, migrate_optimizer_state
from langur_gpt.errors import UserError
from langur_gpt.formats import export_model, load_model
from langur_gpt.optim.muon import MuonAdamW
from tokenizer import BPETokenizer

STORED = ROOT / "tests" / "stored"


def test_there_is_a_stored_run_of_each_version():
    for version in range(1, VERSION + 1):
        assert torch.load(STORED / f"version_{version}/checkpoints/model.pt")["version"] == version


@pytest.mark.parametrize("run", ["gpt2", "bpe", "gpt2_adapter", "bpe_adapter"])
def test_a_run_with_a_false_edit_opens_exports_and_resumes(cli, tmp_path, run):
    # Written by commit 356260f on Python 3.15, with its paths made relative. Each checkpoint
    # records its tokenizer's unmodified constructor as edited.
    shutil.copytree(STORED / "version_2_python_3_15", tmp_path, dirs_exist_ok=True)
    path = Path(run, "checkpoints", "model.pt")
    original_bytes = path.read_bytes()
    assert torch.load(path)["info"]["changes"]

    expected_loss = json.loads(Path("expected.json").read_text())[run]
    scored = cli.json("eval", run, "--data", "text.txt", "--precision", "fp32")
    assert scored["loss"] == pytest.approx(expected_loss, abs=1e-5) and "Note" not in cli.err

    ids = torch.randint(256, (1, 12))
    exported = AutoModelForCausalLM.from_pretrained(export_model(run, "hf"))
    assert_close(exported(ids).logits, load_model(run)[0](ids)[0], 1e-4)
    export_model(run, "model.gguf", "gguf")
    if "adapter" in run:
        export_model(run, "peft", "peft")
    assert path.read_bytes() == original_bytes  # an adapter identifies its base by hash

    resumed = cli.json("--resume", "--out", run, "--max-steps", 12, "--device", "cpu")
    assert resumed["steps"] == 12 and "Resuming from step 10" in cli.err


class Scaled(GPT):
    def logits(self, features):
        return 1.1 * super().logits(features)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_an_unmodified_checkpoint_of_any_version_is_refused_under_modified_code(version):
    with pytest.raises(UserError, match="computes other logits"):
        load_model(STORED / f"version_{version}", build=Scaled)


def save_version_2(path, *changes):
    save_random_model(path)
    torch.save(torch.load(path) | {"version": 2, "info": {"changes": list(changes)}}, path)
    return path


def test_a_version_2_model_modification_needs_modified_code(tmp_path, monkeypatch, capsys):
    path = save_version_2(tmp_path / "m.pt", ["GPT.logits", "is edited", "0123456789"])
    with pytest.raises(UserError, match=r"GPT\.logits is edited"):
        load_model(path)
    with pytest.raises(UserError, match="saved with modified code"):
        export_model(path, tmp_path / "hf")
    load_model(path, build=GPT)
    logits = GPT.logits
    monkeypatch.setattr(GPT, "logits", lambda self, features: logits(self, features).tanh())
    load_model(path)
    assert "has no probe" in capsys.readouterr().err


def test_a_version_2_hook_prevents_only_export(tmp_path):
    path = save_version_2(tmp_path / "m.pt", ["blocks.0", "has a hook", ""])
    load_model(path)
    with pytest.raises(UserError, match="saved with modified code"):
        export_model(path, tmp_path / "hf")


def test_a_version_2_tokenizer_modification_needs_a_modified_tokenizer(tmp_path, monkeypatch):
    path = save_version_2(tmp_path / "m.pt", ["BPETokenizer.__init__", "is edited", "0123456789"])
    with pytest.raises(UserError, match="tokenizer code"):
        load_model(path)
    encode = BPETokenizer.encode_many
    monkeypatch.setattr(
        BPETokenizer, "encode_many", lambda self, texts: encode(self, [t.lower() for t in texts])
    )
    load_model(path)


def test_version_1_adamw_state_becomes_rowwise_rmsprop_state():
    embedding = torch.zeros(3, 2, requires_grad=True)
    optimizer = MuonAdamW([{"params": [embedding], "by_rows": True}], 1, (0.0, 0.9), 0, 0)
    optimizer.state[embedding] = {
        "step": torch.tensor(5000.0),
        "exp_avg": torch.ones(3, 2),
        "exp_avg_sq": torch.tensor([[1.0, 3], [2, 2], [2, 2]]),
    }
    migrate_optimizer_state(optimizer)
    embedding.grad = torch.full((3, 2), 2**0.5)
    optimizer.step()
    assert_close(embedding.detach(), torch.full((3, 2), -(1.3**-0.5)))
