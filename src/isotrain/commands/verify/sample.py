"""Which updates, and which validation samples, stand for the whole run."""

from collections.abc import Iterator

from torch import Tensor, nn

from isotrain import build
from isotrain.data.stream import Stream
from isotrain.launch.ranks import Ranks
from isotrain.runs.job import Job
from isotrain.training.batches import MicroBatch
from isotrain.zero.torch_internals import unsaved_buffers


def steps_to_try(first: int, length: int) -> list[int]:
    """The first few, and some from across the run, where a hook may have changed the model."""
    spread = (length // 3, 2 * length // 3, length)
    return sorted({*range(1, min(first, length) + 1), *filter(None, spread)})


def batch_of(job: Job, ranks: Ranks, step: int) -> list[MicroBatch]:
    if isinstance(job.data.train, Stream):  # reading far ahead could take as long as the run
        step = (step - 1) % max(1, len(job.data.train) // job.config.trainer.batch_size) + 1
    return next(build.batches(job.config, job.data, ranks, range(step - 1, step)))


def validation_sample(job: Job, ranks: Ranks) -> dict[str, Iterator[list[MicroBatch]]]:
    """Enough of each set to give each rank several micro-batches."""
    most = max(64, 7 * job.config.trainer.micro_batch_size)
    return build.validation_sets(job.config, job.data, ranks, most)


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Copies on the host, by name."""
    return {
        f"{path}.{name}".lstrip("."): buffer.detach().to("cpu", copy=True).contiguous()
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in unsaved_buffers(module)
    }
