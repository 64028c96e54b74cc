"""The `serve` command, tested with the OpenAI client over the loopback interface."""

import http.client
import json
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from chat_support import create_chat_tokenizer
from support import MAIN_COMMAND, create_random_model, get_small_bpe, save_random_model

from gpt import GPT
from langur_gpt.data.chat_formats import create_message
from langur_gpt.data.chat_template import ChatTemplate
from langur_gpt.inference.text import generate

openai = pytest.importorskip("openai")


@contextmanager
def run_server(model, tokenizer=None, batch_size=4, **kwargs):
    from langur_gpt.cli.serve import create_listener
    from langur_gpt.inference.scheduler import Scheduler
    from langur_gpt.serving.api_server import APIServer

    server = APIServer(
        Scheduler(model, tokenizer or get_small_bpe(), batch_size, 2048),
        "test-model",
        "key",
        **kwargs,
    )
    http_server = server.create_http_server()
    with create_listener("127.0.0.1", 0) as listener:
        server.port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{server.port}/v1"
        server.client = openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=60)
        thread = threading.Thread(target=http_server.run, args=([listener],))
        thread.start()
        try:
            yield server
        finally:
            http_server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return create_random_model(vocab_size=get_small_bpe().vocab_size, max_seq_len=128)


@pytest.fixture(scope="module")
def server(model):
    with run_server(model) as api_server:
        yield api_server


def post_request(server, body, path="/v1/completions", wait=True, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", path, data, {"Authorization": "Bearer key"} | headers)
    if not wait:
        return connection
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_completions_match_generate(server, model):
    assert [card.id for card in server.client.models.list()] == ["test-model"]
    prompts = ["the cat", "a dog sees"]
    expected = generate(
        model, get_small_bpe(), prompts, samples=2, seed=3, max_new_tokens=9, logprobs=True
    )
    params = dict(model="test-model", prompt=prompts, n=2, seed=3, max_tokens=9, logprobs=2)
    response = server.client.completions.create(**params)
    for choice, result in zip(response.choices, expected, strict=True):
        assert (choice.text, choice.finish_reason) == (result.text, result.finish)
        assert choice.logprobs.token_logprobs == pytest.approx(result.logprobs, abs=1e-4)
    assert response.usage.prompt_tokens == sum(len(get_small_bpe().encode(p)) for p in prompts)
    texts, usage = [""] * 4, {"include_usage": True}
    for chunk in server.client.completions.create(**params, stream=True, stream_options=usage):
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    assert (
        texts == [r.text for r in expected]
        and chunk.usage.total_tokens == response.usage.total_tokens
    )


def test_chat_supports_streaming_stop_strings_and_prefix_caching(server, model):
    turns = [create_message("user", "the old cat sees a river")]
    ids = ChatTemplate(get_small_bpe()).encode(turns, add_generation_prompt=True)
    [expected] = generate(model, get_small_bpe(), [ids], temperature=0, max_new_tokens=12)
    params = dict(model="any", messages=turns, temperature=0, max_completion_tokens=12)
    [choice] = server.client.chat.completions.create(
        **params, logprobs=True, top_logprobs=3
    ).choices
    first = choice.logprobs.content[0]
    assert choice.message.content == expected.text and len(first.top_logprobs) == 3
    assert first.logprob == first.top_logprobs[0].logprob > first.top_logprobs[2].logprob
    stop = expected.text[4:7]
    with server.client.chat.completions.stream(**params, stop=[stop]) as events:
        [choice] = events.get_final_completion().choices
    assert (choice.message.content or "", choice.finish_reason) == (
        expected.text.split(stop)[0],
        "stop",
    )
    post_request(server, {"prompt": "something else"})
    turns += [create_message("assistant", "runs"), create_message("user", "home")]
    usage = server.client.chat.completions.create(**params).usage
    assert usage.prompt_tokens_details.cached_tokens >= len(ids)


def test_concurrent_requests_match_sequential_generation(server, model):
    rng = random.Random(0)
    cases = [("the cat " * rng.randint(1, 9) + str(i % 7), rng.randint(1, 30)) for i in range(40)]
    with ThreadPoolExecutor(9) as pool:
        bodies = [{"prompt": p, "max_tokens": n, "temperature": 0} for p, n in cases]
        completions = [
            body["choices"][0]["text"]
            for _, body in pool.map(lambda b: post_request(server, b), bodies)
        ]
    expected = (
        generate(model, get_small_bpe(), p, max_new_tokens=n, temperature=0) for p, n in cases
    )
    assert completions == [results[0].text for results in expected]


@pytest.mark.parametrize(
    ("body", "expected_status", "fragment"),
    [
        (b"{", 400, "JSON"),
        (b"[" * 9999, 400, "JSON"),
        ([], 400, "object"),
        ({}, 400, "prompt"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [9999]}, 400, "ids"),
        ({"prompt": "\ud800"}, 400, "prompt"),
        ({"prompt": "a " * 999}, 400, "context"),
        ({"prompt": "a", "frequency_penalty": 1}, 400, "frequency_penalty"),
        ({"prompt": "a", "grammar": "x"}, 400, "grammar"),
        ({"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
        ({"prompt": "a", "stop": ""}, 400, "stop"),
        ({"prompt": "a", "stop": ["a"] * 17}, 400, "at most 16"),
        ({"messages": [{"role": "user", "contents": "a"}]}, 400, "content"),
        ({"messages": [create_message("user", "a")], "top_logprobs": 2}, 400, "logprobs"),
        ({"messages": [{"role": "king", "content": "a"}]}, 400, "role"),
        ({"messages": [create_message("user", [{"type": "image_url"}])]}, 400, "image_url"),
        (
            {"messages": [create_message("user", "a"), {"role": "assistant", "tool_calls": [{}]}]},
            400,
            "tool",
        ),
        ({"messages": [create_message("user", "a")], "tools": [{}]}, 400, "tools"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_returns_an_openai_error(server, body, expected_status, fragment):
    is_chat = isinstance(body, dict) and "messages" in body
    actual_status, response = post_request(
        server, body, "/v1/chat/completions" if is_chat else "/v1/completions"
    )
    assert actual_status == expected_status and fragment in response["error"]["message"]


@pytest.mark.parametrize("tokenizer_name", ["gpt2", "bpe", "sentencepiece"])
def test_token_bytes_concatenate_to_the_encoded_text(tokenizer_name, request):
    from langur_gpt.serving.completions import get_token_bytes

    tokenizers = {"bpe": get_small_bpe(), "sentencepiece": create_chat_tokenizer()}
    tokenizer = tokenizers.get(tokenizer_name) or request.getfixturevalue("gpt2_tokenizer")
    text = " the 你好 cat 😀"
    assert b"".join(get_token_bytes(tokenizer, i) for i in tokenizer.encode(text)) == text.encode()


def test_server_validates_api_key_host_origin_body_size_and_path(server):
    body = {"prompt": "a", "presence_penalty": 0, "user": "me"}
    assert post_request(server, body)[0] == 200
    assert post_request(server, body, Authorization="Bearer other")[0] == 401
    assert post_request(server, body, Host="localhost.example")[0] == 403
    assert post_request(server, body, Origin="https://example.com")[0] == 403
    assert post_request(server, b"", **{"Content-Length": "9999999"})[0] == 413
    assert post_request(server, body, "/")[0] == 404


class NonTerminatingGPT(GPT):
    def logits(self, features):
        return super().logits(features).index_fill(-1, torch.tensor(get_small_bpe().eot_id), -1e9)


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_returns_429_until_a_client_disconnects(model, stream):
    with run_server(NonTerminatingGPT(model.config).eval(), batch_size=1, max_queue=0) as server:
        connection = post_request(
            server, {"prompt": "a", "max_tokens": 32_000, "stream": stream}, wait=False
        )
        wait_until(lambda: server.scheduler.running)
        [sequence] = server.scheduler.running
        assert post_request(server, {"prompt": "a"})[0] == 429
        connection.close()
        wait_until(lambda: not server.scheduler.running)
        assert (
            sequence.remaining_tokens > 16_000 and post_request(server, {"prompt": "a"})[0] == 200
        )


def test_shutdown_returns_503_to_in_flight_requests(model):
    with run_server(NonTerminatingGPT(model.config).eval()) as server:
        connection = post_request(server, {"prompt": "a", "max_tokens": 32_000}, wait=False)
        wait_until(lambda: server.scheduler.running)
    assert connection.getresponse().status == 503


def test_model_exception_fails_only_the_current_request(model):
    with run_server(model) as server:
        with model.final_norm.register_forward_hook(lambda *_: 1 / 0):
            assert post_request(server, {"prompt": "a"})[0] == 500
        assert post_request(server, {"prompt": "a"})[0] == 200


def test_serve_command_matches_generate_and_rejects_a_port_in_use(cli, tmp_path):
    save_random_model(tmp_path / "model.pt")
    command = [*MAIN_COMMAND, "serve", "model.pt", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            client = openai.OpenAI(base_url=url, api_key="none")
            response = client.completions.create(
                model="a", prompt="the", temperature=0, max_tokens=5
            )
            port = url.split(":")[2].removesuffix("/v1")
            assert "--port" in cli.error("serve", "model.pt", "--port", port)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    flags = ["--prompt", "the", "--temperature", 0, "--max-new-tokens", 5]
    assert (
        response.choices[0].text == cli.json("generate", "model.pt", *flags)["results"][0]["text"]
    )
