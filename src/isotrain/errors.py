"""Mistakes that the user can fix. They are shown in a few lines, without a traceback."""

import contextlib
import difflib
import importlib
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import ModuleType


class UserError(Exception):
    """Says what is wrong, where, and what to do."""


class RunFailed(Exception):
    """A run that began and could not go on."""


class Refused(RunFailed):
    """A worker declined the job by name, as opposed to crashing."""


class Fault(RunFailed):
    """A failure of the machine and not of the experiment, so that a restart may help."""


class OutOfMemory(Fault):
    """On the host or on the device."""


class Stuck(Fault):
    """A rank made no progress for `timeout` seconds."""


class LostPeer(Fault):
    """What a healthy rank makes of another's failure."""


class Died(Fault):
    """A process that ended without a word. A negative `code` is the signal that killed it."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(message)
        self.code = code


class Interrupted(SystemExit):
    """A signal stopped the run. It exits as a shell expects, and ends a multirun too."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal_number = signal_number

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Interrupted, (self.signal_number,)


def describe(error: BaseException) -> str:
    """The message of an error that speaks for itself; the traceback of a bug."""
    plain = is_refusal(error) or isinstance(error, RunFailed)
    return str(error) if plain else "".join(traceback.format_exception(error)).rstrip()


def headline(description: str) -> str:
    """An error in one line: the last of a traceback, or else the first."""
    lines = description.splitlines() or [""]
    return lines[-1] if any(line.startswith("Traceback") for line in lines) else lines[0]


def is_refusal(error: BaseException) -> bool:
    # Importing ZeRO would make every mistake wait for torch. It raises only if loaded.
    zero = sys.modules.get(f"{__package__}.zero.errors")
    return isinstance(error, (UserError, zero.ZeroError) if zero else UserError)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Wraps every entry point: a mistake ends in its message, and a bug in its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted(signal.SIGINT) from None
    except Exception as error:
        sys.exit(f"Error: {describe(error)}")


def suggest(word: str, valid: Iterable[str], only_near: bool = False) -> str:
    """A sentence that names the nearest valid spelling, or the choices if none is near."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices and not only_near else ""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say in one line how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise UserError(
            f"This needs {error.name}. In the checkout, run: "
            f"pip install -c constraints.txt -e '.[{extra}]' (elsewhere: pip install {error.name})"
        ) from None


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__
