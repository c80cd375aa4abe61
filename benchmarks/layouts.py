"""One experiment on many layouts: how far the curves lie apart, and the README's picture.

python benchmarks/layouts.py
"""

import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from isotrain.commands import train
from isotrain.config.compose import compose
from isotrain.tracking.metrics import read_rows

PICTURE = Path(__file__).resolve().parent.parent / "docs/images/layouts.png"
EXPERIMENT = "model.layers=2 model.width=64 model.dropout=0.1 data.val_fraction=0.02"
EXPERIMENT += " trainer.batch_size=22 trainer.micro_batch_size=4 trainer.max_steps=100"
LAYOUTS = {
    "ZeRO 1, 1 process": "sharding=zero sharding.stage=1 num_processes=1",
    "DDP, 2 processes": "sharding=ddp num_processes=2",
    "ZeRO 2, 3 processes": "sharding=zero num_processes=3",
    "ZeRO 3, 4 processes": "sharding=zero sharding.stage=3 num_processes=4",
    "FSDP2, 2 processes": "sharding=fsdp num_processes=2",
}
METRICS = ("train/loss", "grad_norm", "val/loss")


def run(precision: str, layout: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        overrides = f"{EXPERIMENT} {layout} precision={precision} device=cpu logger=none"
        train.run(compose([*overrides.split(), "trainer.log_every=1", f"run_dir={folder}"]))
        rows = read_rows(Path(folder, "metrics.jsonl"))
    return {name: [row[name] for row in rows if row.get(name)] for name in METRICS}


def gaps(curve: list[float], reference: list[float]) -> list[float]:
    return [abs(x - y) / y for x, y in zip(curve, reference, strict=False)]


def draw(runs: dict[str, dict[str, list[float]]]) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    reference = next(iter(runs.values()))["train/loss"]
    updates = range(1, len(reference) + 1)
    for index, (name, curves) in enumerate(runs.items()):
        loss = curves["train/loss"]
        left.plot(updates, loss, lw=7 - 1.5 * index, label=name)
        if index:
            right.plot(updates, gaps(loss, reference), ".", ms=4, color=f"C{index}")
    left.set(xlabel="update", title="training loss, with dropout")
    right.set(xlabel="update", title="relative distance from one process")
    left.legend(frameon=False)
    figure.savefig(PICTURE, dpi=110)


def main() -> None:
    table = ["| precision | " + " | ".join(METRICS) + " |", "|---|---|---|---|"]
    for precision in ("fp32", "bf16", "fp16", "bf16_weights"):
        runs = {
            name: run(precision, layout)
            for name, layout in LAYOUTS.items()
            if not (precision == "bf16_weights" and "ddp" in layout)
        }
        first, *others = runs.values()
        worst = [max(max(gaps(other[m], first[m])) for other in others) for m in METRICS]
        table.append(f"| `{precision}` | " + " | ".join(f"{gap:.0e}" for gap in worst) + " |")
        if precision == "fp32":
            draw(runs)
    print("\n".join(table))


if __name__ == "__main__":
    main()
