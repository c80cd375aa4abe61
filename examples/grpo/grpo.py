"""GRPO: a GPT learns from rewards alone to write up to three digits backwards.

    isotrain train --config-dir conf experiment=grpo

`before_forward` draws a group of answers to each prompt. It runs for each micro-batch with random
numbers of its own, and before `counts`, which can so count the tokens that were generated.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.models.gpt import GPT

DIGITS, END, EQUALS = 6, 6, 7  # the tokens: six digits, and these two
LONGEST = 3


def problems() -> list[dict[str, Tensor]]:
    def problem(digits: tuple[int, ...]) -> dict[str, Tensor]:
        padding = [END] * (LONGEST - len(digits))
        return {
            "prompt": torch.tensor([*padding, *digits, EQUALS]),
            "answer": torch.tensor([*reversed(digits), END, *padding]),
        }

    lengths = range(1, LONGEST + 1)
    return [problem(d) for n in lengths for d in itertools.product(range(DIGITS), repeat=n)]


def up_to_end(tokens: Tensor) -> Tensor:
    """A mask of each row's tokens, including its first END."""
    ends = (tokens == END).long()
    return ends.cumsum(1) - ends == 0


def reward(written: Tensor, answer: Tensor) -> Tensor:
    """The share of the answer that comes before the first mistake."""
    wanted = up_to_end(answer)
    return ((written == answer).long().cumprod(1) * wanted).sum(1) / wanted.sum(1)


class GRPO(nn.Module):
    def __init__(self, policy: GPT, group: int, entropy: float) -> None:
        super().__init__()
        self.policy, self.group, self.entropy = policy, group, entropy

    def before_forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """In evaluation, one answer with the likeliest tokens."""
        group = self.group if self.training else 1
        tokens, answer = (batch[name].repeat_interleave(group, 0) for name in ("prompt", "answer"))
        for _ in range(LONGEST + 1):
            odds = self.policy.logits(tokens)[:, -1].float().softmax(1)
            chosen = torch.multinomial(odds, 1) if self.training else odds.argmax(1, keepdim=True)
            tokens = torch.cat([tokens, chosen], 1)
        written = tokens[:, -LONGEST - 1 :]
        rewards = reward(written, answer).view(-1, group)
        return {"tokens": tokens, "mask": up_to_end(written), "rewards": rewards}

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict.fromkeys(("loss_policy", "loss_entropy"), batch["mask"].sum())

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        tokens, mask, rewards = batch["tokens"], batch["mask"], batch["rewards"]
        spread, mean = torch.std_mean(rewards, 1, correction=0, keepdim=True)
        advantages = ((rewards - mean) / (spread + 1e-4)).view(-1, 1)
        scores = F.log_softmax(self.policy.logits(tokens[:, :-1])[:, LONGEST:].float(), 2)
        taken = scores.gather(2, tokens[:, -LONGEST - 1 :, None])[..., 0]
        # The answers are the current policy's, so PPO's ratio is 1 and needs no clipping.
        return {
            "loss_policy": -(advantages * taken * mask).sum(),
            "loss_entropy": self.entropy * ((scores.exp() * scores).sum(2) * mask).sum(),
            "reward": rewards.mean(1).sum(),
            "accuracy": (rewards == 1).float().mean(1).sum(),
        }
