"""A job: a config with all that was derived filled in, and the hardware to run it on."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain.config import Config, targets
from isotrain.config.direction import mode_of
from isotrain.config.request import deriving
from isotrain.config.schema import check_warmup
from isotrain.errors import UserError
from isotrain.launch import hardware
from isotrain.runs import resume
from isotrain.runs.folder import RunFolder

# torch takes seconds to import, so it waits until the checks that need none have passed.
if TYPE_CHECKING:
    from isotrain.data import Data
    from isotrain.launch.ranks import Ranks


@dataclass
class Job:
    """All that a worker is told."""

    config: Config
    device: str
    num_processes: int
    checkpoint: Path | None = None  # where to continue from
    notes: list[str] = field(default_factory=list)  # what `auto` chose, for the log
    init_from: Path | None = None  # the checkpoint or file that `config.init_from` stands for
    moved: list[str] = field(default_factory=list)  # the model's paths that changed on resume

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
    def injected_kwargs(self) -> dict[str, Any]:
        from isotrain import build

        return build.injected_kwargs(self.data.info, self.data.tokenizer, self.data.val)

    def __reduce__(self) -> tuple[Any, ...]:
        # A forked worker inherits the data; any other builds it again, from the cache.
        return type(self), tuple(getattr(self, known.name) for known in fields(self))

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


def prepare(job: Job, saved: Config | None = None, fetch: bool = False) -> Job:
    """Check the request against constructors and data, and derive what follows from it.

    A `saved` run keeps what it derived. With `fetch`, pretrained weights are downloaded. It needs
    no hardware.
    """
    import torch

    from isotrain import build
    from isotrain.runs import initial, length

    if hardware.launcher_size() is None:
        torch.set_num_threads(1)  # a parent that never starts torch's threads can fork
    config = job.config
    with deriving(config):
        if config.trainer.batch_size_per_process:
            config.trainer.batch_size = config.trainer.batch_size_per_process * job.num_processes
        if saved:
            resume.reuse(config, saved)
        trainer = config.trainer
        build.check_spelling(config)
        if config.checkpoint.mode == "auto" and not saved:
            mode_of(config.checkpoint.monitor, "checkpoint.mode")
        if fetch:
            is_settled = saved is not None and saved.model == config.model
            targets.derive(copy.deepcopy(config.model) if is_settled else config.model, "model")
        if config.init_from and not saved:
            job.init_from = initial.choose(config, lambda: job.data)
        length.set_length(trainer, _read_data(job, saved), saved.trainer if saved else None)
        length.set_warmup(config)
        targets.check(config.model, "model", injected=job.injected_kwargs)
        build.settle_micro_batches(config, job.data, job.injected_kwargs)
        hardware.check_launcher_settings(config, job.num_processes)
        if trainer.smoke_test:
            length.shrink_for_smoke_test(config)
    check_warmup(config)
    job.notes += length.describe_order(trainer, job.data)
    return job


def _read_data(job: Job, saved: Config | None) -> "Data":
    try:
        return job.data
    except UserError as error:
        folder = job.folder if saved and job.config.run_dir else None
        if not (folder and folder.is_from_earlier_revision and folder.summary.get("step")):
            raise
        raise UserError(
            f"{error}\nThis run began under an earlier release, which may have misread the data. "
            f"Mend it, and go on with: {resume.branch_command(folder.path)}"
        ) from None
