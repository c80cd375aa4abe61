"""A language model and a text for testing the machinery, in a fork without the built-in ones."""

import hashlib
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from isotrain.data import Data
from isotrain.data.tokenizers import make_tokenizer
from tests.parts import MISSING


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.RMSNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        earlier = F.pad(x, (0, 0, 1, -1))
        return x + self.dropout(self.down(self.up(self.norm(x + 0.5 * earlier)).tanh()))


class LanguageModel(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        layers: int = 3,
        heads: int = 4,
        width: int = 96,
        dropout: float = 0.0,
        tie_embeddings: bool = False,
    ):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocab_size, bias=False)
        if tie_embeddings:
            self.head.weight = self.embedding.weight

    def init_weights(self, module):
        for parameter in module.parameters(recurse=False):
            nn.init.normal_(parameter, float(isinstance(module, nn.RMSNorm)), 0.1)

    def logits(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def counts(self, batch):
        return {"loss": (batch["targets"] != -100).sum()}

    def forward(self, batch):
        logits = self.logits(batch["tokens"]).float().flatten(0, 1)
        return {"loss": F.cross_entropy(logits, batch["targets"].flatten(), reduction="sum")}


def text(
    path: str | None = None,
    val_path: str | None = None,
    val_fraction: float = 0.1,
    seq_len: int = 64,
    tokenizer: str = "bytes",
):
    words = random.Random(0).choices(["the ", "fox ", "ran ", "home.\n", "Once "], k=20_000)
    whole = Path(path).read_text() if path else "".join(words)
    cut = len(whole) if val_path else round(len(whole) * (1 - val_fraction))
    parts = whole[:cut], Path(val_path).read_text() if val_path else whole[cut:]
    coder = make_tokenizer(tokenizer, [], lambda: parts, parts)

    def windows(part):
        ids = torch.tensor(list(coder.encode(part)), dtype=torch.long)
        rows = ids.unfold(0, seq_len + 1, seq_len) if len(ids) > seq_len else []
        return [{"tokens": row[:-1], "targets": row[1:]} for row in rows] or None

    return Data(
        *map(windows, parts),
        info={"vocab_size": coder.vocab_size, "seq_len": seq_len},
        tokenizer=coder,
        fingerprint=hashlib.sha256(repr([parts, seq_len]).encode()).hexdigest(),
    )


if "gpt" in MISSING:
    GPT = LanguageModel
else:
    from isotrain.models.gpt import GPT  # noqa: F401
