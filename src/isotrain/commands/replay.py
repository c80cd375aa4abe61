"""`isotrain replay`: run a stretch of a run again in a scratch folder, and compare the numbers."""

import contextlib
import math
import shutil
import sys
import tempfile
from pathlib import Path

from isotrain import checkpoint
from isotrain.build import check_spelling
from isotrain.checkpoint.folder import copy_for_branch
from isotrain.commands import command_parser
from isotrain.commands.train import start
from isotrain.errors import RunFailed, UserError
from isotrain.launch import console
from isotrain.paths import PACKAGE
from isotrain.runs import provenance, resume, trust
from isotrain.runs.folder import RunFolder
from isotrain.tracking.metrics import each_row

_COMPARED = ("train/loss", "val/loss")
_DRIFT = 10  # as many times the rounding of one loss may build up over a stretch


def main(arguments: list[str]) -> None:
    parser = command_parser("replay", takes_run=True)
    parser.description = f"{parser.description}. trainer.pause_at=N ends the stretch early."
    parser.add_argument("--checkpoint", help="the step to begin after (default: the run's start)")
    parser.add_argument("--code", choices=["stored", "current"], default="stored")
    args = parser.parse_intermixed_args(arguments)
    console.setup(speaks=True)
    run = RunFolder(args.run_dir)
    run.config(checked=False)  # says so if it is no run
    _check_trust(run)
    with tempfile.TemporaryDirectory(prefix="replay-") as scratch:
        again = RunFolder(Path(scratch, "run"))
        first = _copy_run(run, again, args.checkpoint)
        if args.code == "stored":
            _use_stored_code(run, first, Path(scratch, "code"))

        check_spelling(run.config())  # so that a missing module names this run's commit
        own = ["logger=none", "cluster=none", "checkpoint.mirror=null", *args.overrides]
        config = resume.reopen(again.config(), own, args.config_dir)
        end = min(_last_step(run), config.trainer.pause_at or math.inf)
        if end <= first:
            raise UserError(f"{run.path} has recorded nothing after step {first}.")
        config.trainer.pause_at = last = int(end)
        try:
            start(config, own)
        except RunFailed:
            if not _first_difference(run, again, first, _last_step(again)):
                raise
        if found := _first_difference(run, again, first, last):
            print("\n".join([f"The replay differs first at {found}.", *_suspects(run, again)]))
            sys.exit(1)
        how = "bit for bit" if _is_exact(run, again) else "to rounding"
        print(f"The numbers repeat {how}, from step {first + 1} to {last}.")


def _check_trust(run: RunFolder) -> None:
    for file in [run.path / "config.yaml", *run.path.glob("code*/**/*.py")]:
        if not trust.is_trusted(file.read_bytes()):
            raise UserError(
                f"{file} was not written by your isotrain, and a replay runs the run's code. "
                "If you have read it and trust it, add --trust."
            )


def _copy_run(run: RunFolder, again: RunFolder, which: str | None) -> int:
    """Make `again` the run as it stood at that checkpoint. Returns the checkpoint's step."""
    summary, step = run.summary, 0
    parent = summary.get("parent", {})
    began = max(parent.get("step", 0), summary.get("grew_at", 0))
    again.path.mkdir()
    if (which := which or str(began)) != "0":
        from_parent = which == str(parent.get("step"))
        with contextlib.ExitStack() as held:
            try:
                source = held.enter_context(checkpoint.holding(run.path, which))
            except UserError:
                if not (
                    from_parent and RunFolder(parent["path"]).summary.get("id") == parent["id"]
                ):
                    raise
                source = held.enter_context(checkpoint.holding(Path(parent["path"]), which))
            copy_for_branch(source, again.path, with_best=True)
            step = checkpoint.read_meta(source)["step"]
        shutil.copyfile(run.path / "metrics.jsonl", again.path / "metrics.jsonl")
    if step < began:
        raise UserError(
            f"Up to step {began}, {run.path} had another length or was its parent. "
            "Name a later --checkpoint."
        )
    # Without the digests of the code and the data, an edit shows in the numbers and is no refusal.
    kept = {key: summary[key] for key in ("parent", "init_from", "revision") if key in summary}
    facts = {"status": "interrupted", "step": step, "code": {}, "is_replay": True}
    again.write_json("summary.json", kept | facts)
    shutil.copyfile(run.path / "config.yaml", again.path / "config.yaml")
    if (run.path / "tokenizer").is_dir():
        shutil.copytree(run.path / "tokenizer", again.path / "tokenizer")
    return step


def _use_stored_code(run: RunFolder, step: int, folder: Path) -> None:
    """Put the modules as they were at `step` ahead of today's, for this process and its workers."""
    # What git ignored was not copied, and is taken as it is today.
    files = {path: provenance.find_module(path) for path in run.summary.get("code", {})}
    edits = {
        int(copy.name[5:]): copy for copy in run.path.glob("code-*/") if copy.name[5:].isdigit()
    }
    for copy in [run.path / "code", *(edits[at] for at in sorted(edits) if at <= step)]:
        files |= {str(file.relative_to(copy)): file for file in copy.rglob("*.py")}
    if "code" not in run.summary:
        console.log.warning("This run has no copy of its code, so today's is used.")
    if any(path.startswith("isotrain/") for path in files):  # a model in a checkout's engine
        shutil.copytree(PACKAGE, folder / "isotrain")
        sys.modules["isotrain"].__path__.insert(0, str(folder / "isotrain"))
    for path, file in files.items():
        if file and (folder / path).resolve().is_relative_to(folder.resolve()):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / path)
    sys.path.insert(0, str(folder))


def _last_step(run: RunFolder) -> int:
    files = (run.path / name for name in ("metrics.jsonl", "fingerprints.jsonl"))
    return max((row["step"] for file in files for row in each_row(file)), default=0)


def _fingerprints(run: RunFolder, first: int, last: int) -> dict[int, dict[str, str]]:
    rows = each_row(run.path / "fingerprints.jsonl")
    return {row["step"]: row["weights"] for row in rows if first < row["step"] <= last}


def _is_exact(run: RunFolder, again: RunFolder) -> bool:
    same = all(run.summary.get(key) == again.summary.get(key) for key in ("device", "processor"))
    return same and again.config().exact


def _first_difference(run: RunFolder, again: RunFolder, first: int, last: int) -> str | None:
    exact = _is_exact(run, again)
    tolerance = 0 if exact else _DRIFT * again.config().loss_tolerance
    weights = [_fingerprints(folder, first, last) if exact else {} for folder in (run, again)]
    then, now = (
        {(row["step"], name): row[name] for row in rows for name in _COMPARED if name in row}
        for rows in (each_row(folder.path / "metrics.jsonl") for folder in (run, again))
    )
    reached, compared = max([again.summary["step"], _last_step(again)]), 0
    for step in range(first + 1, last + 1):
        if step > reached:
            return f"update {step}, which it did not reach"
        old, new = (found.get(step) for found in weights)
        if old and new and (names := [n for n in old | new if old.get(n) != new.get(n)]):
            return f"update {step}, in {names[0]} ({len(names)} of {len(old)} parameters differ)"
        compared += bool(old and new)
        for key in {(step, name) for name in _COMPARED} & then.keys() & now.keys():
            a, b, compared = then[key], now[key], compared + 1
            if a != b and (None in (a, b) or not math.isclose(a, b, rel_tol=tolerance)):
                return f"update {step}: {key[1]} was {a}, and is now {b}"
    if last > first and not compared and again.summary.get("status") != "failed":
        raise UserError("The run has logged no loss in this stretch. Raise trainer.pause_at.")
    return None


def _suspects(run: RunFolder, again: RunFolder) -> list[str]:
    """What else differs between the two."""
    then, now = (
        {
            "data": folder.read_json("data.json").get("fingerprint"),
            **folder.summary.get("code", {}),
            **folder.summary.get("versions", {}),
        }
        for folder in (run, again)
    )
    changed = [name for name in then if now.get(name, then[name]) != then[name]]
    notes = [f"Changed since the run: {', '.join(changed)}."] * bool(changed)
    rounding = "Rounding on another layout also grows over a long stretch. exact=true has none."
    return notes + [rounding] * (not _is_exact(run, again))
