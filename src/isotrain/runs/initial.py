"""What a run takes from `init_from`, besides the tensors: which weights, and their alphabet."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from isotrain.config import Config
from isotrain.data.node import uses_own_alphabet
from isotrain.errors import UserError
from isotrain.runs.weights import initial_weights


def choose(config: Config, read_data: Callable[[], object]) -> Path:
    """The checkpoint or file that a new run starts from."""
    source = initial_weights(Path(str(config.init_from)))
    runs = (up for up in (source, *source.parents[:2]) if (up / "tokenizer").is_dir())
    asked = config.data.get("tokenizer")
    if (run := next(runs, None)) and keep_alphabet(config, run):
        try:
            read_data()
        except UserError as error:
            if not config.init_skip:
                raise UserError(
                    f"{error}\nWeights from init_from come with that run's alphabet. For another, "
                    "leave the layers that have a row for each character fresh, with init_skip."
                ) from None
            config.data["tokenizer"] = asked
    return source


def keep_alphabet(config: Config, run: Path) -> bool:
    """Other text would give its characters other ids than that run's weights know."""
    if kept := uses_own_alphabet(config.data) and (run / "tokenizer/alphabet.json").exists():
        config.data["tokenizer"] = str(run / "tokenizer")
    return kept


def identify(config: Config, chosen: Path | None, began_with: dict | None) -> dict[str, str]:
    """For a run without a checkpoint. Starting again, it takes the weights that it took before."""
    taken = Path(began_with["path"]) if began_with else chosen
    source = taken if taken and taken.exists() else initial_weights(Path(str(config.init_from)))
    with open(source / "manifest.json" if source.is_dir() else source, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if began_with and digest != began_with["sha256"]:
        raise UserError(
            f"{config.run_dir} began with the weights in {taken}, which have changed or gone. "
            "Put them back, or name a new run_dir."
        )
    return {"path": str(source), "sha256": digest}
