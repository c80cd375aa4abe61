"""One wandb run. It never prompts, and its failures never end training."""

import contextlib
import logging
import netrc
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

log = logging.getLogger(__name__)


def has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC", Path.home() / ".netrc")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class WandbRun:
    def __init__(self, folder: Path, **settings: Any) -> None:
        """`settings` go to `wandb.init`. The same `id` continues the same run."""
        self._run: Any = None
        if not has_key() and os.environ.get("WANDB_MODE") != "disabled":
            os.environ["WANDB_MODE"] = "offline"
        if offline := os.environ.get("WANDB_MODE") == "offline":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self._surviving():
            import wandb

            quiet = wandb.Settings(silent=True, console="off")
            self._run = wandb.init(dir=folder, resume="allow", settings=quiet, **settings)
            # wandb drops a `step=` that goes back, as it does after a resume.
            self._run.define_metric("*", step_metric="step")
            if offline:
                where = shlex.quote(str(Path(self._run.dir).parent))
                log.info(f"wandb is offline. To upload this run: wandb sync {where}")
            elif self._run.url:
                log.info(f"wandb: {self._run.url}")

    def log(self, row: dict[str, Any]) -> None:
        if self._run is not None:
            with self._surviving():
                self._run.log(row)

    def finish(self, summary: dict[str, Any]) -> None:
        if self._run is not None:
            with self._surviving():
                import wandb

                code = int(summary["status"] == "failed")
                self._run.summary.update(summary)
                self._run.finish(exit_code=code)
                wandb.teardown(code)  # a worker ends without running exit handlers

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            reason = " ".join(str(error).split())[:200] or type(error).__name__
            log.warning(f"wandb failed, and the run goes on with metrics.jsonl alone: {reason}")
