"""Prompts and responses. Only the response counts towards the loss."""

import json
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from isotrain.data.base import IGNORE, fingerprint, train_and_val
from isotrain.data.cache import example_file
from isotrain.data.contract import Data
from isotrain.data.readers.records import Record
from isotrain.data.sequences import Encoded, load_sequences
from isotrain.data.tokenizers import Tokenizer
from isotrain.errors import UserError


def pairs(
    path: str | None = None,
    val_path: str | None = None,
    seq_len: int = 512,
    tokenizer: str = "bytes",
    val_fraction: float = 0.1,
    prompt_column: str = "prompt",
    response_column: str = "response",
    separator: str = "\n",
) -> Data:
    if seq_len < 4:
        raise UserError(f"data.seq_len must be at least 4 for a pair, not {seq_len}.")

    def encode(coder: Tokenizer, record: Record) -> Encoded:
        question = record.filled(prompt_column) + separator
        prompt = coder.encode(question)
        response = coder.encode_after(question, record.filled(response_column))
        response += [] if coder.end_id is None else [coder.end_id]
        # A long prompt loses its beginning, but keeps at least half of the room.
        room = seq_len + 1 - len(coder.prefix)
        head = [*coder.prefix, *prompt[-max(room // 2, room - len(response)) :]]
        return (head + response)[: seq_len + 1], len(head), len(prompt) + len(response) > room

    paths = (_example() if path is None else path, val_path)
    columns, settings = [prompt_column, response_column], ["pairs", seq_len, separator]
    splits, coder = load_sequences(paths, columns, tokenizer, encode, settings, separator)
    train, val = train_and_val(splits, val_fraction)
    return Data(
        train,
        val,
        info={"vocab_size": coder.vocab_size, "seq_len": seq_len, "pad_id": coder.pad_id},
        collate=partial(collate, pad_id=coder.pad_id),
        tokenizer=coder,
        fingerprint=fingerprint([part.content for part in splits], len(train)),
    )


def collate(samples: list[tuple[torch.Tensor, int]], pad_id: int) -> dict[str, torch.Tensor]:
    """Pad on the right, where a causal model cannot see it."""
    tokens = pad_sequence([ids[:-1] for ids, _ in samples], True, pad_id)
    targets = pad_sequence([ids[1:] for ids, _ in samples], True, IGNORE)
    for row, (_, prompt_length) in zip(targets, samples, strict=True):
        row[: prompt_length - 1] = IGNORE
    return {"tokens": tokens, "targets": targets}


def _example() -> Path:
    """Numbers, read out digit by digit."""
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    records = (
        {"prompt": f"Spell {n}.", "response": " ".join(names[int(digit)] for digit in str(n))}
        for n in range(0, 10_000, 7)
    )
    return example_file("digits.jsonl", "\n".join(map(json.dumps, records)))
