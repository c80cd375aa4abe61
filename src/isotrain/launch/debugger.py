"""`breakpoint()` in a worker. Rank 0 asks its parent, which has the terminal or the notebook."""

import builtins
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

from isotrain.launch import watchdog
from isotrain.launch.signals import catching_signals

before_prompt: list[Callable[[], None]] = []  # a progress bar must stop drawing over the prompt


class Prompt(NamedTuple):
    text: str


def ask_through(pipe: Connection) -> None:
    """Send each `input()`, such as pdb's, to the process at the other end, which must `answer`."""

    def ask(text: object = "") -> str:
        while before_prompt:
            before_prompt.pop()()
        sys.stdout.flush()
        watchdog.rest()
        pipe.send(Prompt(str(text)))
        if (line := pipe.recv()) is None:
            raise EOFError
        return line

    builtins.input = ask


def answer(pipe: Connection, prompt: Prompt) -> None:
    """Ctrl-C at the prompt quits the debugger, and then has its usual effect."""
    line, interrupted = None, False
    try:
        # A run's own handler only notes the signal, so `input` would go on waiting.
        with catching_signals(signal.default_int_handler, [signal.SIGINT]):
            line = input(prompt.text)
    except KeyboardInterrupt:
        interrupted = True
    except (EOFError, OSError, NotImplementedError):
        pass  # nobody can type here
    pipe.send(line)
    if interrupted:
        signal.raise_signal(signal.SIGINT)


def ignore_breakpoints() -> None:
    """For the other ranks, which go on until they need rank 0."""
    sys.breakpointhook = lambda *arguments, **options: None
