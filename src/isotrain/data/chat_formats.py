"""Conversations as people store them: OpenAI's, ShareGPT's, TRL's, Alpaca's and LLaMA-Factory's."""

import json
import reprlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from isotrain.data.readers.files import plain
from isotrain.data.readers.record import Columns, Record
from isotrain.data.templates import Conversation, Message, as_tools
from isotrain.errors import UserError

ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= dict.fromkeys(["gpt", "model", "bot", "function_call"], "assistant")
ROLES |= dict.fromkeys(["observation", "function", "ipython"], "tool") | {"human": "user"}
REASONING = ("reasoning_content", "reasoning", "thinking")
CALLS = ("tool_calls", "function_call")
WEIGHTS = ("weight", "loss_weight", "loss", "train", "training")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
PARTS = ("text", "tool_call", *REASONING, *MEDIA, "image_url", "input_audio", "file")

PROMPTS = ("conversations", "prompt", "instruction", "question")
CONTEXT = ("system", "history", "input", "context", "tools", "functions", "chat_template_kwargs")
# Fields that change what should be learnt, and why a reader that does not use one must refuse it.
UNUSED = {
    **dict.fromkeys(MEDIA, "Pictures, video and sound are not supported"),
    **dict.fromkeys(["label", "kto_tag"], "It marks the answer as bad, and KTO is not supported"),
    **dict.fromkeys(["weight", "loss_weight"], "Weights of records are not supported"),
    **dict.fromkeys(["rejected", "rejected_messages"], "Preferences need data=preferences"),
    **dict.fromkeys(["system", "history", "tools"], "Only data=chat reads it"),
    "documents": "Write the documents into a turn",
}


@dataclass
class AnyColumns(Columns):
    """For records in several formats, each of which has at least one of `one_of`."""

    one_of: Sequence[str] = ()

    def among(self, names: Iterable[str]) -> bool:
        return not set(map(plain, self.one_of)).isdisjoint(map(plain, names))

    def locate(self, names: Sequence[str], where: str) -> dict[str, int | None]:
        if not self.among(names):
            Columns(self.one_of[:1]).locate(names, where)  # refuses, and lists the names
        return super().locate(names, where)


def unused_fields(used: Collection[str], ignored: Collection[str] | None) -> list[str]:
    return [name for name in UNUSED if name not in map(plain, [*used, *(ignored or [])])]


def refuse_unused(record: Record, fields: Iterable[str]) -> None:
    for name in fields:
        value = record[name]
        if record.blank(name) or value in ([], "[]"):
            continue
        if name in ("label", "kto_tag") and str(value).lower() != "false":
            continue
        if name not in WEIGHTS or value not in (1, "1", "1.0"):
            raise UserError(
                f"{record.where}: '{name}' is {reprlib.repr(value)}. {UNUSED[name]}. "
                f"If the field does not matter, set data.ignore_fields=[{name}]."
            )


def structured(value: Any) -> Any:
    """A list or an object, also if it is JSON in a table's cell. Anything else stays as it is."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
    return parsed if isinstance(parsed, list | dict) else value


def turns_in(record: Record, column: str) -> list[dict] | None:
    """The turns that a column holds, or None if it holds text, which may itself be JSON."""
    value = structured(record[column])
    turns = [value] if isinstance(value, dict) else value
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        return None
    has_role = {"role", "from"} & set(map(plain, turns[0]))
    return turns if has_role or not isinstance(record[column], str) else None


def first_filled(record: Record, columns: Iterable[str]) -> str | None:
    return next((column for column in columns if not record.blank(column)), None)


def opening_turns(record: Record, messages_column: str) -> list[dict]:
    """The list of turns, or else the prompt, with Alpaca's history before it."""
    column = first_filled(record, [messages_column, *PROMPTS]) or messages_column
    if turns := turns_in(record, column):
        return turns
    if column in (messages_column, "conversations"):
        raise UserError(
            f"{record.where}: '{column}' must be a JSON list of objects with 'role' and 'content', "
            f"but is {reprlib.repr(record[column])}."
        )
    history = [] if record.blank("history") else structured(record["history"])
    if not (isinstance(history, list) and all(type(p) is list and len(p) == 2 for p in history)):
        raise UserError(f"{record.where}: 'history' must be a list of [question, answer] pairs.")
    parts = [record.text(name) for name in (column, "input", "context") if not record.blank(name)]
    texts = [*(text for pair in history for text in pair), "\n\n".join(parts)]
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def answer_turns(record: Record, column: str) -> list[dict]:
    return turns_in(record, column) or [{"role": "assistant", "content": record.text(column)}]


def chat_columns(one_of: Sequence[str], others: Sequence[str]) -> AnyColumns:
    """The order of the columns enters each record's key, and so the split of stored runs."""
    return AnyColumns([], list(dict.fromkeys([*one_of, *others, *CONTEXT])), one_of)


def conversation(record: Record, turns: list[dict], first: int = 0) -> Conversation:
    """The assistant's turns count from `turns[first]` on, unless they are marked otherwise."""
    messages: list[Message] = []
    answers: list[int] = []
    awaited: list[str] = []  # the functions whose results have not come yet
    for index, fields in enumerate(turns):
        where = f"{record.where}, turn {index + 1}"
        turn = {plain(key): value for key, value in fields.items() if value is not None}
        message = _message(where, turn)
        if message["role"] != "tool":
            awaited = [call["function"]["name"] for call in message.get("tool_calls", [])]
        elif awaited:
            message.setdefault("name", awaited.pop(0))
        if index == 0 and not record.blank("system"):
            system = {"role": "system", "content": record.text("system")}
            if message["role"] != "system":
                messages.append(system)
            elif message["content"].strip() != system["content"].strip():
                raise UserError(f"{where}: the field 'system' has another text. Remove one.")
        if _counts(where, turn, message["role"]) and index >= first:
            answers.append(len(messages))
        messages.append(message)
    return Conversation(messages, answers, _options(record))


def _options(record: Record) -> dict[str, Any]:
    options = {}
    if column := first_filled(record, ["chat_template_kwargs"]):
        if not isinstance(given := structured(record[column]), dict):
            raise UserError(f"{record.where}: '{column}' must be a JSON object.")
        options = {key: value for key, value in given.items() if value is not None}
    if column := first_filled(record, ["tools", "functions"]):
        tools = structured(record[column])
        if not (isinstance(tools, list) and all(isinstance(structured(t), dict) for t in tools)):
            raise UserError(f"{record.where}: '{column}' must be a JSON list of objects.")
        options |= {"tools": as_tools(list(map(structured, tools)))} if tools else {}
    return options


def _counts(where: str, turn: dict, role: str) -> bool:
    weights = {key: turn[key] for key in WEIGHTS if key in turn}
    for key, weight in weights.items():
        if weight not in ((0, 1) if role == "assistant" else (0,)):
            raise UserError(
                f"{where}: '{key}' is {weight!r}. It must be 0 or 1, and only the assistant's "
                "turns can be learnt."
            )
    return role == "assistant" and all(weights.values())


def role_of(turn: dict) -> str | None:
    speakers = (value for key, value in turn.items() if plain(key) in ("role", "from") and value)
    return ROLES.get(plain(str(next(speakers, ""))))


def _message(where: str, turn: dict) -> Message:
    speaker = turn.get("role", turn.get("from"))
    if not (role := role_of(turn)):
        raise UserError(
            f"{where}: the role must be system, user, assistant or tool, "
            f"not {reprlib.repr(speaker)}."
        )
    for key in filter(turn.get, (*MEDIA, "train_detail", "tool_responses")):
        raise UserError(f"{where}: '{key}' is not supported.")
    may_be_silent = any(map(turn.get, (*CALLS, *REASONING)))
    said: Any = turn.get("content", turn.get("value", "" if may_be_silent else None))
    if plain(str(speaker)) == "function_call":
        said = [{"type": "tool_call", "value": said}]
    elif role == "tool" and isinstance(said, dict | list) and not (said and _is_parts(said)):
        said = json.dumps(said, ensure_ascii=False)

    parts: list[dict] = list(said) if _is_parts(said) else [{"type": "text", "text": said}]
    parts += [{"type": "reasoning", "text": turn[key]} for key in REASONING if turn.get(key)][:1]
    parts += [{"type": "tool_call", "value": turn[key]} for key in CALLS if turn.get(key)]
    texts, calls = {"content": "", "reasoning_content": ""}, []
    for part in parts:
        kind = part.get("type", "text")
        value = next((part[k] for k in ("text", "value", kind) if part.get(k) is not None), None)
        if kind == "tool_call" and role == "assistant":
            listed = value if isinstance(value := structured(value), list) else [value]
            calls += [_call(where, call) for call in listed]
        elif kind == "text" or (kind in REASONING and role == "assistant"):
            key = "content" if kind == "text" else "reasoning_content"
            texts[key] += Record(where, [(key, value)]).text(key)
        else:
            raise UserError(f"{where}: a {role}'s turn cannot hold a part of type {kind!r}.")

    message: Message = {"role": role, "content": texts["content"]}
    message |= {key: turn[key] for key in ("name", "tool_call_id") if key in turn}
    if texts["reasoning_content"].strip():
        message["reasoning_content"] = texts["reasoning_content"]
    return message | ({"tool_calls": calls} if calls else {})


def _is_parts(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(part, dict) and (part.get("type") in PARTS or part.keys() == {"text"})
        for part in value
    )


def _call(where: str, call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        arguments = structured(function.get("arguments") or function.get("parameters") or {})
        if isinstance(arguments, dict):
            known = {"id": call["id"]} if call.get("id") else {}
            function = {"name": function["name"], "arguments": arguments}
            return known | {"type": "function", "function": function}
    raise UserError(
        f"{where}: a tool call needs a 'name', and 'arguments' as a JSON object, "
        f"but is {reprlib.repr(call)}."
    )
