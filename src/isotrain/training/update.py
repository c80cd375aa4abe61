"""One update, from `on_update` to the schedule's tick. The Trainer, `verify` and `plan` use it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.launch.signals import stop_requested
from isotrain.training import phases
from isotrain.training.batches import MicroBatch
from isotrain.training.buffers import on_copies
from isotrain.training.contract import hook
from isotrain.training.diagnosis import NotFinite, explain
from isotrain.training.exact import one_thread
from isotrain.training.phases import Outcome
from isotrain.training.rows import Rows, in_batch_order, join
from isotrain.training.seeds import reseed
from isotrain.training.shards import FlatShard, WeightsCopy, editable
from isotrain.training.state import TrainState
from isotrain.training.sums import SAMPLES, TOKENS, means
from isotrain.training.timing import section
from isotrain.training.watch import gradient_norms, weight_norms
from isotrain.zero import is_elementwise


def update(state: TrainState, step: int, micro_batches: list[MicroBatch]) -> Outcome:
    """A whole update as the built-in loop makes it, from this rank's micro-batches."""
    current = Update(state, step)
    current.run(list(micro_batches))
    return current.finish()


class Update:
    """Every rank calls the same methods in the same order. `Trainer` says what they mean."""

    def __init__(
        self, state: TrainState, step: int, meanwhile: Callable[[], object] = lambda: None
    ) -> None:
        """`meanwhile` runs once, if possible while the device works."""
        self.state, self.number, self._meanwhile = state, step, meanwhile
        self.outcome = Outcome({}, {SAMPLES: 0, TOKENS: 0}, math.nan, self._rate())
        self.has_gradient = False
        self._turn: phases.Turn = ()
        self._batch: list[MicroBatch] = []  # of the last backward pass
        self._loss = 0.0  # its terms, before any is divided by a count that may be 0
        self._norm: float | None = 0.0  # None after an edit
        self._clipped = False
        self._overflowed = False  # in fp16, which voids the step and the edits
        self._unedited: WeightsCopy | None = None
        self._first_buffers: on_copies | None = None
        self._rows: Rows = {}
        state.call_hook("on_update", step)

    def run(self, batch: list[MicroBatch]) -> dict[str, float]:
        """The passes, clipping and the optimizer's step, for each turn of each phase."""
        outcomes, repeated = {}, bool(self._batch)
        for turn in phases.turns(self.state.config):
            if turn:  # an overflow voids only its own turn's step
                self._turn, self._overflowed = turn, False
            with phases.training(self.state.passes, self.state.config, turn):
                self._backward(batch, repeated, clip=True)
                self.step()
            outcomes[turn] = self.outcome
        self.outcome, self._turn = phases.combined(outcomes), ()
        return dict(self.outcome.metrics)

    def backward(self, batch: list[MicroBatch]) -> dict[str, float]:
        if self.state.passes.has_phases:
            raise UserError(
                "With trainer.phases an update has several backward passes and steps. Call "
                "trainer.update(batch) in place of trainer.backward(batch)."
            )
        if not self._batch:
            self._first_buffers = on_copies(self.state.sharded.model)
        self._backward(batch, repeated=bool(self._batch), clip=False)
        return dict(self.outcome.metrics)

    def _backward(self, batch: list[MicroBatch], repeated: bool, clip: bool) -> None:
        """If no edit can follow, `clip` saves taking the norm a second time."""
        state, passes, scaler = self.state, self.state.passes, self.state.scaler
        batch[:] = map(passes.prepare, batch)  # in place, so that a repeat reuses the rollouts
        self._batch = [micro.for_turn(*self._turn) for micro in batch]
        buffers = (self._first_buffers or on_copies(passes.model)) if repeated else None
        with buffers or state.buffers.watching(), _anomaly_detection(state.config):
            found = state.accumulator.accumulate(self._batch, scaler.scale, self.has_gradient)
        state.frozen.check(self.number)
        watched = gradient_norms(passes, scaler.scale) if self._is_watched() else {}
        norm = self._clip() if clip else state.sharded.grad_norm(scaler.scale)
        self._do_meanwhile()
        totals, self._norm = passes.tally.fetch(found.sums, norm)
        self.has_gradient = True

        # One reduction adds up the losses and agrees on whether to stop.
        totals = passes.tally.add_up({**totals, "#stop": stop_requested()})
        stop = bool(totals.pop("#stop"))
        terms = [name for name in totals if name.startswith("loss")]
        self._loss = sum(totals[name] for name in terms)
        self.outcome = self.outcome._replace(
            metrics=means(totals, found.counts, passes.has_phases),
            counts=found.counts,
            grad_norm=self.outcome.grad_norm if self._overflowed else self._norm,
            stop=stop,
            objective={name: found.describe(name) for name in terms},
            norms=_named("grad_norm", watched),
        )
        if not repeated and hook(passes.model, "after_update"):
            self._rows |= in_batch_order(join(passes.in_order(found.rows)))
        if not math.isfinite(self._norm) and scaler.can_recover:
            self._void()
        if self._overflowed:
            self.zero_grad()

    def _void(self) -> None:
        """All ranks see one gradient norm, so all come here together."""
        self.state.scaler.lower(skips=not self._overflowed)
        self._overflowed = True
        if self._unedited:
            self._unedited.restore()
            self._unedited = None

    @section("step")
    def _clip(self) -> torch.Tensor:
        self._clipped, limit = True, self.state.config.trainer.clip_grad_norm
        return self.state.sharded.clip(limit or math.inf, self.state.scaler.scale)

    def grad_norm(self) -> float:
        if self._norm is None:
            self._norm = float(self.state.sharded.grad_norm(self.state.scaler.scale))
        return self._norm

    def zero_grad(self) -> None:
        self.state.sharded.zero_grad()
        self.has_gradient, self._clipped, self._norm = False, False, 0.0

    @contextlib.contextmanager
    def shards(self) -> Iterator[list[FlatShard]]:
        state = self.state
        if state.scaler.dynamic and not (self._unedited or self._overflowed):
            self._unedited = WeightsCopy(state.sharded)
        scale = state.scaler.scale if self.has_gradient else None
        with one_thread(state.config), editable(state.sharded, scale, self._overflowed) as shards:
            yield shards
        self._norm = None if self.has_gradient else 0.0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        state, results = self.state, []

        def evaluate() -> Any:
            assert closure is not None
            while True:
                self.zero_grad()
                result = closure()
                if not (self._overflowed and math.isfinite(self._loss)):
                    break
                self._overflowed = False  # an optimizer cannot stop halfway, so try the new scale
                state.scaler.skipped -= 1
            self._finish_gradient()
            results.append(result)
            return result["loss"] if isinstance(result, Mapping) else result

        self.outcome = self.outcome._replace(lr=self._rate())
        if closure and self._overflowed:
            return closure()
        if closure and self._steps_on_one_evaluation():
            evaluate()
        self._finish_gradient()
        if self.has_gradient or (closure and not results):
            with one_thread(state.config), section("step"):
                state.sharded.optimizer.step(*[evaluate] if closure and not results else [])
            state.scaler.count_step()
            self.outcome, self._unedited = self.outcome._replace(stepped=True), None
        self.zero_grad()
        return results[0] if results else None

    def _steps_on_one_evaluation(self) -> bool:
        sharded = self.state.sharded
        if is_elementwise(type(sharded.inner)):
            return True
        if not sharded.replicated:
            raise UserError(
                f"{type(sharded.inner).__name__} may call a closure again within its step, which "
                "needs the whole gradient on each rank. Use sharding=ddp, or call "
                "trainer.backward(batch) and then trainer.step()."
            )
        return False

    def _finish_gradient(self) -> None:
        """Clip the gradient, and end the run if it or its loss is not finite."""
        state = self.state
        if self.has_gradient and not self._clipped:
            self._norm = float(self._clip())
            self.outcome = self.outcome._replace(grad_norm=self._norm)
        in_loss = not math.isfinite(self._loss) and (self.has_gradient or self._overflowed)
        if in_loss or not math.isfinite(self.grad_norm()):
            what = f"The loss is {self._loss}" if in_loss else "The gradient is not finite"
            phase = f", in the phase '{self._turn[0]}'" if self._turn else ""
            cause = explain(state, self._batch, in_loss)
            raise NotFinite(f"{what} at update {self.number}{phase}. {cause}")
        # An optimizer that adds noise must add the same to every copy of a weight.
        reseed("optimizer", state.config.seed, self.number, *self._turn, device=state.ranks.device)

    def finish(self, edited: bool = False) -> Outcome:
        """`edited` says that the model's parameters may have been written since the step."""
        state, outcome = self.state, self.outcome
        self._do_meanwhile()
        if not self._batch:
            stop = state.ranks.sum({"#stop": stop_requested()})["#stop"]
            outcome = outcome._replace(stop=bool(stop))
        elif hook(state.sharded.model, "after_update"):
            with torch.no_grad():
                rows = {name: values.to(state.ranks.device) for name, values in self._rows.items()}
                state.call_hook("after_update", self.number, rows)
            edited = True
        if edited or not outcome.stepped:  # a step keeps what was written before it
            state.sharded.keep_edits()
        if outcome.stepped:
            with one_thread(state.config):
                state.ema.update(self.number)
        state.schedule.step()
        watched = weight_norms(state.passes) if self._is_watched() else {}
        return outcome._replace(norms={**outcome.norms, **_named("weight_norm", watched)})

    def _rate(self) -> float:
        inner: Any = self.state.sharded.inner
        if self.state.passes.has_phases:
            phase = self.state.passes.phase or self.state.config.trainer.phases[0].name
            inner = getattr(inner, "optimizers", {}).get(phase, inner)
        return float(inner.param_groups[0]["lr"])

    @section("data")
    def _do_meanwhile(self) -> None:
        meanwhile, self._meanwhile = self._meanwhile, lambda: None
        meanwhile()

    def _is_watched(self) -> bool:
        every = self.state.config.trainer.watch_every
        return bool(every and self.number % every == 0)


def _named(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def _anomaly_detection(config: Config) -> contextlib.AbstractContextManager:
    if not config.trainer.detect_anomaly:
        return contextlib.nullcontext()
    # fp16 finds its loss scale by overflowing.
    return torch.autograd.set_detect_anomaly(True, check_nan=config.precision != "fp16")
