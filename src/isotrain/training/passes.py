"""The forward pass of one micro-batch, as training, evaluation and `predict` all make it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor, nn

from isotrain.errors import UserError, is_refusal
from isotrain.launch import watchdog
from isotrain.launch.failures import failure_of
from isotrain.launch.ranks import Ranks
from isotrain.sharding import Sharding
from isotrain.training import buffers
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import check_outputs, hook
from isotrain.training.norms import BatchNorms
from isotrain.training.precision import autocast
from isotrain.training.rows import Rows, in_order
from isotrain.training.seeds import reseed
from isotrain.training.sums import Tally

# Gets the outputs while their rows still have a graph, and returns outputs to add.
Extension = Callable[[dict[str, Tensor]], dict[str, Tensor]]


class Passes:
    def __init__(
        self, sharded: Sharding, ranks: Ranks, precision: str, has_phases: bool = False
    ) -> None:
        self.sharded, self.model, self.ranks = sharded, sharded.model, ranks
        self.exact, self.has_phases = sharded.exact, has_phases
        self.phase: str | None = None  # the one that is training
        self.autocast = autocast(precision, ranks.device, self.exact)
        self.tally = Tally(ranks, self.exact)
        # With `batch_loss`, our hook gathers all ranks' rows. At stage 3 it must come after ZeRO's
        # hook, or it would wait for a rank that is still waiting for this one's shards.
        first = not (sharded.serves_during_forward and hook(self.model, "batch_loss"))
        self.checking = self.model.register_forward_hook(self._after_forward, prepend=first)
        self.latest: MicroBatch | None = None
        self._extension: Extension | None = None
        self.batch_norms = BatchNorms(self.model, ranks)
        self.train_mode = mode_setter(self.model)
        self.train_mode()

    def prepare(self, micro: MicroBatch) -> MicroBatch:
        """The micro-batch as the model's `before_forward` makes it, if it has that hook."""
        if micro.prepared or not (method := hook(self.model, "before_forward")):
            return micro
        batch, training = micro.on(self.ranks.device), self.model.training
        reseed("before_forward", micro.seed, device=self.ranks.device)
        with torch.no_grad(), buffers.on_copies(self.model), self.sharded.in_hook(), self.autocast:
            batch = method(batch)
        if batch is None:
            raise UserError("model.before_forward must return the batch that `forward` is to get.")
        if self.model.training != training:  # generation often switches to eval mode
            self.train_mode() if training else self.model.eval()
        return micro._replace(batch=batch, prepared=True)

    @watchdog.watched()
    def forward(
        self, forward: nn.Module, micro: MicroBatch, extension: Extension | None = None
    ) -> dict[str, Tensor]:
        """The `extension` runs inside the pass, where every strategy has the parameters at hand."""
        micro = self.latest = self.prepare(micro)
        batch = micro.on(self.ranks.device)
        reseed(micro.seed, device=self.ranks.device)
        self._extension = extension
        try:
            with self.autocast, _accelerate_hidden():
                return forward(batch, self.phase) if self.has_phases else forward(batch)
        finally:
            self._extension = None

    def _after_forward(self, model: nn.Module, arguments: Any, outputs: Any) -> dict[str, Tensor]:
        checked = check_outputs(model, outputs, self.has_phases)
        if not self._extension:
            return checked
        return checked | self._extension(
            checked | {n: x for n, x in outputs.items() if torch.is_tensor(x) and x.ndim}
        )

    def in_order(self, rows: list[Rows]) -> list[Rows]:
        return in_order(self.ranks, rows)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If one rank raises in here, all do, and they can go on together: to save, for example."""
        error = None
        try:
            yield
        except Exception as raised:
            error = raised
        self.sharded.rejoin()
        if not self.ranks.sum({"#failed": error is not None})["#failed"]:
            return
        own = error and (is_refusal(error), self.ranks.rank, failure_of(error, self.ranks.rank))
        # A crash comes before a refusal, which may only say that the ranks have parted.
        refused, rank, failure = min(filter(None, self.ranks.gather(own)))
        if error and rank == self.ranks.rank:
            raise error
        raise UserError(str(failure)) if refused else failure


@contextlib.contextmanager
def _accelerate_hidden() -> Iterator[None]:
    """Losses in transformers that find Accelerate's state average their divisors over the ranks."""
    state, PartialState._shared_state = PartialState._shared_state, {}
    try:
        yield
    finally:
        PartialState._shared_state = state


def mode_setter(model: nn.Module) -> Callable[[], None]:
    """Like `model.train`, but what is now frozen and in eval mode, such as a teacher, stays so."""
    still = [module for module in model.modules() if not module.training and _is_frozen(module)]

    def set_mode() -> None:
        model.train()
        for module in still:
            module.eval()

    return set_mode


def _is_frozen(module: nn.Module) -> bool:
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return bool(flags) and not any(flags)
