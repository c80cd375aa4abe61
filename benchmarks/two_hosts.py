"""Train on two hosts made of network namespaces, then take one away. Needs Linux and root.

    python benchmarks/two_hosts.py

The hosts share one veth pair and have no other link, so nothing leaves this machine.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TRAIN = str(Path(__file__).resolve().parents[1] / "train.py")
HOSTS = [f"host{rank}-{os.getpid()}" for rank in (0, 1)]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
TIMEOUT = 20
EXPERIMENT = [
    *("model.layers=2", "model.width=32", "model.heads=2", "data.seq_len=32", "logger=none"),
    *("trainer.max_steps=60", "trainer.log_every=1", "checkpoint.every=10", f"timeout={TIMEOUT}"),
    *("trainer.batch_size=16", "data.val_fraction=0.01"),
]


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextlib.contextmanager
def network():
    with contextlib.ExitStack() as stack:
        for host in HOSTS:
            ip(f"netns add {host}")
            stack.callback(ip, f"netns delete {host}")
        ip(f"link add wire netns {HOSTS[0]} type veth peer name wire netns {HOSTS[1]}")
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            ip(f"-n {host} address add {address}/30 dev wire")
            ip(f"-n {host} link set wire up")
            ip(f"-n {host} link set lo up")
        yield


def launcher(name: str, rank: int) -> list[str]:
    flags = {
        "torchrun": "torch.distributed.run --nnodes 2 --nproc-per-node 1 "
        f"--node-rank {rank} --master-addr {ADDRESSES[0]} --master-port 29500",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_machines 2 --num_processes 2 "
        f"--machine_rank {rank} --main_process_ip {ADDRESSES[0]} --main_process_port 29500",
    }
    return [sys.executable, "-m", *flags[name].split()]


@contextlib.contextmanager
def training(name: str, run_dir: Path, private: Path | None = None):
    """Both hosts' launchers. The second host gets a disk of its own at `private`."""
    agents = []
    try:
        for rank, host in enumerate(HOSTS):
            command = ["ip", "netns", "exec", host]  # which also gives it mounts of its own
            if private and rank == 1:
                command += ["sh", "-c", 'mount -t tmpfs disk "$0" && exec "$@"', str(private)]
            command += [*launcher(name, rank), TRAIN, *EXPERIMENT]
            command += ["sharding=zero", "device=cpu", f"run_dir={run_dir}"]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
            with open(f"host{rank}.log", "w") as log:
                agents.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        yield agents
    finally:
        for agent in agents:
            kill(agent)


def kill(agent: subprocess.Popen) -> None:
    if agent.poll() is None:
        for process in [*psutil.Process(agent.pid).children(recursive=True), agent]:
            process.kill()
        agent.wait()


def error_of(agent: subprocess.Popen, rank: int) -> str:
    assert agent.wait(180) != 0
    lines = Path(f"host{rank}.log").read_text().splitlines()
    return next(line for line in lines if line.startswith("Error: "))


def distance(run_dir: Path, reference: Path) -> float:
    """The largest relative difference between two runs' training losses."""
    curves = []
    for folder in (run_dir, reference):
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        curves.append([row["train/loss"] for row in rows if "train/loss" in row])
    largest = max(abs(a / b - 1) for a, b in zip(*curves, strict=True))
    assert largest < 1e-5, largest
    return largest


def main(folder: Path) -> None:
    alone = folder / "alone"
    command = [sys.executable, TRAIN, *EXPERIMENT, f"run_dir={alone}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    for name in ("torchrun", "accelerate"):
        with training(name, folder / name) as agents:
            codes = [agent.wait(180) for agent in agents]
            assert codes == [0, 0], Path("host0.log").read_text()
        print(
            f"{name}: the losses are within {distance(folder / name, alone):.0e} of one process's"
        )

    for lost in (1, 0):
        run_dir = folder / f"without-{lost}"
        with training("torchrun", run_dir) as agents:
            while not list(run_dir.glob("checkpoints/step-*20")):
                assert agents[0].poll() is None, Path("host0.log").read_text()
                time.sleep(0.01)
            ip(f"-n {HOSTS[lost]} link set wire down")  # a dead host closes no connection
            began = time.monotonic()
            kill(agents[lost])
            error = error_of(agents[1 - lost], 1 - lost)
            seconds = time.monotonic() - began
        ip(f"-n {HOSTS[lost]} link set wire up")
        print(
            f"host {lost} dies: the other ends after {seconds:.0f} s (timeout={TIMEOUT})\n  {error}"
        )
        command = [sys.executable, "-m", "isotrain", "resume", str(run_dir), "num_processes=1"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"  resumed on one host: within {distance(run_dir, alone):.0e}")

    (disk := folder / "disk").mkdir()
    with training("torchrun", disk / "run", private=disk) as agents:
        print(f"no shared disk:\n  {error_of(agents[0], 0)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), network():
        main(Path(scratch))
