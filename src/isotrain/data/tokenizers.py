"""Bytes, characters and Hugging Face tokenizers behind one small interface."""

import difflib
import hashlib
import itertools
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from isotrain.data.cache import cached
from isotrain.data.parallel import WORKERS, in_workers
from isotrain.errors import UserError, require

END = "\0"  # ends a document. No text holds it, so bytes and characters need no extra token.
PLACEHOLDER = "\ue000answer\ue001"  # private-use characters, which no chat template holds
SAVED = "alphabet.json"
CONTEXT = 512  # characters on either side of a cut that may influence its tokens


class Tokenizer(ABC):
    vocab_size: int
    identity: str  # equal for tokenizers that give equal ids
    end_id: int | None = None  # follows a document or a response
    pad_id: int = 0
    prefix: tuple[int, ...] = ()  # what a pretrained model expects around an input, such as [CLS]
    suffix: tuple[int, ...] = ()
    chat_template: str | None = None  # in Jinja; None for the plain one
    end_text = END
    specials = re.compile(rf"\s*{END}")  # what may end a turn of a conversation

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    @property
    def dtype(self) -> str:
        return np.min_scalar_type(self.vocab_size - 1).newbyteorder("<").str

    def encode_after(self, context: str, text: str) -> list[int]:
        """The ids of `text` where it continues `context`."""
        return self.encode(text)

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[Any]:
        """The ids of a text that is too large to hold. A piece that is END parts two documents."""
        return (ids for _, ids in in_workers(self.encode, pieces, len))

    def apply_chat_template(
        self, messages: list[dict[str, str]], add_generation_prompt: bool = False
    ) -> str:
        """A conversation as text to `encode`. It holds `prefix` already, where one is needed."""
        turns = (
            f"{m['role']}:\n{m['content']}{self.end_text if m['role'] == 'assistant' else ''}\n"
            for m in messages
        )
        opening = "assistant:\n" if add_generation_prompt else ""
        return self.decode(self.prefix) + "".join(turns) + opening

    def chat_prompt(self, prompt: str, system: str | None = None) -> list[int]:
        """The ids of a conversation that awaits the assistant's answer to `prompt`."""
        turns = [("system", system)] * bool(system) + [("user", prompt)]
        messages = [{"role": role, "content": str(content)} for role, content in turns]
        return self.encode(self.apply_chat_template(messages, add_generation_prompt=True))

    def chat_end_id(self) -> int | None:
        """The special token with which the template ends an answer. It may not be `end_id`."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": PLACEHOLDER}]
        special = self.specials.match(self.apply_chat_template(turns).partition(PLACEHOLDER)[2])
        return self.encode(special[0].lstrip())[-1] if special else self.end_id

    def encode_marked(self, pieces: list[tuple[str, bool]]) -> tuple[list[int], list[bool]]:
        """The ids of the joined pieces, and for each whether it lies in a marked piece."""
        marked = [(token, mark) for piece, mark in pieces for token in self.encode(piece)]
        return [token for token, _ in marked], [mark for _, mark in marked]


class Bytes(Tokenizer):
    vocab_size, identity, end_id = 256, "bytes", 0

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[Any]:
        return (np.frombuffer(piece.encode(), np.uint8) for piece in pieces)

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(map(int, ids)).decode(errors="replace").replace(END, "\n")

    def save(self, folder: Path) -> None:
        _save_alphabet(folder, None)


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
        _save_alphabet(folder, self.alphabet)


class HuggingFace(Tokenizer):
    def __init__(self, name: str) -> None:
        # The library's own threads would outlive the work, and this process forks later.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            self.inner = inner = require("transformers", "hf").AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"Cannot load the tokenizer '{name}': {reason}") from None
        if len(inner) <= len(inner.all_special_ids):  # what a folder with only a config gives
            raise UserError(f"'{name}' has no tokenizer files. Set data.tokenizer.")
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
        added = {*inner.get_added_vocab(), *inner.all_special_tokens}
        names = sorted(filter(str.strip, added), key=len, reverse=True)
        self.specials = re.compile(rf"\s*({'|'.join(map(re.escape, names))})")
        template = inner.chat_template
        if template := template.get("default") if isinstance(template, dict) else template:
            # With today's date in it, tomorrow's resume would meet other data.
            self.chat_template = re.sub(r"strftime_now\([^)]*\)", "'26 Jul 2024'", template)

    def encode(self, text: str) -> list[int]:
        return self.inner.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Iterable[int]) -> str:
        return self.inner.decode(list(ids))

    def save(self, folder: Path) -> None:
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

    def apply_chat_template(
        self, messages: list[dict[str, str]], add_generation_prompt: bool = False
    ) -> str:
        if self.chat_template is None:
            return super().apply_chat_template(messages, add_generation_prompt)
        options = {"chat_template": self.chat_template, "tokenize": False}
        try:
            return self.inner.apply_chat_template(
                messages, add_generation_prompt=add_generation_prompt, **options
            )
        except require("jinja2", "hf").TemplateError as error:
            raise UserError(f"The chat template refuses the conversation: {error}") from None

    def encode_marked(self, pieces: list[tuple[str, bool]]) -> tuple[list[int], list[bool]]:
        if not self.inner.is_fast:
            raise UserError("Conversations need a fast tokenizer, one with a tokenizer.json.")
        # As one text, because a token may cross the edge of a piece.
        marks = b"".join(bytes([mark]) * len(piece) for piece, mark in pieces)
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found = self.inner("".join(piece for piece, _ in pieces), **options)
        # A token of spaces may have an empty span, at their end.
        spans = ((min(start, max(0, stop - 1)), stop) for start, stop in found["offset_mapping"])
        return found["input_ids"], [1 in marks[start:stop] for start, stop in spans]

    def _encode_part(self, part: tuple[str, str]) -> list[int]:
        if part[1] == END:
            return self.encode("\n\n") if self.end_id is None else [self.end_id]
        return self.encode_after(*part)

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


def _save_alphabet(folder: Path, alphabet: str | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    kind = "bytes" if alphabet is None else "characters"
    (folder / SAVED).write_text(json.dumps({"kind": kind, "alphabet": alphabet}))


def load_tokenizer(folder: Path) -> Tokenizer:
    """Open what `Tokenizer.save` wrote."""
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}. Check data.tokenizer, and model.name.")
    if not (folder / SAVED).exists():
        return HuggingFace(str(folder))
    saved = json.loads((folder / SAVED).read_text())
    return Bytes() if saved["kind"] == "bytes" else Characters(saved["alphabet"])


def make_tokenizer(
    name: str, files: list[Path], texts: Callable[[], Iterable[str]], key: object
) -> Tokenizer:
    """What `data.tokenizer` names. Characters are those of `texts`, read once from `files`."""

    def collect(_: Path) -> str:
        return "".join(sorted(set(itertools.chain.from_iterable(texts()))))

    if name == "bytes":
        return Bytes()
    if name == "characters":
        return Characters(cached(["alphabet", key], files, collect, quiet=True)[1])
    folder = Path(name).expanduser()
    if folder.is_dir() or name.startswith(("/", ".", "~")):
        return load_tokenizer(folder)
    near = difflib.get_close_matches(name.lower(), ["bytes", "characters"], 1, cutoff=0.5)
    if near and name.isalpha():  # spares a slow look-up on the hub
        raise UserError(f"There is no tokenizer '{name}'. Did you mean '{near[0]}'?")
    return HuggingFace(name)
