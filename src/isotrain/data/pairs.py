"""Prompts and responses. Only the response counts towards the loss."""

import json
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from isotrain.data.base import IGNORE
from isotrain.data.cache import example_file
from isotrain.data.contract import Data
from isotrain.data.packing import packed
from isotrain.data.readers.files import PathKey, plain
from isotrain.data.readers.record import Columns, Record
from isotrain.data.sequences import Encoded, SequenceReader, sequence_data, spelled
from isotrain.data.tokenizers import Tokenizer
from isotrain.errors import UserError


def pairs(
    path: PathKey = None,
    val_path: PathKey = None,
    seq_len: int = 512,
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
) -> Data:
    if seq_len < 4:
        raise UserError(f"data.seq_len must be at least 4 for a pair, not {seq_len}.")
    columns = Columns([prompt_column, response_column])
    if input_column not in (None, "auto"):
        columns = Columns([prompt_column, str(input_column), response_column])
    elif input_column and plain(prompt_column) == "instruction":  # as in Alpaca and Dolly
        columns.optional = [name for name in ("input", "context") if name != plain(response_column)]
    parts = [*columns.required[:-1], *columns.optional]

    def texts(record: Record) -> list[str]:
        return [_prompt(record, parts) + separator, record.text(response_column)]

    encode = partial(_encode, parts, separator, response_column, seq_len)
    reader = SequenceReader(columns, encode, ["pairs", seq_len, separator], encoding, delimiter)
    paths = (_example() if path is None else path, val_path, test_path)
    data = sequence_data(
        *reader.load(paths, tokenizer, texts), collate, seq_len, val_fraction, folds, fold
    )
    return packed(data) if pack else data


def _prompt(record: Record, parts: list[str]) -> str:
    more = [record.text(column) for column in parts[1:] if not record.blank(column)]
    return "\n\n".join([record.filled(parts[0]), *more])


def _encode(
    parts: list[str],
    separator: str,
    response_column: str,
    seq_len: int,
    coder: Tokenizer,
    record: Record,
    testing: bool = False,
) -> Encoded:
    question = _prompt(record, parts) + separator
    prompt = coder.encode(question)
    if unanswered := testing and record.blank(response_column):
        response = [coder.pad_id]  # so that the whole prompt is input
    else:
        response = coder.encode_after(question, record.filled(response_column))
        response += [] if coder.end_id is None else [coder.end_id]
    # A long prompt loses its beginning, but keeps at least half of the room.
    room = seq_len + 1 - len(coder.prefix)
    head = [*coder.prefix, *prompt[-max(room // 2, room - len(response)) :]]
    cut = len(prompt) + len(response) > room
    return (head + response)[: seq_len + 1], None if unanswered else len(head), cut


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
