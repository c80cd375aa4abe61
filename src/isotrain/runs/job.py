"""A job: a config with all that was open filled in, and the hardware to run it on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain.config import Config, targets
from isotrain.config.schema import check_warmup
from isotrain.errors import UserError
from isotrain.launch import hardware
from isotrain.runs import resume
from isotrain.runs.folder import RunFolder

# torch takes seconds to import, so it waits until the checks that need none have passed.
if TYPE_CHECKING:
    from isotrain.data import Data
    from isotrain.launch.ranks import Ranks


# Goes up when wrong results are corrected, so that older runs hear of it: see runs/corrections.py.
REVISION = 2


@dataclass
class Job:
    """All that a worker is told."""

    config: Config
    device: str
    num_processes: int
    checkpoint: Path | None = None  # where to continue from
    notes: list[str] = field(default_factory=list)  # what `auto` chose, for the log
    revision: int = REVISION  # the one that the run began under
    init_from: Path | None = None  # the checkpoint or file that `config.init_from` stands for
    warnings: list[str] = field(default_factory=list)

    @property
    def folder(self) -> RunFolder:
        assert self.config.run_dir is not None
        return RunFolder(self.config.run_dir)

    @functools.cached_property
    def data(self) -> "Data":
        from isotrain import build
        from isotrain.training.exact import one_thread

        with one_thread(self.config):
            return build.data(self.config)

    @property
    def offered(self) -> dict[str, Any]:
        from isotrain import build

        return build.offered(self.data.info, self.data.tokenizer, self.data.val)

    def __reduce__(self) -> tuple[Any, ...]:
        # A forked worker inherits the data; any other builds it again, from the cache.
        return Job, tuple(getattr(self, known.name) for known in fields(self))

    def on_rank(self, function: Callable[["Job", "Ranks"], Any], ranks: "Ranks") -> Any:
        from isotrain.training.exact import kernels_for

        with kernels_for(self.config, self.device):
            return function(self, ranks)

    def launch(self, function: Callable[["Job", "Ranks"], Any], saves: bool = False) -> Any:
        """Call `function(job, ranks)` on fresh workers, and return rank 0's result."""
        from isotrain.launch.workers import launch

        limits = self.config.timeout, self.config.checkpoint.grace_period if saves else None
        return launch(
            functools.partial(self.on_rank, function), self.device, self.num_processes, *limits
        )


def prepare(job: Job, saved: Config | None = None) -> Job:
    """Check the config against constructors and data, and fill in lengths. Needs no hardware."""
    import torch

    from isotrain import build
    from isotrain.runs.length import describe_order, set_length, set_warmup, shrink_for_smoke_test
    from isotrain.runs.weights import initial_weights, other_alphabet

    if hardware.launcher_size() is None:
        torch.set_num_threads(1)  # a parent that never starts torch's threads can fork
    config = job.config
    trainer = config.trainer
    if trainer.batch_size_per_process:
        trainer.batch_size = trainer.batch_size_per_process * job.num_processes
    if saved:
        resume.inherit(config, saved)
    hardware.check_launcher_settings(config, job.num_processes)
    build.check_spelling(config)
    set_length(trainer, _read_data(job, saved))
    set_warmup(config)
    if trainer.smoke_test:
        shrink_for_smoke_test(config)
    check_warmup(config)
    job.notes += describe_order(trainer, job.data)
    targets.check(config.model, "model", offered=job.offered)
    if config.init_from and not saved:
        job.init_from = initial_weights(Path(config.init_from))
        job.warnings += other_alphabet(Path(config.init_from), job.data.tokenizer)
    return job


def _read_data(job: Job, saved: Config | None) -> "Data":
    try:
        return job.data
    except UserError as error:
        summary = job.folder.summary if saved and job.config.run_dir else {}
        if not summary.get("step") or summary.get("revision", 1) == REVISION:
            raise
        raise UserError(
            f"{error}\nThis run began under an earlier release, which may have misread the data. "
            f"Mend it, and go on with: {resume.branch_command(job.folder.path)}"
        ) from None
