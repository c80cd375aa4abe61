"""One wandb run. It never prompts, and its failures never end training."""

import contextlib
import logging
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


def has_key() -> bool:
    """wandb knows which server it uses, and where keys are kept."""
    import wandb

    return wandb.login(prompt=False, verify=False)


def _why_offline() -> str | None:
    import wandb
    from wandb.sdk.wandb_setup import singleton  # `wandb.setup` would start its service already

    settings = singleton().settings
    if settings.mode in ("offline", "dryrun"):
        return "as WANDB_MODE or `wandb offline` asked"
    try:
        if settings.mode == "disabled" or has_key():
            return None
    except wandb.errors.Error as error:
        return f"because its key is not usable ({_one_line(error)})"
    return f"because it has no key for {settings.base_url} (`wandb login` stores one)"


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


class WandbRun:
    def __init__(self, folder: Path, **settings: Any) -> None:
        """`settings` go to `wandb.init`. The same `id` continues the same run."""
        self._run: Any = None
        os.environ.setdefault("WANDB_SILENT", "true")  # or it would ask the server whom to greet
        with self._surviving():
            import wandb

            if offline := _why_offline():
                os.environ["WANDB_MODE"] = "offline"
                os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
                wandb.teardown()  # so that it reads them
            quiet = wandb.Settings(silent=True, console="off")
            self._run = wandb.init(dir=folder, resume="allow", settings=quiet, **settings)
            # wandb drops a `step=` that goes back, as it does after a resume.
            self._run.define_metric("*", step_metric="step")
            if offline:
                where = shlex.quote(str(Path(self._run.dir).parent))
                log.info(f"wandb is offline, {offline}. To upload this run: wandb sync {where}")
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
            reason = _one_line(error)
            log.warning(f"wandb failed, and the run goes on with metrics.jsonl alone: {reason}")
