"""Train `experiment=shakespeare` on several seeds, check the goal, and draw the curves.

python benchmarks/shakespeare.py input.txt

An interrupted run is continued and a finished one is kept: delete `--runs` to measure afresh.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
GOAL, MAX_PARAMETERS = 1.60, 850_000


def summary(run: Path) -> dict:
    file = run / "summary.json"
    return json.loads(file.read_text()) if file.exists() else {}


def curve(run: Path, name: str) -> tuple[list[int], list[float]]:
    lines = (run / "metrics.jsonl").read_text().splitlines()
    rows = [row for row in map(json.loads, lines) if name in row]
    return [row["step"] for row in rows], [row[name] for row in rows]


def draw(runs: dict[int, Path], file: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    first = min(runs)
    axes.plot(*curve(runs[first], "train/loss"), color="0.8", label=f"training, seed {first}")
    for seed, run in runs.items():
        steps, losses = curve(run, "val/loss")
        axes.plot(steps, losses, marker=".", label=f"validation, seed {seed}: {losses[-1]:.3f}")
    axes.axhline(GOAL, color="0.3", linestyle=":", label=f"goal: {GOAL:.2f}")
    axes.set(xlabel="update", ylabel="loss (nats per character)", xlim=0, ylim=(1.2, 2.6))
    axes.set_title("experiment=shakespeare", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=ROOT / "outputs" / "shakespeare")
    parser.add_argument("--picture", type=Path, default=ROOT / "docs/images/shakespeare.png")
    args = parser.parse_args()

    runs = {seed: args.runs / f"seed{seed}" for seed in args.seeds}
    for seed, run in runs.items():
        if summary(run).get("status") != "finished":
            overrides = [f"data.path={args.text}", f"seed={seed}", f"run_dir={run}", "logger=none"]
            command = [sys.executable, ROOT / "train.py", "experiment=shakespeare", *overrides]
            if code := subprocess.call(command):
                sys.exit(code)
    draw(runs, args.picture)
    results = {seed: summary(run) for seed, run in runs.items()}
    for seed, result in results.items():
        print(
            f"seed {seed}: val/loss {result['val/loss']:.4f}, {result['parameters']:,} parameters"
        )
    if any(r["val/loss"] > GOAL or r["parameters"] > MAX_PARAMETERS for r in results.values()):
        sys.exit(f"Missed the goal of {GOAL:.2f} with at most {MAX_PARAMETERS:,} parameters.")


if __name__ == "__main__":
    main()
