"""The chunk search's worst time and padding: python benchmarks/chunk_search.py"""

import itertools
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from isotrain.zero import search_chunks
from tests.zero.test_search import gpt2, llama_7b, shaped

MODELS = {
    "GPT-2": gpt2,
    "Llama-7B": llama_7b,
    "10,000 tensors": lambda: shaped([], [(768, 768), (768,)] * 5, 1000),
}


def main() -> None:
    for name, build in MODELS.items():
        model, seconds, padding = build(), 0.0, 0.0
        for ranks, stage, backend in itertools.product((3, 8, 64), (2, 3), ("gloo", "nccl")):
            began = time.perf_counter()
            plan = search_chunks(model, ranks, stage=stage, backend=backend)
            seconds = max(seconds, time.perf_counter() - began)
            padding = max(padding, plan.wasted_bytes / plan.used_bytes)
        print(f"| {name} | {seconds:.3f} | {padding:.4%} |")


if __name__ == "__main__":
    main()
