"""Hugging Face's mixtures of experts: their precision, and the loss that balances them."""

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isotrain.models.hf_trials import try_apart
from isotrain.training.head_loss import MASKED

log = logging.getLogger(__name__)


def fused_experts(network: nn.Module) -> list[nn.Module]:
    """The modules that hold all of a layer's experts in a few tensors with three axes."""
    return [module for module in network.modules() if hasattr(module, "is_concatenated")]


def follow_autocast(experts: nn.Module) -> None:
    """Their grouped product is unknown to autocast, and computes in the dtype of the weights."""
    experts.register_forward_pre_hook(_cast_weights)
    experts.register_forward_hook(_drop_casts, always_call=True)


def _cast_weights(experts: nn.Module, _: Any) -> None:
    for name, weight in experts.named_parameters(recurse=False):
        if weight.ndim == 3 and torch.is_autocast_enabled(device := weight.device.type):
            vars(experts)[name] = weight.to(torch.get_autocast_dtype(device))  # hides the parameter


def _drop_casts(experts: nn.Module, *_: Any) -> None:
    for name, _weight in experts.named_parameters(recurse=False):
        vars(experts).pop(name, None)


class Balancing(NamedTuple):
    """The Switch Transformer's loss: experts * sum(share of the tokens * mean probability).

    It is a product of two means, so it cannot be added up over micro-batches. Each sample gives
    its part of both, and `batch_loss` multiplies their totals.
    """

    weight: float
    top_k: int | None  # None if the architecture has a loss of another form

    def rows(self, router_logits: Sequence[Tensor], counted: Tensor) -> dict[str, Tensor]:
        """[samples, experts]: the summed probability, and the times chosen, over all layers."""
        assert self.top_k
        probabilities, choices = [], []
        for layer in router_logits:
            odds = layer.float().softmax(-1).view(*counted.shape, -1)
            chosen = torch.zeros_like(odds).scatter_(2, odds.topk(self.top_k).indices, 1.0)
            probabilities.append((odds * counted[..., None]).sum(1))
            choices.append((chosen * counted[..., None]).sum(1))
        return {
            "expert_probability": torch.stack(probabilities).sum(0),
            "expert_tokens": torch.stack(choices).sum(0),
        }

    def batch_loss(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        probability, chosen = outputs["expert_probability"].sum(0), outputs["expert_tokens"].sum(0)
        tokens = (chosen.sum() / (self.top_k or 1)).clamp(min=1)
        balance = len(chosen) * (chosen / tokens * probability / tokens).sum()
        return {"loss_balance": self.weight * balance}


def counted_tokens(batch: dict[str, Tensor]) -> Tensor:
    """Those up to a row's last target. That leaves out the padding, which follows the layout."""
    return (batch["targets"] != MASKED).flip(1).cumsum(1).flip(1) > 0


def find_balancing(name: str, network: Any, wanted: bool) -> Balancing | None:
    """The network's balancing loss, if it has one and it is `wanted`. Says what will be trained."""
    config = network.config.get_text_config()

    def setting(*keys: str) -> Any:
        found = (getattr(owner, key, None) for owner in (network, config) for key in keys)
        return next((value for value in found if value is not None), None)

    if not (setting("is_moe") or any("expert" in key for key, _ in network.named_modules())):
        return None
    theirs = getattr(sys.modules[type(network).__module__], "load_balancing_loss_func", None)
    weight, top_k = setting("router_aux_loss_coef", "aux_loss_coef"), setting("num_experts_per_tok")
    if not (theirs and weight and wanted):
        why = "model.balancing_loss is false" if theirs and weight else "transformers gives it none"
        say_once(f"{name} is a mixture of experts, and trains without a balancing loss: {why}.")
        return None
    trial = try_apart(_is_switch_loss, theirs, top_k)
    if not trial.exception() and trial.result():
        say_once(f"{name} trains with its balancing loss, times {weight}, over the whole batch.")
        return Balancing(weight, top_k)
    say_once(
        f"{name} has a balancing loss of its own form. It is computed for each micro-batch, so "
        "trainer.micro_batch_size is part of this experiment."
    )
    return Balancing(weight, None)


def _is_switch_loss(theirs: Callable[..., Tensor], top_k: int) -> bool:
    experts, ours = top_k + 3, Balancing(1.0, top_k)
    layers = tuple(torch.randn(2, 6, experts, generator=torch.Generator().manual_seed(0)))
    found = ours.batch_loss(ours.rows(layers, torch.ones(2, 3)))["loss_balance"]
    return torch.allclose(found, theirs(layers, experts, top_k))


@functools.cache  # a launch builds the model several times
def say_once(note: str) -> None:
    log.info(note)
