"""A model that waits in mid-run, so that a signal or a kill finds it at a known update."""

import os
import time
from pathlib import Path

from isotrain.launch.signals import stop_requested
from tests.toys import Net, toy


class Gated(Net):
    def __init__(self, gate, at):
        super().__init__()
        self.gate, self.at = Path(gate), at

    def on_update(self, step):
        if step == self.at and self.gate.exists():
            (self.gate / str(os.getpid())).touch()
            while self.gate.exists() and not stop_requested():
                time.sleep(0.02)


class Gate:
    """Holds update 4 of 6, one after a checkpoint, until it is opened or the run must stop."""

    def __init__(self, folder):
        self.path = folder / "gate"
        self.path.mkdir()
        self.overrides = [*toy(gate=self.path, at=4), "checkpoint.every=3"]
        self.overrides[1] = "+model._target_=tests.gate.Gated"

    def waiting(self):
        """The ids of the processes that have come to the gate."""
        return [int(name) for name in os.listdir(self.path)]

    def open(self):
        self.path.rename(self.path.with_name("opened"))
