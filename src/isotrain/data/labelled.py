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
from isotrain.data.readers.records import class_names
from isotrain.data.sequences import Overlong, Sample, SequenceReader, Sequences
from isotrain.data.splits import Deferred, SplitMethod, Splitter
from isotrain.data.tokenizers import Tokenizer


def labelled(
    path: PathKey = None,
    val_path: PathKey = None,
    seq_len: int | None = None,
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
    overlong: Overlong = "cut",
    split_method: SplitMethod = "stable",
    keep_overlap: bool = False,
    model_config: dict | None = None,
    trained_info: dict | None = None,
) -> Data:
    listed, columns = listed_classes(classes), [text_column, label_column]
    reader = SequenceReader(
        Columns(columns),
        partial(_encode, text_column),
        ["labelled", bool(listed)],
        *(seq_len, overlong, encoding, delimiter, model_config),
        tag=partial(read_label, column=label_column, spellings={}, listed=bool(listed)),
    )
    paths = (_example() if path is None else path, val_path, test_path)
    splitter = Splitter(val_fraction, folds, fold, split_method, keep_overlap)
    data = reader.read(
        paths, tokenizer, lambda r: map(r.text, columns), collate, splitter, trained_info
    )

    splits = reader.splits
    if trained_info:
        names = trained_info["classes"]
    else:
        listed = listed or listed_classes(class_names(reader.files[0], label_column))
        names = listed or find_classes(splits[0].tags, len(splits[0]), label_column)
    for part, role in zip(splits, ("training", "validation"), strict=False):
        part.tags = class_numbers(part.tags, names, role)
    if data.test is not None:
        data.test = Deferred(partial(_numbered, data.test, names))
    if trained_info:
        return data
    data.info |= {"num_classes": len(names), "classes": names}
    if listed and listed != in_order([listed[number] for number in splits[0].tags]):
        data.fingerprint = fingerprint(data.fingerprint, listed)
    return data


def _encode(
    text_column: str, coder: Tokenizer, record: Record, limit: int, testing: bool = False
) -> list[Sample]:
    ids, around = coder.encode(record.filled(text_column)), len(coder.prefix + coder.suffix)
    return [Sample([*coder.prefix, *ids[: limit - around], *coder.suffix], None, len(ids) + around)]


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
