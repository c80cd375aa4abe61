"""Two hosts on loopback. benchmarks/two_hosts.py gives them network namespaces."""

import os
import signal
import socket
import sys

import pytest
import torch.distributed.run

from isotrain.launch.hardware import LOOPBACK
from tests.gate import Gate
from tests.harness import ROOT, Command, assert_same_curves, isotrain, summary
from tests.toys import TINY, toy

# This path names another folder in each working directory, as a disk that is not shared would.
PRIVATE = "/proc/self/cwd"
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def hosts(tmp_path, port, *overrides):
    """Two ranks with what a launcher would tell them, each in a folder of its own."""
    commands = []
    for rank in "01":
        (tmp_path / rank).mkdir(exist_ok=True)
        place = {"RANK": rank, "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **LOOPBACK}
        commands.append(Command("train", "device=cpu", *overrides, cwd=tmp_path / rank, env=place))
    return commands


@pytest.mark.slow
def test_two_torchrun_agents_lose_a_host_and_the_run_resumes_on_one(tmp_path, port):
    gate, run_dir = Gate(tmp_path), tmp_path / "run"
    flags = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank".split()
    train = [
        ROOT / "train.py",
        *gate.overrides,
        "sharding=zero",
        "device=cpu",
        f"run_dir={run_dir}",
    ]
    torchrun = torch.distributed.run.__file__
    first, second = (Command(torchrun, *flags, rank, *train, env=LOOPBACK) for rank in (0, 1))
    try:
        first.until(lambda: len(gate.waiting()) == 2)
    finally:
        second.kill()
    gate.open()
    result = first.wait()
    assert result.code != 0 and "Error: Rank 0 lost contact with another rank" in result.output
    assert summary(run_dir)["status"] == "failed"
    assert "resuming after update 3" in isotrain("resume", run_dir, "num_processes=1")
    isotrain("train", *toy(), f"run_dir={tmp_path}/alone")
    assert_same_curves(run_dir, tmp_path / "alone")


@pytest.mark.slow
def test_a_host_that_falls_silent_ends_the_other_at_the_timeout(tmp_path, port):
    gate = Gate(tmp_path)
    first, second = hosts(tmp_path, port, *gate.overrides, "timeout=5", f"run_dir={tmp_path}/run")
    try:
        first.until(lambda: len(gate.waiting()) == 2)
        os.kill(second.pid, signal.SIGSTOP)
        gate.open()
        result = first.wait()
    finally:
        second.kill()
    assert result.code == 1 and "lost contact with another rank (Timed out" in result.output
    assert "Traceback" not in result.output


@needs_linux
def test_a_run_folder_that_is_not_shared_is_refused(tmp_path, port):
    for host in hosts(tmp_path, port, *toy(), f"run_dir={PRIVATE}/run"):
        result = host.wait()
        assert result.code == 1 and "must be on a disk that all hosts share" in result.output


@needs_linux
@pytest.mark.parametrize("other", ["Other words. " * 4000, None], ids=["different", "missing"])
def test_data_that_is_not_the_same_on_all_hosts_is_refused(tmp_path, port, other):
    for rank, text in {"0": "Some words. " * 4000, "1": other}.items():
        (tmp_path / rank).mkdir()
        if text:
            (tmp_path / rank / "a.txt").write_text(text)
    for host in hosts(
        tmp_path, port, *TINY, f"data.path={PRIVATE}/a.txt", f"run_dir={tmp_path}/run"
    ):
        result = host.wait()
        assert result.code == 1 and "Rank 1 does not see the data" in result.output


def test_accelerate_launch_is_refused_where_it_gives_several_machines_no_ranks():
    launcher = {"ACCELERATE_USE_CPU": "True", "MASTER_ADDR": "127.0.0.2"}
    assert "each machine would train alone" in isotrain("train", *toy(), env=launcher, code=1)
