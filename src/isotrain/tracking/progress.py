"""The progress bar."""

import sys
import time
from datetime import timedelta
from typing import Any

from isotrain.launch import debugger
from isotrain.launch.console import log, record_only


class Progress:
    """A bar with the time left on a terminal; one plain line per logged row elsewhere."""

    def __init__(self, done: int, total: int) -> None:
        self._first, self._total, self._began = done, total, time.monotonic()
        self._bar: Any = None
        if sys.stdout.isatty():
            from rich import progress

            self._bar = progress.Progress(
                progress.BarColumn(bar_width=None),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                progress.TextColumn("{task.description}", markup=False),
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("", total=total, completed=done)
            self._bar.start()
            debugger.before_prompt.append(self.close)

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.update(self._task, completed=step)

    def show(self, step: int, text: str) -> None:
        left = (time.monotonic() - self._began) / (step - self._first) * (self._total - step)
        line = f"step {step}/{self._total}  {text}  {timedelta(seconds=round(left))} left"
        if self._bar:
            self._bar.update(self._task, description=text)
            record_only(line)
        else:
            log.info(line)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
