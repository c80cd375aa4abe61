"""Repeat the plain run's updates on a layout, each from the plain run's state."""

import contextlib
import gc
import itertools
import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from isotrain import build, checkpoint
from isotrain.commands.verify.compare import EQUAL, Differences, buffer_gap, squared_gap, tolerances
from isotrain.commands.verify.sample import batch_of, saved_buffers, steps_to_try, validation_sample
from isotrain.launch import console
from isotrain.launch.ranks import Ranks
from isotrain.runs.job import Job
from isotrain.training.contract import hook
from isotrain.training.evaluation import evaluate
from isotrain.training.phases import turns
from isotrain.training.seeds import reseed
from isotrain.training.state import TrainState
from isotrain.training.update import update
from isotrain.zero import store


def repeat_updates(
    job: Job, ranks: Ranks, folder: Path, updates: int, records: bool = False
) -> Differences:
    """With `exact`, one process `records` its results, and every other layout must equal them."""
    console.setup(speaks=False)
    config, differences = job.config, Differences()
    repeater = _Repeater(job, ranks, folder, records)
    state, done = build.train_state(config, job.injected_kwargs, ranks), 0
    steps = steps_to_try(updates, config.trainer.max_steps)
    replayed = json.loads((folder / "replayed.json").read_text())
    for step in steps:
        if on_update := hook(state.sharded.model, "on_update"):
            with state.sharded.in_hook():  # once for all, since it waits for the other ranks
                for skipped in range(done + 1, min(step, replayed + 1)):
                    reseed("on_update", config.seed, skipped, device=ranks.device)
                    on_update(skipped)
        state.schedule.replay(step - 1)
        if done or config.init_from:  # the first also shows that the layout starts alike
            state.sharded.keep_edits()
            checkpoint.load(folder / f"before-{step}", state.sharded.state(), ranks.group)
            state.sharded.refresh()
        if done and step == steps[-1]:
            repeater.validate(state, step - 1, differences)
            store.save(folder / "saved", state.to_save(), {}, ranks.group)
        repeater.update(state, step, differences)
        done = step
    if len(steps) > 1:
        del state
        ranks.accelerator.free_memory()
        gc.collect()
        state, again = build.train_state(config, job.injected_kwargs, ranks), Differences()
        state.restore(folder / "saved")
        state.schedule.replay(done - 1)
        _Repeater(job, ranks, folder, records=False).update(state, done, again)
        differences.add_resumed(again)
    return differences


class _Repeater:
    def __init__(self, job: Job, ranks: Ranks, folder: Path, records: bool) -> None:
        self.job, self.ranks, self.folder, self.records = job, ranks, folder, records
        self.strict = job.config.exact and not records
        self.limits = EQUAL if self.strict else tolerances(job.config)

    def validate(self, state: TrainState, done: int, differences: Differences) -> None:
        sets = validation_sample(self.job, self.ranks)
        found = evaluate(state.passes, self.job.config, done, sets, buffers=state.buffers).metrics
        differences.add_validation(self._expected("validation"), found, self.limits)
        self._record("validation", found)

    def update(self, state: TrainState, step: int, differences: Differences) -> None:
        plain, expected = (
            load_file(self.folder / f"outcome-{step}"),
            self._expected(f"outcome-{step}"),
        )
        sharded, ranks = state.sharded, self.ranks
        weights = dict.fromkeys((name for name, _ in sharded.model.named_parameters()), 0.0)
        found: dict[str, Any] = {"moved": plain["moved"]}

        def compare_weights(moment: str) -> None:
            copies = {True: ranks.size, False: 1}
            gaps = {
                s.name: squared_gap(s, expected, moment, self.strict) / copies[s.replicated]
                for s in sharded.shards
                if not s.replica
            }
            for name, square in ranks.sum(gaps).items():
                weights[name] = max(math.sqrt(square) / (float(plain["moved"]) or 1), weights[name])
            for s in sharded.shards if self.records else ():
                found[f"{moment}/{s.name}"] = s.values.detach().flatten().clone()

        steps = itertools.count(1)

        @torch.no_grad()
        def continue_from_plain(*_: object) -> None:
            """Or `after_update` would copy the steps that Adam makes of mere rounding."""
            if next(steps) < len(turns(self.job.config)):
                return
            compare_weights("stepped")
            for s in sharded.shards:
                values = plain[f"stepped/{s.name}"][s.offset : s.offset + s.values.numel()]
                s.values.copy_(values.view(s.values.shape))
            sharded.refresh()

        with contextlib.ExitStack() as stack:
            if hook(sharded.model, "after_update"):
                stack.enter_context(sharded.optimizer.register_step_post_hook(continue_from_plain))
            state.scaler.scale = float(plain["scale"])
            outcome = update(state, step, batch_of(self.job, ranks, step))
        compare_weights("after")
        loss, norm = outcome.metrics["loss"], outcome.grad_norm
        loss = 0.0 if math.isnan(loss) else loss  # nothing counted
        differences.add(step, expected, loss, norm, weights, self.limits)

        buffers = saved_buffers(sharded.model)
        gaps = {name: buffer_gap(b, expected[f"buffer/{name}"]) for name, b in buffers.items()}
        for on_one_rank in ranks.gather(gaps):
            differences.add_buffers(step, on_one_rank, self.limits)
        found |= {f"buffer/{name}": values for name, values in buffers.items()}
        self._record(f"outcome-{step}", found | {"loss": loss, "grad_norm": norm})

    def _expected(self, name: str) -> dict[str, torch.Tensor]:
        """Mapped, and read only where used."""
        return load_file(self.folder / (f"exact-{name}" if self.strict else name))

    def _record(self, name: str, found: dict[str, Any]) -> None:
        if self.records:
            tensors = {
                key: value if torch.is_tensor(value) else torch.tensor(value, dtype=torch.double)
                for key, value in found.items()
            }
            save_file(tensors, self.folder / f"exact-{name}")
