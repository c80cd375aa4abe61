"""Time and peak memory of language models with a large vocabulary, which the loss in pieces saves.

python benchmarks/language_models.py [vocabulary] [finetune]     (the second downloads distilgpt2)

Each side trains in a process of its own, on one thread, from the same weights on the same batch.
They take turns at every update, so that noise hits both, and the time is a process's own CPU time.
The memory is its peak resident size, interpreter included.
RACE_WARM_UP and RACE_UPDATES set how many updates go untimed and timed.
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
WARM_UP, UPDATES = int(os.getenv("RACE_WARM_UP", 1)), int(os.getenv("RACE_UPDATES", 5))
STEPS = WARM_UP + UPDATES + 1
SHAPES = {"vocabulary": (8, 512), "finetune": (8, 256)}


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


def with_isotrain(overrides: list[str], folder: str, wait_for_turn) -> list[float]:
    from isotrain.commands.train import run
    from isotrain.config.compose import compose
    from isotrain.models.gpt import GPT
    from isotrain.models.hf_pretrained import Pretrained

    GPT.on_update = Pretrained.on_update = lambda self, step: wait_for_turn()
    overrides = [*overrides, "logger=none", "device=cpu", "num_processes=1", "num_threads=1"]
    overrides += ["optimizer=adamw", f"optimizer.lr={RATE}", "optimizer.weight_decay=0"]
    overrides += ["optimizer.betas=[0.9,0.999]", "scheduler=constant", "scheduler.warmup_steps=0"]
    overrides += [f"trainer.max_steps={STEPS}", "trainer.log_every=1", "sharding=ddp"]
    run(compose([*overrides, f"run_dir={folder}/run"]))
    logged = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
    return [row["train/loss"] for row in logged if "train/loss" in row]


def with_trainer(trainer_class, arguments_class, model, options, given, folder, wait_for_turn):
    import transformers

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs) -> None:
            wait_for_turn()

    options |= {"use_cpu": True, "bf16": False, "max_steps": STEPS, "learning_rate": RATE}
    options |= {"lr_scheduler_type": "constant", "optim": "adamw_torch_fused", "logging_steps": 1}
    options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = arguments_class(folder, **options)
    trainer = trainer_class(model, args=arguments, callbacks=[Turns()], **given)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def ours(case: str, whole: bool, folder: str, wait_for_turn) -> list[float]:
    from isotrain.training.head_loss import whole_logits

    rows, length = SHAPES[case]
    overrides = {
        "vocabulary": ["model.layers=2", "model.width=256"],
        "finetune": ["model=hf_causal_lm", f"model.name={PRETRAINED}", "model.dropout=0"],
    }[case]
    data = f"_target_:language_models.Batch,rows:{rows},length:{length},val_fraction:0"
    overrides += ["~data", f"+data={{{data}}}"]
    overrides += [f"trainer.batch_size={rows}", f"trainer.micro_batch_size={rows}"]
    with whole_logits() if whole else contextlib.nullcontext():
        return with_isotrain(overrides, folder, wait_for_turn)


def theirs(case: str, folder: str, wait_for_turn) -> list[float]:
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = AutoModelForCausalLM.from_pretrained(PRETRAINED, **no_dropout)
    tokens = Batch(*SHAPES[case]).tokens
    labels = tokens.clone()
    labels[:, 0] = -100  # never predicted, but the Trainer would count it in the mean
    samples = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    options, given = {"per_device_train_batch_size": len(samples)}, {"train_dataset": samples}
    return with_trainer(Trainer, TrainingArguments, model, options, given, folder, wait_for_turn)


def train(side: tuple, pad_id: int | None, parent) -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    import torch

    seen = multiprocessing.RawArray("q", 2)  # padding and all tokens, shared with a worker

    def wait_for_turn() -> None:
        parent.send((time.process_time(), *seen))
        parent.recv()

    def embedding(tokens, weight, padding=None, *others, plain=torch.nn.functional.embedding):
        if padding == pad_id:  # the embedding of words, and not that of positions
            seen[:] = seen[0] + int((tokens == pad_id).sum()), seen[1] + tokens.numel()
        return plain(tokens, weight, padding, *others)

    if pad_id is not None:
        torch.nn.functional.embedding = embedding
    with tempfile.TemporaryDirectory() as folder:
        losses = side[0](*side[1:], folder, wait_for_turn)
    unit = 2**20 if sys.platform == "darwin" else 1024
    processes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN  # isotrain trains in a worker
    parent.send((losses, max(resource.getrusage(who).ru_maxrss for who in processes) / unit))


def race(
    title: str, sides: dict[str, tuple], alike: int = STEPS, pad_id: int | None = None
) -> None:
    """A side is a function and its first arguments. The first `alike` losses must agree."""
    context, pipes, marks = multiprocessing.get_context("spawn"), [], []
    for side in sides.values():
        near, far = context.Pipe()
        context.Process(target=train, args=(side, pad_id, far)).start()
        far.close()
        pipes.append(near)
        marks.append([near.recv()])
    for _ in range(STEPS):
        for pipe, own in zip(pipes, marks, strict=True):
            pipe.send(None)
            own.append(pipe.recv())
    losses, memory = zip(*(own.pop() for own in marks), strict=True)
    seconds = [[b[0] - a[0] for a, b in itertools.pairwise(own[WARM_UP:])] for own in marks]
    print(f"\n| {title} | Seconds an update | Padding | Peak MiB | Our speed | Our memory |")
    print("|---" * 6 + "|")
    for name, times, peak, own in zip(sides, seconds, memory, marks, strict=True):
        padding = (own[-1][1] - own[WARM_UP][1]) / max(1, own[-1][2] - own[WARM_UP][2])
        ratios = sorted(other / first for other, first in zip(times, seconds[0], strict=True))
        speed = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        cost = f"{statistics.median(times):.2f} | {padding:.0%} | {peak:,.0f}"
        print(f"| {name} | {cost} | {speed} | {memory[0] / peak:.2f} |")
    pairs = (zip(losses[0][:alike], other[:alike], strict=True) for other in losses[1:])
    gap = max(abs(first / other - 1) for first, other in itertools.chain(*pairs))
    ends = ", ".join(f"{curve[-1]:.3f}" for curve in losses)
    print(f"The loss goes from {losses[0][0]:.3f} to {ends}. The first {alike} agree to {gap:.0e}.")
    if gap > 1e-4:
        sys.exit("The sides do not train alike.")


if __name__ == "__main__":
    for name in sys.argv[1:] or SHAPES:
        other = {"whole logits": (ours, name, True)} if name == "vocabulary" else {}
        race(name, {"isotrain": (ours, name, False)} | (other or {"Trainer": (theirs, name)}))
