"""Makes a model, as the loop understands one, of any plain network and loss function."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from isotrain.errors import UserError, suggest
from isotrain.training.precision import widened
from isotrain.zero.torch_internals import buffer_slots

Function = Callable[..., Any]  # of (outputs, targets)


class Supervised(nn.Module):
    """Trains `network` to lower the mean of `loss(network(inputs), targets)`.

    A batch is a tuple whose last item is the targets, or a dict, in which `inputs` (one key or
    several) and `targets` name the entries. Each of `metrics` gets the outputs and the targets
    of the whole validation set.

    A loss of your own gets the whole global batch, which costs a second forward pass when that has
    several micro-batches. If it is a plain mean or sum over the samples, `reduction` can say so.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: Function,
        metrics: dict[str, Function] | None = None,
        class_weights: list[float] | None = None,
        inputs: str | list[str] = "inputs",
        targets: str = "targets",
        reduction: Literal["mean", "sum"] | None = None,
    ):
        super().__init__()
        if not isinstance(network, nn.Module):
            raise UserError(f"model.network must build an nn.Module, not {type(network).__name__}.")
        for name, function in {"loss": loss, **(metrics or {})}.items():
            if not callable(function):
                raise UserError(
                    f"The model's '{name}' is {function!r}, which cannot be called. Give it a "
                    "_target_, and `_partial_: true` if that names a function."
                )
        self.network, self.metric_functions = network, metrics or {}
        self.keys = [inputs, targets] if isinstance(inputs, str) else [*inputs, targets]

        # Only a loss that picks among classes has ignore_index. Its mean divides by the weight of
        # the targets that count, which differs between micro-batches, so we take its sum.
        self.ignore_index = _option(loss, "ignore_index")
        self.reduction = _option(loss, "reduction")
        self._additive = reduction is not None or self.ignore_index is not None or _is_torchs(loss)
        if reduction is not None and self.ignore_index is None:
            self.reduction = reduction
        elif self.reduction is not None and self.reduction != "batchmean":
            self.reduction = "mean" if self.ignore_index is None else "sum"
            if isinstance(loss, nn.Module):
                loss.reduction = self.reduction
            else:
                loss = functools.partial(loss, reduction=self.reduction)
        if class_weights is not None:
            if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
                raise UserError("model.class_weights needs torch.nn.CrossEntropyLoss or NLLLoss.")
            loss.weight = torch.tensor(class_weights, dtype=self._dtype())
        self.loss = loss
        for name in ("weight", "pos_weight"):
            # They are settings, which the weights of an earlier run must not bring back.
            if (
                isinstance(loss, nn.Module)
                and hasattr(loss, "reduction")
                and name in buffer_slots(loss)
            ):
                loss.register_buffer(name, _cast(getattr(loss, name), self._dtype()), False)
        # Either hook makes the loop keep each sample's outputs, so they exist only where needed.
        if not self._additive:
            self.batch_loss = self._loss_of_batch
        if not metrics and type(self).metrics is Supervised.metrics:
            self.metrics = None  # type: ignore[assignment]
        weight = _option(loss, "weight")
        # A copy that no device move touches, because counts() runs on the CPU.
        self.class_weights = weight.detach().clone() if isinstance(weight, Tensor) else None

    def counts(self, batch: Any) -> dict[str, int | Tensor]:
        targets = self._split(batch)[-1]
        if self.ignore_index is None:
            return {}
        if targets.is_floating_point():  # class probabilities
            return {"loss": targets[:, 0].numel() if targets.ndim > 1 else len(targets)}
        counted = targets != self.ignore_index
        if self.class_weights is None:
            return {"loss": counted.sum(), "accuracy": counted.sum()}
        return {"loss": self.class_weights[targets[counted]].sum(), "accuracy": counted.sum()}

    def forward(self, batch: Any) -> dict[str, Tensor]:
        *inputs, targets = self._split(batch)
        outputs = self._outputs(inputs)
        targets = _cast(targets, outputs.dtype)
        self._check_shapes(outputs, targets)
        result = {}
        if self._additive:
            value = self._loss(outputs, targets)
            result["loss"] = value.sum() if self.reduction == "sum" else value.mean() * len(targets)

        if not targets.is_floating_point() and outputs.ndim == targets.ndim + 1:
            correct = outputs.argmax(1) == targets
            if self.ignore_index is None:
                result["accuracy"] = correct.float().mean() * len(targets)
            else:
                result["accuracy"] = (correct & (targets != self.ignore_index)).sum()
        elif isinstance(self.loss, nn.BCEWithLogitsLoss):
            result["accuracy"] = ((outputs > 0) == (targets > 0.5)).float().mean() * len(targets)
        if not self._additive or (self.metric_functions and not self.training):
            result.update(outputs=outputs, targets=targets)
        return result

    def metrics(self, rows: dict[str, Tensor]) -> dict[str, Any]:
        functions = self.metric_functions.items()
        return {name: f(rows["outputs"], rows["targets"]) for name, f in functions}

    def predict_step(self, batch: Any) -> dict[str, Tensor]:
        """A batch without targets is a dict that lacks them, or the inputs alone."""
        if isinstance(batch, Mapping):
            inputs = _entries(batch, self.keys[:-1])
        else:
            inputs = [batch] if isinstance(batch, Tensor) else list(batch[:-1] or batch)
        outputs = self._outputs(inputs)
        return {"prediction": outputs} if self.ignore_index is None else class_predictions(outputs)

    def _outputs(self, inputs: list[Any]) -> Tensor:
        dtype = next(self.network.parameters()).dtype
        outputs = self.network(*(_cast(value, dtype) for value in inputs))
        if not isinstance(outputs, Tensor):
            raise UserError(
                f"{type(self.network).__name__} returned a {type(outputs).__name__}, not one "
                "tensor. For several outputs, write the model yourself: see docs/models.md."
            )
        return widened(outputs)

    def _dtype(self) -> torch.dtype:
        """That of the loss."""
        is_double = any(p.dtype == torch.float64 for p in self.network.parameters())
        return torch.float64 if is_double else torch.float32

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(outputs.device.type, enabled=False):
            value = self.loss(outputs, targets)
        if not isinstance(value, Tensor):
            raise UserError(f"model.loss returned a {type(value).__name__}. Return a tensor.")
        return value

    def _loss_of_batch(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs, targets = rows["outputs"], rows["targets"]
        value = self._loss(outputs, targets)
        if value.ndim:
            return {"loss": value.mean()}
        # A sum is divided by the samples, like any other. Given each twice, only a sum doubles.
        with torch.no_grad():
            twice = self._loss(torch.cat([outputs, outputs]), torch.cat([targets, targets]))
        is_sum = torch.isclose(twice, 2 * value.detach(), atol=0)
        return {"loss": value / torch.where(is_sum, len(targets), 1)}

    def _split(self, batch: Any) -> list[Any]:
        if isinstance(batch, Mapping):
            batch = _entries(batch, self.keys)
        if not (isinstance(batch, list | tuple) and batch[1:] and isinstance(batch[-1], Tensor)):
            raise UserError("A sample must be (inputs, targets) or a dict, with numeric targets.")
        return list(batch)

    def _check_shapes(self, outputs: Tensor, targets: Tensor) -> None:
        """torch broadcasts [B, 1] against [B] to [B, B], and the network then learns the mean."""
        if self.ignore_index is not None and not targets.is_floating_point():
            fits = outputs.ndim > 1 and outputs.shape[:1] + outputs.shape[2:] == targets.shape
            advice = "Outputs need the targets' shape, with the classes added as dimension 1."
        else:
            fits = outputs.shape == targets.shape
            # A loss of the user's own may want more outputs than targets: a mean and a variance.
            if not _is_torchs(self.loss) or isinstance(self.loss, nn.MultiMarginLoss):
                fits = fits or outputs.numel() != targets.numel()
            advice = "Make the shapes equal, with squeeze(-1) say, or the loss would broadcast."
        if not fits:
            raise UserError(
                f"{type(self.network).__name__} returned shape {list(outputs.shape)} for targets "
                f"of shape {list(targets.shape)}. {advice}"
            )


def class_predictions(logits: Tensor) -> dict[str, Tensor]:
    """A classifier's `predict_step`. The classes are dimension 1."""
    return {"prediction": logits.argmax(1), "probabilities": logits.softmax(1)}


def _entries(batch: Mapping[str, Any], keys: list[str]) -> list[Any]:
    for key in keys:
        if key not in batch:
            raise UserError(
                f"The batch has no '{key}'. Name its entries in model.inputs and "
                f"model.targets. {suggest(key, batch)}"
            )
    return [batch[key] for key in keys]


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def _is_torchs(loss: Function) -> bool:
    return getattr(loss, "func", loss).__module__.startswith("torch.")


def _option(loss: Function, name: str) -> Any:
    """A setting of a loss module, or the default of a loss function's argument."""
    if isinstance(loss, nn.Module):
        return getattr(loss, name, None)
    parameter = inspect.signature(loss).parameters.get(name)
    return parameter.default if parameter else None
