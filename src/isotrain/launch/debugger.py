"""`breakpoint()` in a worker. Rank 0 asks its parent, which has the terminal or the notebook."""

import builtins
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

before_prompt: list[Callable[[], None]] = []  # a progress bar must stop drawing over the prompt


class Prompt(NamedTuple):
    text: str


def ask_through(pipe: Connection) -> None:
    """Send each `input()`, such as pdb's, to the process at the other end, which must `answer`."""

    def ask(text: object = "") -> str:
        while before_prompt:
            before_prompt.pop()()
        sys.stdout.flush()
        pipe.send(Prompt(str(text)))
        if (line := pipe.recv()) is None:
            raise EOFError
        return line

    builtins.input = ask


def answer(pipe: Connection, prompt: Prompt) -> None:
    try:
        line = input(prompt.text)
    except (EOFError, OSError, NotImplementedError):  # nobody can type here
        line = None
    pipe.send(line)


def ignore_breakpoints() -> None:
    """For the other ranks, which go on until they need rank 0."""
    sys.breakpointhook = lambda *arguments, **options: None
