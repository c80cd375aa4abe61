"""Continue a text, one token at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def generate(
    logits: Callable[[Tensor], Tensor],
    tokenizer: Any,
    prompt: str,
    length: int,
    window: int,
    device: torch.device | str,
    temperature: float = 0.8,
    top_k: int = 50,
    seed: int = 0,
    chat: list[int] | None = None,
) -> str:
    """The prompt and up to `length` more tokens. The model sees the last `window`; with 0, all.

    Given the ids of a `chat` in place of the prompt, it returns the answer alone.
    """
    tokens = list(chat or [*tokenizer.prefix, *tokenizer.encode(prompt)])
    ends = set(tokenizer.stop_ids) if chat else {tokenizer.end_id}
    generator = torch.Generator().manual_seed(seed)
    for _ in range(length):
        seen = torch.tensor([tokens[-window:]], device=device)
        scores = logits(seen)[0, -1, : tokenizer.vocab_size].float().cpu()
        best = scores.topk(min(top_k if temperature else 1, len(scores)))
        odds = (best.values / (temperature or 1)).softmax(0)
        token = int(best.indices[torch.multinomial(odds, 1, generator=generator)])
        if token in ends:
            break
        tokens.append(token)
    return tokenizer.decode(tokens[len(chat or tokenizer.prefix) :])
