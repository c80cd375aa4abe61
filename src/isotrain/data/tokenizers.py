"""Bytes, characters and Hugging Face tokenizers behind one small interface."""

import difflib
import functools
import hashlib
import itertools
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from isotrain.config import targets
from isotrain.data import templates
from isotrain.data.cache import cached
from isotrain.data.parallel import WORKERS, in_workers
from isotrain.errors import UserError, require

END = "\0"  # ends a document. No text holds it, so bytes and characters need no extra token.
SAVED = "alphabet.json"
SETTINGS = "isotrain.json"  # beside any tokenizer's own files
CONTEXT = 512  # characters on either side of a cut that may influence its tokens


class Tokenizer(ABC):
    vocab_size: int
    identity: str  # equal for tokenizers that give equal ids
    end_id: int | None = None  # follows a document or a response
    pad_id: int = 0
    prefix: tuple[int, ...] = ()  # what a pretrained model expects around an input, such as [CLS]
    suffix: tuple[int, ...] = ()
    new_ids: Sequence[int] = ()  # those of model.new_tokens
    for_chats = False  # whether the data goes through the chat template

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if self.for_chats or self.new_ids:
            settings = {"for_chats": self.for_chats, "new_ids": self.new_ids}
            (folder / SETTINGS).write_text(json.dumps(settings))

    @property
    def dtype(self) -> str:
        return np.min_scalar_type(self.vocab_size - 1).newbyteorder("<").str

    def encode_after(self, context: str, text: str) -> list[int]:
        """The ids of `text` where it continues `context`."""
        return self.encode(text)

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[Any]:
        """The ids of a text that is too large to hold. A piece that is END parts two documents."""
        return (ids for _, ids in in_workers(self.encode, pieces, len))

    def with_prefix(self, ids: list[int]) -> list[int]:
        """A text that was templated already has the prefix, and gets no second one."""
        return ids if tuple(ids[: len(self.prefix)]) == self.prefix else [*self.prefix, *ids]

    def with_end(self, ids: list[int]) -> list[int]:
        return ids if self.end_id is None or ids[-1:] == [self.end_id] else [*ids, self.end_id]

    @functools.cached_property
    def chat_source(self) -> str:
        """The chat template, in Jinja."""
        return templates.plain_template("", END)

    @functools.cached_property
    def chat(self) -> templates.ChatTemplate:
        return templates.ChatTemplate(self.apply_chat_template, [END], END)

    def apply_chat_template(self, messages: list[dict], **options: Any) -> str:
        """A conversation as text to `encode`. It holds `prefix` already, where one is needed."""
        return templates.compiled(self.chat_source).render(messages=messages, **options)

    @property
    def stop_ids(self) -> list[int]:
        """Where generation stops: at the template's ends of a turn, and at the end token."""
        return [] if self.end_id is None else [self.end_id]

    @property
    def chat_ids(self) -> list[int]:
        """The special tokens that the template writes, if the data goes through it."""
        tokens = self.chat.special_tokens() if self.for_chats else ()
        return sorted(self.encode(token)[-1] for token in tokens)

    def encode_marked(self, text: str, spans: list[tuple[int, int]]) -> list[int]:
        """The ids of `text`. One that overlaps no span is written as `~id`, which is negative."""
        edges = itertools.pairwise([0, *itertools.chain(*spans), len(text)])
        pieces = enumerate(self.encode(text[start:stop]) for start, stop in edges)
        return [token if index % 2 else ~token for index, piece in pieces for token in piece]


class Bytes(Tokenizer):
    vocab_size, identity, end_id = 256, "bytes", 0

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[Any]:
        return (np.frombuffer(piece.encode(), np.uint8) for piece in pieces)

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(map(int, ids)).decode(errors="replace").replace(END, "\n")

    def save(self, folder: Path) -> None:
        super().save(folder)
        (folder / SAVED).write_text(json.dumps({"kind": "bytes", "alphabet": None}))


class Characters(Tokenizer):
    def __init__(self, alphabet: str) -> None:
        self.alphabet, self.vocab_size, self.identity = alphabet, len(alphabet), alphabet
        self._ids = {character: index for index, character in enumerate(alphabet)}
        self.end_id = self._ids.get(END)

    def encode(self, text: str) -> list[int]:
        try:
            return list(map(self._ids.__getitem__, text))
        except KeyError as error:
            raise UserError(f"The text that made this tokenizer has no {error}.") from None

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.alphabet[index] for index in ids).replace(END, "\n")

    def save(self, folder: Path) -> None:
        super().save(folder)
        (folder / SAVED).write_text(json.dumps({"kind": "characters", "alphabet": self.alphabet}))


class HuggingFace(Tokenizer):
    def __init__(self, name: str, revision: str | None = None, new: Sequence[str] = ()) -> None:
        # The library's own threads would outlive the work, and this process forks later.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        transformers = require("transformers", "hf")
        try:
            self.inner = inner = transformers.AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"Cannot load the tokenizer '{name}': {reason}") from None
        if len(inner) <= len(inner.all_special_ids):  # what a folder with only a config gives
            raise UserError(f"'{name}' has no tokenizer files. Set data.tokenizer.")
        missing = [token for token in new if token not in inner.get_added_vocab()]
        inner.add_tokens([transformers.AddedToken(token, normalized=False) for token in missing])
        self.new_ids = inner.convert_tokens_to_ids(list(dict.fromkeys(new)))
        self.vocab_size = max(inner.get_vocab().values()) + 1
        self.end_id = inner.sep_token_id if inner.eos_token_id is None else inner.eos_token_id
        if inner.pad_token is None:
            inner.pad_token = inner.convert_ids_to_tokens(self.end_id or 0)
        self.pad_id = inner.pad_token_id
        wrapped = inner("a", return_special_tokens_mask=True)
        start, ids = wrapped["special_tokens_mask"].index(0), wrapped["input_ids"]
        self.prefix, self.suffix = tuple(ids[:start]), tuple(ids[start + len(self.encode("a")) :])
        rules = inner.backend_tokenizer.to_str() if inner.is_fast else inner.get_vocab()
        self.identity = hashlib.sha256(json.dumps([rules, self.end_id]).encode()).hexdigest()
        self.end_text = "" if self.end_id is None else inner.convert_ids_to_tokens(self.end_id)
        self.own_template = inner.chat_template

    def encode(self, text: str) -> list[int]:
        return self.inner.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Iterable[int]) -> str:
        return self.inner.decode(list(ids))

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.inner.chat_template = self.chat_source if self.for_chats else self.own_template
        self.inner.save_pretrained(folder)

    def encode_after(self, context: str, text: str) -> list[int]:
        # Alone, `text` would count as a beginning, to which many tokenizers add a space.
        head, whole = self.encode(context), self.encode(context + text)
        return whole[len(head) :] if whole[: len(head)] == head else self.encode(text)

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[Any]:
        parts = self._recut(pieces)
        if WORKERS.get() > 1:
            yield from (ids for _, ids in in_workers(self._encode_part, parts, lambda p: len(p[1])))
            return
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            while batch := list(itertools.islice(parts, 32)):
                yield from pool.map(self._encode_part, batch)

    @functools.cached_property
    def chat_source(self) -> str:
        named = self.own_template
        named = named if isinstance(named, dict) else {"default": named}
        if not named.get("default"):
            return templates.plain_template(self.decode(self.prefix), self.end_text)
        source = templates.for_training(named["default"])
        if "tool_use" not in named:
            return source
        branches = (text.removesuffix("\n") for text in (named["tool_use"], source))
        return "{% if tools %}" + "{% else %}".join(branches) + "{% endif %}"

    @functools.cached_property
    def chat(self) -> templates.ChatTemplate:
        specials = [*self.inner.get_added_vocab(), *self.inner.all_special_tokens]
        return templates.ChatTemplate(self.apply_chat_template, specials, self.end_text)

    def apply_chat_template(self, messages: list[dict], **options: Any) -> str:
        # With today's date in it, tomorrow's resume would meet other data.
        source = re.sub(r"strftime_now\([^)]*\)", "'26 Jul 2024'", self.chat_source)
        try:
            return self.inner.apply_chat_template(
                messages, chat_template=source, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(f"The chat template refuses the conversation: {error}") from None

    @property
    def stop_ids(self) -> list[int]:
        ends = self.inner.convert_tokens_to_ids(self.chat.stops())
        return list(dict.fromkeys([*ends, *super().stop_ids]))

    def encode_marked(self, text: str, spans: list[tuple[int, int]]) -> list[int]:
        if not self.inner.is_fast:
            raise UserError("Conversations need a fast tokenizer, one with a tokenizer.json.")
        # As one text, because a token may cross the edge of a span.
        marks = bytearray(len(text))
        for start, stop in spans:
            marks[start:stop] = b"\1" * (stop - start)
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found = self.inner(text, **options)
        # A token of spaces may have an empty span, at their end.
        counts = (1 in marks[min(a, max(0, b - 1)) : b] for a, b in found["offset_mapping"])
        return [token if next(counts) else ~token for token in found["input_ids"]]

    def _encode_part(self, part: tuple[str, str]) -> list[int]:
        context, text = part
        if text == END:
            return self.encode("\n\n") if self.end_id is None else [self.end_id]
        ids = self.encode_after(context, text)
        return ids if context or not ids else self.with_prefix(ids)

    def _recut(self, pieces: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The same text as (context, part), cut only where no token would cross the cut."""
        context = pending = ""
        for piece in pieces:
            if piece == END:
                yield from [(context, pending), ("", END)]
                context = pending = ""
                continue
            if cut := self._safe_cut(pending):
                yield context, pending[:cut]
                context, pending = pending[cut - CONTEXT : cut], pending[cut:]
            pending += piece
        yield context, pending

    def _safe_cut(self, text: str) -> int | None:
        # The ends of words, tested against the tokenizer itself.
        edges = re.compile(r"(?<=\w)\W").finditer(text, max(CONTEXT, len(text) - 8 * CONTEXT))
        for cut in (edge.start() for edge in edges if edge.start() <= len(text) - CONTEXT):
            head = self.encode(text[cut - CONTEXT : cut])
            if self.encode(text[cut - CONTEXT : cut + CONTEXT])[: len(head)] == head:
                return cut
        return None


def load_tokenizer(folder: Path) -> Tokenizer:
    """Open what `Tokenizer.save` wrote."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Check data.tokenizer, and model.name.")
    tokenizer: Tokenizer
    if (folder / SAVED).exists():
        saved = json.loads((folder / SAVED).read_text())
        tokenizer = Bytes() if saved["kind"] == "bytes" else Characters(saved["alphabet"])
    else:
        tokenizer = HuggingFace(str(folder))
    if (folder / SETTINGS).exists():
        settings = json.loads((folder / SETTINGS).read_text())
        tokenizer.for_chats, tokenizer.new_ids = settings["for_chats"], settings["new_ids"]
    return tokenizer


def model_context(model_config: dict | None) -> int | None:
    """The most tokens that the model reads, if it has a limit."""
    declared = _context_length(model_config)
    return declared(model_config) if declared else None


def _context_length(model_config: dict | None) -> Callable | None:
    """A pretrained model declares this. It also has the keys `revision` and `new_tokens`."""
    if not model_config:
        return None
    return getattr(targets.locate(model_config, "model"), "context_length", None)


def make_tokenizer(
    name: str,
    files: list[Path],
    texts: Callable[[], Iterable[str]],
    key: object,
    model_config: dict | None = None,
) -> Tokenizer:
    """What `data.tokenizer` names. Characters are those of `texts`, read once from `files`."""

    def collect(_: Path) -> str:
        return "".join(sorted(set(itertools.chain.from_iterable(texts()))))

    model = model_config if model_config and _context_length(model_config) else {}
    new, folder = model.get("new_tokens") or [], Path(name).expanduser()
    if isinstance(new, str) or not all(isinstance(token, str) and token for token in new):
        raise UserError(f"model.new_tokens must be a list of texts, not {new!r}.")
    if new and (name in ("bytes", "characters") or (folder / SAVED).exists()):
        raise UserError(f"model.new_tokens needs a Hugging Face tokenizer, and not {name}.")
    if name == "bytes":
        return Bytes()
    if name == "characters":
        return Characters(cached(["alphabet", key], files, collect, quiet=True)[1])
    if folder.is_dir() and not (folder / SAVED).exists():
        return HuggingFace(str(folder), new=new)
    if folder.is_dir() or name.startswith(("/", ".", "~")):
        tokenizer = load_tokenizer(folder)
        tokenizer.for_chats = False  # that was true of the other run's data
        return tokenizer
    near = difflib.get_close_matches(name.lower(), ["bytes", "characters"], 1, cutoff=0.5)
    if near and name.isalpha():  # spares a slow look-up on the hub
        raise UserError(f"There is no tokenizer '{name}'. Did you mean '{near[0]}'?")
    return HuggingFace(name, model.get("revision") if name == model.get("name") else None, new)
