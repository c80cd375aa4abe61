"""Call a function in another process, and learn how it ended. Imports no torch.

Ranks, a sweep's trials and the jobs of the Python API are all such children.
"""

import codecs
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from multiprocessing import connection
from multiprocessing.connection import Connection
from typing import Any, Literal

from isotrain.errors import Died, RunFailed, UserError, describe
from isotrain.launch import debugger
from isotrain.launch.processes import exit_with_parent

# One statement, so that `__main__` has no names for a notebook's to collide with.
_FRESH = f"__import__('sys').path[:] = {{!r}}; __import__('{__name__}', fromlist='_').serve_fresh()"


class Child:
    """`function()` in a process that dies with this one.

    "fresh" is "spawn" without running the caller's script again, and with `env` added. With
    `prompts`, its `input()` is answered here. One that `stays` waits to be killed once it is done.
    """

    def __init__(
        self,
        function: Callable[[], Any],
        name: str,
        method: Literal["fork", "spawn", "fresh"],
        *,
        prompts: bool = False,
        stays: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self._stays = name, stays
        self.failure: Exception | None = None
        self.failed_at = 0.0
        self._value, self._ended = None, False
        self.pipe, far_end = multiprocessing.Pipe()
        task = (os.getpid(), function, prompts, stays)
        with far_end:
            self.process: Any = (
                _Interpreter(far_end, env or {})
                if method == "fresh"
                else _start(method, far_end, task)
            )
        if method == "fresh":
            with contextlib.suppress(ConnectionError):  # it has died, which `has_ended` reports
                self.pipe.send(task)

    def has_ended(self) -> bool:
        """Also passes on the child's output and prompts."""
        # Not the pipe's end alone: a dead child's own children may still hold it open.
        alive = self._ended or self.process.is_alive()
        speaks = not self._ended and self.pipe.poll()
        if isinstance(self.process, _Interpreter):
            self.process.relay_output()
        if speaks or not alive:
            message = None
            with contextlib.suppress(EOFError, ConnectionError):
                message = self.pipe.recv() if speaks else None
            if isinstance(message, debugger.Prompt):
                debugger.answer(self.pipe, message)
                return False
            if not (message and self._stays):
                self.process.join(None if message else 5)
            # A death comes before the errors that it causes, but gloo may abort over a lost peer.
            died_at = time.time() if self.process.exitcode == -signal.SIGABRT else 0.0
            self._value, self.failure, self.failed_at = message or (None, self._death(), died_at)
            self._ended = True
        return self._ended

    def result(self) -> Any:
        """Wait for the end. Returns what the function returned, or raises its error."""
        while not wait([self], timeout=0.5):
            pass
        if self.failure:
            raise self.failure
        return self._value

    def error(self) -> str | None:
        """Wait for the end, and say what went wrong, if anything."""
        with contextlib.suppress(UserError, RunFailed):
            self.result()
        return str(self.failure) if self.failure else None

    def send_signal(self, number: int) -> None:
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def kill(self) -> None:
        kill([self])

    def _death(self) -> Died:
        if (code := self.process.exitcode or 0) >= 0:
            return Died(f"{self.name} exited with code {code} before it was done.", code)
        why = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        return Died(f"{self.name} was killed by {signal.Signals(-code).name}{why}.", code)


def wait(children: Collection[Child], timeout: float) -> list[Child]:
    """Those that have ended. If none has, it first waits up to `timeout` for news."""
    if not any(child.has_ended() for child in children):
        outputs = [getattr(child.process, "stdout", None) for child in children]
        sources: list[Any] = [child.pipe for child in children] + [o for o in outputs if o]
        connection.wait(sources, timeout)
    return [child for child in children if child.has_ended()]


def kill(children: Collection[Child]) -> None:
    """All at once, so that none has the time to complain of a lost peer."""
    for child in children:
        child.process.kill()
    for child in children:
        child.process.join()


def _start(method: str, pipe: Connection, task: tuple) -> Any:
    context: Any = multiprocessing.get_context(method)
    process = context.Process(target=_serve, args=(pipe, *task))
    # A spawned process is told its parent's default method, and dies on joblib's "loky".
    default = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        process.start()
    finally:
        multiprocessing.set_start_method(default, force=True)
    return process


class _Interpreter(subprocess.Popen):
    """A fresh Python, with as much of `multiprocessing.Process` as a `Child` uses."""

    def __init__(self, pipe: Connection, env: Mapping[str, str]) -> None:
        # A notebook, or a test that captures output, sees only what goes through `sys.stdout`.
        relayed = sys.stdout is not sys.__stdout__
        sys.stdout.flush()
        super().__init__(
            [sys.executable, "-c", _FRESH.format(list(map(str, sys.path))), str(pipe.fileno())],
            stdout=subprocess.PIPE if relayed else None,
            stderr=subprocess.STDOUT if relayed else None,
            env={**os.environ, **env, **({"PYTHONUNBUFFERED": "1"} if relayed else {})},
            pass_fds=[pipe.fileno()],
            start_new_session=True,  # or Ctrl-C would reach it twice: directly, and forwarded
        )
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def relay_output(self) -> None:
        while self.stdout and connection.wait([self.stdout.fileno()], timeout=0):
            text = os.read(self.stdout.fileno(), 2**16)
            print(self._decoder.decode(text), end="", flush=True)
            if not text:
                self.stdout.close()
                self.stdout = None

    def is_alive(self) -> bool:
        return self.poll() is None

    def join(self, timeout: float | None = None) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(timeout)

    @property
    def exitcode(self) -> int | None:
        return self.poll()


def serve_fresh() -> None:
    pipe = Connection(int(sys.argv[1]))
    _serve(pipe, *pipe.recv())


def _serve(
    pipe: Connection, parent: int, function: Callable[[], Any], prompts: bool, stays: bool
) -> None:
    """The child's side."""
    exit_with_parent(parent)
    if prompts:
        debugger.ask_through(pipe)
    try:
        value = function()
        sys.stdout.flush()
        pipe.send((value, None, 0.0))
    except Exception as error:
        sys.stdout.flush()
        plain = isinstance(error, UserError | RunFailed)
        pipe.send((None, error if plain else RunFailed(describe(error)), time.time()))
        if stays:
            os._exit(1)  # closes its sockets now, so that peers stop waiting
    if stays:
        threading.Event().wait()
