"""The checks of `make gpu-check`. Each returns a line for the report, or raises."""

import json
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from packaging.version import Version

from benchmarks.gpu_check import installed_version
from benchmarks.plan_accuracy import save_llama
from isotrain import build
from isotrain.config.compose import compose
from isotrain.data.tokenizers import Characters
from isotrain.optim.eight_bit import AdamW8bit, import_bitsandbytes
from isotrain.zero import format_size
from tests.checkpoint.lives import TRAIN, assert_bit_for_bit, layout, paused_before, stop_after
from tests.commands.planning.measure import compare
from tests.harness import ROOT, curve, isotrain, summary
from tests.test_recovery import Hungry
from tests.test_recovery import overrides as recovery_overrides
from tests.toys import Net

NEEDED = {"transformers": "5.27", "peft": "0.22", "bitsandbytes": "0.49"}  # as in pyproject.toml
TOLERANCE = 1e-4  # of the loss, in fp32: a GPU's atomic additions come in any order
VOCABULARY = 50257


class Skipped(Exception):
    pass


def need(*libraries: str) -> None:
    for name in libraries:
        if (found := installed_version(name)) is None or Version(found) < Version(NEEDED[name]):
            raise Skipped(f"needs {name} {NEEDED[name]}, and finds {found or 'none'}")


@dataclass
class Machine:
    device: str
    folder: Path  # shared by the checks

    @property
    def ranks(self) -> int:
        return 2 if self.device == "cpu" else min(torch.cuda.device_count(), 2)

    def small(self, name: str, strategy: str, ranks: int) -> list[str]:
        """The command that trains a small GPT, with dropout and an EMA, for six updates."""
        place = [f"device={self.device}", f"run_dir={self.folder / name}"]
        return [*TRAIN, "model.width=256", "optimizer.lr=1e-3", *layout(strategy, ranks), *place]

    def distance(self, name: str) -> str:
        """How far a run's losses are from those of one process under ddp."""
        if not (self.folder / "reference/model.safetensors").exists():
            isotrain(*self.small("reference", "ddp", 1))
        return loss_distance(self.folder / name, self.folder / "reference")

    def gpt2(self) -> list[str]:
        """`experiment=gpt2_124m` on generated tokens, with four micro-batches for each update."""
        on_gpu, data = self.device == "cuda", self.folder / "tokens"
        data.mkdir(exist_ok=True)
        for name, count in (("train", 2**22), ("val", 2**13 if on_gpu else 2**6)):
            tokens = np.random.default_rng(0).integers(VOCABULARY, size=count, dtype=np.uint16)
            tokens.tofile(data / f"{name}.bin")
        # GPT-2's own size, which is no multiple of anything that a kernel likes.
        Characters("".join(map(chr, range(2**16, 2**16 + VOCABULARY)))).save(self.folder / "ids")
        micro = 16 if on_gpu and torch.cuda.get_device_properties(0).total_memory > 22e9 else 2
        toy = ["model.layers=1", "model.width=32", "model.heads=2", "data.seq_len=16"]
        return [
            *("experiment=gpt2_124m", f"data.path={data}", "logger=none"),
            *(f"data.tokenizer={self.folder / 'ids'}", "trainer.sample_tokens=0"),
            *(f"trainer.micro_batch_size={micro}", f"trainer.batch_size={4 * micro}"),
            *(f"device={self.device}", *([] if on_gpu else toy)),
        ]


def loss_distance(run: Path, reference: Path, tolerance: float = TOLERANCE) -> str:
    ours, theirs = curve(run, "train/loss"), curve(reference, "train/loss")
    gap = max(abs(ours[step] / theirs[step] - 1) for step in theirs)
    assert gap < tolerance, f"The loss is {gap:.1e} away from the reference: {ours} for {theirs}"
    return f"loss within {gap:.0e} of one process under ddp"


def cuda_tests(machine: Machine) -> str:
    files = ["tests/zero/test_cuda.py", "tests/zero/test_store.py", "tests/test_promise.py"]
    files.append("tests/test_exact.py")
    chosen = "gpu or native" if machine.device == "cuda" else "native"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", chosen, *files]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout.splitlines()[-1].strip("= ")


def kill_and_resume(machine: Machine) -> str:
    life = paused_before(
        4, machine.folder / "pause", *machine.small("killed", "zero3", machine.ranks)
    )
    life.kill()
    life.wait()
    output = isotrain(*machine.small("killed", "fsdp", machine.ranks))
    assert "resuming after update 3" in output, output  # saved as the best so far
    return f"stage 3, kill -9, then fsdp: {machine.distance('killed')}"


class Capped(Net):
    """Needs 1 GiB of the GPU for each sample, and from update 4 may take only 1.5 GiB more."""

    def on_update(self, step):
        if step == 4:
            room = torch.cuda.memory_allocated() + 3 * 2**29
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])

    def forward(self, batch):
        torch.empty(len(batch["x"]), 2**30, dtype=torch.uint8, device=batch["x"].device)
        return super().forward(batch)


def recovery(machine: Machine) -> str:
    """A rehearsal caps the host's memory instead."""
    train = ["train", *recovery_overrides("Net"), f"device={machine.device}", "num_processes=1"]
    model = Capped if machine.device == "cuda" else Hungry
    runs = machine.folder / "capped", machine.folder / "uncapped"
    capped = f"model._target_={model.__module__}.{model.__name__}"
    isotrain(*train, f"++{capped}", f"run_dir={runs[0]}", timeout=600)
    isotrain(*train, f"run_dir={runs[1]}", timeout=600)
    restarts = summary(runs[0]).get("restarts", [])
    assert restarts and "ran out of memory" in restarts[0]["cause"], restarts
    return f"went on with {restarts[-1]['change']}: {loss_distance(*runs)}"


def offload(machine: Machine) -> str:
    isotrain(*machine.small("offload", "zero2", machine.ranks), "sharding.offload=true")
    distance = machine.distance("offload")
    peaks = (summary(machine.folder / name)["peak_memory"] for name in ("offload", "reference"))
    return f"{distance}; peak {' against '.join(map(format_size, peaks))}"


def exact(machine: Machine) -> str:
    experiment = ["exact=true", "precision=bf16"]
    isotrain(*machine.small("exact", "ddp", 1), *experiment)
    stop_after(3, *machine.small("exact-again", "zero2", machine.ranks), *experiment)
    recompute = "trainer.activation_checkpointing=true"
    isotrain(*machine.small("exact-again", "zero3", machine.ranks), *experiment, recompute)
    assert_bit_for_bit(machine.folder / "exact-again", machine.folder / "exact")
    digest = summary(machine.folder / "exact")["weights_sha256"]
    return f"ddp on 1, and stages 2 then 3 on {machine.ranks}: {digest[:16]}"


def groups_and_overlap(machine: Machine) -> str:
    """With two GPUs, each is a group of its own at first, so gradients cross between groups."""
    stop_after(2, *machine.small("moved", "zero3", machine.ranks), "sharding.group_size=1")
    stop_after(3, *machine.small("moved", "fsdp", machine.ranks), "sharding.group_size=1")
    isotrain(*machine.small("moved", "zero2", machine.ranks), "sharding.overlap=true")
    return f"stage 3 and fsdp in groups, then stage 2 overlapped: {machine.distance('moved')}"


def eight_bit(machine: Machine) -> str:
    need("bitsandbytes")
    ends = []
    for optimizer_class in (AdamW8bit, import_bitsandbytes().optim.AdamW8bit):
        torch.manual_seed(0)
        params = [torch.randn(256, 256, device=machine.device).requires_grad_() for _ in range(8)]
        optimizer = optimizer_class(params, weight_decay=0.1)
        for _ in range(5):
            for p in params:
                p.grad = p.detach().sin()
            optimizer.step()
        ends.append(params)
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    return "the bits of bitsandbytes' own step, which waits for the device after each tensor"


def cpu_workers(machine: Machine) -> str:
    """With the GPUs in sight, which `isotrain` of the tests would hide."""
    command = [sys.executable, "-m", "isotrain", *TRAIN, "sharding=auto", "num_processes=2"]
    subprocess.run([*command, f"run_dir={machine.folder / 'cpu'}"], cwd=ROOT, check=True)
    return "device=cpu sharding=auto trains on two workers"


def variable_lengths(machine: Machine) -> str:
    """Each update meets new shapes, for which no kernel may stop to plan."""
    lengths = np.random.default_rng(0).integers(8, 480 if machine.device == "cuda" else 60, 160)
    records = ({"prompt": f"{i}:", "response": "ab" * (n // 2)} for i, n in enumerate(lengths))
    (file := machine.folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    train = ["train", "data=pairs", f"data.path={file}", "logger=none", "precision=bf16"]
    train += ["model.layers=2", "model.width=128", "model.heads=2", "optimizer.lr=1e-4"]
    train += ["model.min_vocab_size=50304"]  # so that the loss is computed in pieces
    train += ["trainer.batch_size=8", "trainer.max_steps=16", "trainer.log_every=1"]
    train += [f"device={machine.device}", "num_processes=1"]
    runs, times = [machine.folder / f"lengths-{kind}" for kind in ("eager", "compiled")], []
    for run, compiled in zip(runs, ("false", "true"), strict=True):
        isotrain(*train, f"trainer.compile={compiled}", f"run_dir={run}", timeout=900)
        times.append(8 / statistics.median([*curve(run, "samples_per_second").values()][8:]))
    line = f"an update takes {times[0]:.2f} s, and {times[1]:.2f} s compiled"
    assert machine.device == "cpu" or max(times) < 0.3, line
    return f"{line}; {loss_distance(*runs, tolerance=1e-2)}"


def hugging_face(machine: Machine, name: str = "llama", *more: str) -> str:
    need("transformers")
    save_llama(folder := machine.folder / name)
    train = ["train", "model=hf_causal_lm", f"model.name={folder}", "data.tokenizer=bytes", *more]
    train += ["trainer.max_steps=3", "trainer.log_every=1", "data.val_fraction=0", "logger=none"]
    train += ["trainer.batch_size=16", f"device={machine.device}"]
    runs = Path(f"{folder}-sharded"), Path(f"{folder}-whole")
    isotrain(*train, *layout("zero3", machine.ranks), f"run_dir={runs[0]}", timeout=600)
    isotrain(*train, *layout("ddp", 1), f"run_dir={runs[1]}", timeout=600)
    return f"a Llama at stage 3: {loss_distance(*runs)}"


def qlora(machine: Machine) -> str:
    need("peft", "bitsandbytes")
    adapters = ["model.quantize=nf4", "model.lora.r=8", "optimizer.lr=1e-3"]
    return hugging_face(machine, "qlora", *adapters)


def plan(machine: Machine) -> str:
    # Without compilation, which the estimate does not model.
    overrides = [*machine.gpt2(), "trainer.compile=false", f"num_processes={machine.ranks}"]
    found = compare(overrides, ["ddp", "zero3"])
    line = "; ".join(
        f"{name}: peak {format_size(peak)}, estimate {estimate / peak - 1:+.1%}"
        for name, (estimate, peak) in found.items()
    )
    assert all(peak <= estimate <= 1.25 * peak for estimate, peak in found.values()), line
    return line


def speed(machine: Machine) -> str:
    warm_up, updates, rates = 3, 12, {}
    for ranks in sorted({1, machine.ranks}):
        run = machine.folder / f"speed-{ranks}"
        short = [f"trainer.max_steps={updates}", "trainer.log_every=1", f"num_processes={ranks}"]
        isotrain("train", *machine.gpt2(), *short, f"run_dir={run}", timeout=1800)
        rates[ranks] = statistics.median([*curve(run, "tokens_per_second").values()][warm_up:])
    plain = statistics.median(plain_loop(machine, updates)[warm_up:])
    ours = ", ".join(f"{rate:,.0f} on {ranks}" for ranks, rate in rates.items())
    return (
        f"tokens a second: {ours}; a plain compiled loop {plain:,.0f}; ratio {rates[1] / plain:.2f}"
    )


def plain_loop(machine: Machine, updates: int) -> list[float]:
    """Each update's tokens a second, with the whole model compiled and the batch on the device."""
    config = compose(machine.gpt2())
    model = build.model(config, build.data(config).info).to(machine.device)
    optimizer = build.optimizer_factory(config)(build.groups(config, model))
    compiled, rates = torch.compile(model), []
    shape = (4, config.trainer.micro_batch_size, config.data["seq_len"])
    tokens = torch.randint(VOCABULARY, shape, device=machine.device)
    for _ in range(updates):
        began = time.perf_counter()
        for micro in tokens:
            with torch.autocast(machine.device, torch.bfloat16):
                loss = compiled({"tokens": micro, "targets": micro})["loss"]
            (loss / tokens.numel()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(machine.device).synchronize()
        rates.append(tokens.numel() / (time.perf_counter() - began))
    return rates
