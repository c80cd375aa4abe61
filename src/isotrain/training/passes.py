"""Forward and backward over a global batch, under one normalisation.

A model returns sums. They are divided by counts over the whole global batch, so that it does not
matter how the batch was cut or on which rank a piece ran.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.sharding import Sharding
from isotrain.training import buffers, contract
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import check_outputs, hook
from isotrain.training.coupling import COUPLED, Coupling
from isotrain.training.norms import BatchNorms, SpectralNorms
from isotrain.training.precision import autocast
from isotrain.training.rows import Rows, in_order, join, rows_of
from isotrain.training.seeds import reseed

Sums = list[tuple[str, Tensor]]  # still on the device
Totals = dict[str, Any]  # floats, or fractions if exact
SAMPLES = "#samples"  # the default denominator
TOKENS = "#tokens"  # for throughput
# The count of a value from `batch_loss`. It divides as 1, and `is` tells it from a counted 1.
UNDIVIDED = True


class Passes:
    def __init__(
        self, sharded: Sharding, ranks: Ranks, precision: str, has_phases: bool = False
    ) -> None:
        self.sharded, self.model, self.ranks = sharded, sharded.model, ranks
        self.exact, self.has_phases = sharded.exact, has_phases
        self.phase: str | None = None  # the one that is training
        self.autocast = autocast(precision, ranks.device, self.exact)
        # With `batch_loss`, our hook gathers all ranks' rows. At stage 3 it must come after ZeRO's
        # hook, or it would wait for a rank that is still waiting for this one's shards.
        first = not (sharded.serves_during_forward and hook(self.model, "batch_loss"))
        self.checking = self.model.register_forward_hook(self._after_forward, prepend=first)
        self.rows: list[Rows] = []  # of the last update, if `after_update` wants them
        self.latest: MicroBatch | None = None
        self._coupling: Coupling | None = None
        self._batch_norms = BatchNorms(self.model, ranks)
        self._spectral_norms = SpectralNorms(self.model, ranks)
        self.train_mode = mode_setter(self.model)
        self.train_mode()

    def accumulate(self, micro_batches: list[MicroBatch], scale: float) -> tuple[Sums, dict]:
        """Leave the gradient of the global batch's objective, times `scale`."""
        counts = self.counts(micro_batches)
        # Unless it is exact, a strategy averages over the ranks, which this factor undoes.
        weight = scale * (1 if self.exact else self.ranks.size)
        outputs, whole = self._train_on(micro_batches, counts, weight)
        # Each rank guessed how many power iterations come before its own. If wrong, run again.
        if not self._spectral_norms.finish():
            self.sharded.zero_grad()
            outputs, whole = self._train_on(micro_batches, counts, weight)
            self._spectral_norms.finish()
        self._batch_norms.finish()
        self.rows = list(map(rows_of, outputs))
        outputs += [whole] if self.ranks.rank == 0 else []
        sums = [item for one in outputs for item in one.items() if item[1].ndim == 0]
        return sums, counts | dict.fromkeys(whole, UNDIVIDED)

    def _train_on(
        self, micro_batches: list[MicroBatch], counts: dict, weight: float
    ) -> tuple[list[Rows], dict[str, Tensor]]:
        """Returns each micro-batch's outputs, and the values of `batch_loss`."""
        wants_rows, kept = hook(self.model, "after_update") is not None, []
        if hook(self.model, "batch_loss"):
            once = len(micro_batches) == 1 and not self.exact
            collected = None if once else self._collect(micro_batches)
            self._coupling = Coupling(self.ranks, self.in_order, collected, weight)
        self._batch_norms.begin()
        self._spectral_norms.begin()
        for micro in micro_batches:
            with (
                self._threading_buffers(micro),
                self.sharded.accumulating(last=micro is micro_batches[-1]),
                contextlib.nullcontext() if micro.samples else self.sharded.standing_in(),
            ):
                outputs = self.forward(self.sharded.forward, micro)
                self._backward(objective(outputs, counts, weight if micro.samples else 0.0))
            outputs.pop(COUPLED, None)
            if micro.samples:
                kept.append({n: t.detach() for n, t in outputs.items() if wants_rows or not t.ndim})
        coupling, self._coupling = self._coupling, None
        return kept, coupling.values if coupling else {}

    def _backward(self, loss: Tensor | None) -> None:
        if loss is not None and (loss.requires_grad or not self.has_phases):
            return loss.backward()
        where = f"In the phase '{self.phase}', no" if self.phase else "No"
        raise UserError(
            f"{where} output whose name starts with 'loss' depends on a parameter that trains."
        )

    @torch.no_grad()
    def _collect(self, micro_batches: list[MicroBatch]) -> list[Rows]:
        """The rows that the training passes will give. It leaves no trace in the buffers."""
        collected = []
        with buffers.on_copies(self.model), _explaining_no_grad():
            self._batch_norms.begin()
            self._spectral_norms.begin()
            for micro in micro_batches:
                with self._threading_buffers(micro):
                    rows = rows_of(self.forward(self.model, micro))
                collected += [rows] if micro.samples else []
        return collected

    @contextlib.contextmanager
    def _threading_buffers(self, micro: MicroBatch) -> Iterator[None]:
        with (
            self._batch_norms.micro_batch(),
            self._spectral_norms.micro_batch(real=micro.samples > 0),
            contextlib.nullcontext() if micro.samples else buffers.on_copies(self.model),
        ):
            yield

    def _after_forward(self, model: nn.Module, arguments: Any, outputs: Any) -> dict[str, Tensor]:
        checked = check_outputs(model, arguments, outputs, self.has_phases)
        if self._coupling and (micro := self.latest):
            live = checked | {name: outputs[name] for name in rows_of(checked)}
            term = self._coupling.term(model, live, micro.samples > 0, micro.batch_seed)
            checked |= {} if term is None else {COUPLED: term}
        return checked

    def fetch(self, sums: Sums, norm: Tensor) -> tuple[dict[str, float], float]:
        """Bring an update's numbers to the host together: its only wait for the device."""
        return fetch(sums, norm, self.exact)

    def add_up(self, totals: Mapping[str, Any]) -> dict[str, float]:
        """Over all ranks. If exact, the totals are fractions, which no order of adding rounds."""
        if not self.exact:
            return self.ranks.sum(totals)
        every = self.ranks.gather(dict(totals))
        names = sorted({name for own in every for name in own})
        return {name: float(sum(own.get(name, 0) for own in every)) for name in names}

    def in_order(self, rows: list[Rows]) -> list[Rows]:
        return in_order(self.ranks, rows)

    def joined(self, rows: list[Rows]) -> Rows:
        """The per-sample outputs of all ranks' micro-batches, in order, on the host."""
        return join(self.in_order(rows))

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

    def forward(self, forward: nn.Module, micro: MicroBatch) -> dict[str, Tensor]:
        micro = self.latest = self.prepare(micro)
        batch = micro.on(self.ranks.device)
        reseed(micro.seed, device=self.ranks.device)
        with self.autocast:
            return forward(batch, self.phase) if self.has_phases else forward(batch)

    def counts(self, micro_batches: list[MicroBatch]) -> dict[str, float]:
        """The divisors of the global batch's sums."""
        counts: Totals = {}
        for micro in micro_batches:
            if micro.samples:
                add_to(counts, count(self.model, micro).items(), self.exact)
        return self.add_up(counts)


@contextlib.contextmanager
def _explaining_no_grad() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "does not require grad" in str(error):
            error.add_note(
                "For batch_loss, forward first runs without gradients. Put a gradient penalty "
                "under `with torch.enable_grad():`."
            )
        raise


def mode_setter(model: nn.Module) -> Callable[[], None]:
    """Like `model.train`, but what is now frozen and in eval mode, such as a teacher, stays so."""
    still = [module for module in model.modules() if not module.training and _is_frozen(module)]

    def set_mode() -> None:
        model.train()
        for module in still:
            module.eval()

    return set_mode


def count(model: Any, micro: MicroBatch) -> dict[str, Any]:
    tokens = micro.batch.get("tokens") if isinstance(micro.batch, Mapping) else None
    return {
        SAMPLES: micro.samples,
        TOKENS: tokens.numel() if torch.is_tensor(tokens) else 0,
        **contract.counts(model, micro.batch),
    }


def objective(outputs: dict[str, Tensor], counts: dict[str, float], weight: float) -> Any:
    """A tensor, or None if there is no loss."""
    terms = [
        # With nothing to count, the sum is zero too.
        out.float() * (weight / (counts.get(name, counts[SAMPLES]) or 1))
        for name, out in outputs.items()
        if name.startswith("loss")
    ]
    terms += [outputs[COUPLED]] if COUPLED in outputs else []
    return sum(terms[1:], terms[0]) if terms else None


def fetch(sums: Sums, norm: Tensor, exact: bool = False) -> tuple[dict[str, float], float]:
    tensors = [*(value for _, value in sums), norm]
    *values, grad_norm = torch.stack([t.float().to(norm.device) for t in tensors]).tolist()
    totals: Totals = {}
    add_to(totals, zip((name for name, _ in sums), values, strict=True), exact)
    return totals, grad_norm


def means(
    sums: dict[str, float], counts: dict[str, float], has_phases: bool = False
) -> dict[str, float]:
    """Each sum over its count, or NaN if that is 0. `loss` is the objective: the losses, added."""
    unknown = sorted(counts.keys() - sums.keys() - {SAMPLES, TOKENS})
    if unknown and not has_phases:  # each phase returns only some of the sums
        raise UserError(f"model.counts names '{unknown[0]}', but the model returns {sorted(sums)}.")
    divisors = {name: counts.get(name, counts[SAMPLES]) for name in sorted(sums)}
    metrics = {name: sums[name] / n if n else math.nan for name, n in divisors.items()}
    terms = [name for name in metrics if name.startswith("loss")]
    counted = [metrics[name] for name in terms if divisors[name]]
    if len(terms) > 1 and "loss" in metrics:
        metrics["loss_main"] = metrics["loss"]
    return metrics | ({"loss": sum(counted) if counted else math.nan} if terms else {})


def add_to(totals: Totals, items: Iterable[tuple[str, Any]], exact: bool) -> None:
    for name, value in items:
        value = float(value)
        totals[name] = totals.get(name, 0) + (
            Fraction(value) if exact and math.isfinite(value) else value
        )


def _is_frozen(module: nn.Module) -> bool:
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return bool(flags) and not any(flags)
