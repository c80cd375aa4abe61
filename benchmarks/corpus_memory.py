"""Peak resident memory of a whole training run, for a small corpus and a large one.

python benchmarks/corpus_memory.py [MEGABYTES ...]     (needs twice the largest size on disk)
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

LINE = b"The quick brown fox jumps over the lazy dog, %08d times.\n"


def write_corpus(file: Path, megabytes: float) -> None:
    with file.open("wb") as stream:
        stream.writelines(LINE % n for n in range(int(megabytes * 1e6) // len(LINE % 0)))


def train(folder: Path, run: str) -> float:
    """Peak MiB, mapped pages included, of 100 updates on random windows."""
    command = [sys.executable, "-m", "isotrain", "train", "logger=none", "device=cpu"]
    command += [
        "num_processes=1",
        "trainer.max_steps=100",
        "model.layers=1",
        "model.width=32",
        "model.heads=2",
    ]
    command += ["data.path=train.txt", "data.val_path=val.txt", f"run_dir={run}"]
    environment = os.environ | {"ISOTRAIN_CACHE": str(folder / "cache")}
    # A child's peak starts from its parent's, which is why this script never imports torch.
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)


def main() -> None:
    print("| Corpus | First run, which tokenises | Second run |\n|---|---|---|")
    for megabytes in map(int, sys.argv[1:] or ["10", "1000"]):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_corpus(folder / "train.txt", megabytes)
            write_corpus(folder / "val.txt", 0.02)
            first, second = train(folder, "first"), train(folder, "second")
            print(f"| {megabytes:,} MB | {first:.0f} MiB | {second:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
