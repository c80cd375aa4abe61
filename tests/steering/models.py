"""Models that report things, or go wrong at a known place."""

import json

import numpy as np
import torch
from torch import nn

from tests.checkpoint.lives import PausingNet
from tests.toys import toy

SCORES = [0.1, 0.2, 0.5, 0.4, 0.5, 0.3, 0.2, 0.1, 0.9, 0.1, 0.1, 0.1, 0.1]  # by step


def steered(model, *overrides):
    return [*toy(), f"model._target_=tests.steering.models.{model}", "device=cpu", *overrides]


class Scripted(PausingNet):
    def on_evaluation(self, step):
        return {"accuracy": SCORES[step]}


class Shows(PausingNet):
    def __init__(self, val_data):
        super().__init__()
        self.x = val_data[0]["x"][None]

    def on_evaluation(self, step):
        assert not self.training and not torch.is_grad_enabled()
        return {
            "first": self.predict(self.x + torch.randn(4)),
            "story": f"at {step} *not bold*",
            "noise": torch.rand(5, 3, 4, 6),
            "../table": [{"text": "=1+1", "n": np.int64(step)}, {"text": "a|b", "n": 2}],
        }


class Ragged(PausingNet):
    """Each micro-batch pads its rows to its own length, and one count is always zero."""

    def counts(self, batch):
        return {"never": 0, "loss_never": 0}

    def forward(self, batch):
        lengths = (batch["x"][:, 0].abs() * 3).long() + 1
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        ids, zero = torch.where(mask, 7, -100), torch.zeros(())
        aux = self.head.bias.sum() * len(lengths)
        extra = {"ids": ids, "mask": mask.long(), "never": zero, "loss_never": zero}
        return super().forward(batch) | extra | {"loss_aux": aux, "length": lengths}

    def metrics(self, outputs):
        lengths = outputs["length"]
        right = ((outputs["ids"] != -100).sum(1) == lengths) & (outputs["mask"].sum(1) == lengths)
        return {"right": right.float().mean(), "pair": [1, 2.5], "confusion": torch.eye(2)}


class Spoils(nn.Module):
    """Goes wrong for the sample whose first input is `x`."""

    def __init__(self, fault):
        super().__init__()
        self.inner, self.fault = nn.Linear(4, 4), fault

    def forward(self, x, hit):
        x = self.inner(x)
        if self.fault == "forward":
            return x / (~hit)[:, None]
        # The root of zero is finite, and its slope is not.
        return (x.square() * (~hit)[:, None]).sqrt() if self.fault == "backward" else x


class Diverges(nn.Module):
    def __init__(self, fault, sample):
        super().__init__()
        self.x = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))[sample, 0].item()
        self.blocks = nn.ModuleList(Spoils(fault if n == 1 else None) for n in range(3))

    def forward(self, batch):
        x, hit = batch["x"], batch["x"][:, 0] == self.x
        for block in self.blocks:
            x = block(x, hit & self.training)
        return {"loss": (x.sum(1) - batch["y"]).square().sum()}


class Recorder:
    """A logger whose second call fails."""

    def __init__(self, run_dir, run_id, first_step, name):
        self.file, self.calls = run_dir / f"{name}.jsonl", 0
        self.write("start", run_id, first_step)

    def write(self, *values):
        with open(self.file, "a") as file:
            print(json.dumps(values), file=file)

    def log(self, step, metrics):
        self.calls += 1
        if self.calls == 2:
            raise ConnectionError("lost")
        self.write("log", step, metrics)

    def finish(self, summary):
        self.write("finish", summary["status"])
