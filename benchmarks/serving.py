"""Compare throughput to 16 streaming clients with `transformers serve` and `llama-server`.

With --soak, run a soak test of our server instead.
"""

import argparse
import http.client
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import torch

from benchmarks.common import MAIN, SMOLLM, print_header, print_row
from langur_gpt.formats import export_model
from langur_gpt.runtime.device import choose_precision

MODEL = f"{SMOLLM}-Instruct"
CLIENT_COUNT = 16
NEW_TOKENS = 64
TRANSFORMERS_CLI = [
    sys.executable,
    "-c",
    "from langur_gpt.runtime.device import tune_process; tune_process(); "
    "from transformers.cli.transformers import main; main()",
]


def send_request(port: int, body: dict | bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    data = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", "/v1/chat/completions", data, {"Content-Type": "application/json"})
    return connection


def build_request(prompt: str, max_tokens: int) -> dict:
    return {
        "model": MODEL,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def request_completion(port: int, prompt: str, max_tokens: int) -> int:
    """Stream one completion, and return its token count."""
    connection = send_request(port, build_request(prompt, max_tokens))
    lines = connection.getresponse().read().split(b"\n")
    events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    return max(event["usage"]["completion_tokens"] for event in events if event.get("usage"))


@contextmanager
def run_server(command: list):
    """Start a server on a free port, wait until it responds, and yield (port, process)."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    argv = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(300):
            with suppress(OSError, ValueError):
                request_completion(port, "Hi", 2)
                break
            if process.poll() is not None:
                raise SystemExit(f"{' '.join(argv)} exited with status {process.returncode}.")
            time.sleep(0.3)
        yield port, psutil.Process(process.pid)
    finally:
        process.kill()
        process.wait()


def measure_throughput(port: int, round_index: int) -> float:
    """Every prompt is unique, so a prefix cache can reuse only the system prompt."""
    prompts = [
        f"{round_index * CLIENT_COUNT + index} sailors set out. Write a long story of them."
        for index in range(CLIENT_COUNT)
    ]
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        token_count = sum(
            pool.map(lambda text: request_completion(port, text, NEW_TOKENS), prompts)
        )
    return token_count / (time.perf_counter() - start)


def run_soak_test(port: int, process: psutil.Process, request_count: int) -> None:
    def check_request(index: int) -> bool:
        rng = random.Random(index)
        prompt = f"Count from {index}." + " Go on." * rng.randrange(4)
        draw = rng.random()
        if draw < 0.1:
            malformed_body = rng.choice([b"{", b"[]", b'{"n": 0}'])
            return send_request(port, malformed_body).getresponse().status == 400
        if draw < 0.2:  # disconnect immediately or, if streaming, at the first token
            is_streaming = draw < 0.15
            connection = send_request(port, build_request(prompt, 500) | {"stream": is_streaming})
            if is_streaming:
                connection.getresponse().close()
            connection.close()
            return True
        return request_completion(port, prompt, 2) > 0

    print_header("Requests sent", "Failed", "RSS GB")
    interval = request_count // 4
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        for end in range(interval, request_count + 1, interval):
            failure_count = list(pool.map(check_request, range(end - interval, end))).count(False)
            print_row(end, failure_count, process.memory_info().rss / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", help="path of a llama-server built for this CPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int, default=0, help="number of requests in the soak test")
    args = parser.parse_args()
    commands = {"ours": [*MAIN, "serve", MODEL, "--device", "cpu", "--compile", "on"]}
    if args.soak:
        with run_server(commands["ours"]) as (port, process):
            run_soak_test(port, process, args.soak)
        return
    dtype = "bfloat16" if choose_precision(torch.device("cpu")) == "bf16" else "float32"
    flags = f"--device cpu --dtype {dtype} --continuous-batching"
    flags += " --cb-num-blocks 64 --cb-max-batch-tokens 1024"
    commands["transformers serve"] = [*TRANSFORMERS_CLI, "serve", MODEL, *flags.split()]
    with ExitStack() as stack:
        if args.llama_server:
            temp_directory = stack.enter_context(tempfile.TemporaryDirectory())
            gguf_path = export_model(MODEL, Path(temp_directory, "model.gguf"), "gguf")
            flags = f"-np {CLIENT_COUNT} -c {CLIENT_COUNT * 512} -t {torch.get_num_threads()}"
            commands["llama-server, f16"] = [args.llama_server, "-m", gguf_path, *flags.split()]
        servers = {
            name: stack.enter_context(run_server(command)) for name, command in commands.items()
        }
        speeds = {name: [] for name in servers}
        for round_index in range(args.rounds + 1):  # round 0 is the warmup
            for name, (port, _) in servers.items():
                speeds[name].append(measure_throughput(port, round_index))
        print_header("Server", "Tokens/s", "RSS GB")
        for name, (_, process) in servers.items():
            print_row(name, statistics.median(speeds[name][1:]), process.memory_info().rss / 1e9)


if __name__ == "__main__":
    main()
