"""Small models and data that try the trainer, some of them wrong on purpose."""

import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

# 11 samples in micro-batches of 3: four of them, one short, which 2 and 3 ranks share unevenly.
TINY = [
    *("model=gpt", "data=text"),
    *("model.layers=2", "model.width=16", "model.heads=2", "data.seq_len=16"),
    *("data.val_fraction=0.001", "trainer.batch_size=11", "trainer.micro_batch_size=3"),
    *("trainer.max_steps=6", "trainer.log_every=1", "trainer.eval_every=3", "logger=none"),
]


def toy(model="Net", **arguments):
    """Overrides that train one of the models below on `Points`."""
    return [
        *(
            "~model",
            f"+model._target_=tests.toys.{model}",
            "~data",
            "+data._target_=tests.toys.Points",
        ),
        *(f"+model.{name}={value}" for name, value in arguments.items()),
        *(override for override in TINY if not override.startswith(("model", "data"))),
        *("optimizer=sgd", "optimizer.lr=0.05", "optimizer.weight_decay=0.1"),
    ]


class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index], "y": self.x[index].sin().sum()}


class PointsAfterBackward(Points):
    """Starts autograd's device threads in the parent, as planning does in a CUDA build of torch."""

    def __init__(self):
        super().__init__()
        if "RANK" not in os.environ:
            torch.utils.backend_registration._setup_privateuseone_for_python_backend()
            torch.ones(1, requires_grad=True).sum().backward()


class PointsOnDisk(Points):
    """Keeps a file open, as a reader of records does, and dawdles between a seek and its read."""

    def __init__(self):
        super().__init__()
        name = Path(tempfile.mkdtemp(dir="."), "points")
        name.write_bytes(self.x.numpy().tobytes())
        self.file = open(name, "rb", buffering=0)  # noqa: SIM115

    def __getitem__(self, index):
        self.file.seek(16 * index)
        time.sleep(0.002)
        x = torch.frombuffer(bytearray(self.file.read(16)), dtype=torch.float32)
        return {"x": x, "y": x.sin().sum()}


class Net(nn.Module):
    def __init__(self, dropout=0.0, batch_norm=False):
        super().__init__()
        norm = nn.BatchNorm1d if batch_norm else nn.Identity
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), Pairs(norm(2)), nn.Tanh(), nn.Dropout(dropout))
            for _ in range(2)
        )
        self.head = nn.Linear(4, 1)

    def predict(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)[:, 0]

    def forward(self, batch):
        return {"loss": (self.predict(batch["x"]) - batch["y"]).square().sum()}


class Pairs(nn.Module):
    """Gives batch norm two values per channel, so that it takes a single sample."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.view(-1, 2, 2)).flatten(1)


class Awkward(Net):
    """One layer is never used, one only by some micro-batches, and one only by a metric."""

    def __init__(self):
        super().__init__()
        self.never, self.sometimes, self.probe = (nn.Linear(4, 1) for _ in range(3))

    def forward(self, batch):
        outputs = super().forward(batch) | {"probe": self.probe(batch["x"]).sum()}
        if len(rare := batch["x"][batch["x"][:, 0] > 1.3]):
            outputs["loss_rare"] = self.sometimes(rare).square().sum()
        return outputs


class HalfInitialised(Net):
    def init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.3)


class RandomFeatures(Net):
    """Its buffers are drawn after its weights, and it draws again before each update."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mix", torch.randn(4, 4))
        self.register_buffer("phases", torch.randn(4, dtype=torch.cfloat))

    def init_weights(self, module):
        for parameter in module.parameters(recurse=False):
            parameter.normal_(std=0.3)

    def on_update(self, step):
        self.shift = torch.rand(())

    def predict(self, x):
        return super().predict(x @ self.mix + self.phases.imag + self.shift)


class NoisySGD(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for parameter in (p for group in self.param_groups for p in group["params"]):
            parameter += 0.01 * torch.randn_like(parameter)


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(1)


class CrashesOnThree(Net):
    def predict(self, x):
        if os.environ.get("WORLD_SIZE") == "3":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().predict(x)


class SkipsBlocks(Net):
    def predict(self, x):
        return self.head(self.blocks[int(os.environ.get("RANK", 0))](x))[:, 0]


class Mean(Net):
    def forward(self, batch):
        return {"loss": super().forward(batch)["loss"] / len(batch["x"])}


class Unseeded(Net):
    def predict(self, x):
        return super().predict(x + 0.1 * np.random.default_rng().normal())


class Faulty(Net):
    """At update 3, the last rank does as `fault` says."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.step = fault, 0

    def on_update(self, step):
        self.step = step

    def forward(self, batch):
        outputs = super().forward(batch)
        last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if self.step != 3 or not last or not self.training:
            return outputs
        if self.fault == "raise":
            raise KeyError("a bug of the user's")
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "allocate":
            torch.empty(2**60, dtype=torch.uint8)
        if self.fault == "overflow":
            outputs["loss"].register_hook(lambda gradient: gradient * torch.inf)
        if self.fault == "diverge":
            return {"loss": outputs["loss"] * torch.nan}
        return outputs["loss"] if self.fault == "bare" else outputs


class Namesakes(Net):
    """Its attributes have the names of hooks, and are none."""

    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(3))
        self.metrics, self.on_update, self.export = nn.ModuleDict(), "never", True
        self.init_weights = False


class Writes(Net):
    """Leaves a file in each folder that it is given."""

    def __init__(self, folders):
        super().__init__()
        for number, folder in enumerate(folders):
            Path(folder, f"written-{number}").write_text(folder)


class Breaks(Net):
    def on_update(self, step):
        if step == 2:
            answer = 6 * 7  # noqa: F841
            breakpoint()


class Exports(RandomFeatures):
    def __init__(self):
        Net.__init__(self)
        print("on the meta device" if self.head.weight.is_meta else "built whole")

    def predict(self, x):
        return Net.predict(self, x)

    def export(self, folder, tokenizer):
        folder.mkdir()
        torch.save(self.state_dict(), folder / "weights.pt")


def exports():
    return Exports()


def reads_its_weights():
    model = Net()
    model.scale = model.head.weight.norm().item()
    return model
