"""Whether the user's code and environment still compute what a run's weights were trained with.

A run records its own modules and variables. A checkpoint holds the losses of one fixed batch. Only
when something in the record has changed are these losses computed again and compared.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain.config import Config, notebook, secrets
from isotrain.errors import UserError
from isotrain.launch.console import log
from isotrain.runs import migrate, provenance, resume
from isotrain.runs.folder import RunFolder

if TYPE_CHECKING:
    from isotrain.launch.ranks import Ranks
    from isotrain.runs.job import Job

Measure = Callable[[], dict[str, float]]  # by "train/NAME" and "eval/NAME"; all ranks call it


def edits(folder: RunFolder) -> list[str]:
    """The run's modules and variables that have other content now. It imports nothing."""
    summary = folder.summary
    if "code" not in summary:
        return migrate.edited_modules(folder.path, provenance.find_module)
    variables = summary.get("environment", {})
    changed = [name for name, then in variables.items() if not secrets.is_unchanged(name, then)]
    return provenance.edited_modules(summary["code"]) + [f"${name}" for name in changed]


def warn_of_edits(folder: RunFolder) -> None:
    """For the commands that cannot try what the model computes."""
    if changed := edits(folder):
        log.warning(_untried(folder, changed))


def check(job: "Job", ranks: "Ranks", measure: Measure | None, only_eval: bool = False) -> None:
    """On every rank, with `job.checkpoint` loaded. Without `measure`, it only names edits."""
    from isotrain.checkpoint import read_meta

    folder, source = job.folder, job.checkpoint
    changed = ranks.gather([*edits(folder), *job.moved] if ranks.rank == 0 else [])[0]
    if not (source and (changed or notebook.targets_in(job.config))):
        return
    meta = read_meta(source) if source.is_dir() else {}
    # A branch's first checkpoint is its parent's, and was computed under another config.
    is_own = meta.get("step") != folder.summary.get("parent", {}).get("step")
    stored = meta.get("fixed_batch") if is_own and measure else None
    if not (stored and measure):
        if changed:
            log.warning(_untried(folder, changed))
        return
    then, now = stored["losses"], measure()
    # Another device draws other dropout masks.
    in_training = stored["device"] == job.device and not only_eval
    modes = {name.rpartition("/")[0] for name in then} & {name.rpartition("/")[0] for name in now}
    names = {name for name in then | now if name.rpartition("/")[0] in modes}
    names = {name for name in names if name.startswith("eval/") or in_training}
    then, now = (dict.fromkeys(names, 0.0) | losses for losses in (then, now))  # a term may be new
    tolerance, what = job.config.loss_tolerance, ", ".join(changed or ["__main__"])
    for name in sorted(names):
        if not math.isclose(now[name], then[name], rel_tol=tolerance, abs_tol=tolerance / 1000):
            raise UserError(
                f"{what} changed what the model computes: on a fixed batch, its {name} was "
                f"{then[name]:.7g} and is now {now[name]:.7g}.\nUndo the edit; the copy is in "
                f"{folder.path / 'code'}. Or go on with it as a new run: "
                + resume.branch_command(folder.path)
            )
    steering = {"optimizer": job.config.optimizer, "scheduler": job.config.scheduler}
    unseen = provenance.defining_files(steering | {"loop": job.config.loop}).intersection(changed)
    if unseen and not only_eval:
        log.warning(
            f"{_untried(folder, sorted(unseen))} If it now trains otherwise, make a branch."
        )
    elif changed and names:
        log.info(f"Changed since the run began: {what}. The model's losses are the same.")
    elif changed:
        log.warning(_untried(folder, changed))


def record(job: "Job", ranks: "Ranks", step: int) -> None:
    """When training starts or goes on. Edited modules go into code-STEP/, beside the first copy."""
    if ranks.rank == 0:
        folder, modules = job.folder, provenance.own_modules(job.config)
        summary = folder.summary
        then = summary.get("code", {}) if step else {}
        now = _digests(modules)
        provenance.copy_modules({p: modules[p] for p in now if p not in then}, folder.path / "code")
        edited = {path: modules[path] for path in now if then.get(path, now[path]) != now[path]}
        provenance.copy_modules(edited, folder.path / f"code-{step}")
        variables = {name: secrets.digest(name) for name in secrets.variables(_built(job.config))}
        folder.update_summary({"code": then | now, "environment": variables})


def for_checkpoint(job: "Job", ranks: "Ranks", measure: Measure) -> dict[str, Any]:
    """What to add to a checkpoint's meta. Also records the modules that were imported late."""
    config, is_needed = job.config, False
    if ranks.rank == 0:
        code = job.folder.summary.get("code", {})
        if late := {p: f for p, f in provenance.own_modules(config).items() if p not in code}:
            provenance.copy_modules(late, job.folder.path / "code")
            job.folder.update_summary({"code": (code := code | _digests(late))})
        is_needed = bool(code or config.interpolations or notebook.targets_in(config))
    if not ranks.gather(is_needed)[0]:
        return {}
    losses = {name: value for name, value in measure().items() if math.isfinite(value)}
    return {"fixed_batch": {"device": job.device, "losses": losses}}


def untestable_changes(folder: RunFolder, config: Config) -> list[str]:
    """Variables that steer training, where the model's losses cannot vouch for a new value."""
    steering = secrets.variables([config.optimizer, config.scheduler, config.project])
    return [f"{name}: another value" for name in edits(folder) if name[1:] in steering]


def _digests(modules: dict[str, Path]) -> dict[str, str]:
    return {path: provenance.digest(provenance.as_imported(file)) for path, file in modules.items()}


def _built(config: Config) -> list[Any]:
    return [config.model, config.data, config.optimizer, config.scheduler, config.project]


def _untried(folder: RunFolder, changed: list[str]) -> str:
    copy = Path(folder.path, "code")
    where = f" The run's copy is in {copy}." if copy.is_dir() else ""
    return f"Changed since {folder.path.name} was trained: {', '.join(changed)}.{where}"
