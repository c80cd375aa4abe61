"""Step time and peak memory of our ZeRO beside its peers: python benchmarks/bench.py [CASE ...]

Rewrites each case's table in docs/performance.md, and the plot of the default case. It uses GPUs
when there is one for each rank. Measuring the CPU's memory needs Linux.
"""

import argparse
import ctypes
import itertools
import json
import math
import operator
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # once here, not in every worker
import torch.distributed as dist
from contenders import ALONE, BASELINE, CONTENDERS, EVERY_PASS, EXACT, FIXED_SIZES, GPT, USUAL, Case

OURS = [name for name in USUAL if name.startswith("ours")]
CASES: dict[str, tuple[Case, list[str]]] = {
    "default": (Case(), USUAL),
    "tiny": (Case(layers=100, width=32, vocab=256, length=32), USUAL),
    "large": (Case(layers=11, width=1536), [BASELINE, *OURS]),
    "accumulation": (Case(micro_batches=4), [BASELINE, *OURS, *EVERY_PASS]),
    "four": (Case(ranks=4), [BASELINE, "FSDP2, resharded", *OURS]),
    "chunks": (Case(), [BASELINE, "ours, stage 2", *FIXED_SIZES]),
    "exact": (Case(), [BASELINE, *EXACT]),
    "exact-accumulation": (Case(micro_batches=4), [BASELINE, *EXACT]),
}
ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
COLUMNS = {
    "time": "step, ms",
    "ratio": "step / DDP (quartiles)",
    "cost": "step / without exact",
    "live": "live MiB",
    "heap": "default allocator MiB",
}
WARM_UP = 2
M_MMAP_THRESHOLD = -3


def race(case: Case, names: list[str], steps: int, device: torch.device) -> dict:
    """Train the contenders side by side, taking turns at every update."""
    updates = {}
    for name in names:
        torch.manual_seed(0)
        updates[name] = CONTENDERS[name](GPT(case).to(device))
    results = {name: {"seconds": []} for name in names}
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(WARM_UP + steps):
        # Few distinct tokens, so that the loss falls and a wrong update would show.
        shape = (case.micro_batches, case.batch, case.length + 1)
        batches = list(torch.randint(64, shape, generator=generator).to(device))
        for name in names[step % len(names) :] + names[: step % len(names)]:
            began = synchronise(device)
            results[name]["loss"] = updates[name](batches).item()
            results[name]["seconds"] += [synchronise(device) - began] * (step >= WARM_UP)
    return results


def peak_memory(case: Case, name: str, live: bool, device: torch.device) -> float:
    """The most MiB that any rank adds to a process that has loaded its libraries."""
    if live and device.type == "cpu":  # as MALLOC_MMAP_THRESHOLD_=131072: large blocks go back
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 131072)
    race(Case(layers=1, width=64, vocab=64, length=8), [name], 0, device)
    before = resident("VmRSS")
    race(case, [name], 3, device)  # DDP rebuilds its buckets, and a heap takes a while to spread
    if device.type == "cpu":
        peak = resident("VmHWM") - before
    else:
        peak = torch.cuda.max_memory_allocated() if live else torch.cuda.max_memory_reserved()
    peaks = torch.tensor(peak / 2**20, device=device)
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    return peaks.item()


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def synchronise(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter()


def on_fresh_ranks(function, case: Case, *args):
    with tempfile.TemporaryDirectory() as folder:
        job = (Path(folder), function, case, args)
        torch.multiprocessing.start_processes(rank_main, job, case.ranks, start_method="fork")
        return json.loads(Path(folder, "result").read_text())


def rank_main(rank: int, folder: Path, function, case: Case, args: tuple) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(case.ranks))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    if on_gpus := torch.cuda.device_count() >= case.ranks:
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), case.ranks)
    dist.init_process_group("nccl" if on_gpus else "gloo", None, None, case.ranks, rank, store)
    result = function(case, *args, torch.device(f"cuda:{rank}" if on_gpus else "cpu"))
    if rank == 0:
        (folder / "result").write_text(json.dumps(result))
    dist.barrier()


def time_case(title: str, steps: int) -> dict:
    """Each contender's median step, and the quartiles of its ratio to the baseline's turn."""
    case, names = CASES[title]
    # All copies of the large model would not fit in memory together.
    heats = [[BASELINE, name] for name in OURS] if title == "large" else [names]
    figures = {}
    for heat in heats:
        results = on_fresh_ranks(race, case, heat, steps)
        baseline = results[BASELINE]
        for name, result in results.items():
            if name != ALONE and not math.isclose(result["loss"], baseline["loss"], rel_tol=1e-3):
                sys.exit(f"{name} ends at a loss of {result['loss']}, DDP at {baseline['loss']}.")
            ratios = map(operator.truediv, result["seconds"], baseline["seconds"])
            figures[name] = {
                "time": 1000 * statistics.median(result["seconds"]),
                "ratio": statistics.quantiles(ratios, method="inclusive"),
            }
            if title.startswith("exact"):
                usual = results[name.removesuffix(", exact")]["seconds"]
                costs = map(operator.truediv, result["seconds"], usual)
                figures[name]["cost"] = statistics.quantiles(costs, method="inclusive")
    return figures


def table(results: dict) -> str:
    keys = [key for key in COLUMNS if all(key in result for result in results.values())]
    rows = [["", *(COLUMNS[key] for key in keys)], ["---", *("--:" for _ in keys)]]
    for name, result in results.items():
        rows.append([name, *(cell(result[key]) for key in keys)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def cell(value: float | list[float]) -> str:
    if not isinstance(value, list):
        return f"{value:,.0f}"
    return "1" if set(value) == {1} else "{1:.2f} ({0:.2f} to {2:.2f})".format(*value)


def plot(results: dict, file: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name, result in results.items() if {"ratio", "live"} <= set(result)][::-1]
    colours = ["#1f6feb" if name in OURS else "#9aa4af" for name in names]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    for axes, title, values, style in [
        (speed, "Step time / DDP", [results[name]["ratio"][1] for name in names], "%.2f"),
        (memory, "Live memory per rank, MiB", [results[name]["live"] for name in names], "%.0f"),
    ]:
        axes.bar_label(axes.barh(names, values, color=colours), fmt=style, padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.12 * max(values, default=1)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"from: {', '.join(CASES)} (default: default)")
    parser.add_argument("--steps", type=int, default=16, help="timed updates for each contender")
    parser.add_argument("--only", choices=["time", "live", "heap"], help="keep the other figures")
    options = parser.parse_args()
    if set(options.cases) - set(CASES) or options.steps < 2:
        parser.error(f"the cases are {', '.join(CASES)}, and --steps is at least 2")
    for title in options.cases or ["default"]:
        case, names = CASES[title]
        new = {name: {} for name in names}
        if options.only in (None, "time"):
            new = time_case(title, options.steps)
        for name, key in itertools.product(names, ("live", "heap")):
            if options.only in (None, key):
                new[name][key] = on_fresh_ranks(peak_memory, case, name, key == "live")

        raw = ROOT / "outputs" / "bench" / f"{title}.json"
        old = json.loads(raw.read_text()) if options.only and raw.exists() else {}
        results = {name: old.get(name, {}) | new[name] for name in names}
        raw.parent.mkdir(parents=True, exist_ok=True)
        raw.write_text(json.dumps(results))
        print(f"{title}: {case}\n{table(results)}\n", flush=True)
        marked = rf"(?s)(?<=<!-- bench {title} -->\n).*?(?=<!-- end -->)"
        PAGE.write_text(re.sub(marked, table(results) + "\n", PAGE.read_text(), count=1))
        if title == "default":
            plot(results, PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
