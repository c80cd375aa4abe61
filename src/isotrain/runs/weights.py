"""Which of a run's weights a command means, and the plain model that holds them."""

import contextlib
import functools
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain import build, checkpoint
from isotrain.checkpoint import State, pickled, transfer
from isotrain.checkpoint.folder import saved_checkpoints
from isotrain.checkpoint.weights import is_interim, load_plain
from isotrain.config import Config, targets
from isotrain.data import load_tokenizer
from isotrain.errors import UserError
from isotrain.runs.folder import RunFolder

FINAL = "model.safetensors"


@dataclass(frozen=True)
class Weights:
    source: Path  # a checkpoint, or the file of final weights
    step: int
    final: bool


def select_weights(folder: RunFolder, which: str | int | None = None) -> Weights:
    """`which` is last, best or a step. By default: the final weights, or so far the last.

    A live run does not remove the checkpoint while the result is in use.
    """
    summary, file = folder.summary, folder.path / FINAL
    end = final = None
    if summary.get("status") == "finished":
        end, final = summary["step"], summary.get("final_step", summary["step"])
    if end is not None and which in (None, "last"):
        which = final if which is None else end
    lock = contextlib.ExitStack()
    try:
        source = lock.enter_context(
            checkpoint.holding(folder.path, "last" if which is None else which)
        )
    except UserError:
        step = summary.get("best_step") if which == "best" else which
        if final is None or str(step) != str(final) or not holds_final_weights(file):
            raise
        return Weights(file, final, True)  # they outlast their checkpoint
    step = checkpoint.read_meta(source)["step"]
    weights = Weights(source, step, step == final)
    weakref.finalize(weights, lock.close)
    return weights


_initial: list[Weights] = []  # held, since the workers read them later


def initial_weights(source: Path) -> Path:
    """What `init_from` stands for. For a finished run, that is its final weights."""
    if not ((source / "summary.json").exists() and saved_checkpoints(source)):
        return checkpoint.find_weights(source)
    _initial[:] = [select_weights(RunFolder(source))]
    return _initial[0].source


def load_initial(config: Config, source: Path | None, state: State, group: Any = None) -> None:
    """Fill `state` from init_from. `source` is what `initial_weights` found for it."""
    source = source or initial_weights(Path(str(config.init_from)))
    convert = getattr(state.model, "convert_weights", None)
    as_they_are = config.init_skip or config.init_rename or pickled.is_pickled(source)
    if convert and not as_they_are and (value_of := convert(source)):
        return transfer.fill_from(value_of, state)
    adapt = functools.partial(transfer.adapt, config.init_skip, config.init_rename or {})
    try:
        checkpoint.load_weights(source, state, group, adapt)
    except UserError as error:
        hint = " To take a part of them, see init_skip and init_rename." * ("not fit" in str(error))
        raise UserError(f"{error}{hint}") from None


def holds_final_weights(file: Path) -> bool:
    """True also while a finished run is being made longer."""
    in_a_run = file.name == FINAL and (file.parent / "summary.json").exists()
    return in_a_run and file.exists() and not is_interim(file)


def check_same_info(trained_on: dict[str, Any], info: dict[str, Any]) -> None:
    """Other data must have the vocabulary and the classes that the weights know."""
    for name, value in trained_on.items():
        if name != "seq_len" and (now := info.get(name)) != value:
            raise UserError(f"The run has {name}={value!r:.80}, but this data has {now!r:.80}.")


def injected_kwargs(config: Config, folder: RunFolder) -> dict[str, Any]:
    """What the run's model was built with. The data is read only if it asks for `val_data`."""
    info, saved = folder.read_json("data.json")["info"], folder.path / "tokenizer"
    asked = targets.filled_in(config.model, "model", build.injected_kwargs(info, ..., ...))
    names = {key.rpartition(".")[2] for key, value in asked.items() if value is ...}
    tokenizer = load_tokenizer(saved) if "tokenizer" in names and saved.exists() else None
    val_data = build.data(config).val if "val_data" in names else None
    return build.injected_kwargs(info, tokenizer, val_data)


def plain_model(config: Config, folder: RunFolder, weights: Weights) -> Any:
    model = build.model(config, injected_kwargs(config, folder))
    load_plain(weights.source, model)
    return model.eval()
