"""What the planner is held against: the live peak of real runs, and the ZeRO paper's figure."""

import ctypes
import importlib
import tempfile
from pathlib import Path

import torch

from isotrain.commands.claim import claim
from isotrain.commands.planning.empty_model import EmptyModel
from isotrain.commands.planning.estimate import NAMES, Estimator, Layout
from isotrain.commands.planning.report import planned_job
from isotrain.config.compose import compose
from isotrain.tracking import tracker
from isotrain.trainer import run


def estimator_for(*overrides):
    job = planned_job(compose(["sharding=auto", *overrides]))
    return Estimator(EmptyModel(job), job.config)


def live_peak(job, ranks):
    """The most that torch's allocator had handed out on any rank, kernels' scratch included."""
    tracker.plot_curves = lambda *_: None  # it holds no tensors, and takes longer than the run
    if ranks.device.type == "cuda":
        run(job, ranks)
        return max(ranks.gather(torch.cuda.max_memory_allocated()))
    # Without this flag, the count would miss what gloo's threads free.
    c10 = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_report_cpu_memory_usage").value = True
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch.autograd._enable_record_function(False)  # allocations alone
        run(job, ranks)
    events = [event.extra_fields for event in profile.kineto_results.experimental_event_tree()]
    return max(ranks.gather(max(getattr(event, "total_allocated", 0) for event in events)))


def compare(overrides, names):
    """For each of these layouts that can run, the estimate and the measured peak."""
    importlib.import_module("isotrain.sharding.fsdp")  # once, and not in every worker
    overrides = ["logger=none", "trainer.max_steps=2", *overrides]
    estimator, found = estimator_for(*overrides), {}
    trainer = estimator.config.trainer
    for name in (name for name in names if not estimator.refusal(name)):
        layout = Layout(name, trainer.micro_batch_size, trainer.activation_checkpointing)
        with tempfile.TemporaryDirectory() as folder:
            config = compose([*overrides, *layout.overrides(), f"run_dir={folder}"])
            with claim(config, []) as (_, job):
                found[name] = estimator.estimate(layout).total, job.launch(live_peak)
    return found


def paper_figures():
    """The state of 7.5B parameters on 64 ranks, from ddp to stage 3, in bytes.

    The paper's row prices the elements that the chunk planner deals out at 2 + 2 + 12 bytes.
    """
    model = "model=gpt_7b model.layers=37 model.min_vocab_size=6160 num_processes=64 device=cuda"
    overrides = [*model.split(), "sharding.blocks=[embedding,Block,head]"]  # it shards everything
    figures = {}
    for row, precision, prices in (
        ("paper", "fp32", (2 / 4, 2 / 4, 12 / 8)),
        ("fp32", "fp32", (1, 1, 1)),
        ("bf16_weights", "bf16_weights", (1, 1, 1)),
    ):
        estimator = estimator_for(*overrides, f"precision={precision}")
        states = [estimator.state(name, False) for name in NAMES[:4]]
        figures[row] = [
            prices[0] * s.weights + prices[1] * s.gradients + prices[2] * s.optimizer
            for s in states
        ]
    return figures
