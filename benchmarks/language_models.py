"""Time and peak memory of language models with a large vocabulary, which the loss in pieces saves.

python benchmarks/language_models.py [vocabulary] [finetune]     (the second downloads distilgpt2)

Each side trains in a process of its own, on one thread, from the same weights on the same batch.
They take turns at every update, so that noise hits both, and the time is a process's own CPU time.
The memory is its peak resident size, interpreter included.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

PRETRAINED, VOCAB, RATE = "distilbert/distilgpt2", 50257, 5e-5
WARM_UP, UPDATES = 1, 5
SHAPES = {"vocabulary": (8, 512), "finetune": (8, 256)}
SIDES = {"vocabulary": ("whole logits", "isotrain"), "finetune": ("Trainer", "isotrain")}


class Batch:
    """One batch of random tokens, so that the order of the samples makes no difference."""

    def __init__(self, rows: int, length: int) -> None:
        import torch

        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(VOCAB, (rows, length), generator=generator)
        self.info = {"vocab_size": VOCAB, "seq_len": length}

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict:
        targets = self.tokens[index].roll(-1)
        targets[-1] = -100
        return {"tokens": self.tokens[index], "targets": targets}


def with_isotrain(case: str, whole: bool, folder: str, wait_for_turn) -> list[float]:
    from isotrain.commands.train import run
    from isotrain.config.compose import compose
    from isotrain.models.gpt import GPT
    from isotrain.models.hf import CausalLM
    from isotrain.training.head_loss import whole_logits

    GPT.on_update = CausalLM.on_update = lambda self, step: wait_for_turn()
    rows, length = SHAPES[case]
    overrides = {
        "vocabulary": ["model.layers=2", "model.width=256"],
        "finetune": ["model=hf_causal_lm", f"model.name={PRETRAINED}", "model.dropout=0"],
    }[case]
    overrides += ["logger=none", "device=cpu", "num_processes=1", "num_threads=1", "sharding=ddp"]
    overrides += ["optimizer=adamw", f"optimizer.lr={RATE}", "optimizer.weight_decay=0"]
    overrides += ["optimizer.betas=[0.9,0.999]", "scheduler=constant", "scheduler.warmup_steps=0"]
    overrides += [f"trainer.batch_size={rows}", f"trainer.micro_batch_size={rows}"]
    overrides += [f"trainer.max_steps={WARM_UP + UPDATES + 1}", "trainer.log_every=1"]
    config = compose([*overrides, f"run_dir={folder}/run"])
    config.data = {"_target_": f"{__name__}.Batch", "rows": rows, "length": length}
    config.data["val_fraction"] = 0
    with whole_logits() if whole else contextlib.nullcontext():
        run(config)
    logged = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
    return [row["train/loss"] for row in logged if "train/loss" in row]


def with_trainer(case: str, folder: str, wait_for_turn) -> list[float]:
    import transformers

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs) -> None:
            wait_for_turn()

    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, **no_dropout)
    tokens = Batch(*SHAPES[case]).tokens
    labels = tokens.clone()
    labels[:, 0] = -100  # never predicted, but the Trainer would count it in the mean
    samples = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=len(samples),
        max_steps=WARM_UP + UPDATES + 1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Turns()])
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def train(case: str, side: str, parent) -> None:
    def wait_for_turn() -> None:
        parent.send(time.process_time())
        parent.recv()

    os.environ["OMP_NUM_THREADS"] = "1"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with tempfile.TemporaryDirectory() as folder:
        if side == "Trainer":
            losses = with_trainer(case, folder, wait_for_turn)
        else:
            losses = with_isotrain(case, side == "whole logits", folder, wait_for_turn)
    unit = 2**20 if sys.platform == "darwin" else 1024
    processes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN  # isotrain trains in a worker
    parent.send((losses, max(resource.getrusage(who).ru_maxrss for who in processes) / unit))


def race(case: str) -> None:
    context, pipes, marks = multiprocessing.get_context("spawn"), [], []
    for side in SIDES[case]:
        ours, theirs = context.Pipe()
        context.Process(target=train, args=(case, side, theirs)).start()
        theirs.close()
        pipes.append(ours)
        marks.append([ours.recv()])
    for _ in range(WARM_UP + UPDATES + 1):
        for pipe, own in zip(pipes, marks, strict=True):
            pipe.send(None)
            own.append(pipe.recv())
    losses, memory = zip(*(own.pop() for own in marks), strict=True)
    seconds = [[b - a for a, b in itertools.pairwise(own[WARM_UP:])] for own in marks]
    rows, length = SHAPES[case]
    print(f"\n{case}, {rows} x {length} tokens\n| | Tokens a second | Peak memory |\n|---|---|---|")
    for side, times, peak in zip(SIDES[case], seconds, memory, strict=True):
        print(f"| {side} | {rows * length / statistics.median(times):,.0f} | {peak:,.0f} MiB |")
    ratios = sorted(theirs / ours for theirs, ours in zip(*seconds, strict=True))
    speed = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"| Ratio | {speed} | {memory[1] / memory[0]:.2f} |")
    gap = max(abs(ours / theirs - 1) for theirs, ours in zip(*losses, strict=True))
    print(
        f"The loss falls from {losses[1][0]:.3f} to {losses[1][-1]:.3f}, within {gap:.0e} on both."
    )
    if gap > 1e-4:
        sys.exit("The two sides do not train alike.")


if __name__ == "__main__":
    for name in sys.argv[1:] or SHAPES:
        race(name)
