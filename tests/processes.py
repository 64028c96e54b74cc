"""Python subprocesses for the tests. A fork server imports PyTorch once, which saves seconds each."""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

CONTEXT = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
# Preload no project modules, because a test may run an edited copy of them.
multiprocessing.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "matplotlib.figure"]
)


def run_as_main(argv, cwd, env, log_directory):
    """Do what the `python` command does, with file descriptors 1 and 2 redirected to files."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor in (1, 2):
        os.dup2(os.open(Path(log_directory, str(descriptor)), os.O_WRONLY | os.O_CREAT), descriptor)
    if argv[0] == "-c":
        sys.argv = ["-c", *argv[2:]]
        sys.path.insert(0, cwd)
        exec(argv[1], {"__name__": "__main__"})
    else:
        sys.argv = argv
        sys.path.insert(0, str(Path(argv[0]).resolve().parent))
        runpy.run_path(argv[0], run_name="__main__")


class PythonProcess:
    """Starts `python SCRIPT ...` or `python -c CODE ...`. `env` extends `os.environ`."""

    def __init__(self, *argv, cwd=".", env=None):
        self.argv = [*map(str, argv)]
        self.log_directory = tempfile.TemporaryDirectory()
        args = self.argv, os.path.abspath(cwd), os.environ | (env or {}), self.log_directory.name
        self.process = CONTEXT.Process(target=run_as_main, args=args)
        self.process.start()

    def poll(self):
        return self.process.exitcode

    def wait_for_result(self, timeout=200):
        """Wait for the process to exit, or kill it after `timeout` seconds, and return its output."""
        self.process.join(timeout)
        self.process.kill()
        self.process.join()
        with self.log_directory as log_directory:
            stdout, stderr = (
                Path(log_directory, name).read_text(encoding="utf-8") for name in "12"
            )
        return CompletedProcess(self.argv, self.poll(), stdout, stderr)


def run_python(*argv, **kwargs):
    result = PythonProcess(*argv, **kwargs).wait_for_result()
    assert result.returncode == 0, result.stderr
    return result


def run_two_ranks(*argv, cwd="."):
    """Run two ranks with torchrun's variables, assert that both succeed and concatenate their output."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    processes = [
        PythonProcess(*argv, cwd=cwd, env=env | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"
    ]
    rank_0, rank_1 = (process.wait_for_result() for process in processes)
    combined_stderr = rank_0.stderr + rank_1.stderr
    assert rank_0.returncode == rank_1.returncode == 0, combined_stderr
    return CompletedProcess(argv, 0, rank_0.stdout + rank_1.stdout, combined_stderr)
