"""Useful tokens a second with data.pack and without, and the time to fill the cache.

python benchmarks/packing.py     (downloads distilgpt2)

A token is useful if it is not padding. The two sides take turns at every update, on one thread,
and the time is the process's own CPU time.
"""

import json
import os
import random
import tempfile
import time
from pathlib import Path

import torch

from isotrain.data import Data, preparing
from isotrain.data.chat import chat
from isotrain.data.stories import stories
from isotrain.launch.hardware import cores
from isotrain.models.gpt import GPT
from isotrain.models.hf import CausalLM

PRETRAINED = "distilbert/distilgpt2"
SEQ_LEN, ROWS = 512, 8


def write_chats(file: Path, count: int, median: int) -> str:
    """One question and one answer each. Their length in characters is log-normal."""
    rng, text = random.Random(0), stories()
    with file.open("w") as stream:
        for _ in range(count):
            start, size = (
                rng.randrange(len(text) // 2),
                8 + int(median * rng.lognormvariate(0, 0.7)),
            )
            said = text[start : start + size]
            turns = {"user": said[: size // 3], "assistant": said[size // 3 :]}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            stream.write(json.dumps({"messages": messages}) + "\n")
    return str(file)


def race(model: torch.nn.Module, sides: dict[bool, Data], updates: int) -> str:
    optimizer, rng = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), random.Random(0)
    useful, slots, seconds = (dict.fromkeys(sides, 0.0) for _ in range(3))
    for step in range(1 + updates):
        for pack, data in sides.items():
            began = time.process_time()
            rows = [data.train[rng.randrange(len(data.train))] for _ in range(ROWS)]
            batch = data.collate(rows)
            model(batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            if step:  # the first one warms up
                seconds[pack] += time.process_time() - began
                samples = [sample for row in rows for sample in row] if pack else rows
                useful[pack] += sum(len(ids) - 1 for ids, _ in samples)
                slots[pack] += batch["tokens"].numel()
    rates = {pack: useful[pack] / seconds[pack] for pack in sides}
    cells = [f"{rates[p]:,.0f} ({1 - useful[p] / slots[p]:.0%} padding)" for p in sides]
    return f"{' | '.join(cells)} | {rates[True] / rates[False]:.2f} |"


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        path = write_chats(Path(scratch, "many.jsonl"), 20_000, 500)
        for workers in 1, cores():
            os.environ["ISOTRAIN_CACHE"] = f"{scratch}/cache {workers}"
            chat(write_chats(Path(scratch, "few.jsonl"), 9, 500), tokenizer=PRETRAINED)  # imports
            began = time.perf_counter()
            with preparing(workers):
                chat(path, tokenizer=PRETRAINED)
            print(f"20,000 chats, {workers} worker(s): {time.perf_counter() - began:.1f} s")

        print("| Model | Padded | Packed | Gain |\n|---|---|---|---|")
        for name, tokenizer, median, updates in (
            ("GPT, 4 layers of width 256, bytes", "bytes", 100, 20),
            ("distilgpt2", PRETRAINED, 500, 2),
        ):
            path = write_chats(Path(scratch, "chats.jsonl"), 2000, median)
            sides = {
                p: chat(path, seq_len=SEQ_LEN, tokenizer=tokenizer, pack=p, overlong="cut")
                for p in (False, True)
            }
            size = sides[True].info["vocab_size"]
            model = (
                GPT(size, 4, 4, 256)
                if tokenizer == "bytes"
                else CausalLM(tokenizer, size, SEQ_LEN, 0)
            )
            print(f"| {name} | {race(model, sides, updates)}", flush=True)


if __name__ == "__main__":
    main()
