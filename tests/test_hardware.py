"""Default settings for each type of hardware, and platform-specific failures."""

import math
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import test_cuda
import torch
import torch.nn.functional as F
from processes import run_two_ranks
from support import (
    ROOT,
    TINY_TRAIN_ARGS,
    assert_close,
    create_random_model,
    create_small_config,
    get_small_bpe,
    load_run_weights,
)
from test_resume import SINGLE_THREAD_ENV, read_train_losses

import attention
from gpt import GPT, LossOptions
from gptconfig import GPTConfig
from langur_gpt import file_utils, hardware
from langur_gpt.data.collator import Batch
from langur_gpt.errors import UserError
from langur_gpt.formats import load_model, save_model
from langur_gpt.formats.loader import open_model
from langur_gpt.formats.model_builder import build_model
from langur_gpt.hardware import HARDWARE_CACHE, Hardware, get_hardware
from langur_gpt.inference.perplexity import score_tokens
from langur_gpt.inference.text import generate
from langur_gpt.planning.device_defaults import DEVICE_DEFAULTS
from langur_gpt.runtime import device, folder
from langur_gpt.runtime.engine import Engine
from langur_gpt.runtime.memory import choose_micro_batch, estimate_memory
from langur_gpt.runtime.metrics import MetricsLogger
from training import TextDataset, train

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
MACHINES = {
    "H100": Hardware("cuda", "NVIDIA H100 80GB HBM3", (9, 0), 84 * 10**9, True, system="Linux"),
    "RTX 4090": Hardware(
        "cuda", "NVIDIA GeForce RTX 4090", (8, 9), 24 * 10**9, True, system="Linux"
    ),
    "8 GB on Windows": Hardware(
        "cuda", "NVIDIA GeForce RTX 4060", (8, 9), 7 * 10**9, True, system="Windows"
    ),
    "T4": Hardware("cuda", "Tesla T4", (7, 5), 15 * 10**9, system="Linux"),
    "GTX 1080": Hardware("cuda", "NVIDIA GeForce GTX 1080", (6, 1), 8 * 10**9, system="Linux"),
    "M2": Hardware("mps", "Apple GPU", memory=11 * 10**9, system="Darwin"),
}
EXPECTED_DEFAULTS = {  # preset, precision, micro-batch size, can_compile, peak_flops
    "H100": ("small", "bf16", 32, True, 989e12),
    "RTX 4090": ("small", "bf16", 16, True, None),
    "8 GB on Windows": ("small", "bf16", 2, False, None),
    "T4": ("small", "fp16", 8, True, None),
    "GTX 1080": ("small", "fp32", 2, False, None),
    "M2": ("tiny", "fp32", 8, False, None),
}


@pytest.mark.parametrize("name", MACHINES)
def test_default_settings_for_each_machine(name, monkeypatch):
    machine, gpu = MACHINES[name], torch.device(MACHINES[name].kind)
    monkeypatch.setitem(HARDWARE_CACHE, machine.kind, machine)
    preset = DEVICE_DEFAULTS[machine.kind].preset
    config = GPTConfig.from_preset(preset)
    micro_batch = choose_micro_batch(config, gpu, machine.precision)
    actual = preset, machine.precision, micro_batch, machine.can_compile, machine.peak_flops
    assert actual == EXPECTED_DEFAULTS[name]
    assert estimate_memory(config, gpu, machine.precision, micro_batch) < machine.memory
    assert machine.pages_to_system_memory == ("Windows" in name)


def test_detect_hardware_reports_available_gpu_memory(monkeypatch):
    return_values = {
        "mem_get_info": (5, 80),
        "memory_reserved": 1,
        "get_device_capability": (7, 5),
        "get_device_name": "Tesla T4",
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation
    )
    assert hardware.detect_hardware(CUDA) == replace(
        MACHINES["T4"], memory=6, system=Hardware.system
    )


def count_test_cases(test_function):
    marks = getattr(test_function, "pytestmark", [])
    return math.prod(len(mark.args[1]) for mark in marks if mark.name == "parametrize")


def test_every_cuda_test_case_passes_on_fake_gpu():
    path = "tests/test_cuda.py"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-rA", "--color=no", "-p", "no:cacheprovider", path],
        cwd=ROOT,
        env=SINGLE_THREAD_ENV | {"FAKE_GPU": "1"},
        timeout=300,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]
    assert "skipped" not in result.stdout
    # pytest also exits with 0 if a case is not collected, so count the cases in the source.
    expected = Counter()
    for name in re.findall(r"(?m)^ *def (test_\w+)", (ROOT / path).read_text(encoding="utf-8")):
        expected["PASSED", name] += count_test_cases(getattr(test_cuda, name))
    assert Counter(re.findall(rf"(?m)^([A-Z]+) {path}::(\w+)", result.stdout)) == expected


def test_gpu_benchmark_dry_run_continues_after_failed_section(monkeypatch, capsys):
    from benchmarks import cuda

    assert sum(seconds for _, seconds in cuda.SECTIONS.values()) < 8 * 60
    for name in cuda.SECTIONS.keys() - {"tests"}:
        cuda.SECTIONS[name][0](CPU, cuda.DRY_RUN_CONFIG)
    assert capsys.readouterr().out.count("| --- |") >= len(cuda.SECTIONS) - 1
    monkeypatch.setattr(cuda, "SECTIONS", {"times_out": (None, 0.01), "unknown": (None, 60)})
    assert cuda.run_all_sections(["--rehearse"]) == ["times_out", "unknown"]


def test_sdpa_never_receives_grouped_queries(monkeypatch):
    """Without FlashAttention, as on a T4 or with a mask, SDPA would store all (T, T) weights."""
    head_counts, sdpa = [], F.scaled_dot_product_attention

    def record_call(q, k, v, *args, **kwargs):
        head_counts.append((q.shape[1], k.shape[1], v.shape[1]))
        return sdpa(q, k, v, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", record_call)
    for length in (3, 1):
        attention.attend(torch.ones(1, 4, length, 8), *torch.ones(2, 1, 2, 3, 8))
    assert head_counts == [(4, 4, 4), (2, 2, 2)]


def test_cudnn_attention_is_enabled_only_for_fixed_shape_causal_training():
    def get_training_modes_with_cudnn(data, **overrides):
        model, observed_states = GPT(create_small_config(max_steps=1, **overrides)), set()
        model.final_norm.register_forward_hook(
            lambda m, *_: observed_states.add((m.training, torch.backends.cuda.cudnn_sdp_enabled()))
        )
        train(model, data, data)
        generate(model, get_small_bpe(), [[1]], max_new_tokens=2)
        return {training for training, cudnn in observed_states if cudnn}

    windows = TextDataset(list(range(60)), 8)
    assert get_training_modes_with_cudnn(windows) == {True}
    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert not get_training_modes_with_cudnn(windows, sliding_window=3)
    assert not get_training_modes_with_cudnn([([1], [2]), ([1, 2], [2, 3])])


@pytest.mark.parametrize("has_fbgemm", [True, False])
def test_logits_with_large_offset_stay_accurate_in_reduced_precision(
    tmp_path, monkeypatch, has_fbgemm
):
    cpu = get_hardware(CPU)
    monkeypatch.setitem(
        HARDWARE_CACHE, "cpu", replace(cpu, has_fbgemm=cpu.has_fbgemm and has_fbgemm)
    )
    model = create_random_model(vocab_size=320, tie_embeddings=False, norm="layer")
    ids = torch.randint(320, (4, 48))
    # A constant feature adds 32 * -4 to every logit.
    model.final_norm.weight.data[0], model.final_norm.bias.data[0] = 0, 32
    model.head.weight.data[:, 0] = -4
    fp32_output, path = model(ids, ids), save_model(model, get_small_bpe(), tmp_path / "m.pt")
    assert fp32_output[0].max() < -100
    for precision in ("auto", "bf16", "int8"):
        logits = load_model(path, precision=precision)[0](ids)[0]
        assert (logits.argmax(-1) == fp32_output[0].argmax(-1)).float().mean() > 0.9
        scores = score_tokens(
            build_model(open_model(path), CPU, precision, decoding=False), Batch(ids, ids)
        )[0]
        assert (scores - score_tokens(model, Batch(ids, ids))[0]).abs().mean() < 0.04
    rows = ids.view(-1, 1, 8)[..., :1]
    expected = [model.loss(row, row).item() for row in rows]
    Engine(model, precision="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        actual = [model.loss(row, row, LossOptions(8)).item() for row in rows]
    assert actual == pytest.approx(expected, abs=0.08)


def test_model_loads_without_legacy_quantized_operators(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.ops, "quantized", object())
    monkeypatch.setitem(HARDWARE_CACHE, "cpu", hardware.detect_hardware(CPU))
    model, ids = create_random_model(vocab_size=320, d_model=24), torch.randint(320, (1, 5))
    for precision in ("auto", "int8"):
        logits = load_model(
            save_model(model, get_small_bpe(), tmp_path / "m.pt"), precision=precision
        )[0](ids)[0]
        assert (logits - model(ids)[0]).norm() < 0.04 * logits.norm()


def test_cpu_build_on_nvidia_machine_logs_fallback_reason(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(device.shutil, "which", lambda name: name)
    assert device.choose_device() == CPU and "CPU build" in capsys.readouterr().err


def test_missing_gpu_kernels_are_reported_before_any_download(cli, monkeypatch):
    def raise_missing_kernel_error(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.Tensor, "__matmul__", raise_missing_kernel_error)
    monkeypatch.setattr("langur_gpt.hub.probe_repository", None)
    assert "--torch-backend=cu126" in cli.error("--device", "cpu")


def test_checkpoint_save_retries_rename_on_permission_error(cli, book, monkeypatch):
    original_replace, remaining_failures = os.replace, [3]

    def replace_locked_file(source, target):
        if str(target).endswith(".pt") and remaining_failures[0]:
            remaining_failures[0] -= 1
            raise PermissionError(13, "The file is being used by another process")
        original_replace(source, target)

    monkeypatch.setattr(os, "replace", replace_locked_file)
    monkeypatch.setattr(file_utils, "RENAME_RETRY_DELAYS", [0] * 5)
    assert cli.json(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 1)["steps"] == 1
    assert remaining_failures == [0]
    remaining_failures[0] = 99
    assert "Close any program" in cli.error(*TINY_TRAIN_ARGS, "--data", book, "--max-steps", 1)


def test_nonzero_rank_waits_for_run_directory_until_nfs_timeout(tmp_path, monkeypatch):
    run = folder.RunFolder(tmp_path / "out")
    monkeypatch.setattr(folder, "get_rank", lambda: 1)
    monkeypatch.setattr(folder, "NFS_TIMEOUT_SECONDS", 0)
    with pytest.raises(UserError, match="shared disk"):
        run.lock_and_verify()
    monkeypatch.setattr(folder, "NFS_TIMEOUT_SECONDS", 9)
    monkeypatch.setattr(folder.time, "sleep", lambda _: run.checkpoints.mkdir(parents=True))
    run.lock_and_verify()


def test_long_run_logs_estimated_remaining_time_once(capsys):
    logger = MetricsLogger(None, 0)
    for step in range(1, 30):  # 60 seconds of compilation, then 1.44 seconds per step
        logger.record({"step": step, "seconds": 60 + 1.44 * step}, 50_000, quiet=True)
    assert capsys.readouterr().err.count("ends in 20.0 hours") == 1


def test_ranks_with_unequal_memory_use_same_micro_batch_size(cli, book):
    Path("unequal_memory.py").write_text(
        f"import os, sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import main, langur_gpt.runtime.micro_batching as micro_batching\n"
        "micro_batching.choose_micro_batch = lambda *_: [4, 2][int(os.environ['RANK'])]\n"
        "main.main()"
    )
    train_args = [*TINY_TRAIN_ARGS, "--data", str(book), "--max-steps", "3"]
    cli(*train_args, "--out", "single_process")
    run_two_ranks("unequal_memory.py", *train_args)
    assert_close(
        torch.tensor(read_train_losses(".")),
        torch.tensor(read_train_losses("single_process")),
        1e-4,
    )


def test_two_nodes_rendezvous_when_hostnames_resolve_to_loopback(cli, book):
    """Each node is a network namespace with a separate hostname and a Debian-style /etc/hosts."""
    master, worker = namespaces = [f"langur-{os.getpid()}-{node_rank}" for node_rank in (0, 1)]

    def run_ip_command(arguments):
        return subprocess.run(["ip", *arguments.split()], capture_output=True).returncode

    if not shutil.which("ip") or run_ip_command(f"netns add {master}"):
        pytest.skip("needs network namespaces")
    try:
        run_ip_command(f"netns add {worker}")
        run_ip_command(f"link add veth0 netns {master} type veth peer name veth0 netns {worker}")
        nodes = []
        for node_rank, namespace in enumerate(namespaces):
            for arguments in (
                f"addr add 10.99.0.{node_rank + 1}/24 dev veth0",
                "link set veth0 up",
                "link set lo up",
            ):
                run_ip_command(f"-n {namespace} {arguments}")
            Path(namespace).write_text(
                f"127.0.0.1 localhost\n127.0.1.1 {namespace}\n"
                + f"10.99.0.1 {master}\n" * node_rank
            )
            script = (
                f"hostname {namespace} && mount --bind {namespace} /etc/hosts && timeout 60 "
                f"{sys.executable} -m torch.distributed.run --nnodes 2 --node-rank {node_rank} "
                f"--master-addr {master} {ROOT}/main.py {' '.join(TINY_TRAIN_ARGS)} "
                f"--data {book} --max-steps 2"
            )
            nodes.append(
                subprocess.Popen(
                    ["ip", "netns", "exec", namespace, "unshare", "-um", "sh", "-c", script],
                    env=SINGLE_THREAD_ENV,
                )
            )
        assert [node.wait() for node in nodes] == [0, 0] and len(read_train_losses(".")) == 2
    finally:
        for namespace in namespaces:
            run_ip_command(f"netns del {namespace}")


@pytest.mark.parametrize("fits_unsharded", [True, False])
def test_per_block_fsdp_matches_single_process(cli, book, fits_unsharded):
    Path("per_block_fsdp.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "import main, langur_gpt.hardware as hardware, langur_gpt.runtime.engine as engine\n"
        "hardware.Hardware.overlaps_gradient_sync = True\n"
        f"engine.fits_unsharded = lambda *_: {fits_unsharded}\n"
        "main.main()"
    )
    train_args = [
        *TINY_TRAIN_ARGS,
        "--data",
        str(book),
        "--max-steps",
        "4",
        "--eval-every",
        "2",
        "--micro-batch",
        "2",
    ]
    cli(*train_args, "--out", "single_process")
    run_two_ranks("per_block_fsdp.py", *train_args, "--parallel", "fsdp")
    assert_close(load_run_weights("."), load_run_weights("single_process"), 1e-3)
