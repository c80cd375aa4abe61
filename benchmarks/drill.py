"""Kill a run again and again, change its layout each time, and compare it with an unbroken run.

    python -m benchmarks.drill [--kills 100] [--seed 0] [--exact] [--small-disk DIR] [overrides]

Each life is the real `isotrain train`, forked from the tests' server so that it skips the imports.
Recovery is off here. drill_recovery.py tries that.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
from safetensors.torch import load_file

from tests.harness import Command, curve, isotrain, summary

EXPERIMENT = [
    *("model.layers=2", "model.width=32", "model.heads=2", "model.dropout=0.1"),
    *("data.seq_len=16", "data.val_fraction=0.002", "optimizer.lr=1e-3", "device=cpu"),
    *("trainer.batch_size=6", "trainer.micro_batch_size=2", "trainer.ema_decay=0.9"),
    *("trainer.log_every=1", "trainer.eval_every=10", "checkpoint.every=2", "logger=none"),
]
UPDATES_PER_KILL = 3
SPARE_UPDATES = 20  # so that the last life cannot finish before its kill arrives
TOLERANCE = 1e-5  # layouts add in different orders; a lost update moves weights by the rate
MOMENTS = ("start-up", "loading", "training", "training", "a save", "a save")
# Who gets `kill -9`, or what happens in its place.
VICTIMS = ("parent", "worker", "all", "parent", "worker", "all", "hang-up", "full disk")
FILLER = "filler"


def random_layout(rng: random.Random, exact: bool) -> list[str]:
    strategy = rng.choice(["ddp", "ddp" if exact else "fsdp", "zero", "zero", "zero"])
    layout = [f"sharding={strategy}", f"num_processes={rng.randint(1, 3)}"]
    layout.append(f"trainer.activation_checkpointing={rng.random() < 0.25}")
    layout.append(f"checkpoint.background={rng.random() < 0.75}")
    if strategy == "zero":
        layout.append(f"sharding.stage={rng.randint(1, 3)}")
        layout.append(f"sharding.chunk_size={rng.choice(['auto', '2KiB', '16KiB'])}")
        layout.append(f"sharding.offload={rng.random() < 0.25}")
    return layout


def processes_in(folder: Path) -> list[psutil.Process]:
    """A life has a working folder of its own, by which even its orphans are known."""
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]


def logged_step(run_dir: Path) -> int:
    with contextlib.suppress(FileNotFoundError, IndexError):
        return json.loads((run_dir / "metrics.jsonl").read_text().split("\n")[-2])["step"]
    return 0


def saved_step(run_dir: Path) -> int:
    return max((int(path.name[5:]) for path in run_dir.glob("checkpoints/step-*[0-9]")), default=0)


def saving(run_dir: Path) -> bool:
    return any(run_dir.glob("checkpoints/step-*.partial"))


def happens(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return bool(result)


def fill_disk(filler: Path, workers: list[psutil.Process]) -> None:
    """A small disk is really filled. On any other, the workers' writes fail beyond 1 kB."""
    if not filler.exists():
        for worker in workers:
            worker.rlimit(psutil.RLIMIT_FSIZE, (1000, 1000))
        return
    while any(worker.is_running() for worker in workers):  # pruning makes room again
        with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
            while file.write(bytes(2**20)):
                pass
        time.sleep(0.001)


def kill(
    life: Command, run_dir: Path, moment: str, victim: str, step: int, rng: random.Random
) -> bool:
    """Kill a life at its moment, at `step` or later. Returns whether there was anybody to kill."""
    parent, start = psutil.Process(life.pid), saved_step(run_dir)
    if moment == "loading" or victim == "worker":
        life.until(parent.children)
    if moment in ("start-up", "loading"):
        happens(lambda: saved_step(run_dir) > start, rng.uniform(0, 0.6))
    else:
        # Rows and partial folders may be an earlier life's; a new checkpoint cannot be.
        life.until(lambda: saved_step(run_dir) > start and logged_step(run_dir) >= step)
        if moment == "a save":
            happens(lambda: saving(run_dir), 30)
        time.sleep(rng.uniform(0, 0.01 if moment == "a save" else 0.04))
    workers = parent.children()
    if victim == "hang-up":
        os.killpg(life.pid, signal.SIGHUP)
    elif victim == "full disk":
        fill_disk(run_dir.with_name(FILLER), workers)
    if victim in ("hang-up", "full disk"):
        return True
    one = rng.sample(workers, min(1, len(workers)))
    killed = False
    for process in {"parent": [parent], "worker": one, "all": [parent, *workers]}[victim]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
            killed = True
    return killed


def one_life(train: list[str], run_dir: Path, number: int, seed: int) -> list[str]:
    """Resume the run on a random layout, kill it, and return what went wrong."""
    rng = random.Random(f"{seed} {number}")
    layout = random_layout(rng, "exact=true" in train)
    moment, victim = rng.choice(MOMENTS), rng.choice(VICTIMS)
    moment = "training" if victim in ("hang-up", "full disk") and moment != "a save" else moment
    (cwd := run_dir.with_name(f"life-{number}")).mkdir()
    before = saved_step(run_dir)
    life = Command(*train, *layout, f"run_dir={run_dir}", cwd=cwd)
    killed = kill(life, run_dir, moment, victim, number * UPDATES_PER_KILL, rng)
    result = life.wait()
    gone = happens(lambda: not processes_in(cwd), 20)
    for stray in processes_in(cwd):
        stray.kill()
    if (filler := run_dir.with_name(FILLER)).exists():
        filler.write_bytes(b"")
    causes = ("SIGKILL", *("File too large", "No space left") * (victim == "full disk"))
    torn = "+partial" if moment in ("training", "a save") and saving(run_dir) else ""
    print(f"{number:3} {victim:9} in {moment:8} saved {saved_step(run_dir):4}{torn:8}", *layout)
    checks = {
        "it ended before the kill": killed and result.code != 0,
        "it left a process behind": gone,
        "it met a damaged checkpoint": "damaged" not in result.output,
        "it failed by itself": "Error" not in result.output
        or any(c in result.output for c in causes),
        "it did not save": victim != "hang-up" or saved_step(run_dir) == logged_step(run_dir),
        "it lost a checkpoint": saved_step(run_dir) >= before,
    }
    wrong = ", ".join(fault for fault, passed in checks.items() if not passed)
    return [f"Life {number}: {wrong}.\n{result.output}"] if wrong else []


def differences(run_dir: Path, unbroken: Path) -> dict[str, float]:
    """The largest difference in each curve and in the final weights."""
    found = {}
    for name in ("train/loss", "val/loss", "grad_norm", "lr"):
        ours, theirs = curve(run_dir, name), curve(unbroken, name)
        gaps = [abs(ours[step] - theirs[step]) for step in ours.keys() & theirs.keys()]
        found[name] = max(gaps) if list(ours) == list(theirs) else float("inf")
    ours, theirs = (load_file(run / "model.safetensors") for run in (run_dir, unbroken))
    found["weights"] = max((ours[key] - theirs[key]).abs().max().item() for key in theirs)
    rows = [len((run / "metrics.jsonl").read_text().splitlines()) for run in (run_dir, unbroken)]
    return found | {"rows": abs(rows[0] - rows[1])}


def drill(folder: Path, kills: int, seed: int, overrides: Sequence[str] = ()) -> list[str]:
    """Run the drill in `folder`, print what happens, and return all that went wrong."""
    updates = kills * UPDATES_PER_KILL + SPARE_UPDATES
    train = ["train", *EXPERIMENT, f"trainer.max_steps={updates}", "max_restarts=0", *overrides]
    run_dir, unbroken = folder.resolve() / "killed", folder.resolve() / "unbroken"
    isotrain(*train, f"run_dir={unbroken}")
    faults = [fault for n in range(1, kills + 1) for fault in one_life(train, run_dir, n, seed)]
    print(f"{kills - len(faults)} of {kills} kills survived, in a run of {updates} updates.")
    exact = "exact=true" in train
    isotrain(*train, *random_layout(random.Random(seed), exact), f"run_dir={run_dir}")
    gaps = differences(run_dir, unbroken)
    limit = 0 if exact else TOLERANCE
    faults += [
        f"{name} differs by {gap:.1e}."
        for name, gap in gaps.items()
        if not (gap < limit or gap == 0)
    ]
    if exact:
        hashes = {summary(run)["weights_sha256"] for run in (run_dir, unbroken)}
        print("Hash of the weights:", " and ".join(hashes))
        faults += ["The hashes differ."] * (len(hashes) > 1)
    print("Largest differences:", ", ".join(f"{name} {gap:.1e}" for name, gap in gaps.items()))
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--exact", action="store_true", help="demand the unbroken run's bits")
    parser.add_argument("--small-disk", help="a folder on a disk of about 50 MB, which gets filled")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # more only wait for each other on this model
    with tempfile.TemporaryDirectory(dir=args.small_disk) as folder:
        if args.small_disk:
            Path(folder, FILLER).touch()
        faults = drill(
            Path(folder), args.kills, args.seed, ["exact=true"] * args.exact + args.overrides
        )
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
