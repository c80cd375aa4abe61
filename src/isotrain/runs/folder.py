"""The folder that a run writes: who may write to it, and what it remembers. Imports no torch."""

import contextlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from isotrain.config import Config, load_config, secrets, targets
from isotrain.config.interpolations import fresh_run_dir, relocate, uses_run_dir
from isotrain.config.request import derived_values, request_of, with_derived, with_values
from isotrain.errors import UserError
from isotrain.files import DRAFT, replacing
from isotrain.runs import migrate, trust


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.log = self.path / "train.log"

    @classmethod
    def fresh(cls) -> "RunFolder":
        return cls(fresh_run_dir())

    def check_writable(self) -> None:
        """Refuse a place that is no run's to take, without creating anything."""
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            why = "is read-only" if nearest.is_dir() else "is a file"
            raise UserError(f"run_dir={self.path} cannot be written: {nearest} {why}.")
        if nearest == self.path and self.saved_config(checked=False) is None:
            ours = (".lock", f"config.yaml{DRAFT}", "cluster", ".DS_Store", "lost+found")
            hydras = (".hydra", "train.log", "hydra_app.log")
            if others := sorted(set(os.listdir(self.path)) - {*ours, *hydras}):
                raise UserError(
                    f"run_dir={self.path} is not a run, and holds other files ({others[0]}). "
                    "Name a new or empty folder."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The kernel drops the lock when a run is killed."""
        # A soft lock would outlive a kill, and then block the resume.
        lock = FileLock(self.path / ".lock", fallback_to_soft=False, preserve_lock_file=True)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)  # a run that was just killed takes a moment to go
        except Timeout:
            raise UserError(f"{self.path} is in use by a run that is still going.") from None
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be locked ({error.strerror}). "
                "Put run_dir on a writable disk that is mounted with flock."
            ) from None
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def starting(self, held: contextlib.ExitStack) -> Iterator[None]:
        """Lock the folder until `held` closes. If the block fails, a new folder is removed."""
        missing = self._missing()
        held.enter_context(self.locked())
        try:
            yield
        except BaseException:
            self._remove(missing)
            raise

    @contextlib.contextmanager
    def temporarily(self) -> Iterator[None]:
        """Let the folder exist during a check, so that constructors can write to `${run_dir}`."""
        missing = self._missing()
        with self.locked() if missing else contextlib.nullcontext():
            try:
                yield
            finally:
                self._remove(missing)

    def _missing(self) -> list[Path]:
        return [path for path in (self.path, *self.path.parents) if not path.exists()]

    def _remove(self, made: list[Path]) -> None:
        if made and not (self.path / "config.yaml").exists():
            shutil.rmtree(self.path, ignore_errors=True)
            with contextlib.suppress(OSError):  # another run has moved in beside it
                for parent in made[1:]:
                    parent.rmdir()

    def saved_config(self, checked: bool = True) -> Config | None:
        """With all that was derived. One that is not `checked` for trust must build nothing."""
        file = self.path / "config.yaml"
        try:
            values = yaml.safe_load(content := file.read_bytes()) if file.is_file() else None
        except (yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
        if not isinstance(values, dict) or not {"format", "choices"} <= values.keys():
            return None
        if (version := values.pop("format")) not in (1, migrate.FORMAT):
            raise UserError(
                f"{file} has format {version}; this version reads up to {migrate.FORMAT}."
            )
        if checked:
            commit, copy = self.summary.get("git_commit"), self.path / "code"
            targets.where_code_was.set(
                f" {self.path.name} was made at commit {commit}." * bool(commit)
                + f" Its copy of the code is in {copy}." * copy.is_dir()
            )
        if checked and not trust.is_trusted(content):
            templates = {"interpolations": values.pop("interpolations", {})}
            values = trust.checked(secrets.without_environment(values) | templates, file)
            trust.checked(with_values(values, values.get("derived", {})), file)
        if version == 1:
            load_config(values)  # names what is wrong with a damaged one
            values, derived = migrate.stored_config(values, self.path)
        else:
            derived = values.pop("derived", {})
        return relocate(with_derived(values, derived), self.path)

    def config(self, checked: bool = True) -> Config:
        if config := self.saved_config(checked):
            return config
        raise UserError(f"{self.path} is not a run folder: it has no run's config.yaml.")

    def request(self) -> Config:
        return request_of(self.config())

    @property
    def is_from_earlier_revision(self) -> bool:
        return bool(self.summary) and self.summary.get("revision", 1) < migrate.REVISION

    def write_config(self, config: Config) -> None:
        values = {"format": migrate.FORMAT, **request_of(config).stored()}
        values["derived"] = secrets.masked(derived_values(config))
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        trust.record(text.encode())
        self.write("config.yaml", text)

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.path / name} is damaged: {error}.") from None

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        self.write(name, json.dumps(values, indent=2) + "\n")

    @property
    def summary(self) -> dict[str, Any]:
        return self.read_json("summary.json")

    def result(self, max_steps: int) -> dict[str, Any] | None:
        """The summary, if the run has finished at this length. Making it longer keeps that one."""
        for summary in (self.summary, self.summary.get("earlier_result", {})):
            ended = summary.get("stopped_early") or summary.get("step", 0) >= max_steps
            if summary.get("status") == "finished" and ended:
                return summary
        return None

    def is_paused(self, config: Config) -> bool:
        """Whether the run waits at or beyond this config's trainer.pause_at."""
        summary, pause_at = self.summary, config.trainer.pause_at
        return summary.get("status") == "paused" and summary["step"] >= (pause_at or math.inf)

    def is_copy(self) -> bool:
        """Whether the run that this folder was copied from still lies where it was."""
        written_in = yaml.safe_load((self.path / "config.yaml").read_bytes()).get("run_dir")
        with contextlib.suppress(UserError, OSError, TypeError):
            original = RunFolder(written_in)
            return not original.path.samefile(self.path) and original.summary.get(
                "id"
            ) == self.summary.get("id")
        return False

    def record_failure(self, error: str) -> None:
        """A finished run that fails on its way to a greater length stays finished."""
        failed: dict[str, Any] = self.summary | {"status": "failed", "error": error}
        if earlier := failed.get("earlier_result"):
            failed = earlier | {
                "extension": {key: failed[key] for key in ("status", "step", "error")}
            }
        self.write_json("summary.json", failed)

    def failed_at_start(self) -> bool:
        """Such a run has nothing to protect from a corrected config."""
        metrics = self.path / "metrics.jsonl"
        logged = self.summary.get("step") or (metrics.exists() and metrics.stat().st_size)
        return self.summary.get("status") == "failed" and not logged

    def config_to_keep(self) -> Config | None:
        saved = self.saved_config()
        return None if saved and self.failed_at_start() else saved

    def update_summary(self, values: dict[str, Any], drop: str | None = None) -> None:
        summary = self.summary | values
        self.write_json("summary.json", {key: summary[key] for key in summary if key != drop})

    def write(self, name: str, text: str) -> None:
        with replacing(self.path / name) as draft:
            draft.write_text(text, encoding="utf-8")


def folder_for_checks(config: Config) -> contextlib.AbstractContextManager:
    """Wraps whatever builds the data or the model without starting the run."""
    needed = config.run_dir and uses_run_dir(config.interpolations)
    return RunFolder(str(config.run_dir)).temporarily() if needed else contextlib.nullcontext()


@contextlib.contextmanager
def rehearsal(config: Config) -> Iterator[Config]:
    """For `verify` and `plan`, whose constructors must not write into a run that exists."""
    with contextlib.ExitStack() as stack:
        if uses_run_dir(config.interpolations) and os.path.exists(str(config.run_dir)):
            config = relocate(config, stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(folder_for_checks(config))
        yield config
