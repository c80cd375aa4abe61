"""Run a job in a fresh interpreter, for a caller whose own process must stay as it is.

The caller may have started threads or CUDA, and has its own generators, Accelerate state and wandb
run. `multiprocessing` would not do: it runs the caller's script again, to find its `__main__`.
"""

import codecs
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from isotrain.config import Config, notebook
from isotrain.errors import Interrupted, RunFailed, UserError, describe
from isotrain.launch import debugger
from isotrain.launch.signals import STOP_SIGNALS

# One statement, so that `__main__` has no names for a notebook's to collide with.
_CHILD = f"__import__('sys').path[:] = {{path!r}}; __import__('{__name__}', fromlist='_').serve()"


def run(config: Config, overrides: Sequence[str]) -> None:
    """Return when the job has ended, or raise its error."""
    pipe, far_end = multiprocessing.Pipe()
    # A notebook, or a test that captures output, sees only what goes through `sys.stdout`.
    relayed = subprocess.PIPE if sys.stdout is not sys.__stdout__ else None
    with tempfile.TemporaryDirectory() as scratch, pipe, far_end:
        environment = dict(os.environ, **({"PYTHONUNBUFFERED": "1"} if relayed else {}))
        if names := notebook.targets_in(config):
            notebook.save(names, file := Path(scratch, "definitions"))
            environment[notebook.VARIABLE] = str(file)
        code = _CHILD.format(path=list(map(str, sys.path)))
        sys.stdout.flush()
        with subprocess.Popen(
            [sys.executable, "-c", code, str(far_end.fileno()), str(os.getpid())],
            stdout=relayed,
            stderr=relayed and subprocess.STDOUT,
            env=environment,
            pass_fds=[far_end.fileno()],
            start_new_session=True,  # or Ctrl-C would reach it twice: directly, and forwarded
        ) as child:
            far_end.close()
            try:
                with _forwarding_signals(child) as received:
                    pipe.send((config, list(overrides)))
                    error = _attend(child, pipe)
                    child.wait()
            finally:
                child.kill()
    if received:  # the run is saved, so the signal may now do what it would have done
        signal.raise_signal(received[0])
    if error is not None:
        raise error


def _attend(child: subprocess.Popen, pipe: Connection) -> Exception | None:
    """Pass on the child's output and prompts until it reports how the job ended."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    outputs: list[Any] = [child.stdout] if child.stdout else []
    while True:
        wait([pipe, *outputs])
        while outputs and wait(outputs, timeout=0):
            text = os.read(outputs[0].fileno(), 2**16)
            print(decoder.decode(text), end="", flush=True)
            outputs = outputs if text else []
        if not pipe.poll():
            continue
        try:
            message = pipe.recv()
        except (EOFError, ConnectionError):
            return RunFailed(
                f"The run's process ended with code {child.wait()} before it was done."
            )
        if not isinstance(message, debugger.Prompt):
            return message
        debugger.answer(pipe, message)


@contextlib.contextmanager
def _forwarding_signals(child: subprocess.Popen) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        child.send_signal(number)

    # Only the main thread may set handlers. One that was set from C cannot be put back.
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handled = [n for n in numbers if signal.getsignal(n) not in (None, signal.SIG_IGN)]
    previous = {number: signal.signal(number, forward) for number in handled}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def serve() -> None:
    """The child's side."""
    pipe = Connection(int(sys.argv[1]))
    threading.Thread(target=_exit_with_caller, args=[int(sys.argv[2])], daemon=True).start()
    debugger.ask_through(pipe)
    config, overrides = pipe.recv()
    sys.argv[:] = ["isotrain", "train", *overrides]  # the command that the run records
    outcome: Exception | None = None
    try:
        from isotrain.commands import train

        train.run(config, overrides)
    except (Interrupted, KeyboardInterrupt):
        outcome = RunFailed(f"A signal stopped the run. run_dir={config.run_dir} goes on with it.")
    except Exception as error:
        plain = isinstance(error, UserError | RunFailed)
        outcome = error if plain else RunFailed(describe(error))
    sys.stdout.flush()
    pipe.send(outcome)


def _exit_with_caller(pid: int) -> None:
    while os.getppid() == pid:
        time.sleep(0.2)
    os._exit(1)
