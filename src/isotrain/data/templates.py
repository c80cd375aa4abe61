"""Chat templates: the text of a conversation, and which parts of it the model must generate.

One rule serves every template. An answer is what the template writes after its generation prompt,
through the token that stops it. What a template can take is found by trying it.
"""

import functools
import itertools
import json
import operator
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jinja2

from isotrain.data.cache import cached
from isotrain.errors import UserError, require

Message = dict[str, Any]  # role and content; perhaps reasoning_content, tool_calls, name
MARK = "7f3a9c{}e"  # stands for a text in a trial, and survives JSON and every filter
BLOCK = "<think>\n{}\n</think>\n\n{}"
THINK = re.compile(r"(?:\s*<think>)?(.*?)</think>(.*)", re.DOTALL)

# For a tokenizer that has none.
PLAIN = r"""{{ opening }}{% if tools %}{{ 'tools:\n' + tools | tojson + '\n' }}{% endif %}
{%- for message in messages %}{{ message.role + ':\n' + message.content }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
{%- if message.role == 'assistant' %}{{ closing }}{% endif %}{{ '\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"""

_TOOLS = [{"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}]
_CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": MARK.format(2)}}}
_QUESTION = {"role": "user", "content": MARK.format(0)}
_ANSWER = {"role": "assistant", "content": MARK.format(1)}
_CALLER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "f", "content": MARK.format(3)}
_THOUGHT = {"reasoning_content": MARK.format(4)}
_THINKING = {"enable_thinking": True, "thinking": True}


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the places of the turns to learn
    options: dict[str, Any]  # for the template, such as `tools`


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the characters to learn, in order


class Style(NamedTuple):
    """The form in which a template wants its messages."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    calls_without_content: bool = False
    calls_with_ids: bool = False
    reasoning_as_field: bool = False  # otherwise it is a <think> block in the content
    reads_think_block: bool = True
    opens_think_block: bool = False


def plain_template(opening: str, closing: str) -> str:
    values = {"opening": opening, "closing": closing}
    return re.sub("opening|closing", lambda name: json.dumps(values[name[0]]), PLAIN)


def for_training(source: str) -> str:
    """TRL's twin of a template that it knows. It keeps the reasoning, and ends each answer."""

    def find(_: Path) -> str:
        twin_of = require("trl.chat_template_utils", "hf").get_training_chat_template
        try:
            holder = SimpleNamespace(chat_template=source)
            return twin_of(holder, require_prefix_preservation=False) or source
        except ValueError:
            return source

    # That module takes seconds to import.
    return cached(["twin", require("trl", "hf").__version__, source], [], find)[1]


@functools.cache
def compiled(source: str) -> jinja2.Template:
    """The plain template, for those who have no transformers."""
    environment = jinja2.Environment()
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(source)


class ChatTemplate:
    def __init__(self, apply: Callable[..., str], specials: Sequence[str], end: str) -> None:
        """`apply(messages, **options)` runs the template. `end` is the tokenizer's end token."""
        self.apply, self.end = apply, end
        names = sorted(filter(str.strip, specials), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, names)))
        self._checked: set[int] = set()

    def prompt(self, messages: list[Message], options: dict[str, Any]) -> str:
        """The text from which the model generates the next answer."""
        return self._render(messages, options | {"add_generation_prompt": True}) + self._header

    def mark(self, conversation: Conversation) -> list[Marked]:
        """Usually one text. An answer that later turns would change gets a text of its own."""
        messages, answers, options = conversation
        if any(_parted(messages[index])[0] for index in answers):
            options = self._thinking_options | options
        self.check(Conversation(messages, answers, options))
        texts = self._mark(messages, answers, options)
        learnt = "".join(text[start:stop] for text, spans in texts for start, stop in spans)
        for index in answers:
            if not all(part in learnt for part in _parted(messages[index])):
                raise UserError(f"The chat template rewrites the answer in turn {index + 1}.")
        return texts

    def stops(self) -> list[str]:
        """The tokens that end an answer and a tool call."""

        def stop(*turns: Message) -> list[str]:
            options = {"tools": as_tools(_TOOLS)} if turns[1:] else {}
            try:
                text, spans = self.mark(Conversation([_QUESTION, *turns], [1], options))[0]
            except UserError:
                return []
            return self.special.findall(text, *spans[0])[-1:]

        return stop(_ANSWER) + stop(_CALLER, _RESULT)

    def special_tokens(self) -> set[str]:
        """Those that the template writes."""
        system = {"role": "system", "content": "s"}
        trials: list[tuple[list[Message], dict]] = [
            ([_QUESTION, _ANSWER, _QUESTION, _ANSWER | _THOUGHT], self._thinking_options),
            ([system, _QUESTION, _ANSWER], {}),
            ([_QUESTION, _CALLER, _RESULT, _ANSWER], {"tools": as_tools(_TOOLS)}),
        ]
        texts = (self._try(messages, self._style, options) for messages, options in trials)
        return {*self.special.findall(" ".join(texts)), *self.stops()}

    def _mark(self, messages: list[Message], answers: list[int], options: dict) -> list[Marked]:
        texts = [Marked(self._render(messages, options), [])]
        for index in reversed(answers):
            prompt, answer, closing = self._answer(messages[: index + 1], options)
            end = len(prompt + answer)
            for text, spans in texts:
                stop = text.startswith(prompt + answer) and self._stop(text[end:], closing)
                if stop:
                    spans.insert(0, (len(prompt), end + len(stop)))
                    break
            else:
                text = prompt + answer + closing
                texts = [marked for marked in texts if marked.spans]
                texts.append(Marked(text, [(len(prompt), len(text))]))
        return texts[::-1]

    def _answer(self, messages: list[Message], options: dict) -> tuple[str, str, str]:
        """For the last turn: its prompt, its text, and what closes it, through the stop token."""
        whole = self._render(messages, options)
        if len(messages) == 1:  # a greeting, for which no template has a generation prompt
            prompt = self._render([_ANSWER], options).partition(_ANSWER["content"])[0]
            prompt = prompt[: shared_length(prompt, whole)]
        else:
            prompt = self.prompt(messages[:-1], options)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:  # the prompt opens a block that this answer lacks, or the earlier turns have changed
            mark = MARK.format("x")
            before = [*messages[:-2], messages[-2] | {"content": messages[-2]["content"] + mark}]
            opening = self.prompt(before, options).partition(mark)[2]
            answer = self._render([*before, messages[-1]], options).partition(mark)[2]
            shared = shared_length(opening, answer)
            for token in [*self.special.finditer(answer), *self.special.finditer(opening)]:
                shared = token.start() if token.start() < shared < token.end() else shared
            prompt, answer = prompt.removesuffix(opening[shared:]), answer[shared:]
        tail, closing = self._ending
        if answer.endswith(tail) or not (tokens := self.special.findall(answer)):
            return prompt, answer.removesuffix(tail), closing
        body, last, _ = answer.rpartition(tokens[-1])  # tool calls may have an end of their own
        return prompt, body, last

    def _stop(self, following: str, closing: str) -> str:
        """The start of `following`, if that ends an answer. It may be the next turn's marker."""
        if following.startswith(closing):
            return closing
        found = self.special.match(following, len(following) - len(following.lstrip()))
        return following[: found.end()] if found else ""

    @functools.cached_property
    def _ending(self) -> tuple[str, str]:
        """All that follows a last answer, and the text that closes an answer."""
        tail = self._render([_QUESTION, _ANSWER], {}).partition(_ANSWER["content"])[2]
        between = self._try([_QUESTION, _ANSWER, _QUESTION], self._style, {})
        between = between.partition(_ANSWER["content"])[2].partition(_QUESTION["content"])[0]
        # Only what closes every answer is needed to stop. Some add a token after the last.
        shared = tail[: shared_length(tail, between)]
        for text in (shared, tail, between):
            if found := self.special.search(text):
                run = [found]
                while found[0] != self.end and (found := self.special.match(text, found.end())):
                    run.append(found)
                # Of several in a row the last one stops, unless it opens the next turn.
                closes = run[-1][0] == self.end or not tail[run[-1].end() :].strip()
                return tail, text[: run[-1 if closes and text != between else 0].end()]
        if not self.end:
            raise UserError("Neither the chat template nor the tokenizer can end an answer.")
        return tail, self.end

    @functools.cached_property
    def _header(self) -> str:
        """What opens an answer, if the template has no generation prompt."""
        asked = self._render([_QUESTION], {})
        if asked != self._render([_QUESTION], {"add_generation_prompt": True}):
            return ""
        question, answer = _QUESTION["content"], _ANSWER["content"]
        between = self._render([_QUESTION, _ANSWER], {}).partition(question)[2].partition(answer)[0]
        header = between.removeprefix(asked.partition(question)[2])
        return header if header.strip() and between.startswith(asked.partition(question)[2]) else ""

    def check(self, conversation: Conversation) -> None:
        """Refuse a conversation of which the template drops a part. Tried once for each shape."""
        trial, names = _with_marks(conversation)
        if (shape := hash(json.dumps(trial))) in self._checked:
            return
        text = "".join(marked.text for marked in self._mark(*trial))
        for mark, name in names.items():
            if mark not in text:
                raise UserError(
                    f"The chat template drops {name}. Change the record, or set data.tokenizer to "
                    "a folder with another template, as in docs/chats.md."
                )
        self._checked.add(shape)

    def _render(self, messages: list[Message], options: dict[str, Any]) -> str:
        return self.apply(_styled(messages, self._style), **options)

    def _try(self, messages: list[Message], style: Style, options: dict[str, Any]) -> str:
        try:
            return self.apply(_styled(messages, style), **options)
        except UserError:
            return ""

    @functools.cached_property
    def _style(self) -> Style:
        def prints(style: Style, turn: Message, text: str) -> bool:
            tools = {"tools": as_tools(_TOOLS)} if "tool_calls" in turn else {}
            return text in self._try([_QUESTION, turn], style, _THINKING | tools)

        answer = _ANSWER["content"]
        parts = not prints(Style(), _ANSWER, answer) and prints(Style(True), _ANSWER, answer)
        styles = [Style(parts, *flags) for flags in itertools.product([False, True], repeat=3)]
        style = next((s for s in styles if prints(s, _CALLER, MARK.format(2))), styles[0])
        as_field, thought = style._replace(reasoning_as_field=True), MARK.format(4)
        has_place = any(prints(as_field, turn | _THOUGHT, thought) for turn in (_ANSWER, _CALLER))
        if not has_place or prints(as_field, _ANSWER | _THOUGHT, thought + answer):  # not set apart
            text = self._try([_QUESTION, _ANSWER | _THOUGHT], style, _THINKING)
            twice = text.partition(_QUESTION["content"])[2].count("<think>") == 2
            return style._replace(opens_think_block=twice)
        if not prints(as_field, _ANSWER | _THOUGHT, thought):
            return as_field
        both = (self._try([_QUESTION, _ANSWER | _THOUGHT], s, _THINKING) for s in (style, as_field))
        return as_field._replace(reads_think_block=len({"".join(t.split()) for t in both}) == 1)

    @functools.cached_property
    def _thinking_options(self) -> dict[str, Any]:
        """What switches thinking on, if by default the reasoning is dropped or has no room."""

        def follows_prompt(options: dict) -> bool:
            text = self._try([_QUESTION, _ANSWER | _THOUGHT], self._style, options)
            prompt = self.prompt([_QUESTION], options)
            return text.startswith(prompt) and MARK.format(4) in text and "</think>" not in prompt

        return _THINKING if not follows_prompt({}) and follows_prompt(_THINKING) else {}


def shared_length(one: Sequence, other: Sequence) -> int:
    """Of the beginning that both have."""
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def as_tools(tools: list[dict]) -> list[dict]:
    """In the form that templates read. ShareGPT lists the bare functions."""
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]


def _parted(message: Message) -> tuple[str, str]:
    """An answer's reasoning, whether a field or a block, and the rest."""
    if "reasoning_content" not in message and (block := THINK.fullmatch(message["content"])):
        return block[1].strip(), block[2].strip()
    return message.get("reasoning_content", "").strip(), message["content"].strip()


def _styled(messages: list[Message], style: Style) -> list[Message]:
    styled = []
    call_ids, result_ids = ((f"call{n:05}" for n in itertools.count()) for _ in range(2))
    for message in map(dict, messages):
        is_answer = message["role"] == "assistant"
        if is_answer and not style.reads_think_block and "</think>" in message["content"]:
            message["reasoning_content"], message["content"] = _parted(message)
        if "reasoning_content" in message and style.reasoning_as_field:
            message["reasoning"] = message["thinking"] = message["reasoning_content"]
        elif thought := message.pop("reasoning_content", None):
            message["content"] = BLOCK.format(thought.strip(), message["content"])
        if is_answer and style.opens_think_block:
            message["content"] = message["content"].removeprefix("<think>").lstrip("\n")
        if "tool_calls" in message:
            message["tool_calls"] = [dict(call) for call in message["tool_calls"]]
            for call in message["tool_calls"]:
                if style.arguments_as_text:
                    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                    call["function"] = call["function"] | {"arguments": arguments}
                if style.calls_with_ids:
                    call["id"] = next(call_ids)
        if style.calls_with_ids and message["role"] == "tool":
            message["tool_call_id"] = next(result_ids)
        if style.calls_without_content and "tool_calls" in message and not message["content"]:
            del message["content"]
        elif style.content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        styled.append(message)
    return styled


def _with_marks(conversation: Conversation) -> tuple[Conversation, dict[str, str]]:
    """The same shape with a mark for each text, and the names of those that must be printed."""
    messages, answers, options = conversation
    names: dict[str, str] = {}
    numbers = itertools.count()

    def mark(name: str, needed: bool = True) -> str:
        text = MARK.format(next(numbers))
        names.update({text: name} if needed else {})
        return text

    trial = []
    for index, message in enumerate(messages[: answers[-1] + 1]):
        role, calls = message["role"], message.get("tool_calls", [])
        turn, learnt = f"turn {index + 1} ({role})", index in answers
        thought, said = _parted(message) if role == "assistant" else ("", message["content"])
        # Templates may hide the reasoning of earlier turns, and their words beside a call.
        marked = {"role": role, "content": said and mark(turn, learnt or not calls)}
        thought = thought and mark(f"the reasoning of {turn}", learnt)
        if "reasoning_content" in message:
            marked["reasoning_content"] = thought
        elif thought:
            marked["content"] = BLOCK.format(thought, marked["content"])
        for _ in calls:
            name = f"a tool call of {turn}"
            function = {"name": mark(name), "arguments": {"a": mark(name)}}
            marked.setdefault("tool_calls", []).append(_CALL | {"function": function})
        trial.append(marked | ({"name": "f"} if role == "tool" else {}))
    if options.get("tools"):
        options = options | {"tools": as_tools([_TOOLS[0] | {"name": mark("the list of tools")}])}
    return Conversation(trial, answers, options), names
