"""`isotrain verify`: does the layout change *this* model's experiment?

A few updates from across the run are made in plain PyTorch. Each layout then repeats every
one of them from the plain run's state, so that rounding does not build up and a real fault stands
out. It also validates, and repeats the last update after a save and resume. For a loop of the
user's own, see loop.py.
"""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from isotrain.commands import command_parser
from isotrain.commands.resolve import resolve
from isotrain.config import Config, ShardingConfig
from isotrain.config.compose import compose
from isotrain.errors import Refused, RunFailed, UserError, headline
from isotrain.launch import console
from isotrain.runs.folder import rehearsal
from isotrain.runs.job import Job

if TYPE_CHECKING:
    from isotrain.commands.verify.compare import Differences

    Rows = dict[str, Differences | str | RunFailed]  # a text says why a row was not checked

COLUMNS = ("loss", "grad_norm", "weights", "buffers", "validation", "resumed")
RECUT = "other micro-batch size"
_LOOP_CAUSES = "Does the loop keep state outside trainer.state, or treat a shard as a whole tensor?"
EXACT = "one process / plain"  # with `exact`, the other layouts must equal this one
# (strategy, stage, processes, activation checkpointing)
SPREAD = [
    ("ddp", None, 1, False),
    ("ddp", None, 2, False),
    ("zero", 1, 2, False),
    ("zero", 2, 3, False),
    ("zero", 3, 2, False),
    ("zero", 3, 3, True),
    ("fsdp", None, 2, False),
]


def main(arguments: list[str]) -> None:
    parser = command_parser("verify")
    parser.add_argument(
        "--updates", type=int, default=3, help="how many of the first to try (default 3)"
    )
    parser.add_argument(
        "--fixed-micro-batch",
        action="store_true",
        help="for a loss that couples samples: take the micro-batch size as part of the experiment",
    )
    args = parser.parse_intermixed_args(arguments)
    if args.updates < 1:
        raise UserError("--updates must be 1 or more.")
    console.setup(speaks=True)
    with rehearsal(compose(args.overrides, args.config_dir)) as config:
        _verify(config, args.updates, recut=not args.fixed_micro_batch)


def _verify(config: Config, updates: int, recut: bool) -> None:
    import torch

    from isotrain import build

    # Dropout masks depend on the device type, so everything runs on one.
    gpus = torch.cuda.device_count() if config.device in ("auto", "cuda") else 0
    asked = 0 if config.num_processes == "auto" else config.num_processes
    config.device, most = ("cuda", gpus) if gpus > 1 else ("cpu", 4)
    config.num_processes = "auto"
    job = resolve(config)
    job.num_processes = min(asked or job.num_processes, most)
    # Validation and a resume are tried between two updates.
    job.config.trainer.max_steps = max(2, job.config.trainer.max_steps)
    with tempfile.TemporaryDirectory() as folder:
        if build.has_own_loop(job.config):
            rows = _against_one_process(job, Path(folder), updates, most)
        else:
            rows = _against_plain(job, Path(folder), updates, most, recut)
    _report(rows)


def _against_plain(job: Job, folder: Path, updates: int, most: int, recut: bool) -> "Rows":
    from isotrain.commands.verify.layout import repeat_updates
    from isotrain.commands.verify.plain import run_plain
    from isotrain.commands.verify.sample import steps_to_try

    steps = ", ".join(map(str, steps_to_try(updates, job.config.trainer.max_steps)))
    print(f"Comparing update(s) {steps} with plain PyTorch, on the {job.device}.", flush=True)
    alone = _variant(job, job.config.sharding, 1)
    plain = functools.partial(run_plain, folder=folder, updates=updates, recut=recut)
    repeat = functools.partial(repeat_updates, folder=folder, updates=updates)
    rows: Rows = {RECUT: alone.launch(plain)}
    if job.config.exact:
        rows[EXACT] = alone.launch(functools.partial(repeat, records=True))
    return rows | _each_layout(job, most, lambda _, layout: layout.launch(repeat))


def _against_one_process(job: Job, folder: Path, updates: int, most: int) -> "Rows":
    from isotrain.commands.verify.loop import compare_runs, run_loop

    last = min(updates + 1, job.config.trainer.max_steps)
    print(f"Comparing {last} updates of {job.config.loop} with one process, on the {job.device}.")
    run, reference = functools.partial(run_loop, last=last), folder / "one process"
    alone = _variant(job, job.config.sharding, 1)
    alone.launch(functools.partial(run, folder=reference, resumes=False))

    def compare(name: str, layout: Job) -> "Differences":
        layout.launch(functools.partial(run, folder=folder / name, resumes=True))
        return compare_runs(job, folder / name, reference)

    return _each_layout(job, most, compare)


def _each_layout(job: Job, most: int, compare: "Callable[[str, Job], Differences]") -> "Rows":
    rows: Rows = {}
    for name, layout in _layouts(job, most).items():
        try:
            rows[name] = compare(name, layout)
        except RunFailed as error:
            # A refusal keeps the promise, unless it is the user's own layout that is refused.
            keeps = isinstance(error, Refused) and layout is not job
            rows[name] = f"refused: {error}" if keeps else error
    return rows


def _variant(job: Job, sharding: ShardingConfig, processes: int, recompute: bool = False) -> Job:
    trainer = dataclasses.replace(
        job.config.trainer, activation_checkpointing=recompute, compile=False
    )
    config = dataclasses.replace(job.config, sharding=sharding, trainer=trainer)
    variant = Job(config, job.device, processes, init_from=job.init_from)
    variant.data = job.data
    return variant


def _layouts(job: Job, most: int) -> dict[str, Job]:
    from isotrain import sharding as strategies

    layouts = {"yours": job}
    for strategy, stage, processes, recompute in SPREAD:
        if not strategies.strategy(strategy).refusal(strategies.Needs(job.config.precision)):
            options: dict = {"strategy": strategy, "stage": stage, "chunk_size": "auto"}
            sharding = ShardingConfig(**options, offload=False, blocks=job.config.sharding.blocks)
            processes = min(processes, most)
            name = f"{strategy}{stage or ''} x {processes}" + ", recomputed" * recompute
            layouts[name] = _variant(job, sharding, processes, recompute)
    return layouts


def _report(rows: "Rows") -> None:
    print(f"\n{'layout':26}" + "".join(f"{name.replace('_', ' '):>11}" for name in COLUMNS))
    faults: dict[str, str] = {}
    failures = {name: row for name, row in rows.items() if isinstance(row, RunFailed)}
    measured = set()
    for name, row in rows.items():
        if isinstance(row, RunFailed):
            print(f"{name:26}  FAILS: {headline(str(row))}")
        elif isinstance(row, str):
            print(f"{name:26}  {row}")
        else:
            gaps = {column: getattr(row, column) for column in COLUMNS}
            measured |= {column for column, gap in gaps.items() if gap is not None}
            cells = "".join(f"{'-':>11}" if x is None else f"{x:11.1e}" for x in gaps.values())
            print(f"{name:26}{cells}  {'DIFFERS' if row.fault else 'ok'}")
            faults |= {name: row.fault} if row.fault else {}
    print("Largest relative differences; for weights, as a share of the update's typical size.")
    if not isinstance(rows.get(RECUT, ""), str):
        print(
            f"For '{RECUT}', any dropout and batch statistics were switched off. With them, "
            "another size is another experiment."
        )
    if EXACT in rows:
        print(f"The rows below '{EXACT}' are compared with that process, and must equal it.")
    unchecked = [name for name, row in rows.items() if isinstance(row, str)]
    unchecked += [] if "validation" in measured else ["validation, as there is no data for it"]
    if unchecked:
        print(f"Not checked: {'; '.join(unchecked)}.")
    problems = [f"The layout '{name}' does not run. {error}" for name, error in failures.items()][
        :1
    ]
    if faults:
        name, fault = next(iter(faults.items()))
        cause = _cause(faults) if RECUT in rows else f"{_cause(faults)} {_LOOP_CAUSES}"
        problems.append(f"The layout changes this experiment. With '{name}', {fault}.\n{cause}")
    if problems:
        raise RunFailed("\n".join(problems))
    print(f"The layout does not change this experiment{', as far as checked' * bool(unchecked)}.")


def _cause(faults: dict[str, str]) -> str:
    from isotrain.commands.verify.compare import AFTER_RESUME

    name, fault = next(iter(faults.items()))
    if fault.startswith(AFTER_RESUME):
        return (
            "Does the model or the optimizer keep state that a checkpoint lacks? Keep it in a "
            "saved buffer, or derive it from `step` in on_update."
        )
    if "ddp x 1" in faults and not faults["ddp x 1"].startswith(AFTER_RESUME):
        return (
            "Even a repeat differs. Does the model or the data draw from a generator of its own? "
            "The global ones of torch, NumPy and Python are seeded."
        )
    if list(faults) == ["yours"]:
        return "Only your own layout differs. Look at its sharding keys, and at trainer.compile."
    if name == RECUT:
        return (
            "Does the model return a mean? It must return sums, with their denominators in "
            "`counts`. If its loss couples samples on purpose, pass --fixed-micro-batch."
        )
    return "Does the model keep state between passes, or depend on the rank? See after_update."
