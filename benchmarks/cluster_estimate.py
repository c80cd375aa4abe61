"""What an update of a 7B model would exchange on GPUs: python benchmarks/cluster_estimate.py

It is computed from the chunk plans, for bf16 weights and four micro-batches. Nothing is run.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from isotrain.zero import search_chunks
from tests.zero.test_search import llama_7b

PASSES, BLOCKS, NODE = 4, 32, 8
# As tests/zero/test_paths.py and tests/sharding/test_layouts.py count them.
HOST_ROUNDS = {"stage 2": PASSES + 3, "stage 3": 4 * PASSES + 3, "FSDP2": PASSES + 1}


def traffic(name: str, ranks: int, group: int) -> tuple[float, float, int]:
    """The bytes that a rank sends within its group and across the groups, and its collectives."""
    options = {"backend": "nccl", "param_dtype": torch.bfloat16}
    plan = search_chunks(llama_7b(), group, stage=2 if name == "stage 2" else 3, **options)
    inside = [spec.nbytes for spec in plan.chunks if spec.block]
    outside = [spec.nbytes for spec in plan.chunks if not spec.block]
    if name == "FSDP2":  # a collective for each block, and one for the rest
        inside, outside = [sum(inside) // BLOCKS] * BLOCKS, [sum(outside)]
        gathers, crossings = PASSES * (2 * inside + outside), PASSES
    else:  # each pass but the first finds two blocks still gathered
        gathers = outside + inside + (2 * PASSES - 1) * inside[2 * len(inside) // BLOCKS :]
        crossings = 1
    in_fp32 = [2 * size for size in inside + outside]
    replicas = ranks // group
    within = (sum(gathers) + PASSES * sum(in_fp32)) * (group - 1) / group
    across = crossings * 2 * sum(in_fp32) * (replicas - 1) / ranks
    reductions = len(in_fp32) * (PASSES + crossings * (replicas > 1))
    return within, across, len(gathers) + reductions + 1  # the last is for the norm


def main() -> None:
    print("| GPUs | | GB sent by each | of that, across groups | Collectives | Host rounds |")
    print("|---|---|--:|--:|--:|--:|")
    for ranks, group in [(8, 8), (64, 64), (64, NODE), (512, 512), (512, NODE)]:
        for name, rounds in HOST_ROUNDS.items():
            within, across, collectives = traffic(name, ranks, group)
            place = f"{ranks} in groups of {group}" if group < ranks else str(ranks)
            crossing = f"{across / 1e9:.1f}" if across else ""
            sent = f"{(within + across) / 1e9:.0f}"
            print(f"| {place} | {name} | {sent} | {crossing} | {collectives} | {rounds} |")


if __name__ == "__main__":
    main()
