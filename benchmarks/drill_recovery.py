"""Let one torchrun command meet fault after fault, and demand the unbroken run's hash.

    python -m benchmarks.drill_recovery [--faults 100] [--seed 0] [--kinds kill,hang,...]

Real agents run on loopback. Nothing steps in but they, and the same command again after a wipe.
A fault's cost is the time until a new round of ranks has logged a later update than any before.
"""

import argparse
import contextlib
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from benchmarks.drill import EXPERIMENT, differences, happens, logged_step, processes_in
from isotrain.models.gpt import GPT
from tests.harness import ROOT, free_port, isotrain, summary

KINDS = ("memory", "kill", "hang", "join", "leave", "vanish", "wipe")
MOST_AGENTS = 3
UPDATES_PER_FAULT = 25  # the run goes on while a new agent starts


class Target(GPT):
    """Meets the fault that a file in the working directory names, on whichever rank sees it."""

    def on_update(self, step: int) -> None:
        time.sleep(1.5 if Path("slowly").exists() else 0)

    def forward(self, batch: dict) -> dict:
        for fault in ("memory", "hang"):
            with contextlib.suppress(FileNotFoundError):
                Path(fault).unlink()
                if fault == "memory":
                    torch.empty(2**60, dtype=torch.uint8)
                time.sleep(3600)
        return super().forward(batch)


class Cluster:
    def __init__(self, folder: Path, overrides: list[str]) -> None:
        self.folder, self.run_dir, self.log = folder, folder / "run", folder / "agents.log"
        self.overrides = [*overrides, "run_dir=run", f"checkpoint.mirror=file://{folder}/mirror"]
        self.start()

    def start(self) -> None:
        self.agents: list[subprocess.Popen] = []  # the first holds the rendezvous, so it stays
        self.port = free_port()
        self.join()

    def join(self) -> None:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes=1:{MOST_AGENTS}"]
        command += ["--max-restarts=1000", "--rdzv-backend=c10d", "--rdzv-id=drill"]
        command += [f"--rdzv-endpoint=127.0.0.1:{self.port}", "--local-addr=127.0.0.1"]
        command += ["--rdzv-conf=last_call_timeout=3", str(ROOT / "train.py"), *self.overrides]
        env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with self.log.open("a") as log:
            self.agents.append(
                subprocess.Popen(command, cwd=self.folder, env=env, stdout=log, stderr=log)
            )

    def stop(self) -> None:
        for process in processes_in(self.folder):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        happens(lambda: not processes_in(self.folder), 20)

    def rounds(self) -> int:
        return self.log.read_text().count(" parameters on ")

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 600
        while not condition():
            codes = [agent.poll() for agent in self.agents]
            if set(codes) != {None} or time.monotonic() > deadline:
                self.fail(f"The run did not go on. The agents' exit codes are {codes}.")
            time.sleep(0.1)

    def fail(self, reason: str) -> None:
        lines = [line for line in self.log.read_text().splitlines() if not line.startswith("step")]
        sys.exit("\n".join([*lines[-150:], reason]))

    def is_possible(self, kind: str) -> bool:
        """A run has only so many leaner layouts, and rightly ends when they are used up."""
        layout, several = summary(self.run_dir).get("layout", {}), len(self.agents) > 1
        if kind == "memory":
            can_shard = several and layout.get("sharding.stage") != 3
            return can_shard or not layout.get("trainer.activation_checkpointing")
        if kind == "join":
            return len(self.agents) < MOST_AGENTS
        return several or kind not in ("leave", "vanish")

    def suffer(self, kind: str, rng: random.Random) -> None:
        if kind in ("memory", "hang"):
            (self.folder / kind).touch()
        elif kind == "kill":
            psutil.Process(rng.choice(self.agents).pid).children()[0].kill()
        elif kind == "join":
            self.join()
        elif kind in ("leave", "vanish"):
            agent = self.agents.pop(rng.randrange(1, len(self.agents)))
            agent.terminate() if kind == "leave" else agent.kill()
            agent.wait()
        else:
            self.stop()
            shutil.rmtree(self.run_dir)
            self.start()

    def cost_of(self, kind: str, rng: random.Random) -> float:
        step, rounds, began = logged_step(self.run_dir), self.rounds(), time.monotonic()
        self.suffer(kind, rng)
        self.until(lambda: self.rounds() > rounds)
        self.until(lambda: summary(self.run_dir)["num_processes"] == len(self.agents))
        step = max(step, logged_step(self.run_dir))
        self.until(lambda: logged_step(self.run_dir) > step)
        return time.monotonic() - began


def drill(folder: Path, faults: int, seed: int, kinds: list[str]) -> None:
    """Faults come in the order of `kinds` as far as they can, and then at random."""
    overrides = [*EXPERIMENT, "exact=true", f"model._target_={__spec__.name}.Target", "timeout=30"]
    overrides.append(f"trainer.max_steps={(faults + 1) * UPDATES_PER_FAULT}")
    isotrain("train", *overrides, f"run_dir={folder / 'unbroken'}", timeout=1800)
    (slowly := folder / "slowly").touch()
    rng, cluster, costs = random.Random(seed), Cluster(folder, overrides), []
    try:
        cluster.until(lambda: logged_step(cluster.run_dir))
        for number in range(faults):
            time.sleep(rng.uniform(0, 3))
            possible = list(filter(cluster.is_possible, kinds))
            kind = next((k for k in kinds[number:][:1] if k in possible), rng.choice(possible))
            costs.append(cluster.cost_of(kind, rng))
            ranks = len(cluster.agents)
            print(f"{number + 1:3} {kind:7}{costs[-1]:5.0f} s, then {ranks} rank(s)", flush=True)
        slowly.unlink()
        if any(agent.wait(1800) for agent in cluster.agents):
            cluster.fail("An agent failed.")
    finally:
        cluster.stop()
    runs = cluster.run_dir, folder / "unbroken"
    hashes = {summary(run)["weights_sha256"] for run in runs}
    print(f"{faults} faults survived. The median one cost {statistics.median(costs):.0f} s.")
    print("Hash of the weights:", " and ".join(hashes))
    if len(hashes) > 1 or any((gaps := differences(*runs)).values()):
        sys.exit("The hashes differ." if len(hashes) > 1 else f"The curves differ: {gaps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", default=",".join(KINDS))
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        drill(Path(folder).resolve(), args.faults, args.seed, args.kinds.split(","))


if __name__ == "__main__":
    main()
