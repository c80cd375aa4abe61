"""A parameter that is frozen at the start is in no optimizer, so thawing it would train nothing."""

import logging

from torch import nn

from isotrain.errors import UserError

log = logging.getLogger(__name__)


class Frozen:
    def __init__(self, model: nn.Module, lenient: bool = False) -> None:
        """If `lenient`, what is thawed is frozen again, with one warning."""
        self._parameters = {n: p for n, p in model.named_parameters() if not p.requires_grad}
        self._names = [name for name, _ in model.named_parameters()]
        self._lenient, self._warned = lenient, False

    def check(self, step: int) -> None:
        thawed = [name for name, p in self._parameters.items() if p.requires_grad]
        if not thawed:
            return
        rules = ",".join(f"{{match:{name},freeze:false}}" for name in self._modules_of(thawed))
        message = (
            f"{thawed[0]} was thawed at update {step}, but it was frozen at the start and is in no "
            f"optimizer. Start the run with 'param_groups=[{rules}]', and let on_update set "
            "requires_grad at every update."
        )
        if not self._lenient:
            raise UserError(message)
        if not self._warned:
            self._warned = True
            log.warning(
                f"{message} In this run it stays frozen, and no longer counts in grad_norm."
            )
        for name in thawed:
            self._parameters[name].requires_grad_(False).grad = None

    def _modules_of(self, thawed: list[str]) -> list[str]:
        """The shortest names that cover these parameters and no others."""
        others = set(self._names) - set(thawed)
        mixed = {name.rsplit(".", up)[0] for name in others for up in range(name.count(".") + 1)}
        paths = (
            [name.rsplit(".", up)[0] for up in range(name.count("."), -1, -1)] for name in thawed
        )
        return list(dict.fromkeys(next(p for p in path if p not in mixed) for path in paths))
