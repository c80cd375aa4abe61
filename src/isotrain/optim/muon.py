"""Muon for hidden matrices and AdamW for the rest, as one optimizer with one rate.

`torch.optim.Muon` takes only 2-D parameters, and always works in bf16, which most CPUs emulate.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import Optimizer, ParamsT

from isotrain.errors import UserError


def orthogonalize(matrix: Tensor, steps: int) -> Tensor:
    """Bring every singular value near 1 by Keller Jordan's Newton-Schulz iteration."""
    if matrix.size(0) > matrix.size(1):  # the other way round, the Gram matrix is smaller
        return orthogonalize(matrix.T, steps).T
    x = matrix.float()
    x = x / x.norm().clamp(min=1e-7)
    if x.is_cuda:
        x = x.bfloat16()
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445
        )
    return x


class Muon(Optimizer):
    """Matrices in groups of `kind` "hidden" get Muon. Make the groups with `param_groups`.

    The orthogonal update is scaled to the size of a typical AdamW update (an RMS of 0.2), so `lr`
    and `weight_decay` mean the same for both parts. `momentum` is also AdamW's first beta.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        weight_decay: float = 0.1,
        momentum: float = 0.9,
        beta2: float = 0.95,
        eps: float = 1e-8,
        ns_steps: int = 5,
    ) -> None:
        rates = {"lr": lr, "weight_decay": weight_decay, "eps": eps}
        averages = {"momentum": momentum, "beta2": beta2}
        for name, value in rates.items():
            if not value >= 0:
                raise UserError(f"optimizer.{name} must be 0 or more, not {value}.")
        for name, value in averages.items():
            if not 0 <= value < 1:
                raise UserError(f"optimizer.{name} must be at least 0 and below 1, not {value}.")
        if ns_steps < 1:
            raise UserError(f"optimizer.ns_steps must be at least 1, not {ns_steps}.")
        super().__init__(params, {**rates, **averages, "ns_steps": ns_steps, "kind": "hidden"})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            rest = []
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if group["kind"] == "hidden" and parameter.ndim > 1:
                    self._muon(parameter, parameter.grad, group)
                else:
                    rest.append(parameter)
            self._adamw(rest, group)
        return loss

    def _muon(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if "momentum_buffer" not in state:  # a branch may have changed its kind
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
        # Nesterov's look-ahead. A convolution is a matrix with one row for each filter.
        matrix = grad.lerp(average, group["momentum"]).flatten(1)
        update = orthogonalize(matrix, group["ns_steps"]).reshape(parameter.shape)
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(update, alpha=-group["lr"] * 0.2 * math.sqrt(max(matrix.shape)))

    def _adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if "exp_avg" not in state:
                state["step"] = torch.tensor(0.0)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            beta1=group["momentum"],
            beta2=group["beta2"],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
