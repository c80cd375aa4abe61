"""Fine-tune t5-small to write dates in ISO form, scored on the text that it generates.

    isotrain train --config-dir conf experiment=seq2seq

In evaluation `forward` also returns the generated tokens. Outputs with a row for each sample reach
`metrics` for the whole validation set, in order, and padded with -100.
"""

import datetime
import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM

from isotrain.data.tokenizers import HuggingFace

MASKED = -100
FORMS = ("%d %B %Y", "%B %d, %Y", "%A, %d %b %Y")


class Dates(torch.utils.data.Dataset):
    def __init__(self, tokenizer: str, size: int) -> None:
        self.tokenizer, generator = HuggingFace(tokenizer), random.Random(0)
        days = map(datetime.date.fromordinal, generator.sample(range(720_000, 745_000), size))
        self.pairs = [(day.strftime(generator.choice(FORMS)), day.isoformat()) for day in days]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> list[Tensor]:
        encoded = map(self.tokenizer.encode, self.pairs[index])
        return [torch.tensor([*ids, self.tokenizer.end_id]) for ids in encoded]

    def collate(self, samples: list[list[Tensor]]) -> dict[str, Tensor]:
        sources, targets = map(list, zip(*samples, strict=True))
        return {
            "tokens": pad_sequence(sources, True, self.tokenizer.pad_id),
            "mask": pad_sequence([torch.ones_like(ids) for ids in sources], True),
            "targets": pad_sequence(targets, True, MASKED),
        }


class Seq2Seq(nn.Module):
    def __init__(self, name: str, longest: int, tokenizer: Any) -> None:
        super().__init__()
        self.net = AutoModelForSeq2SeqLM.from_pretrained(name)
        self.longest, self.tokenizer = longest, tokenizer

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": (batch["targets"] != MASKED).sum()}

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = {"input_ids": batch["tokens"], "attention_mask": batch["mask"]}
        mean = self.net(**inputs, labels=batch["targets"], use_cache=False).loss
        outputs = {"loss": mean * self.counts(batch)["loss"]}
        if self.training:
            return outputs
        generated = self.net.generate(**inputs, max_new_tokens=self.longest, do_sample=False)
        return outputs | {"generated": generated, "targets": batch["targets"]}

    def metrics(self, outputs: dict[str, Tensor]) -> dict[str, Any]:
        generated, wanted = (
            [self.tokenizer.inner.decode(ids[ids >= 0], skip_special_tokens=True) for ids in rows]
            for rows in (outputs["generated"], outputs["targets"])
        )
        right = sum(one == other for one, other in zip(generated, wanted, strict=True))
        examples = {"generated": generated[:8], "wanted": wanted[:8]}  # logged as a table
        return {"exact_match": right / len(wanted), "examples": examples}
