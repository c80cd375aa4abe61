"""Let one torchrun command meet fault after fault, and demand the unbroken run's hash.

    python -m benchmarks.drill_recovery [--faults 100] [--seed 0] [--kinds kill,hang,...]

Real agents run on loopback. Nothing steps in but they, and the same command again after a wipe.
A fault's cost is the time until a new round of ranks has logged a later update than any before.
"""

import argparse
import contextlib
import importlib
import os
import random
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch.distributed.run

from benchmarks.drill import EXPERIMENT, differences, happens, logged_step, processes_in
from isotrain.config.interpolations import fresh_run_dir
from isotrain.models.gpt import GPT
from tests.harness import FORK, ROOT, free_port, isotrain, summary

KINDS = ("memory", "kill", "hang", "join", "leave", "vanish", "wipe")
MOST_AGENTS = 3
UPDATES_PER_FAULT = 9  # the run goes on while a new agent starts


class Target(GPT):
    """Meets the fault that a file in the working directory names, on whichever rank sees it."""

    def on_update(self, step: int) -> None:
        time.sleep(0.5 if Path("slowly").exists() else 0)

    def forward(self, batch: dict) -> dict:
        # Not in the trial pass of a save, which passes over an error that does not come again.
        for fault in ("memory", "hang") if self.training and torch.is_grad_enabled() else ():
            with contextlib.suppress(FileNotFoundError):
                Path(fault).unlink()
                if fault == "memory":
                    torch.empty(2**60, dtype=torch.uint8)
                time.sleep(3600)
        return super().forward(batch)


def torchrun(options: list[str], folder: Path, log: Path) -> None:
    """An agent. It and its ranks are forks, or importing torch would be most of each cost."""
    os.setsid()
    os.chdir(folder)
    os.environ |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for name in ("isotrain.commands.hydra_app", "isotrain.commands.launcher"):
        importlib.import_module(name)
    torch.distributed.run.main(options)


class Cluster:
    def __init__(self, folder: Path, overrides: list[str]) -> None:
        self.folder, self.run_dir, self.log = folder, folder / "run", folder / "agents.log"
        self.overrides = [*overrides, "run_dir=run", f"checkpoint.mirror=file://{folder}/mirror"]
        self.log.touch()
        self.start()

    def start(self) -> None:
        self.agents: list = []  # the first holds the rendezvous, so it stays
        self.port = free_port()
        self.join()

    def join(self) -> None:
        options = [f"--nnodes=1:{MOST_AGENTS}", "--max-restarts=1000", "--local-addr=127.0.0.1"]
        options += [
            "--rdzv-backend=c10d",
            "--rdzv-id=drill",
            f"--rdzv-endpoint=127.0.0.1:{self.port}",
        ]
        options += ["--rdzv-conf=last_call_timeout=1,keep_alive_interval=1"]
        options += ["--start-method=fork", "--run-path", str(ROOT / "train.py"), *self.overrides]
        self.agents.append(FORK.Process(target=torchrun, args=(options, self.folder, self.log)))
        self.agents[-1].start()

    def stop(self) -> None:
        for process in processes_in(self.folder):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        happens(lambda: not processes_in(self.folder), 20)

    def rounds(self) -> int:
        return self.log.read_text().count(" parameters on ")

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            codes = [agent.exitcode for agent in self.agents]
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
            agent.join()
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


def drill(folder: Path, faults: int, seed: int, kinds: list[str], minutes: float) -> None:
    """Faults come in the order of `kinds` as far as they can, and then at random."""
    overrides = [
        *EXPERIMENT,
        "exact=true",
        "model._target_=benchmarks.drill_recovery.Target",
        "timeout=10",
    ]
    overrides.append(f"trainer.max_steps={(faults + 1) * UPDATES_PER_FAULT}")
    isotrain(
        "train", *overrides, "checkpoint.every=9999", f"run_dir={folder / 'unbroken'}", timeout=1800
    )
    (slowly := folder / "slowly").touch()
    rng, cluster, costs = random.Random(seed), Cluster(folder, overrides), []
    try:
        cluster.until(lambda: logged_step(cluster.run_dir))
        deadline = time.monotonic() + 60 * minutes
        for number in range(faults):
            if time.monotonic() > deadline:
                break
            time.sleep(rng.uniform(0, 1))
            possible = list(filter(cluster.is_possible, kinds))
            kind = next((k for k in kinds[number:][:1] if k in possible), rng.choice(possible))
            costs.append(cluster.cost_of(kind, rng))
            ranks = len(cluster.agents)
            print(f"{number + 1:3} {kind:7}{costs[-1]:5.0f} s, then {ranks} rank(s)", flush=True)
        slowly.unlink()
        for agent in cluster.agents:
            agent.join(600)
        if any(agent.exitcode != 0 for agent in cluster.agents):
            cluster.fail("An agent failed.")
    finally:
        cluster.stop()
    runs = cluster.run_dir, folder / "unbroken"
    hashes = {summary(run)["weights_sha256"] for run in runs}
    print(f"{len(costs)} faults survived. The median one cost {statistics.median(costs):.0f} s.")
    print("Hash of the weights:", " and ".join(hashes))
    if len(hashes) > 1 or any((gaps := differences(*runs)).values()):
        sys.exit("The hashes differ." if len(hashes) > 1 else f"The curves differ: {gaps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--minutes", type=float, default=60, help="cause no fault after this time")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    (folder := Path(fresh_run_dir() + "_drill")).mkdir(parents=True)
    print(f"The runs and the agents' log are in {folder}", flush=True)
    drill(folder.resolve(), args.faults, args.seed, args.kinds.split(","), args.minutes)


if __name__ == "__main__":
    main()
