"""Texts with one class each."""

import itertools
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from isotrain.data.base import fingerprint
from isotrain.data.cache import example_file
from isotrain.data.contract import Data
from isotrain.data.labels import class_numbers, find_classes, in_order, listed_classes, read_label
from isotrain.data.readers.files import PathKey
from isotrain.data.readers.record import Columns, Record
from isotrain.data.sequences import Encoded, SequenceReader, Sequences, sequence_data
from isotrain.data.splits import Deferred
from isotrain.data.tokenizers import Tokenizer
from isotrain.errors import UserError


def labelled(
    path: PathKey = None,
    val_path: PathKey = None,
    seq_len: int = 128,
    tokenizer: str = "bytes",
    val_fraction: float = 0.1,
    text_column: str = "text",
    label_column: str = "label",
    classes: list[str] | None = None,
    test_path: PathKey = None,
    folds: int | None = None,
    fold: int = 0,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Data:
    if seq_len < 4:
        raise UserError(f"data.seq_len must be at least 4 for labelled text, not {seq_len}.")
    listed, columns = listed_classes(classes), [text_column, label_column]
    encode = partial(_encode, text_column, seq_len)
    tag = partial(read_label, column=label_column, spellings={}, listed=bool(listed))
    settings = ["labelled", seq_len, bool(listed)]
    reader = SequenceReader(Columns(columns), encode, settings, encoding, delimiter, tag=tag)
    paths = (_example() if path is None else path, val_path, test_path)
    splits, test, coder = reader.load(paths, tokenizer, lambda record: map(record.text, columns))

    classes = listed or find_classes(splits[0].tags, len(splits[0]), label_column)
    for part, role in zip(splits, ("training", "validation"), strict=False):
        part.tags = class_numbers(part.tags, classes, role)
    test = None if test is None else Deferred(partial(_numbered, test, classes))
    data = sequence_data(splits, test, coder, collate, seq_len, val_fraction, folds, fold)
    data.info |= {"num_classes": len(classes), "classes": classes}
    if listed and listed != in_order([listed[number] for number in splits[0].tags]):
        data.fingerprint = fingerprint(data.fingerprint, listed)
    return data


def _encode(
    text_column: str, seq_len: int, coder: Tokenizer, record: Record, testing: bool = False
) -> Encoded:
    ids = coder.encode(record.filled(text_column))
    room = seq_len - len(coder.prefix) - len(coder.suffix)
    return [*coder.prefix, *ids[:room], *coder.suffix], None, len(ids) > room


def _numbered(test: Deferred, classes: list[str]) -> Sequences:
    return replace(test.dataset, tags=class_numbers(test.dataset.tags, classes, "test"))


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
