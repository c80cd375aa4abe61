"""`checkpoint.mirror`: a copy of the run at an fsspec URL, from which it can go on.

A process of its own does the copying. So no store can stall the run, and the threads of a store's
client are not in the process that forks the workers.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from typing import Any

from isotrain.config import Config, secrets
from isotrain.config.interpolations import fresh_run_dir, relocate
from isotrain.errors import UserError
from isotrain.launch.console import log
from isotrain.runs.folder import RunFolder

_BRIEFLY = 15  # seconds that a run which can go on from its own folder waits for the store


class Mirror:
    """Enter it with the run's folder locked. It fetches the run, if the mirror is ahead."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._url = secrets.revealed(config.checkpoint.mirror, "checkpoint.mirror")
        self._name = f"The mirror {secrets.masked(config.checkpoint.mirror)}"
        self._folder, self._patience = folder, config.checkpoint.grace_period
        self._follower: subprocess.Popen | None = None
        self._before = set(folder.path.iterdir())
        self.fetched = self._was_empty = False

    def __enter__(self) -> "Mirror":
        if not self._url:
            return self
        folder = self._folder
        is_new = not (folder.summary or (folder.path / "checkpoints").exists())
        # A copy of a run's folder is about to get an id of its own.
        run_id = None if is_new else "" if folder.is_copy() else folder.summary.get("id", "")
        patience = self._patience if is_new else min(self._patience, _BRIEFLY)
        answer = _answer(_start("fetch", self._url, folder, patience, run_id))
        if answer.get("refused") or ("error" in answer and is_new):
            raise UserError(f"{self._name} {answer['error']}.")
        if answer.get("fetched"):
            self.fetched, self._was_empty = True, is_new
            log.info(f"{self._name} was ahead, and has been copied to {folder.path}.")
        return self

    def follow(self) -> None:
        """From now on, copy each new checkpoint. The folder must hold this run."""
        if self._url:
            folder = self._folder
            self._follower = _start(
                "follow", self._url, folder, self._patience, folder.summary["id"]
            )

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self._follower is None:
            if self._was_empty and isinstance(error, UserError):
                for path in set(self._folder.path.iterdir()) - self._before:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                raise UserError(
                    f"{self._name} holds a run that this command cannot go on with. Name another "
                    f"mirror, or use `isotrain resume URL`.\n{error}"
                ) from None
        elif fault := _answer(self._follower, "finish\n").get("error"):
            message = (
                f"{self._name} is behind the run: it {fault}. All is in {self._folder.path}, "
                "and `isotrain resume` on that folder copies the rest."
            )
            if error is None:
                raise UserError(message)
            log.warning(message)


def stored_config(url: str) -> Config:
    """That of the run in a mirror, for a new folder."""
    with tempfile.TemporaryDirectory() as path:
        if fault := _answer(_start("config", url, RunFolder(path), 120, None)).get("error"):
            raise UserError(f"{secrets.masked(url)} {fault}.")
        config = relocate(RunFolder(path).config(), fresh_run_dir())
    config.checkpoint.mirror = url
    return config


def _start(
    task: str, url: str, folder: RunFolder, patience: float, run_id: str | None
) -> subprocess.Popen:
    process = subprocess.Popen(
        [sys.executable, "-m", f"{__name__}.transfer"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # after Ctrl-C, it still has the last checkpoint to copy
    )
    # Not as arguments, where other users would see a URL's credentials.
    print(
        json.dumps([task, url, str(folder.path), patience, run_id]), file=process.stdin, flush=True
    )
    return process


def _answer(process: subprocess.Popen, last_words: str = "") -> dict[str, Any]:
    assert process.stdin and process.stdout
    with process:
        try:
            os.write(process.stdin.fileno(), last_words.encode())
            return json.loads(process.stdout.readline())
        except (BrokenPipeError, ValueError):
            return {"error": "lost the process that copies"}
        finally:
            process.kill()
