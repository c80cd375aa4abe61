"""Whether a run goes on after a fault, and on which layout. Going on is an ordinary resume."""

import dataclasses
from typing import Any

from isotrain.config import Config, flatten
from isotrain.config.request import deriving, request_of
from isotrain.errors import Fault, OutOfMemory, Refused, RunFailed, UserError, headline
from isotrain.launch.console import log
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import Job

_WORTH_A_RESTART = 0.9  # of the memory that did not fit


def restart_after(failure: RunFailed, job: Job, launch: str) -> None:
    """Record a restart and its layout, or raise. `launch` names the command that is running."""
    folder, limit = job.folder, job.config.max_restarts
    earlier = folder.summary.get("restarts", [])
    ours = _since_checkpoint(folder, launch)
    was: Any = ours[-1].get("left") if ours else None
    now = _layout_of(job.config)
    moved_to_zero = was and was["sharding.strategy"] != now["sharding.strategy"]
    facts: dict[str, Any] = {}
    if isinstance(failure, Refused) and moved_to_zero:  # which this loop or model cannot take
        layout, facts = was, {"zero_refused": True}
    elif not (limit and isinstance(failure, Fault)):
        raise failure
    elif isinstance(failure, OutOfMemory):
        refused = any("zero_refused" in restart for restart in earlier)
        layout, facts = _leaner(job, failure, refused), {"left": now}
    elif restarts_in_a_row(folder, launch) < limit:
        layout = now
    else:
        raise RunFailed(f"{failure}\nGave up after max_restarts={limit} with no new checkpoint.")
    change = " ".join(f"{key}={value}" for key, value in layout.items() if value != now[key])
    if change:
        facts["change"] = change = change.lower().replace("=none", "=null")
        folder.update_summary({"layout": layout, "layout_asked": _asked(job.config)})
    step = record(job, headline(str(failure)), launch, **facts)
    said = headline(str(failure)) if change else failure
    log.warning(f"{said}\nRestarting after update {step}{f' with {change}' if change else ''}.")


def record(job: Job, cause: str, launch: str, **facts: Any) -> int:
    restart = {"step": _saved_step(job.folder), "cause": cause, **facts, "launch": launch}
    job.folder.update_summary({"restarts": [*job.folder.summary.get("restarts", []), restart]})
    return restart["step"]


def restarts_in_a_row(folder: RunFolder, launch: str) -> int:
    """Changes of the layout do not count: there are only so many."""
    return sum("change" not in restart for restart in _since_checkpoint(folder, launch))


def use_layout_that_worked(job: Job) -> None:
    """Unless the user has since asked for another."""
    config, summary = job.config, job.folder.summary
    if summary.get("layout_asked") == _asked(config) and summary["layout"] != _layout_of(config):
        with deriving(config):
            for key, value in summary["layout"].items():
                section, name = key.split(".")
                setattr(getattr(config, section), name, value)
        job.folder.write_config(config)
        log.info("The layout is a leaner one than was asked for, which ran out of memory.")


def _since_checkpoint(folder: RunFolder, launch: str) -> list[dict[str, Any]]:
    now = _saved_step(folder), launch
    return [r for r in folder.summary.get("restarts", []) if (r["step"], r["launch"]) == now]


def _saved_step(folder: RunFolder) -> int:
    from isotrain.checkpoint import find_checkpoint, read_meta

    return read_meta(found)["step"] if (found := find_checkpoint(folder.path)) else 0


def _layout_of(config: Config) -> dict[str, Any]:
    return flatten({"sharding": dataclasses.asdict(config.sharding)}) | {
        "trainer.micro_batch_size": config.trainer.micro_batch_size,
        "trainer.activation_checkpointing": config.trainer.activation_checkpointing,
    }


def _asked(config: Config) -> dict[str, Any]:
    request = request_of(config)
    return _layout_of(request) | {"device": request.device, "processes": request.num_processes}


def _leaner(job: Job, failure: OutOfMemory, zero_refused: bool) -> dict[str, Any]:
    """The fastest layout that gives up nothing saved so far, and should need clearly less."""
    from isotrain.commands.planning.choose import Chooser
    from isotrain.launch.failures import memory_advice

    try:
        chooser = Chooser(job)
        estimator, now = next(chooser.estimators()), chooser.configured()
        matters = job.folder.summary.get("micro_batch_matters")
        if matters is False and "traced" in str(chooser.empty.survey[1]):
            chooser.empty.survey = chooser.empty.survey[0], None  # the run itself has tried it
        layouts = chooser.layouts(estimator)
    except (UserError, RuntimeError, MemoryError) as error:
        raise RunFailed(f"{failure}\nNo other layout could be planned: {error}") from None

    def is_leaner(new: Any) -> bool:
        helps = job.num_processes > 1 or new.offload
        higher = helps and now.name != "fsdp" and (new.stage or 0) > (now.stage or 0)
        return (
            new != now
            and (new.name == now.name or (higher and not zero_refused))
            and (now.micro_batch_size if matters else 1)
            <= new.micro_batch_size
            <= now.micro_batch_size
            and new.recompute >= now.recompute
            and now.offload <= new.offload <= (now.offload or "CUDA" in str(failure))
        )

    if not (leaner := list(filter(is_leaner, layouts))):
        fixed = now.micro_batch_size > 1
        stays = " A smaller trainer.micro_batch_size would be another experiment." * fixed
        advice = memory_advice(["sharding=auto", "a smaller trainer.micro_batch_size"])
        raise RunFailed(f"{headline(str(failure))}\nNo leaner layout is left.{stays}\n{advice}")
    enough = _WORTH_A_RESTART * estimator.estimate(now).total
    new = next((x for x in leaner if estimator.estimate(x).total <= enough), leaner[0])
    layout = _layout_of(job.config) | {"trainer.activation_checkpointing": new.recompute}
    if new.micro_batch_size != now.micro_batch_size:
        layout["trainer.micro_batch_size"] = new.micro_batch_size
    if (new.name, new.offload) != (now.name, now.offload):
        layout["sharding.chunk_size"] = layout["sharding.chunk_size"] or "auto"
        layout |= {"sharding.strategy": "zero", "sharding.stage": new.stage}
        layout["sharding.offload"] = new.offload
    return layout
