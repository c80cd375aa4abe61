"""Real processes for tests, forked from a server that has paid for the imports once."""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import pickle
import re
import runpy
import shlex
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parent.parent
needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
needs_gpu = pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs a GPU")


def needs_package(name):
    return pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}")


FORK = multiprocessing.get_context("forkserver")
_LIBRARIES = "torch._dynamo torch.distributed.fsdp accelerate hydra pytest matplotlib.figure"
FORK.set_forkserver_preload(_LIBRARIES.split())


def on_ranks(function, world_size, *args, timeout=120, backend="gloo"):
    """Call a module-level `function(*args)` on ranks of one process group; list their results."""
    with tempfile.TemporaryDirectory() as folder:
        shared = (world_size, folder, backend, timeout, dict(os.environ), function, args)
        ranks = [FORK.Process(target=_rank, args=(rank, *shared)) for rank in range(world_size)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            while alive := [process.sentinel for process in ranks if process.is_alive()]:
                if any(process.exitcode for process in ranks):
                    break
                assert wait(alive, deadline - time.monotonic()), f"ranks hung for {timeout} s"
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                process.kill()
                process.join()
        errors = [path.read_text() for path in sorted(Path(folder).glob("*.error"))]
        assert not errors and not any(codes), f"exit codes {codes}\n" + "\n".join(errors)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]


def _rank(rank, world_size, folder, backend, timeout, environ, function, args):
    os.environ.update(environ, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        store = dist.FileStore(f"{folder}/store", world_size)
        limit = timedelta(seconds=timeout)
        dist.init_process_group(backend, None, limit, world_size, rank, store)
        Path(folder, str(rank)).write_bytes(pickle.dumps(function(*args)))
        dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


@dataclass
class Result:
    code: int
    output: str  # standard output and standard error together


class Command:
    """`isotrain ARGS` (or `python SCRIPT.py ARGS`), running in a process group of its own."""

    def __init__(self, *args, cwd=None, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._log.touch()
        if "device=cuda" not in args:  # so that `auto` means the same on every machine
            env = {"CUDA_VISIBLE_DEVICES": "", **(env or {})}
        setup = (str(cwd or self._folder.name), {**os.environ, **(env or {})}, self._log)
        self._process = FORK.Process(target=_command, args=([str(arg) for arg in args], *setup))
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def until(self, condition, timeout=90):
        deadline = time.monotonic() + timeout
        while not condition():
            if not self._process.is_alive() or time.monotonic() > deadline:
                self.kill()
                assert condition(), f"the condition never held:\n{self.output}"
            time.sleep(0.01)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.is_alive():
                parent = psutil.Process(self.pid)
                for process in [parent, *parent.children(recursive=True)]:
                    process.kill()

    def wait(self, timeout=120):
        self._process.join(timeout)
        hung = self._process.is_alive()
        self.kill()
        assert not hung, f"the command hung for {timeout} s:\n{self.output}"
        return Result(self._process.exitcode, self.output)


def _command(args, cwd, environ, log):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also when the tests run under nohup
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environ)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if args[0].endswith(".py"):
        sys.argv = args
        runpy.run_path(args[0], run_name="__main__")
    else:
        sys.argv = ["isotrain", *args]
        runpy.run_module("isotrain", run_name="__main__")


def isotrain(*args, cwd=None, env=None, code=0, timeout=120):
    """Run a command to its end, check its exit code, and return what it printed."""
    result = Command(*args, cwd=cwd, env=env).wait(timeout)
    assert result.code == code, f"exit code {result.code}:\n{result.output}"
    return result.output


def commands_on(page):
    """The project's own commands in the code blocks of a Markdown text, as lists of words."""
    blocks = "".join(re.findall(r"^```\w*\n(.*?)^```", page, re.M | re.S))
    lines = re.findall(
        r"^(?:python (?:train|sweep)\.py|isotrain) .*", blocks.replace("\\\n", ""), re.M
    )
    return [shlex.split(line, comments=True) for line in lines]


def curve(run_dir, name):
    """One metric of a run, by step."""
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[name] for row in rows if name in row}


def summary(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


def assert_same_curves(run_dir, reference, rel=1e-5):
    assert curve(run_dir, "lr") == curve(reference, "lr")
    for name in ("train/loss", "grad_norm", "val/loss"):
        assert curve(reference, name)
        assert curve(run_dir, name) == pytest.approx(curve(reference, name), rel=rel), name


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
