"""Direct preference optimisation of a Hugging Face language model."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from isotrain.errors import UserError
from isotrain.models.hf import CausalLM
from isotrain.training.head_loss import (
    MIN_ROWS,
    Logits,
    kept_rows,
    loss_as_head,
    on_host,
    wants_pieces,
)


@dataclass(eq=False, repr=False)
class DPO(CausalLM):
    """The reference is the model as it starts: a frozen copy, or under LoRA the base alone."""

    dropout: float | None = 0.0
    balancing_loss: bool = True
    beta: float = 0.1

    continues_adapters = False  # those of `init_from` are merged, and so belong to the reference

    def __post_init__(self) -> None:
        if self.beta <= 0:
            raise UserError(f"model.beta must be above 0, not {self.beta}.")
        super().__post_init__()
        if not self.lora:
            self.reference = copy.deepcopy(self.network).requires_grad_(False).eval()
            self._adopt(self.reference)

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        if batch["tokens"].ndim != 3:
            raise UserError("model=hf_dpo needs chosen and rejected answers. Use data=preferences.")
        self._check_tokens(batch)
        return {}

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = {key: batch[key].flatten(0, 1) for key in ("tokens", "targets")}
        vars(rows["targets"])["on_host"] = on_host(batch["targets"])
        with torch.no_grad(), self._reference() as reference:
            inputs = {"input_ids": self._known(rows["tokens"])}
            expected = self._run(reference, inputs, rows["targets"])[0]["logp"]
        outputs = super().forward(rows)
        chosen, rejected = (self.beta * (outputs.pop("logp") - expected)).view(-1, 2).T
        # What is left is for the balancing loss, which took each answer for a sample.
        balancing = {
            key: value.unflatten(0, (-1, 2)).sum(1) if value.ndim else value / 2
            for key, value in outputs.items()
        }
        return balancing | {
            "loss": -F.logsigmoid(chosen - rejected).sum(),
            "accuracy": (chosen > rejected).sum(),
            "reward_chosen": chosen.sum(),
            "reward_rejected": rejected.sum(),
        }

    @contextlib.contextmanager
    def _reference(self) -> Iterator[Any]:
        if not self.lora:
            yield self.reference
            return
        for name, parameter in self.network.named_parameters():
            if parameter.requires_grad and ".lora_" not in name:
                raise UserError(f"{name} is part of the reference under LoRA. Leave it frozen.")
        modes = {module: module.training for module in self.network.modules()}
        try:
            self.network.eval()
            self._switch_adapters(on=False)
            yield self.network
        finally:
            self._switch_adapters(on=True)
            for module, mode in modes.items():
                module.training = mode

    def _switch_adapters(self, on: bool) -> None:
        # peft's own switch also sets requires_grad, which belongs to the optimizer's rules.
        for module in self._names:
            if hasattr(module, "lora_A"):
                module._disable_adapters = not on
        if self.token_rows is not None:
            self.token_rows.enabled = on

    def _run(
        self, network: Any, inputs: dict[str, Any], targets: Tensor
    ) -> tuple[dict[str, Tensor], Any]:
        """The log-probability of each row's targets, and the network's output."""
        head, flat = network.get_output_embeddings(), targets.flatten()
        if not (wants_pieces(head, targets) and (logits := self._logits)):
            output = network(**inputs, use_cache=False)
            losses = F.cross_entropy(output.logits.float().flatten(0, 1), flat, reduction="none")
            return {"logp": -losses.view_as(targets).sum(1)}, output

        def in_pieces(hidden: Tensor) -> Tensor:
            rows, losses = hidden.flatten(0, 1), torch.zeros_like(flat, dtype=torch.float32)
            for kept in kept_rows(targets).split(MIN_ROWS):
                piece = rows[kept], head.weight, head.bias, flat[kept], logits
                losses[kept] = checkpoint(_losses, *piece, use_reentrant=False)
            return losses.view_as(targets)

        with loss_as_head(head, in_pieces, len(targets)) as found:
            output = network(**inputs, use_cache=False)
        return {"logp": -found["loss"].sum(1)}, output


def _losses(hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, logits: Logits) -> Tensor:
    scores = logits.of(F.linear(hidden, weight, bias).float())
    return F.cross_entropy(scores, targets, reduction="none")
