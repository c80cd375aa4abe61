"""The gradient of a global batch: each micro-batch's forward and backward pass, in turn."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.training import buffers
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import hook
from isotrain.training.coupling import COUPLED, Coupling
from isotrain.training.norms import SpectralNorms
from isotrain.training.passes import Passes
from isotrain.training.rows import Rows, rows_of
from isotrain.training.spread import Spread
from isotrain.training.sums import SAMPLES, Sums, loss_terms
from isotrain.training.timing import section


class Accumulated(NamedTuple):
    sums: Sums  # this rank's
    counts: dict[str, float]  # the global batch's
    already_normalised: set[str]  # the values of `batch_loss`, whose count is 1
    rows: list[Rows]  # of this rank's micro-batches, if `after_update` wants them

    def describe(self, term: str) -> str:
        """How it enters the objective, with {0} for its name."""
        if term in self.already_normalised:
            return "batch_loss's {0}"
        return "{0} / counts['{0}']" if term in self.counts else "{0} / samples"


class Accumulator:
    def __init__(self, passes: Passes, config: Config) -> None:
        self._passes, self._model, self._sharded = passes, passes.model, passes.sharded
        self._batch_norms = passes.batch_norms
        self._spectral_norms = SpectralNorms(passes.model, passes.ranks)
        self._spread = Spread(passes, config)

    def accumulate(
        self, micro_batches: list[MicroBatch], scale: float, adds: bool = False
    ) -> Accumulated:
        """Leave the gradient of the objective, times `scale`. It `adds` if there is one already."""
        passes = self._passes
        counts = passes.tally.counts(self._model, micro_batches)
        # Unless it is exact, a strategy averages over the ranks, which this factor undoes.
        weight = scale * (1 if passes.exact else passes.ranks.size)
        for tries_left in (2, 1, 0):
            piece = self._spread.piece(micro_batches[0], int(counts[SAMPLES]))
            with self._spread.sharing(piece) if piece else contextlib.nullcontext():
                own = [piece] if piece else micro_batches
                outputs, whole = self._train_on(own, counts, weight)
            # Each rank guessed how many power iterations come before its own, perhaps wrongly.
            void = bool(piece) and not self._spread.possible
            if self._spectral_norms.finish(void) or not tries_left:
                break
            self._start_over(adds)
        self._batch_norms.finish()
        rows = [rows_of(one, micro.places) for one, micro in zip(outputs, own, strict=False)]
        outputs += [whole] if passes.ranks.rank == 0 else []
        sums = [item for one in outputs for item in one.items() if item[1].ndim == 0]
        return Accumulated(sums, counts | dict.fromkeys(whole, 1), set(whole), rows)

    def _start_over(self, adds: bool) -> None:
        if adds:
            raise UserError(
                "These passes must run again, which would lose the gradient that they add to. "
                "Call trainer.zero_grad() before this trainer.backward, or use one process."
            )
        self._sharded.zero_grad()

    def _train_on(
        self, micro_batches: list[MicroBatch], counts: dict, weight: float
    ) -> tuple[list[Rows], dict[str, Tensor]]:
        """Returns each micro-batch's outputs, and the values of `batch_loss`."""
        passes, sharded, coupling = self._passes, self._sharded, None
        wants_rows, kept = hook(self._model, "after_update") is not None, []
        if hook(self._model, "batch_loss"):
            once = len(micro_batches) == 1 and not passes.exact
            collected = None if once else self._collect(micro_batches)
            coupling = Coupling(passes.ranks, passes.in_order, collected, weight)
        self._batch_norms.begin()
        self._spectral_norms.begin()
        for micro in micro_batches:
            extension = functools.partial(coupling.term, self._model, micro) if coupling else None
            with (
                self._threading_buffers(micro),
                sharded.accumulating(last=micro is micro_batches[-1]),
                contextlib.nullcontext() if micro.samples else sharded.standing_in(),
            ):
                with section("forward"):
                    outputs = passes.forward(
                        sharded.forward, micro, self._spread.extended(extension)
                    )
                terms = loss_terms(outputs, counts, weight if micro.samples else 0.0)
                self._backward(terms + ([outputs.pop(COUPLED)] if COUPLED in outputs else []))
            if micro.samples:
                kept.append({n: t.detach() for n, t in outputs.items() if wants_rows or not t.ndim})
        return kept, coupling.values if coupling else {}

    @section("backward")
    def _backward(self, terms: list[Tensor]) -> None:
        phase = self._passes.phase
        if terms and (any(term.requires_grad for term in terms) or not phase):
            return sum(terms[1:], terms[0]).backward()
        where = f"In the phase '{phase}', no" if phase else "No"
        raise UserError(
            f"{where} output whose name starts with 'loss' depends on a parameter that trains."
        )

    @section("forward")
    @torch.no_grad()
    def _collect(self, micro_batches: list[MicroBatch]) -> list[Rows]:
        """The rows that the training passes will give. It leaves no trace in the buffers."""
        collected = []
        with buffers.on_copies(self._model), _explaining_no_grad():
            self._batch_norms.begin()
            self._spectral_norms.begin()
            for micro in micro_batches:
                with self._threading_buffers(micro):
                    rows = rows_of(self._passes.forward(self._model, micro), micro.places)
                collected += [rows] if micro.samples else []
        return collected

    @contextlib.contextmanager
    def _threading_buffers(self, micro: MicroBatch) -> Iterator[None]:
        # The pieces of a spread micro-batch all move the buffers alike, and rank 0's count.
        real = micro.samples > 0 and not (self._spread.active and self._passes.ranks.rank)
        with (
            self._batch_norms.micro_batch(),
            self._spectral_norms.micro_batch(real, self._spread.active),
            contextlib.nullcontext() if real else buffers.on_copies(self._model),
        ):
            yield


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
