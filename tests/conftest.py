import json
import os
import sys

import pytest
import torch
from support import USE_FAKE_GPU, generate_prose

import main

# The tests must not inherit the caller's timeout: a very large one overflows in the hub's HTTP
# client. huggingface_hub reads this variable on import, so a fixture would be too late.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"


@pytest.fixture(scope="session", autouse=True)
def configure_environment(tmp_path_factory):
    os.environ["LANGUR_GPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    if sys.dont_write_bytecode:  # otherwise each subprocess would recompile PyTorch's modules
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(tmp_path_factory.mktemp("bytecode"))
    torch.set_num_threads(1)  # the models are tiny, and some tests start several processes
    os.environ["OMP_NUM_THREADS"] = (
        "1"  # avoids oversubscribing the cores when tests run in parallel
    )
    # Skip Inductor's CPU detection, which imports PyTorch in a subprocess for each instruction set.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not (torch.cuda.is_available() or USE_FAKE_GPU):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture
def book(tmp_path):
    path = tmp_path / "book.txt"
    path.write_text(generate_prose(20_000), encoding="utf-8")
    return path


class CommandLine:
    """Runs `main.py` in this process, in the test's temporary directory."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *argv):
        self.capsys.readouterr()
        try:
            main.main([str(argument) for argument in argv])
        finally:
            self.out, self.err = self.capsys.readouterr()
        return self.out

    def json(self, *argv):
        return json.loads(self(*argv, "--json"))

    def error(self, *argv):
        """Run a command that must fail, and return its error message."""
        with pytest.raises(SystemExit) as exit_info:
            self(*argv)
        assert exit_info.value.code and "Traceback" not in self.err
        message = self.err[self.err.index("error: ") :]
        assert len(message) < 600
        return message


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return CommandLine(capsys)


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    from langur_gpt.data.vocabulary import get_tokenizer
    from langur_gpt.hub import HubUnreachable

    try:
        return get_tokenizer("gpt2", [])
    except HubUnreachable:
        pytest.skip("needs GPT-2's vocabulary from the hub")
