"""Conversations, through the tokenizer's chat template. Only the assistant's turns count."""

import json
import operator
import reprlib
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from isotrain.data.base import IGNORE
from isotrain.data.cache import example_file
from isotrain.data.contract import Data
from isotrain.data.packing import packed, pad
from isotrain.data.readers.files import PathKey, log, plain
from isotrain.data.readers.record import Columns, Record
from isotrain.data.sequences import Encoded, SequenceReader, sequence_data, spelled
from isotrain.data.tokenizers import PLACEHOLDER, Bytes, HuggingFace, Tokenizer
from isotrain.errors import UserError

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


def chat(
    path: PathKey = None,
    val_path: PathKey = None,
    test_path: PathKey = None,
    seq_len: int = 512,
    tokenizer: str = "bytes",
    val_fraction: float = 0.1,
    messages_column: str = "messages",
    pack: bool = False,
    folds: int | None = None,
    fold: int = 0,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Data:
    if seq_len < 4:
        raise UserError(f"data.seq_len must be at least 4 for a conversation, not {seq_len}.")

    def texts(record: Record) -> list[str]:
        return [Bytes().apply_chat_template(_messages(record, messages_column)[0])]

    encode = partial(_encode, column=messages_column, seq_len=seq_len)
    columns = Columns([messages_column], ["system"])
    reader = SequenceReader(
        columns, encode, ["chat", seq_len, "keeps the opening"], encoding, delimiter, "<i4"
    )
    paths = (_example() if path is None else path, val_path, test_path)
    splits, test, coder = reader.load(paths, tokenizer, texts)
    if isinstance(coder, HuggingFace) and coder.chat_template is None:
        log.warning(f"{tokenizer} has no chat template, so the plain built-in one is used.")
    data = sequence_data(splits, test, coder, collate, seq_len, val_fraction, folds, fold)
    return packed(data) if pack else data


def collate(samples: list[tuple[torch.Tensor, Any]], pad_id: int) -> dict[str, torch.Tensor]:
    """A sample holds `~id`, which is negative, for each id that is no target."""
    rows = [
        {"tokens": ids.where(ids >= 0, ~ids)[:-1], "targets": ids.where(ids >= 0, IGNORE)[1:]}
        for ids, _ in samples
    ]
    return pad(rows, pad_id)


def _encode(
    coder: Tokenizer, record: Record, column: str, seq_len: int, testing: bool = False
) -> Encoded:
    messages, answers = _messages(record, column)
    room, kept = seq_len + 1, len(coder.prefix)
    if testing and (not answers or messages[-1]["role"] != "assistant"):
        ids = [*coder.encode(coder.apply_chat_template(messages, True)), coder.pad_id]
        extra = max(0, len(ids) - room)
        if extra:
            kept = _kept_opening(coder, messages, ids, room)
        return [~token for token in ids[:kept] + ids[kept + extra :]], None, extra > 0
    if not answers:
        raise UserError(f"{record.where}: the assistant has no turn to learn. Remove the record.")
    ids, counts = coder.encode_marked(_mark(coder, messages, answers))
    if not any(counts[1:]):
        raise UserError(f"{record.where}: the assistant's turns give no token to predict.")
    # As with a pair: the first question loses its beginning, and then the rest its end.
    extra = max(0, min(counts.index(True) - max(room // 2, kept + 1), len(ids) - room))
    if extra:
        kept = _kept_opening(coder, messages, ids, counts.index(True) - extra)
    ids = [token if count else ~token for token, count in zip(ids, counts, strict=True)]
    return (ids[:kept] + ids[kept + extra :])[:room], 0, len(ids) > room


def _kept_opening(coder: Tokenizer, messages: list[dict], ids: list[int], room: int) -> int:
    """How many ids precede the first question: the system's turn, if that leaves it some room."""
    first = next((i for i, message in enumerate(messages) if message["role"] == "user"), None)
    blanked = [m | {"content": PLACEHOLDER} if i == first else m for i, m in enumerate(messages)]
    opening = coder.encode(coder.apply_chat_template(blanked).partition(PLACEHOLDER)[0])
    same = sum(1 for _ in takewhile(bool, map(operator.eq, opening, ids)))
    return max(len(coder.prefix), same if same <= room * 3 // 4 else 0)


def _mark(coder: Tokenizer, messages: list[dict], answers: list[int]) -> list[tuple[str, bool]]:
    """The templated text in pieces. An answer counts, with the special token that ends it."""
    text = coder.apply_chat_template(messages)
    blanked = [m | {"content": PLACEHOLDER} if i in answers else m for i, m in enumerate(messages)]
    before, *gaps = coder.apply_chat_template(blanked).split(PLACEHOLDER)
    pieces, done = [(before, False)], len(before)
    for index, gap in zip(answers, gaps, strict=False):
        content = messages[index]["content"]
        forms = (content, content.lstrip(), content.rstrip(), content.strip())  # templates trim
        answer = next((form for form in forms if text.startswith(form + gap, done)), content)
        end = special.end() if (special := coder.specials.match(gap)) else 0
        pieces += [(answer + gap[:end], True), (gap[end:], False)]
        done += len(answer + gap)
    if len(gaps) != len(answers) or "".join(piece for piece, _ in pieces) != text:
        raise UserError("The chat template rewrites an answer, so its tokens cannot be told apart.")
    return pieces


def _messages(record: Record, column: str) -> tuple[list[dict[str, str]], list[int]]:
    """The turns as `role` and `content`, and the places of those that count."""
    turns = record[column]
    if isinstance(turns, str):  # JSON in a table's cell
        try:
            turns = json.loads(turns)
        except (ValueError, RecursionError):
            turns = record[column]
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise UserError(
            f"{record.where}: '{column}' must be a JSON list of objects with 'role' and 'content', "
            f"but is {reprlib.repr(turns)}."
        )
    messages: list[dict[str, str]] = []
    answers = []
    for number, fields in enumerate(turns, 1):
        turn = {plain(key): value for key, value in fields.items() if value is not None}
        where, said = f"{record.where}, turn {number}", turn.get("content", turn.get("value"))
        speaker = turn.get("role", turn.get("from"))
        if not (role := ROLES.get(plain(speaker)) if isinstance(speaker, str) else None):
            raise UserError(
                f"{where}: the role must be system, user or assistant, not {reprlib.repr(speaker)}."
            )
        for key in filter(
            turn.get, ("tool_calls", "function_call", "reasoning_content", "thinking")
        ):
            raise UserError(f"{where}: '{key}' is not supported. Write it into 'content' as text.")
        if isinstance(said, list) and all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in said
        ):
            said = "".join(part["text"] for part in said)
        content = Record(where, [("content", said)])
        if counts := role == "assistant" and turn.get("weight") != 0:  # OpenAI's way to skip a turn
            answers.append(len(messages))
        messages.append(
            {"role": role, "content": (content.filled if counts else content.text)("content")}
        )
    if record.blank("system") or messages[0]["role"] == "system":
        return messages, answers
    system = {"role": "system", "content": record.text("system")}
    return [system, *messages], [index + 1 for index in answers]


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
