"""Run the working directory's train.py on a generated text, and demand release 0.1.0's curve."""

import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path

# As release 0.1.0 logged them for this text and these overrides, on Linux with torch 2.13.
RELEASED = {
    (10, "train/loss"): 2.3074669,
    (10, "grad_norm"): 1.7416507,
    (20, "train/loss"): 1.5702063,
    (20, "grad_norm"): 1.3177444,
    (20, "val/loss"): 1.5648026,
}
OVERRIDES = ["optimizer=adamw", "sharding=zero", "device=cpu", "trainer.max_steps=20"]

with tempfile.TemporaryDirectory() as scratch:
    words = ["the", "layout", "never", "changes", "an", "experiment", "on", "any", "rank.\n"]
    draw = random.Random(0).random
    text, run = Path(scratch, "text.txt"), Path(scratch, "run")
    text.write_text(" ".join(words[int(draw() * len(words))] for _ in range(10_000)))
    command = [sys.executable, "train.py", *OVERRIDES, f"data.path={text}", f"run_dir={run}"]
    subprocess.run(command, check=True, timeout=300)
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    logged = {(row["step"], name): value for row in rows for name, value in row.items()}

for (step, name), released in RELEASED.items():
    if not math.isclose(logged[step, name], released, rel_tol=1e-4):
        sys.exit(f"{name} at update {step} is {logged[step, name]}; the release had {released}.")
print(f"{Path.cwd()} gives the release's curve.")
