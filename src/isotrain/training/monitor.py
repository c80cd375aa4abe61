"""What evaluations decide: which checkpoint is the best, when to stop, and when to cut the rate."""

import math
from typing import Any

from isotrain.config import Config
from isotrain.config.direction import mode_of
from isotrain.errors import UserError, suggest
from isotrain.optim.schedules import Plateau


class Monitor:
    """All ranks see the same metrics, so all decide alike."""

    def __init__(self, config: Config, scheduler: Any) -> None:
        self.name, self.mode = config.checkpoint.monitor, str(config.checkpoint.mode)
        if self.mode == "auto":
            self.mode = mode_of(self.name, "checkpoint.mode")
        self.best: float | None = None
        self.best_step: int | None = None
        self.waited = 0  # evaluations since the best
        self._patience = config.trainer.patience
        schedulers = getattr(scheduler, "schedulers", [scheduler])  # each phase has its own
        self._plateaus = [one for one in schedulers if isinstance(one, Plateau)]

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self.waited >= self._patience

    def observe(self, step: int, metrics: dict[str, float]) -> None:
        """Take an evaluation, together with its update's training metrics."""
        if self.name not in metrics:
            # A run may have no validation data, and there is no training metric before update 1.
            by_default = self.name == "val/loss" and not (self._patience or self._plateaus)
            if by_default or (step == 0 and not self.name.startswith("val/")):
                return
            hint = suggest(self.name, metrics, only_near=True)
            raise UserError(
                f"checkpoint.monitor={self.name} is not among this run's metrics: "
                f"{', '.join(metrics) or 'it has none'}. {hint}"
            )
        self.waited += 1
        self.consider(step, metrics[self.name])
        for plateau in self._plateaus:
            plateau.observe(self._as_loss(metrics[self.name]))

    def consider(self, step: int, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        if self.best is None or self._as_loss(value) < self._as_loss(self.best):
            self.best, self.best_step, self.waited = value, step, 0

    def _as_loss(self, value: float) -> float:
        return value if self.mode == "min" else -value

    def state(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("name", "mode", "best", "best_step", "waited")}
        return own | {"plateaus": [plateau.progress for plateau in self._plateaus]}

    def restore(self, state: dict[str, Any]) -> None:
        self.best, self.best_step, self.waited = state["best"], state["best_step"], state["waited"]
        for plateau, progress in zip(self._plateaus, state["plateaus"], strict=False):
            plateau.progress.update(progress)

    def start_afresh(self, same_scale: bool) -> None:
        """For a branch that changes the experiment. Cuts of the rate stay."""
        self.waited = 0
        if not same_scale:
            self.best = self.best_step = None
        for plateau in self._plateaus:
            plateau.progress.update({"waited": 0} | ({} if same_scale else {"best": math.inf}))
