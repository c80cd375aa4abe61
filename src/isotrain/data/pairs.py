"""Prompts and responses. Only the response counts towards the loss."""

import json
import re
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from isotrain.data.base import IGNORE
from isotrain.data.cache import example_file
from isotrain.data.chat_formats import unused_fields
from isotrain.data.contract import Data
from isotrain.data.packing import packed
from isotrain.data.readers.files import PathKey, plain
from isotrain.data.readers.record import Columns, Record
from isotrain.data.sequences import Overlong, Sample, SequenceReader, spelled
from isotrain.data.splits import SplitMethod, Splitter
from isotrain.data.tokenizers import Tokenizer
from isotrain.errors import UserError

ESCAPES = {r"\n": "\n", r"\t": "\t", r"\r": "\r", "\\\\": "\\"}


def pairs(
    path: PathKey = None,
    val_path: PathKey = None,
    seq_len: int | None = None,
    tokenizer: str = "bytes",
    val_fraction: float = 0.1,
    prompt_column: str = "prompt",
    response_column: str = "response",
    separator: str = "\n",
    input_column: str | None = "auto",
    test_path: PathKey = None,
    pack: bool = False,
    folds: int | None = None,
    fold: int = 0,
    encoding: str | None = None,
    delimiter: str | None = None,
    overlong: Overlong = "refuse",
    ignore_fields: list[str] | None = None,
    split_method: SplitMethod = "stable",
    keep_overlap: bool = False,
    model_config: dict | None = None,
    trained_info: dict | None = None,
) -> Data:
    # A command line hands over a backslash and a letter.
    separator = re.sub(r"\\.", lambda escape: ESCAPES.get(escape[0], escape[0]), separator)
    columns = Columns([prompt_column, response_column])
    if input_column not in (None, "auto"):
        columns = Columns([prompt_column, str(input_column), response_column])
    elif input_column and plain(prompt_column) == "instruction":  # as in Alpaca and Dolly
        columns.optional = [name for name in ("input", "context") if name != plain(response_column)]
    parts = [*columns.required[:-1], *columns.optional]

    def texts(record: Record) -> list[str]:
        return [_prompt(record, parts) + separator, record.text(response_column)]

    reader = SequenceReader(
        columns,
        partial(_encode, parts, separator, response_column),
        ["pairs", separator],
        *(seq_len, overlong, encoding, delimiter, model_config),
        unused=unused_fields([*parts, response_column], ignore_fields),
    )
    paths = (_example() if path is None else path, val_path, test_path)
    splitter = Splitter(val_fraction, folds, fold, split_method, keep_overlap)
    data = reader.read(paths, tokenizer, texts, collate, splitter, trained_info)
    return packed(data) if pack and not trained_info else data


def _prompt(record: Record, parts: list[str]) -> str:
    if isinstance(record[parts[0]], list):
        raise UserError(f"{record.where}: '{parts[0]}' is a list. Conversations need data=chat.")
    more = [record.text(column) for column in parts[1:] if not record.blank(column)]
    return "\n\n".join([record.filled(parts[0]), *more])


def _encode(
    parts: list[str],
    separator: str,
    response_column: str,
    coder: Tokenizer,
    record: Record,
    limit: int,
    testing: bool = False,
) -> list[Sample]:
    question = _prompt(record, parts) + separator
    prompt = coder.with_prefix(coder.encode(question))[len(coder.prefix) :]
    if unanswered := testing and record.blank(response_column):
        response = [coder.pad_id]  # so that the whole prompt is input
    else:
        response = coder.with_end(coder.encode_after(question, record.filled(response_column)))
    # A long prompt loses its beginning, but keeps at least half of the room.
    room = limit + 1 - len(coder.prefix)
    head = [*coder.prefix, *prompt[-max(room // 2, room - len(response)) :]]
    length = len(coder.prefix) + len(prompt) + len(response) - 1
    return [Sample((head + response)[: limit + 1], None if unanswered else len(head), length)]


def collate(samples: list[tuple[torch.Tensor, int | None]], pad_id: int) -> dict[str, torch.Tensor]:
    """Pad on the right, where a causal model cannot see it."""
    tokens = pad_sequence([ids[:-1] for ids, _ in samples], True, pad_id)
    targets = pad_sequence([ids[1:] for ids, _ in samples], True, IGNORE)
    for row, (_, prompt_length) in zip(targets, samples, strict=True):
        row[: prompt_length and prompt_length - 1] = IGNORE
    return {"tokens": tokens, "targets": targets}


def _example() -> Path:
    """Numbers, read out digit by digit."""
    records = ({"prompt": f"Spell {n}.", "response": spelled(n)} for n in range(0, 10_000, 7))
    return example_file("digits.jsonl", "\n".join(map(json.dumps, records)))
