"""A Hydra experiment template for PyTorch in which the layout never changes the experiment."""

from typing import TYPE_CHECKING, Any

from isotrain.errors import RunFailed, UserError

if TYPE_CHECKING:
    from isotrain.commands.api import Run, load, train
    from isotrain.trainer import Trainer

__all__ = ["Run", "RunFailed", "Trainer", "UserError", "load", "train"]


def __getattr__(name: str) -> Any:
    """The API is imported at its first use, so that `isotrain.zero` needs no Hydra."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "Trainer":
        from isotrain.trainer import Trainer

        return Trainer
    from isotrain.commands import api

    return getattr(api, name)
