"""Direct preference optimisation: a GPT learns to prefer sorted digits to nearly sorted ones.

    isotrain train --config-dir conf experiment=dpo

The reference is a frozen copy inside the model, so it is sharded and saved like the rest. To start
both from a trained GPT of the same size and tokenizer, add

    init_from=RUN_DIR 'init_rename={*:[policy,reference]}'
"""

import copy
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.data import Data
from isotrain.data.tokenizers import Bytes
from isotrain.models.gpt import GPT

MASKED = -100


def preferences(size: int) -> Data:
    generator, tokenizer, samples = random.Random(0), Bytes(), []
    for _ in range(size):
        digits = generator.sample("0123456789", 4)
        chosen, rejected = sorted(digits), sorted(digits)
        place = generator.randrange(3)
        rejected[place : place + 2] = rejected[place + 1], rejected[place]
        prompt = "".join(digits) + "="
        both = torch.tensor([tokenizer.encode(prompt + "".join(a)) for a in (chosen, rejected)])
        targets = both[:, 1:].clone()
        targets[:, : len(prompt) - 1] = MASKED  # only the answers are scored
        samples.append({"tokens": both[:, :-1], "targets": targets})
    cut = size // 10
    return Data(samples[cut:], samples[:cut], {"vocab_size": 256}, tokenizer=tokenizer)


def log_likelihood(model: GPT, batch: dict[str, Tensor]) -> Tensor:
    """[samples, 2]: of the chosen answer and of the rejected one."""
    logits = model.logits(batch["tokens"].flatten(0, 1)).float().flatten(0, 1)
    losses = F.cross_entropy(logits, batch["targets"].flatten(), reduction="none")
    return -losses.view_as(batch["targets"]).sum(2)


class DPO(nn.Module):
    def __init__(self, policy: GPT, beta: float) -> None:
        super().__init__()
        self.policy, self.beta = policy, beta
        # What is frozen and in eval mode stays so.
        self.reference = copy.deepcopy(policy).requires_grad_(False).eval()

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        ratios = log_likelihood(self.policy, batch) - log_likelihood(self.reference, batch)
        margin = self.beta * (ratios[:, 0] - ratios[:, 1])
        return {"loss": -F.logsigmoid(margin).sum(), "accuracy": (margin > 1e-3).sum()}

    def logits(self, tokens: Tensor) -> Tensor:
        return self.policy.logits(tokens)
