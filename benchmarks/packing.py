"""Useful tokens a second unsorted, sorted by length and packed, and the time to fill the cache.

python benchmarks/packing.py     (downloads distilgpt2)

A token is useful if it is not padding. The sides take turns at every update, on one thread,
and the time is the process's own CPU time.
"""

import itertools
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
from isotrain.training.batches import Batches

PRETRAINED = "distilbert/distilgpt2"
SEQ_LEN, ROWS, SAMPLES = 512, 8, 32  # ROWS in a pass; SAMPLES in an update that is not packed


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


def race(model: torch.nn.Module, plain: Data, packed: Data, updates: int) -> str:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    sides = [
        (plain, Batches(plain.train, list, SAMPLES, ROWS, 0)),
        (plain, Batches(plain.train, list, SAMPLES, ROWS, 0, sort_by_length=True)),
        (packed, Batches(packed.train, list, ROWS, ROWS, 0)),
    ]
    useful, slots, seconds = ([0.0] * len(sides) for _ in range(3))
    model(plain.collate([plain.train[0]]))["loss"].backward()  # to warm up
    optimizer.step()
    for step, (side, (data, batches)) in itertools.product(range(updates), enumerate(sides)):
        began = time.process_time()
        optimizer.zero_grad()
        for micro in batches[step]:
            model(batch := data.collate(micro.batch))["loss"].backward()
            samples = itertools.chain(*micro.batch) if data is packed else micro.batch
            useful[side] += sum(len(ids) - 1 for ids, _ in samples)
            slots[side] += batch["tokens"].numel()
        optimizer.step()
        seconds[side] += time.process_time() - began
    return " | ".join(
        f"{tokens / spent:,.0f} ({1 - tokens / room:.0%} padding)"
        for tokens, room, spent in zip(useful, slots, seconds, strict=True)
    )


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

        print("| Model | Unsorted | Sorted | Packed |\n|---|---|---|---|")
        for name, tokenizer, median, updates in (
            ("GPT, 4 layers of width 256, bytes", "bytes", 100, 8),
            ("distilgpt2", PRETRAINED, 500, 2),
        ):
            path = write_chats(Path(scratch, "chats.jsonl"), 2000, median)
            plain, packed = (
                chat(path, seq_len=SEQ_LEN, tokenizer=tokenizer, pack=pack, overlong="cut")
                for pack in (False, True)
            )
            size = packed.info["vocab_size"]
            model = (
                GPT(size, 4, 4, 256)
                if tokenizer == "bytes"
                else CausalLM(tokenizer, size, SEQ_LEN, 0)
            )
            print(f"| {name} | {race(model, plain, packed, updates)} |", flush=True)


if __name__ == "__main__":
    main()
