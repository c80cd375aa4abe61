"""Texts with one class each."""

import itertools
import json
import re
import unicodedata
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from isotrain.data.base import fingerprint, train_and_val
from isotrain.data.cache import example_file
from isotrain.data.contract import Data
from isotrain.data.readers.files import plain
from isotrain.data.readers.records import Record
from isotrain.data.sequences import Encoded, load_sequences
from isotrain.data.tokenizers import Tokenizer
from isotrain.errors import UserError, suggest


def labelled(
    path: str | None = None,
    val_path: str | None = None,
    seq_len: int = 128,
    tokenizer: str = "bytes",
    val_fraction: float = 0.1,
    text_column: str = "text",
    label_column: str = "label",
) -> Data:
    if seq_len < 4:
        raise UserError(f"data.seq_len must be at least 4 for labelled text, not {seq_len}.")
    spellings: dict[str, str] = {}

    def encode(coder: Tokenizer, record: Record) -> Encoded:
        ids = coder.encode(record.filled(text_column))
        label = unicodedata.normalize("NFC", record.filled(label_column).strip())
        label = re.sub(r"^(-?\d+)\.0+$", r"\1", label)  # as data frames write whole numbers
        if (other := spellings.setdefault(plain(label).rstrip("."), label)) != label:
            raise UserError(f"{record.where}: the label '{label}' was '{other}' before. Use one.")
        room = seq_len - len(coder.prefix) - len(coder.suffix)
        return [*coder.prefix, *ids[:room], *coder.suffix], label, len(ids) > room

    source = _example() if path is None else path
    columns, settings = [text_column, label_column], ["labelled", seq_len]
    splits, coder = load_sequences((source, val_path), columns, tokenizer, encode, settings)
    numeric = all(re.fullmatch(r"-?\d+", label) for label in splits[0].tags)
    classes = sorted(splits[0].tags, key=int if numeric else str)
    if len(classes) < 2:
        raise UserError(f"Every label in {source} is '{classes[0]}'. A classifier needs two.")
    for label in splits[-1].tags:
        if label not in classes:
            hint = suggest(label, classes)
            raise UserError(
                f"{val_path} has the label '{label}', which {source} lacks. {hint:.200}"
            )
    for part in splits:
        part.tags = list(map(classes.index, part.tags))
    train, val = train_and_val(splits, val_fraction)
    info = {"vocab_size": coder.vocab_size, "seq_len": seq_len, "pad_id": coder.pad_id}
    return Data(
        train,
        val,
        info=info | {"num_classes": len(classes), "classes": classes},
        collate=partial(collate, pad_id=coder.pad_id),
        tokenizer=coder,
        fingerprint=fingerprint([part.content for part in splits], len(train)),
    )


def collate(samples: list[tuple[torch.Tensor, int]], pad_id: int) -> dict[str, torch.Tensor]:
    return {
        "tokens": pad_sequence([ids for ids, _ in samples], True, pad_id),
        "mask": pad_sequence([torch.ones_like(ids) for ids, _ in samples], True),
        "targets": torch.tensor([label for _, label in samples]),
    }


def _example() -> Path:
    """One-line reviews."""
    openings = ["", "Honestly, ", "To my surprise, ", "Once again, ", "We agreed that "]
    things = ["soup", "film", "room", "book", "concert", "service", "coffee", "garden"]
    verdicts = {
        "negative": ["awful", "dull", "a letdown", "poor", "dreadful", "not good"],
        "positive": ["lovely", "superb", "a delight", "good", "wonderful", "not bad"],
    }
    records = (
        {"text": f"{opening}the {thing} was {word}.".capitalize(), "label": label}
        for label, words in verdicts.items()
        for opening, thing, word in itertools.product(openings, things, words)
    )
    return example_file("reviews.jsonl", "\n".join(map(json.dumps, records)))
