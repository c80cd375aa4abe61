"""The model contract: all that the loop asks of a model. The data's is in data/contract.py."""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.training.rows import Items


class Model(Protocol):
    """An `nn.Module` with `forward`. All other members are optional; do not inherit from this.

    The constructor receives the entries of the data's `info` that it names, and likewise
    `tokenizer` and `val_data`.
    """

    # True: `forward` lets a micro-batch's samples interact, so its size is part of the experiment.
    couples_samples: bool
    # True: `init_weights` reads stored weights, so it is also called for frozen parameters.
    init_weights_loads: bool

    def forward(self, batch: Any) -> Mapping[str, Tensor]:
        """Named sums over the micro-batch, never means. Names that start with `loss` are trained.

        Each scalar is divided by its count over the global batch, and logged. An output with a row
        per sample goes to `batch_loss`, `after_update`, `metrics` and `isotrain predict`. It may
        also be a list with one item of any kind for each sample, which gets no gradient.

        With trainer.phases it is `forward(batch, phase)`, and `phase` is None in evaluation.
        """

    def before_forward(self, batch: Any) -> Any:
        """The batch that `counts` and `forward` get: for rollouts, or a reference's scores.

        It runs once for each micro-batch, on the device, without gradients, and with random
        numbers of that micro-batch's own.
        """

    def batch_loss(self, outputs: dict[str, Tensor]) -> Mapping[str, Tensor]:
        """Named values, not sums, that couple all samples. Those that start with `loss` train.

        `outputs` has what `forward` returned with a row per sample, joined over the global batch
        in its order. Gradients flow back through it.
        """

    def counts(self, batch: Any) -> Mapping[str, float | Tensor]:
        """What to divide each sum by, from the batch alone. The default is the sample count."""

    def on_update(self, step: int) -> None:
        """Before each update, from 1, with the same random numbers on every rank."""

    def after_update(self, step: int, outputs: dict[str, Tensor]) -> None:
        """After the optimizer's step, without gradients: for queues, codebooks and teachers.

        `outputs` has what `forward` returned with a row per sample, joined over the global batch
        in its order. It is the same on every rank, as are the random numbers.
        """

    def metrics(self, outputs: dict[str, Tensor]) -> Mapping[str, Any]:
        """Numbers such as F1, from the per-sample outputs of the whole validation set, in order.

        torchmetrics objects that `forward` updated have seen each sample once, and are reset.
        A vector is logged as one number for each entry, and a matrix as a table.
        """

    def on_evaluation(self, step: int) -> Mapping[str, Any] | None:
        """Numbers, texts, images and tables to log, by name. Numbers are validation metrics.

        It runs on every rank, with the evaluated weights, in eval mode and without gradients. The
        random numbers are the same on every rank, and at every evaluation.
        """

    def predict_step(self, batch: Any) -> Mapping[str, Tensor]:
        """Outputs with a row per sample, for `isotrain predict`. The batch may have no labels."""

    def init_weights(self, module: nn.Module) -> None:
        """Fill one module's own parameters. With it, no rank need build the whole model.

        A part with a hook of its own gets that one. What a constructor froze or loaded is kept.
        """

    def logits(self, tokens: Tensor) -> Tensor:
        """[batch, length, vocabulary], for `isotrain sample`."""

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, for the utilisation that is logged as `mfu`."""

    def export(self, folder: Path, tokenizer: Any) -> None:
        """Write the trained model in another format, for `isotrain export`.

        It also receives `dtype`, if it names it.
        """

    def convert_weights(self, source: Path) -> Callable[[str], Tensor | None] | None:
        """For `init_from` weights of another structure: a function that gives each tensor by name.

        It gives None for one that stays fresh. Return None if the weights fit as they are.
        """


def hook(model: Any, name: str) -> Callable[..., Any] | None:
    """The model's method of that name in `Model`. A buffer, submodule or other value is no hook."""
    found = getattr(model, name, None)
    # A submodule that maps tokens to logits does what the method would.
    if not callable(found) or (isinstance(found, nn.Module | type) and name != "logits"):
        return None
    is_method = getattr(found, "__self__", None) is model
    arguments = _arguments(name)
    if is_method and _accepts(found.__func__, 1 + len(arguments)):
        return found
    if is_method:
        raise UserError(
            f"{type(model).__name__}.{name} is called as {name}({', '.join(arguments)}). Give it "
            "those arguments, or another name."
        )
    return found if _accepts.__wrapped__(found, len(arguments)) else None


@functools.cache
def _arguments(name: str) -> list[str]:
    return list(inspect.signature(getattr(Model, name)).parameters)[1:]


@functools.cache
def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def check_takes_phase(model: nn.Module) -> None:
    if not _accepts.__wrapped__(model.forward, 2):
        name = type(model).__name__
        raise UserError(f"With trainer.phases, {name}.forward is called as forward(batch, phase).")


def counts(model: Any, batch: Any) -> Mapping[str, Any]:
    found = method(batch) if (method := hook(model, "counts")) else {}
    if not isinstance(found, Mapping):
        raise UserError(f"model.counts must return a dict like {{'loss': n}}, not {found!r:.80}.")
    return found


def batch_losses(model: Any, rows: dict[str, Tensor]) -> dict[str, Tensor]:
    found = model.batch_loss(dict(rows))
    if isinstance(found, Mapping):
        values = {name: torch.as_tensor(value) for name, value in found.items()}
        if not any(value.ndim for value in values.values()):
            return values
    raise UserError(
        f"model.batch_loss must return a dict of scalars like {{'loss': x}}, not {found!r:.80}."
    )


def check_outputs(model: nn.Module, outputs: Any, has_phases: bool = False) -> dict[str, Tensor]:
    """Hold a model to its contract. Detaches all but the losses, or DDP would wait for the rest."""
    who = f"{type(model).__name__}.forward"
    if not isinstance(outputs, Mapping):
        raise UserError(
            f"{who} returned a {type(outputs).__name__}, not a dict of sums like {{'loss': ...}}. "
            "isotrain.models.Supervised wraps a plain network and a loss function."
        )
    if not (any(n.startswith("loss") for n in outputs) or has_phases or hook(model, "batch_loss")):
        raise UserError(f"{who} returned {list(outputs)}, and no name starts with 'loss'.")
    result: dict[str, Any] = {}
    for name, value in outputs.items():
        value = torch.tensor(value) if isinstance(value, int | float) else value
        value = Items(value) if isinstance(value, list) and not name.startswith("loss") else value
        if not isinstance(value, Tensor | Items):
            raise UserError(f"{who}: '{name}' is a {type(value).__name__}, not a tensor or a list.")
        if name.startswith("loss") and isinstance(value, Tensor) and value.ndim:
            raise UserError(f"{who}: '{name}' has shape {list(value.shape)}. Return its sum.")
        result[name] = value if name.startswith("loss") else value.detach()
    return result
