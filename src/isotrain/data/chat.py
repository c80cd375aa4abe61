"""Conversations, through the tokenizer's chat template. Only the assistant's turns count."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from isotrain.data import chat_formats
from isotrain.data.base import IGNORE
from isotrain.data.cache import example_file
from isotrain.data.contract import Data
from isotrain.data.packing import packed, pad
from isotrain.data.readers.files import PathKey, log
from isotrain.data.readers.record import Record
from isotrain.data.sequences import Overlong, Sample, SequenceReader, spelled
from isotrain.data.splits import SplitMethod, Splitter
from isotrain.data.templates import MARK, Conversation, Marked, shared_length
from isotrain.data.tokenizers import Bytes, HuggingFace, Tokenizer
from isotrain.errors import UserError

ANSWERS = ("completion", "response", "output", "answer")


def chat(
    path: PathKey = None,
    val_path: PathKey = None,
    test_path: PathKey = None,
    seq_len: int | None = None,
    tokenizer: str = "bytes",
    val_fraction: float = 0.1,
    messages_column: str = "messages",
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
    def texts(record: Record) -> Iterator[str]:
        return (marked.text for marked in plain.chat.mark(_answered(record, messages_column)))

    plain = Bytes()
    columns = chat_formats.chat_columns([messages_column, *chat_formats.PROMPTS], ANSWERS)
    # A column that the user named must be there. Preferences are let in, to be refused as such.
    usual = messages_column == "messages"
    columns.one_of = [*columns.one_of, "rejected_messages"] if usual else [messages_column]
    reader = SequenceReader(
        columns,
        partial(_encode, messages_column),
        ["chat"],
        *(seq_len, overlong, encoding, delimiter, model_config),
        unused=chat_formats.unused_fields(columns.optional, ignore_fields),
        for_chats=True,
    )
    paths = (_example() if path is None else path, val_path, test_path)
    splitter = Splitter(val_fraction, folds, fold, split_method, keep_overlap)
    data = reader.read(paths, tokenizer, texts, collate, splitter, trained_info)
    if isinstance(data.tokenizer, HuggingFace) and not data.tokenizer.own_template:
        log.warning(f"{tokenizer} has no chat template, so the plain built-in one is used.")
    return packed(data) if pack and not trained_info else data


def collate(samples: list[tuple[torch.Tensor, Any]], pad_id: int) -> dict[str, torch.Tensor]:
    """A sample holds `~id`, which is negative, for each id that is no target."""
    rows = [
        {"tokens": ids.where(ids >= 0, ~ids)[:-1], "targets": ids.where(ids >= 0, IGNORE)[1:]}
        for ids, _ in samples
    ]
    return pad(rows, pad_id)


def excess(rows: list[list[int]], room: int, prefix: int) -> tuple[int, int]:
    """How many ids the rows' prompt must lose, down to half of the room, and how many it keeps."""
    prompt = min(next(i for i, token in enumerate(ids) if token >= 0) for ids in rows)
    extra = max(0, min(prompt - max(room // 2, prefix + 1), max(map(len, rows)) - room))
    return extra, prompt - extra


def _sample(coder: Tokenizer, talk: Conversation, marked: Marked, limit: int) -> Sample:
    """If it is too long, the first question loses its beginning, and then the rest its end."""
    ids, room = coder.encode_marked(*marked), limit + 1
    if max(ids[1:], default=-1) < 0:
        raise UserError("The assistant's turns give no token to predict.")
    extra, left = excess([ids], room, len(coder.prefix))
    kept = _kept_opening(coder, talk, ids, left) if extra else 0
    return Sample((ids[:kept] + ids[kept + extra :])[:room], 0, len(ids) - 1)


def _encode(
    column: str, coder: Tokenizer, record: Record, limit: int, testing: bool = False
) -> list[Sample]:
    talk = _conversation(record, column) if testing else _answered(record, column)
    if not testing or (talk.answers and talk.messages[-1]["role"] == "assistant"):
        return [_sample(coder, talk, marked, limit) for marked in coder.chat.mark(talk)]
    answered = [*talk.messages, {"role": "assistant", "content": "a"}]
    coder.chat.check(Conversation(answered, [len(talk.messages)], talk.options))
    ids = [*coder.encode(coder.chat.prompt(talk.messages, talk.options)), coder.pad_id]
    extra = max(0, len(ids) - limit - 1)
    kept = _kept_opening(coder, talk, ids, limit + 1) if extra else 0
    return [Sample([~token for token in ids[:kept] + ids[kept + extra :]], None, len(ids) - 1)]


def _kept_opening(coder: Tokenizer, talk: Conversation, ids: list[int], room: int) -> int:
    """How many ids precede the first question: the system's turn, if that leaves it some room."""
    first = next((i for i, message in enumerate(talk.messages) if message["role"] == "user"), 0)
    asked = [*talk.messages[:first], {"role": "user", "content": MARK}]
    opening = coder.encode(coder.chat.prompt(asked, talk.options).partition(MARK)[0])
    same = shared_length(opening, [max(token, ~token) for token in ids])
    return max(len(coder.prefix), same if same <= room * 3 // 4 else 0)


def _conversation(record: Record, column: str) -> Conversation:
    turns = chat_formats.opening_turns(record, column)
    answer = chat_formats.first_filled(record, ANSWERS)
    if not answer or chat_formats.first_filled(record, [column, "conversations"]):
        return chat_formats.conversation(record, turns)
    # Alpaca's history is learnt, and the turns in TRL's prompt are not.
    first = len(turns) if chat_formats.turns_in(record, "prompt") else 0
    turns = [*turns, *chat_formats.answer_turns(record, answer)]
    return chat_formats.conversation(record, turns, first)


def _answered(record: Record, column: str) -> Conversation:
    talk = _conversation(record, column)
    if not talk.answers:
        raise UserError(f"{record.where}: the assistant has no turn to learn. Remove the record.")
    for index in talk.answers:
        turn = talk.messages[index]
        if not (turn["content"].strip() or turn.keys() & {"tool_calls", "reasoning_content"}):
            raise UserError(
                f"{record.where}, turn {index + 1}: 'content' is empty. Fill it or remove the turn."
            )
    return talk


def _example() -> Path:
    """One to three numbers to spell."""
    records = [
        [
            {"role": role, "content": content}
            for n in range(first, first + 1 + first % 3)
            for role, content in (("user", f"Spell {n}."), ("assistant", spelled(n)))
        ]
        for first in range(0, 10_000, 7)
    ]
    lines = (json.dumps({"messages": messages}) for messages in records)
    return example_file("chats.jsonl", "\n".join(lines))
