"""The real Hub clients, against a mock Hub server on loopback."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from processes import PythonProcess
from support import TINY_MODEL_FLAGS, generate_prose, get_small_bpe

from langur_gpt.data.vocabulary import get_merges
from tokenizer import END_OF_TEXT, GPT2Tokenizer

COMMIT = "a" * 40
# `datasets` would otherwise query a second server for sizes, and sleep between retries.
CLIENT_CODE = "import datasets, main, time; datasets.config.USE_PARQUET_EXPORT = False; "
CLIENT_CODE += (
    "sleep = time.sleep; time.sleep = lambda seconds: sleep(min(seconds, 0.01)); main.main()"
)


def encode_parquet(texts):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), stream := io.BytesIO())
    return stream.getvalue()


def create_article_rows(seed):
    return ["", " = Title = \n", "", *generate_prose(6000, seed).splitlines(True)]


def create_repos():
    merges = get_merges(json.loads(get_small_bpe().state["json"]))
    symbols = [*GPT2Tokenizer({"merges": "\n".join(merges)}).symbols, END_OF_TEXT]
    sizes = "dataset_info:\n  splits:\n  - name: train\n    num_bytes: 1\n    num_examples: 800\n"
    return {
        "openai-community/gpt2": {
            "merges.txt": "\n".join(["#version: 0.2", *merges]).encode(),
            "vocab.json": json.dumps({symbol: i for i, symbol in enumerate(symbols)}).encode(),
        },
        "Salesforce/wikitext": {
            "README.md": b"---\nconfigs:\n- config_name: wikitext-103-raw-v1\n---\n",
            **{
                f"{split}.parquet": encode_parquet(create_article_rows(i))
                for i, split in enumerate(["train", "validation"])
            },
        },
        "a/large": {
            "README.md": f"---\n{sizes}---\n".encode(),
            **{
                f"train-{i}.parquet": encode_parquet(
                    [generate_prose(9000, 50 * i + j) for j in range(50)]
                )
                for i in range(16)
            },
        },
    }


class MockHubHandler(BaseHTTPRequestHandler):
    def send_reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.truncate_body else body)

    def do_GET(self):
        fault, self.truncate_body = self.server.fault, False
        api, repo, endpoint, name = re.match(
            r"(/api/\w+)?(?:/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?",
            unquote(urlsplit(self.path).path),
        ).groups()
        files = self.server.repos.get(repo)
        if files is None:
            return self.send_reply(401, X_Error_Code="RepoNotFound")
        if fault == "rate limited" and "wikitext" in repo:
            return self.send_reply(429)
        listing = [
            {"type": "file", "path": n, "size": len(data), "oid": COMMIT}
            for n, data in files.items()
        ]
        if endpoint == "paths-info":
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.send_reply(200, [entry for entry in listing if entry["path"] in paths])
        if endpoint == "tree" and not name:
            return self.send_reply(200, listing)
        if api and endpoint != "tree" and not self.path.endswith("auth-check"):
            return self.send_reply(
                200,
                {
                    "id": repo,
                    "sha": COMMIT,
                    "gated": fault == "gated",
                    "siblings": [{"rfilename": n} for n in files],
                },
            )
        if fault == "gated":
            return self.send_reply(401, X_Error_Code="GatedRepo")
        if name not in files:
            return self.send_reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        data, headers = (
            files[name],
            {"X_Repo_Commit": COMMIT, "ETag": hashlib.sha256(files[name]).hexdigest()},
        )
        if self.command == "GET" and name.endswith("parquet"):
            self.server.fetched.add(name)
            if fault == "dropped":
                self.truncate_body, data = True, data * 9
        if (
            byte_range := re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        ) and not self.truncate_body:
            return self.send_reply(
                206, data[int(byte_range[1]) : int(byte_range[2] or len(data)) + 1], **headers
            )
        return self.send_reply(200, data, **headers)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.repos = create_repos()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_cli(server, tmp_path):
    def run_command(arguments, fault=None, setup_code=""):
        server.fault, server.fetched = fault, set()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "LANGUR_GPT_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
        }
        process = PythonProcess(
            "-c", setup_code + CLIENT_CODE, *arguments.split(), cwd=tmp_path, env=env
        ).wait_for_result()
        assert "Traceback" not in process.stderr, process.stderr
        return (
            json.loads(process.stdout)
            if process.returncode == 0
            else process.stderr.rpartition("error: ")[2]
        )

    return run_command


def test_default_run_downloads_trains_and_samples(run_cli):
    result = run_cli("--max-steps 2 --device cpu --json")
    assert result["data"] == "WikiText-103" and len(result["samples"]) == 3


FULL_DISK_PATCH = (
    "import datasets.builder as b; b.has_sufficient_disk_space = lambda *_, **__: False; "
)


@pytest.mark.parametrize(
    ("fault", "setup_code", "cause"),
    [
        ("rate limited", "", "too many requests"),
        ("dropped", "", "Downloading Salesforce/wikitext failed"),
        (None, FULL_DISK_PATCH, "disk is full"),
    ],
    ids=["rate limited", "dropped", "full disk"],
)
def test_wikitext_download_failure_reports_cause_without_fallback(
    run_cli, fault, setup_code, cause
):
    assert cause in run_cli("--max-steps 2 --json", fault, setup_code)


@pytest.mark.parametrize("arguments", ["--data a/large --tokenizer char", "--data sample"])
def test_gated_repository_error_suggests_login(run_cli, arguments):
    message = run_cli(arguments, "gated")
    assert "is gated" in message and "hf auth login" in message and "Try again" not in message


def test_streamed_dataset_downloads_only_required_shards(run_cli, server):
    arguments = f"{TINY_MODEL_FLAGS} --data a/large --tokenizer char --max-steps 2 --json"
    assert run_cli(arguments)["steps"] == 2 and 0 < len(server.fetched) <= 2
    assert run_cli("--resume --max-steps 3 --json", "gated")["steps"] == 3  # from the cache alone
    evaluation = run_cli("eval --data a/large --split train[:1%] --json")
    assert (
        evaluation["words"] == sum(len(generate_prose(9000, j).split()) for j in range(8))
        and len(server.fetched) <= 2
    )


def test_local_file_mixed_with_stream_is_read_completely(run_cli, tmp_path):
    text = generate_prose(40_000, 999)
    (tmp_path / "local.txt").write_text(text, encoding="utf-8")
    run_cli(
        f"{TINY_MODEL_FLAGS} --data a/large --data local.txt --tokenizer char --max-steps 2 --json"
    )
    sizes = [path.stat().st_size // 2 for path in (tmp_path / "cache").glob("*.tokens")]
    assert min(sizes) < len(text) / 2 and len(text) <= max(sizes) < len(text) + 9
    assert run_cli("--resume --max-steps 3 --json", "gated")["steps"] == 3
