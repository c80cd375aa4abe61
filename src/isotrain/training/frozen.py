"""A parameter that is frozen at the start is in no optimizer, so thawing it would train nothing."""

from torch import nn

from isotrain.errors import UserError


class Frozen:
    def __init__(self, model: nn.Module) -> None:
        self._parameters = {n: p for n, p in model.named_parameters() if not p.requires_grad}
        self._names = [name for name, _ in model.named_parameters()]

    def check(self, step: int) -> None:
        thawed = [name for name, p in self._parameters.items() if p.requires_grad]
        if not thawed:
            return
        rules = ",".join(f"{{match:{name},freeze:false}}" for name in self._modules_of(thawed))
        raise UserError(
            f"{thawed[0]} was thawed at update {step}, but it was frozen at the start and is in no "
            f"optimizer. Start the run with 'param_groups=[{rules}]', and let on_update set "
            "requires_grad at every update."
        )

    def _modules_of(self, thawed: list[str]) -> list[str]:
        """The shortest names that cover these parameters and no others."""
        others = set(self._names) - set(thawed)
        mixed = {name.rsplit(".", up)[0] for name in others for up in range(name.count(".") + 1)}
        paths = (
            [name.rsplit(".", up)[0] for up in range(name.count("."), -1, -1)] for name in thawed
        )
        return list(dict.fromkeys(next(p for p in path if p not in mixed) for path in paths))
