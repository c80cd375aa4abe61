"""The share of an exact update's CPU time that its fingerprint takes, within one run.

python -m benchmarks.fingerprints
"""

import statistics
import tempfile
import time
from pathlib import Path

from isotrain import build
from isotrain.config.compose import compose
from isotrain.launch.ranks import Ranks
from isotrain.training.fingerprints import Fingerprints
from isotrain.training.update import update
from tests.harness import on_ranks


def measure(width: int, updates: int = 12) -> tuple[float, float]:
    """Median seconds of an update and of its fingerprint."""
    sizes = [f"model.width={width}", "trainer.micro_batch_size=8", "scheduler.warmup_steps=1"]
    config, ranks = compose(["exact=true", *sizes]), Ranks("cpu", 600)
    data = build.data(config)
    state, spans = build.train_state(config, data.info, ranks), []
    with tempfile.TemporaryDirectory() as folder:
        fingerprints = Fingerprints(Path(folder, "fingerprints.jsonl"), state.sharded, ranks, 0)
        for step, batch in enumerate(build.batches(config, data, ranks, range(updates)), 1):
            start = time.process_time()
            update(state, step, batch)
            middle = time.process_time()
            fingerprints.append(step)
            spans.append((middle - start, time.process_time() - middle))
    whole, own = map(statistics.median, zip(*spans[2:], strict=True))
    return whole, own


if __name__ == "__main__":
    for width in (96, 384):
        [(whole, own)] = on_ranks(measure, 1, width)
        print(f"width {width}: {own * 1e3:.2f} ms of {whole * 1e3:.0f} ms, {own / whole:.2%}")
