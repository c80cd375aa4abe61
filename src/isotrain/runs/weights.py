"""Which of a run's weights a command means, and the plain model that holds them."""

from pathlib import Path
from typing import Any, NamedTuple

from isotrain import build, checkpoint
from isotrain.checkpoint.weights import is_interim, load_plain
from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.runs.folder import RunFolder

FINAL = "model.safetensors"


class Weights(NamedTuple):
    source: Path  # a checkpoint, or the file of final weights
    step: int
    final: bool


def select_weights(folder: RunFolder, which: str | int) -> Weights:
    """`which` is last, best or a step. The last are the final ones, even without a checkpoint."""
    summary, file = folder.summary, folder.path / FINAL
    end = summary["step"] if summary.get("status") == "finished" else None
    try:
        source = checkpoint.select_checkpoint(folder.path, which)
        step = checkpoint.read_meta(source)["step"]
    except UserError:
        if not (end and which in ("last", end) and holds_final_weights(file)):
            raise
        return Weights(file, end, True)
    if end and which == "last" and step != end and holds_final_weights(file):
        return Weights(file, end, True)
    return Weights(source, step, step == end)


def initial_weights(source: Path) -> Path:
    """What `init_from` stands for. For a finished run, that is its final weights."""
    if source.is_dir() and RunFolder(source).summary.get("status") == "finished":
        return select_weights(RunFolder(source), "last").source
    return checkpoint.find_weights(source)


def holds_final_weights(file: Path) -> bool:
    """True also while a finished run is being made longer."""
    in_a_run = file.name == FINAL and (file.parent / "summary.json").exists()
    return in_a_run and file.exists() and not is_interim(file)


def plain_model(config: Config, folder: RunFolder, weights: Weights) -> Any:
    model = build.model(config, folder.read_json("data.json")["info"])
    load_plain(weights.source, model)
    return model.eval()
