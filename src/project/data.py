"""A text, cut into samples of bytes. Shuffling, batching and resuming are the engine's job."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from isotrain.data.stories import stories
from isotrain.data.tokenizers import Bytes


class Windows(Dataset):
    """Stretches of `seq_len` tokens, each with the token that follows every position."""

    def __init__(self, tokens: Tensor, seq_len: int) -> None:
        self.tokens, self.seq_len = tokens, seq_len
        self.tokenizer = Bytes()  # saved with the run, for `isotrain sample`
        # A model's constructor receives the entries that it names.
        self.info = {"vocab_size": self.tokenizer.vocab_size, "seq_len": seq_len}

    def __len__(self) -> int:
        return max(len(self.tokens) - 1, 0) // self.seq_len

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = index * self.seq_len
        window = self.tokens[start : start + self.seq_len + 1].long()
        return {"tokens": window[:-1], "targets": window[1:]}


def text(path: str | None, seq_len: int, val_fraction: float) -> tuple[Windows, Windows]:
    """The training and validation sets. Running text is split at its end, never at random."""
    content = Path(path).read_bytes() if path else stories().encode()
    tokens = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    cut = round(len(tokens) * (1 - val_fraction))
    return Windows(tokens[:cut], seq_len), Windows(tokens[cut:], seq_len)
