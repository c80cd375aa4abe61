"""The examples that the docs show really train."""

import os
import re
import socket

import torch

from tests.harness import ROOT, Command


def launch(script, ranks, folder):
    """As torchrun would, without paying for its imports."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "CUDA_VISIBLE_DEVICES": ""}
    shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo"}
    commands = []
    for rank in range(ranks):
        env = {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        commands.append(Command(ROOT / "examples" / script, cwd=folder, env=env))
    results = [command.wait() for command in commands]
    assert not any(result.code for result in results), results
    assert f"on {ranks} rank" in results[0].output
    assert float(re.search(r"loss (\S+)", results[0].output)[1]) < 0.05
    return torch.load(folder / "weights.pt")


def test_both_examples_reach_the_weights_of_one_process(tmp_path):
    alone = launch("zero_bare.py", 1, tmp_path)
    for script in ("zero_bare.py", "zero_accelerate.py"):
        torch.testing.assert_close(launch(script, 2, tmp_path), alone, rtol=0, atol=1e-4)
