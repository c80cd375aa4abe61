"""One wandb run, as a `Logger`. It never prompts, and its failures never end training."""

import contextlib
import inspect
import logging
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from isotrain import checkpoint
from isotrain.config import Config, secrets
from isotrain.config.schema import LoggerConfig
from isotrain.errors import UserError, one_line, suggest
from isotrain.runs.folder import RunFolder
from isotrain.runs.weights import select_weights
from isotrain.tracking.media import file_name
from isotrain.tracking.metrics import read_rows
from isotrain.training.reports import Media, Table

log = logging.getLogger(__name__)

INIT_TIMEOUT = 8  # seconds for the server to answer, before the run goes offline
FINISH_TIMEOUT = 30  # seconds for the last uploads, while the GPUs are still held
FINISH_TIMEOUT_WITH_WEIGHTS = 600
_EXIT_CODES = {"finished": 0, "failed": 1}  # any other status is wandb's 255, for a killed run


def check_arguments(settings: LoggerConfig) -> None:
    if given := [k for k in settings.wandb_arguments if k not in ("job_type", "notes")]:
        import wandb

        known = inspect.signature(wandb.init).parameters.keys() - {"config"}
        for name in (name for name in given if name not in known):
            hint = suggest(name, [*known, "artifacts"], only_near=True)
            raise UserError(f"logger.{name} is neither a `_target_` nor for wandb.init. {hint}")


def _why_offline(mode: str | None) -> str | None:
    import wandb
    from wandb.sdk.wandb_setup import singleton  # `wandb.setup` would start its service already

    settings = singleton().settings
    if (mode or settings.mode) in ("offline", "dryrun"):
        return "as logger.mode asked" if mode else "as WANDB_MODE or `wandb offline` asked"
    try:
        if (mode or settings.mode) == "disabled" or wandb.login(prompt=False, verify=False):
            return None
    except wandb.errors.Error as error:
        return f"because its key is not usable ({one_line(error)})"
    return f"because it has no key for {settings.base_url} (`wandb login` stores one)"


class WandbRun:
    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder, self._config = folder, config
        self._run: Any = None
        self._forced: dict[str, Any] = {}  # arguments of wandb.init that beat the config's
        # The last step up to which wandb is known to have every row.
        self._receipt = f"wandb/delivered-{file_name(str(folder.summary['id']))}.json"
        os.environ.setdefault("WANDB_SILENT", "true")  # or it would ask the server whom to greet
        # wandb records the command, which it reads from here whenever it sends its settings.
        names = secrets.variables(config.plain())
        sys.argv[1:] = [secrets.masked_text(word, names) for word in sys.argv[1:]]
        # Under `wandb agent`, wandb takes the id from here alone.
        if os.environ.get("WANDB_RUN_ID"):
            os.environ["WANDB_RUN_ID"] = folder.summary["id"]
        try:
            self._start()
        except Exception as error:
            log.warning(f"wandb failed, and the run goes on without it: {one_line(error)}")

    def _start(self) -> None:
        import wandb

        mode = self._config.logger.others.get("mode")
        if not (offline := _why_offline(mode)):
            insists = (mode or os.environ.get("WANDB_MODE")) == "online"
            waits = insists or "WANDB_INIT_TIMEOUT" in os.environ
            try:
                self._init({} if waits else {"init_timeout": INIT_TIMEOUT})
            except wandb.errors.CommError as error:
                if insists:
                    raise
                offline = f"because its server did not take the run ({one_line(error)})"
        if offline:
            os.environ["WANDB_MODE"] = "offline"
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            wandb.teardown()  # so that it reads them
            self._forced = {"mode": "offline"}
            self._init({})
            log.info(f"wandb is offline, {offline}. To upload this run: {self._sync_command}")
        elif self._run and self._run.url:
            log.info(f"wandb: {self._run.url}")
        self._log_missing_rows()

    def _log_missing_rows(self) -> None:
        """Those of metrics.jsonl that a kill kept from wandb, or that a branch began with."""
        first = self._folder.read_json(self._receipt).get("step", -1) + 1
        if self._run.resumed:  # the server's last step may lack its second row
            first = max(first, self._run.summary.get("step", 0))
        for row in read_rows(self._folder.path / "metrics.jsonl"):
            if row["step"] >= first:
                self._run.log({name: value for name, value in row.items() if value is not None})

    def _init(self, settings: dict[str, Any]) -> None:
        import wandb

        own = self._config.logger
        # wandb reads its variables for what is left out.
        given = {key: getattr(own, key) for key in ("project", "entity", "name", "group", "tags")}
        given = {key: value for key, value in given.items() if value}
        given |= {key: value for key, value in own.wandb_arguments.items() if value is not None}
        if not os.environ.get("WANDB_NAME"):
            given.setdefault("name", self._folder.path.name)
        limit = FINISH_TIMEOUT_WITH_WEIGHTS if own.artifacts else FINISH_TIMEOUT
        settings |= {"silent": True, "console": "off", "finish_timeout_raises": True}
        settings |= {} if "WANDB_FINISH_TIMEOUT" in os.environ else {"finish_timeout": limit}
        settings |= given.pop("settings", {})
        arguments = {"dir": self._folder.path, "resume": "allow", **given, **self._forced}
        identity = {"id": self._folder.summary["id"], "config": self._config.stored()}
        self._run = run = wandb.init(**arguments, **identity, settings=wandb.Settings(**settings))
        # wandb drops a `step=` that goes back, as it does after a resume.
        run.define_metric("*", step_metric="step")
        self._sync_command = shlex.join(["wandb", "sync", str(Path(run.dir).parent)])

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        if self._run is not None:
            self._run.log({"step": step, **metrics})

    def log_media(self, step: int, name: str, item: Media) -> None:
        if self._run is not None:
            import wandb

            if isinstance(item, str):
                item = Table(["step", "text"], [[step, item]])
            if isinstance(item, Table):
                shown = wandb.Table(item.columns, item.rows, allow_mixed_types=True)
            else:
                shown = wandb.Image(item)
            self.log(step, {f"media/{name}": shown})

    def finish(self, summary: dict[str, Any]) -> None:
        if self._run is None:
            return
        try:
            self._finish(summary)
        except Exception:
            # A SIGTERM to every process, as from scancel, ends wandb's own. Start another.
            self._init({"init_timeout": INIT_TIMEOUT})
            self._log_missing_rows()
            self._finish(summary)
            if self._run.offline:
                log.info(f"To upload the run's last rows: {self._sync_command}")

    def _finish(self, summary: dict[str, Any]) -> None:
        import wandb

        code = _EXIT_CODES.get(summary["status"], 255)
        try:
            self._run.summary.update(summary)
            if self._config.logger.artifacts and summary["status"] == "finished":
                self._upload_weights(summary)
            self._run.finish(exit_code=code)
            self._folder.write_json(self._receipt, {"step": summary["step"]})
        except TimeoutError:
            log.warning(f"wandb did not upload all in time. For the rest: {self._sync_command}")
        finally:
            # A worker ends without running exit handlers. wandb exits if its process was killed.
            with contextlib.suppress(Exception, SystemExit):
                wandb.teardown(code)

    def _upload_weights(self, summary: dict[str, Any]) -> None:
        """Versions of one artifact, with the aliases `best` and `final`."""
        run, folder = self._run, self._folder.path
        name, aliases = f"weights-{run.id}", ["final"]
        if summary.get("best_step") == summary.get("final_step", summary["step"]):
            aliases.append("best")
        elif summary.get("best_step") is not None:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:  # wandb copies the file
                file = Path(scratch, "model.safetensors")
                checkpoint.export(select_weights(self._folder, "best").source, file)
                run.log_artifact(str(file), name, "model", aliases=["best"])
        run.log_artifact(str(folder / "model.safetensors"), name, "model", aliases=aliases)
