"""What a run that began under an earlier revision should hear when it goes on."""

from torch.optim import Optimizer

from isotrain.runs.job import Job
from isotrain.training.contract import hook
from isotrain.training.ema import is_schedule_free
from isotrain.training.norms import norm_buffers
from isotrain.training.update import TrainState


def corrections(job: Job, state: TrainState) -> list[str]:
    """The corrections of wrong results that touch this run."""
    if job.revision >= 2:
        return []
    model, optimizer = state.sharded.model, state.sharded.inner
    name = type(optimizer).__name__
    hides_state = type(optimizer).state_dict is not Optimizer.state_dict
    touched = {
        "BatchNorm's and spectral norm's buffers are no longer averaged over the ranks: they move "
        "as in one process": any(map(norm_buffers, model.modules())),
        f"checkpoints hold all of {name}'s state. Earlier ones lack what only its state_dict() "
        "reaches, so that part starts afresh from them": hides_state,
        f"the weights that are evaluated and exported are those of {name}.eval()": (
            is_schedule_free(optimizer)
        ),
        "under sharding=fsdp, what on_update thaws or assigns to `.data` takes effect": (
            job.config.sharding.strategy == "fsdp" and hook(model, "on_update") is not None
        ),
        "weights that the model rescales in eval mode are restored before a save. An earlier "
        "checkpoint that followed an evaluation holds them rescaled": any(
            hasattr(module, "layers_are_rescaled") for module in model.modules()
        ),
    }
    return [f"Since this run began: {what}." for what, applies in touched.items() if applies]
