"""A sweep from start to end: open its folder, check its trials, run them, report."""

import contextlib
import functools
import itertools
import re
import signal
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml

from isotrain import paths
from isotrain.commands.branch import run_branch
from isotrain.commands.sweeping import snapshot
from isotrain.commands.sweeping.report import Report
from isotrain.commands.sweeping.space import MOST_PROBES, Settings, Space, label, read
from isotrain.commands.sweeping.sweep import Sweep, check_place, is_from_earlier_release
from isotrain.commands.sweeping.trial import Trial
from isotrain.config import Config
from isotrain.config.compose import compose
from isotrain.config.interpolations import relocate
from isotrain.errors import Interrupted, RunFailed, UserError
from isotrain.files import writing
from isotrain.launch import console, hardware
from isotrain.launch.console import log
from isotrain.runs import migrate, resume, trust
from isotrain.runs.folder import RunFolder
from isotrain.runs.naming import name_after


def run(overrides: Sequence[str], config_dir: str | None) -> None:
    hardware.configure_torch()
    console.setup(speaks=True)
    if hardware.launcher_size() is not None:
        raise UserError("A sweep starts its own workers. Run it without torchrun or accelerate.")
    files: snapshot.Files = {}
    for folder in reversed(paths.conf_folders(config_dir)):  # the first folder wins
        files |= snapshot.read(folder)
    with contextlib.ExitStack() as held:
        with tempfile.TemporaryDirectory() as scratch:
            settings, space = read(overrides, snapshot.write(files, Path(scratch, "live")))
            # A sweep's YAML is part of the command, so it is never kept.
            live = {name: text for name, text in files.items() if not re.match(r"sweep[./]", name)}
            path = settings.dir or _default_dir(settings, space, live, scratch)
            sweep = _open(RunFolder(path).path, settings, space, live, scratch, held)
        try:
            _run_trials(sweep)
        except (Interrupted, KeyboardInterrupt):
            log.info("Interrupted. The same command goes on.")
            raise


def _load(
    path: Path, settings: Settings, space: Space, live: snapshot.Files, scratch: str
) -> Sweep:
    """Options that were added to conf/ later are found too, so that a grid can grow by them."""
    kept = snapshot.read(path / "conf")
    for name in snapshot.edited(live, kept):
        trust.checked(yaml.safe_load(kept[name]), path / "conf" / name, kept[name])
    files = live | kept | _migrated(path)
    return Sweep(path, settings, space, snapshot.write(files, Path(tempfile.mkdtemp(dir=scratch))))


def _migrated(path: Path) -> snapshot.Files:
    """The files of a stored copy of conf/ that must change to keep the meaning that they had."""
    if not is_from_earlier_release(RunFolder(path).read_json("sweep.json")):
        return {}
    kept = snapshot.read(path / "conf")
    files = migrate.conf_files(kept).items()
    return {name: new for name, new in files if yaml.safe_load(new) != yaml.safe_load(kept[name])}


def _default_dir(settings: Settings, space: Space, live: snapshot.Files, scratch: str) -> Path:
    """The sweep that this command continues, or else a new folder named after the swept keys."""
    name = re.sub(r"[^\w.]", "", "_".join(sorted(space.keys)))[:80] or "sweep"
    path = Path()
    for number in itertools.count(1):
        if not (path := Path("sweeps", f"{name}-{number}").absolute()).exists():
            break
        with contextlib.suppress(UserError):  # another sweep, which these overrides do not fit
            check_place(path)
            sweep = _load(path, settings, space, live, scratch)
            # Who changes anything after a sweep has ended, even the layout, wants new results.
            changed = _edits_matter(sweep, live, scratch) or (
                sweep.saved and set(space.fixed) - set(sweep.saved["space"]["fixed"])
            )
            if (sweep.status == "running" or not changed) and not sweep.differences():
                break
    return path


def _edits_matter(sweep: Sweep, live: snapshot.Files, scratch: str) -> bool:
    """Whether today's conf/ gives other configs than the sweep's copy. An upgrade edits it too."""
    edited = snapshot.edited(live, snapshot.read(sweep.folder.path / "conf"))
    if sweep.status == "running" or sweep.parent or not edited:
        return False
    conf = snapshot.write(live, Path(tempfile.mkdtemp(dir=scratch)))
    for overrides in map(sweep.space.overrides, sweep.space.probes()):
        now, then = compose(overrides, conf=conf), sweep.config(overrides)
        if sweep.is_migrated:
            now = migrate.keep_defaults(now, then, overrides)
        changed = resume.changed_keys(relocate(now, then.run_dir), then)
        if not all(
            key.startswith(("interpolations.", "logger.", "trainer.sample_")) for key in changed
        ):
            return True
    return False


def _open(
    path: Path,
    settings: Settings,
    space: Space,
    live: snapshot.Files,
    scratch: str,
    held: contextlib.ExitStack,
) -> Sweep:
    check_place(path)
    if existed := path.exists():
        held.enter_context(RunFolder(path).locked())
    sweep = _load(path, settings, space, live, scratch)
    if changes := sweep.differences():
        raise UserError(
            f"{path} holds another sweep, and was left as it is:\n  "
            + "\n  ".join(changes)
            + "\nUndo these changes, or name a new sweep.dir."
        )
    if edited := snapshot.edited(live, snapshot.read(path / "conf")):
        names = ", ".join(edited[:5]) + f" and {len(edited) - 5} more" * (len(edited) > 5)
        log.warning(f"The sweep keeps its own copy of {names}, from before the edit.")
    if not space.intervals:
        sweep.fill_grid()
    for trial in sweep.trials:
        # After giving up, the cause may have been fixed.
        again = settings.retry or sweep.status == "failed"
        if trial.status == "failed" and again and not trial.other_code:
            trial.status, trial.error = "pending", None
    sweep.check_metric()
    _check(sweep)
    if not existed:  # only now, so that a mistake leaves no folder behind
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
        held.enter_context(RunFolder(path).locked())
    snapshot.write(migrated := _migrated(path), path / "conf", replace=True)
    sweep.status = "running"
    sweep.save()
    sweep.conf = snapshot.write(live, path / "conf")
    for content in (*live.values(), *migrated.values()):
        trust.record(content)
    (path / "logs").mkdir(exist_ok=True)
    return sweep


def _check(sweep: Sweep) -> None:
    """Check a small grid whole, and else a few points. The others are checked as they start."""
    space, configs = sweep.space, {}
    log.info("Checking the configs and the data.")
    whole = not space.intervals and len(sweep.trials) <= MOST_PROBES
    points = [] if whole else [(point, None) for point in space.probes()]
    known = [t for t in sweep.trials if whole or t.status == "finished" or t.waits][:MOST_PROBES]
    for point, trial in [*points, *((trial.point, trial) for trial in known)]:
        try:
            config = _config(sweep, trial) if trial else sweep.config(space.overrides(point))
        except UserError as error:
            raise UserError(f"With {label(point)}: {error}") from None
        configs[label(point)] = config
    monitors = {(config.checkpoint.monitor, config.checkpoint.mode) for config in configs.values()}
    if len(monitors) > 1 and sweep.objective.is_monitor and sweep.objective.rank_by == "best":
        raise UserError(
            "The trials differ in checkpoint.monitor or mode, so their best values cannot be "
            "compared. Add sweep.rank_by=last and a sweep.metric."
        )

    from isotrain.commands.sweeping import processes  # torch, which a misspelling need not wait for

    processes.preload()
    child = processes.start(processes.check, configs, sweep.settings.parallel)
    try:
        if problem := child.error():
            raise UserError(problem)
    finally:
        child.kill()


def _config(sweep: Sweep, trial: Trial) -> Config:
    config = relocate(sweep.config(sweep.space.overrides(trial.point)), trial.folder.path)
    name_after(config, [f"{k}={v}" for k, v in trial.point.items()], sweep.folder.path.name)
    if mirror := config.checkpoint.mirror:  # or a new trial would fetch an earlier one as itself
        config.checkpoint.mirror = f"{mirror.rstrip('/')}/{trial.folder.path.name}"
    config.cluster.wait, config.trainer.pause_at = True, sweep.next_rung(trial)
    return config


def _run_trials(sweep: Sweep) -> None:
    from isotrain.commands.sweeping.processes import start, train
    from isotrain.launch.signals import catching_signals, stop_requested
    from isotrain.launch.supervisor import Child, wait

    parallel, stopping, edited = sweep.settings.parallel, False, list[str]()
    launch: Callable[..., None] = train
    if sweep.parent:
        begin = functools.partial(run_branch, sweep.parent, checkpoint=str(sweep.start))
        launch = functools.partial(train, begin=begin)
    running: dict[int, tuple[Trial, Child]] = {}  # by slot

    def end(trial: Trial, error: str | None) -> None:
        if not stop_requested():  # or the signal may be the cause, and the trial will go on
            trial.error = error
            if error and trial.folder.summary.get("status") in ("running", "interrupted"):
                trial.folder.update_summary({"status": "failed", "error": error})
        sweep.refresh(trial)
        sweep.save()
        report.changed(trial)

    with Report(sweep) as report, catching_signals():
        try:
            while True:
                for slot in [slot for slot, (_, child) in running.items() if child.has_ended()]:
                    trial, child = running.pop(slot)
                    end(trial, child.error())
                    sweep.check_metric()
                if stop_requested() and not stopping:
                    stopping = True
                    report.say("Saving the running trials. Ctrl-C stops at once, without saving.")
                    hung_up = stop_requested() == signal.SIGHUP  # which leaves SLURM's jobs running
                    for _, child in running.values():
                        child.send_signal(signal.SIGHUP if hung_up else signal.SIGTERM)
                while len(running) < parallel and not (stop_requested() or sweep.is_hopeless()):
                    if (new := sweep.next_trial()) is None or (edited := sweep.edited_code()):
                        break
                    try:
                        config = _config(sweep, new)
                    except UserError as error:
                        end(new, str(error))
                        continue
                    slot = min(set(range(parallel)) - set(running))
                    output = sweep.folder.path / "logs" / f"{new.folder.path.name}.log"
                    overrides = sweep.space.overrides(new.point)
                    running[slot] = new, start(launch, config, overrides, output, slot, parallel)
                    new.status = "running"
                    report.changed(new)
                if not running:
                    break
                wait([child for _, child in running.values()], timeout=0.5)
                report.tick()
        finally:
            for trial, child in running.values():
                child.kill()
                sweep.refresh(trial)
    if stop_requested():
        raise Interrupted(stop_requested())
    if edited:
        raise UserError(
            f"{', '.join(edited)} changed during the sweep, so further trials could not be ranked "
            "with the earlier ones. Undo the edit and repeat the command, or name a new sweep.dir."
        )
    sweep.status = "failed" if sweep.is_hopeless() else "finished"
    sweep.save()
    if sweep.status == "failed":
        failed = [trial for trial in sweep.trials if trial.status == "failed"]
        raise RunFailed(
            f"{len(failed)} trial(s) failed and none finished, so the sweep stopped (see "
            f"sweep.give_up_after). The same command tries them again. Trial {failed[0].number}, "
            f"{label(failed[0].point)}:\n{failed[0].error}"
        )
