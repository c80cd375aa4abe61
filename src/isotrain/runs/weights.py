"""Which of a run's weights a command means, and the plain model that holds them."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from isotrain import build, checkpoint
from isotrain.checkpoint import State, transfer
from isotrain.checkpoint.weights import is_interim, load_plain
from isotrain.config import Config, targets
from isotrain.data import load_tokenizer
from isotrain.errors import UserError
from isotrain.runs.folder import RunFolder

FINAL = "model.safetensors"


class Weights(NamedTuple):
    source: Path  # a checkpoint, or the file of final weights
    step: int
    final: bool


def select_weights(folder: RunFolder, which: str | int | None = None) -> Weights:
    """`which` is last, best or a step. The last are the final ones, even without a checkpoint."""
    which = "last" if which is None else which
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


def load_initial(config: Config, source: Path | None, state: State, group: Any = None) -> None:
    """Fill `state` from init_from. `source` is what `initial_weights` found for it."""
    adapt = functools.partial(transfer.adapt, config.init_skip, config.init_rename or {})
    try:
        checkpoint.load_weights(source or Path(str(config.init_from)), state, True, group, adapt)
    except UserError as error:
        hint = " To take a part of them, see init_skip and init_rename." * ("not fit" in str(error))
        raise UserError(f"{error}{hint}") from None


def other_alphabet(source: Path, tokenizer: Any) -> list[str]:
    """A warning, if the run that `source` lies in gave the same ids to other characters."""
    now = getattr(tokenizer, "alphabet", None)
    for folder in [source, *source.parents[:2]] if now else ():
        if (folder / "tokenizer/alphabet.json").exists():
            then = getattr(load_tokenizer(folder / "tokenizer"), "alphabet", None)
            advice = f"To keep them, set data.tokenizer={folder / 'tokenizer'}"
            return [f"init_from's run gave its ids to other characters. {advice}"] * (then != now)
    return []


def holds_final_weights(file: Path) -> bool:
    """True also while a finished run is being made longer."""
    in_a_run = file.name == FINAL and (file.parent / "summary.json").exists()
    return in_a_run and file.exists() and not is_interim(file)


def check_same_info(trained_on: dict[str, Any], info: dict[str, Any]) -> None:
    """Other data must have the vocabulary and the classes that the weights know."""
    for name, value in trained_on.items():
        if name != "seq_len" and (now := info.get(name)) != value:
            raise UserError(f"The run has {name}={value!r:.80}, but this data has {now!r:.80}.")


def offered(config: Config, folder: RunFolder) -> dict[str, Any]:
    """What the run's model was built with. The data is read only if it asks for `val_data`."""
    info, saved = folder.read_json("data.json")["info"], folder.path / "tokenizer"
    asked = targets.filled_in(config.model, "model", build.offered(info, ..., ...))
    names = {key.rpartition(".")[2] for key, value in asked.items() if value is ...}
    tokenizer = load_tokenizer(saved) if "tokenizer" in names and saved.exists() else None
    return build.offered(info, tokenizer, build.data(config).val if "val_data" in names else None)


def plain_model(config: Config, folder: RunFolder, weights: Weights) -> Any:
    model = build.model(config, offered(config, folder))
    load_plain(weights.source, model)
    return model.eval()
