"""A chosen and a rejected answer to the same prompt, for DPO."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from isotrain.data import chat, chat_formats
from isotrain.data.cache import example_file
from isotrain.data.contract import Data
from isotrain.data.readers.files import PathKey
from isotrain.data.readers.record import Record
from isotrain.data.sequences import Overlong, Sample, SequenceReader, spelled
from isotrain.data.splits import SplitMethod, Splitter
from isotrain.data.templates import Conversation, shared_length
from isotrain.data.tokenizers import Bytes, Tokenizer
from isotrain.errors import UserError

SIDES = (("chosen", "chosen_messages"), ("rejected", "rejected_messages"))


def preferences(
    path: PathKey = None,
    val_path: PathKey = None,
    test_path: PathKey = None,
    seq_len: int | None = None,
    tokenizer: str = "bytes",
    val_fraction: float = 0.1,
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
    def texts(record: Record) -> Iterator[str]:
        for side in _sides(record):
            yield side if isinstance(side, str) else plain.chat.mark(side)[-1].text

    plain = Bytes()
    columns = chat_formats.chat_columns(SIDES[0], [*SIDES[1], "messages", *chat_formats.PROMPTS])
    reader = SequenceReader(
        columns,
        _encode,
        ["preferences"],
        *(seq_len, overlong, encoding, delimiter, model_config),
        unused=chat_formats.unused_fields(columns.optional, ignore_fields),
        for_chats=True,
    )
    paths = (_example() if path is None else path, val_path, test_path)
    splitter = Splitter(val_fraction, folds, fold, split_method, keep_overlap)
    data = reader.read(paths, tokenizer, texts, collate, splitter, trained_info)
    assert data.tokenizer
    data.tokenizer.for_chats = any(max(part.tags) > 0 for part in reader.splits)
    return data


def collate(samples: list[tuple[torch.Tensor, int]], pad_id: int) -> dict[str, torch.Tensor]:
    """`tokens` and `targets` of shape [samples, 2, length]: the chosen, then the rejected."""
    rows = [(side, None) for ids, tag in samples for side in ids.tensor_split([abs(tag)])]
    return {name: batch.unflatten(0, (-1, 2)) for name, batch in chat.collate(rows, pad_id).items()}


def _encode(coder: Tokenizer, record: Record, limit: int, testing: bool = False) -> list[Sample]:
    sides = _sides(record)
    if isinstance(sides[0], str):
        implicit = sides[0][: shared_length(*sides)].removesuffix(" ")
        prompt = implicit if record.blank("prompt") else record.text("prompt")
        encoded = _encode_texts(coder, prompt, sides)
    else:
        encoded = [_encode_conversation(coder, side) for side in sides]
    # Both sides must see the same prompt, so a cut takes the same tokens from its beginning.
    longest, kept = max(map(len, encoded)), len(coder.prefix)
    extra, _ = chat.excess(encoded, limit + 1, kept)
    chosen, rejected = ((ids[:kept] + ids[kept + extra :])[: limit + 1] for ids in encoded)
    # The tag says where the rejected side begins, and is negative for plain texts.
    tag = -len(chosen) if isinstance(sides[0], str) else len(chosen)
    return [Sample(chosen + rejected, tag, longest - 1)]


def _encode_conversation(coder: Tokenizer, talk: Conversation) -> list[int]:
    marked, *others = coder.chat.mark(talk)
    if others:
        raise UserError("The chat template cannot show all the turns of an answer in one text.")
    return coder.encode_marked(*marked)


def _encode_texts(coder: Tokenizer, prompt: str, texts: list[str]) -> list[list[int]]:
    """With no template. An answer begins where either text's tokens leave the prompt's."""
    asked, *wholes = (coder.with_prefix(coder.encode(text)) for text in (prompt, *texts))
    start = min(shared_length(asked, ids) for ids in wholes)
    if not start:
        raise UserError("The two texts share no beginning. Give the record a 'prompt'.")
    wholes = [coder.with_end(ids) for ids in wholes]
    if min(map(len, wholes)) == start:
        raise UserError("An answer is empty, and has no token to compare.")
    return [[*(~token for token in ids[:start]), *ids[start:]] for ids in wholes]


def _sides(record: Record) -> list[Any]:
    """Two conversations, or two whole texts."""
    columns = [chat_formats.first_filled(record, names) or names[0] for names in SIDES]
    listed = [chat_formats.turns_in(record, column) for column in columns]
    of_chats = ["messages", "conversations", "instruction", "question", *chat_formats.CONTEXT]
    is_chat = chat_formats.first_filled(record, of_chats) or chat_formats.turns_in(record, "prompt")
    if not (is_chat or any(listed)):
        prompt = "" if record.blank("prompt") else record.text("prompt")
        return [prompt + record.text(column) for column in columns]

    chosen, rejected = (chat_formats.answer_turns(record, column) for column in columns)
    # Where both sides are whole conversations, the prompt is the turns that they share.
    first = shared_length(chosen[:-1], rejected[:-1])
    if chat_formats.role_of(chosen[0]) == "assistant":
        prompt_turns = chat_formats.opening_turns(record, "messages")
        chosen, rejected, first = prompt_turns + chosen, prompt_turns + rejected, len(prompt_turns)
    elif {chat_formats.role_of(side[first]) for side in (chosen, rejected)} != {"assistant"}:
        raise UserError(f"{record.where}: '{columns[0]}' and '{columns[1]}' differ in the prompt.")
    talks = [chat_formats.conversation(record, turns, first) for turns in (chosen, rejected)]
    for column, talk in zip(columns, talks, strict=True):
        if not talk.answers:
            raise UserError(
                f"{record.where}: '{column}' has no answer of the assistant to compare."
            )
    return talks


def _example() -> Path:
    """A number spelled rightly, and its neighbour."""
    records = (
        {"instruction": f"Spell {n}.", "chosen": spelled(n), "rejected": spelled(n + 1)}
        for n in range(0, 10_000, 7)
    )
    return example_file("preferences.jsonl", "\n".join(map(json.dumps, records)))
