"""Sort a model's parameters into optimizer groups, by their kind and by the user's rules.

Each group names its `kind`, so that an optimizer can treat embeddings or hidden matrices in its
own way even when ZeRO has handed it other tensors than the model's.
"""

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from isotrain.config import schema
from isotrain.errors import UserError, suggest
from isotrain.zero.inner import needs_closure

KINDS = ("hidden", "embedding", "vector")
_WEIGHT_LAYERS: tuple[type, ...] = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Bilinear)
_WEIGHT_LAYERS += (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def param_groups(
    model: nn.Module,
    rules: Sequence[dict[str, Any]] = (),
    optimizer: Callable | None = None,
    phases: Mapping[str, Sequence[str]] | None = None,
    kinds_by_shape: bool = False,
) -> list[dict[str, Any]]:
    """Freeze what the rules freeze, and group the rest. The first group is the main one.

    A rule is `{"match": pattern, ...}` with any of `freeze`, `kind`, `lr_scale` and the
    arguments of the `optimizer` class (without one, `lr` and `weight_decay`). Later rules win, key
    by key. `scale_rates` applies `lr_scale`.

    `phases` has each phase's patterns. A group then lists the `phases` that step it.
    """
    # A tied parameter is listed under each of its names, and a rule may match any of them.
    named = dict(model.named_parameters(remove_duplicate=False))
    settings: dict[nn.Parameter, dict[str, Any]] = {
        p: {"kind": kind} for p, kind in _kinds(model, kinds_by_shape).items()
    }
    for index, rule in enumerate(rules):
        where = f"param_groups[{index}]"
        _check(rule, where, optimizer)
        for name in matching(rule["match"], list(named), where):
            parameter = named[name]
            settings[parameter].update((key, rule[key]) for key in rule if key != "match")
    _check_rates_apply(rules, named, settings)
    if phases:
        _assign_phases(settings, named, phases)

    groups: dict[str, dict[str, Any]] = {}
    for parameter, options in settings.items():
        if "freeze" in options:
            parameter.requires_grad_(not options.pop("freeze") and parameter.is_floating_point())
        if parameter.requires_grad:
            group = groups.setdefault(repr(sorted(options.items())), {"params": [], **options})
            group["params"].append(parameter)
    if not groups:
        raise UserError(
            "There is nothing to train: every parameter is frozen, or the model has none. "
            "A later rule in param_groups with `freeze: false` thaws what it matches."
        )

    if needs_closure(optimizer) and all(g.keys() == {"params", "kind"} for g in groups.values()):
        return [{"params": [p for p in settings if p.requires_grad], "kind": "hidden"}]  # L-BFGS

    # The first group's rate is logged, so it should be the optimizer's own.
    ordered = sorted(
        groups.values(),
        key=lambda g: ("lr" in g or "lr_scale" in g, len(g), KINDS.index(g["kind"])),
    )
    for group in ordered:
        if group["kind"] == "vector":
            group.setdefault("weight_decay", 0.0)
    return ordered


def scale_rates(groups: list[dict], factory: functools.partial, factor: float) -> list[dict]:
    """Multiply each group's rate by `factor` and by its rule's `lr_scale`."""
    for group in groups:
        if (scale := factor * group.pop("lr_scale", 1)) != 1:
            default = getattr(inspect.signature(factory).parameters.get("lr"), "default", None)
            rate = group.get("lr", factory.keywords.get("lr", default))
            if not isinstance(rate, int | float):
                raise UserError("There is no rate to scale. Set optimizer.lr.")
            group["lr"] = rate * scale
    return groups


def _check_rates_apply(
    rules: Sequence[dict[str, Any]],
    named: dict[str, nn.Parameter],
    settings: dict[nn.Parameter, dict[str, Any]],
) -> None:
    """Who sets a rate means to train, and may not know that the model froze those weights."""
    for index, rule in enumerate(rules):
        matched = [p for name, p in named.items() if schema.names(rule["match"], name)]
        idle = not any(p.requires_grad or "freeze" in settings[p] for p in matched)
        if idle and (rule.get("lr") or rule.get("lr_scale")):
            raise UserError(
                f"param_groups[{index}] sets a rate, but the model has frozen all that it matches. "
                "Add `freeze: false` to train that, or remove the rule."
            )


def _assign_phases(
    settings: dict[nn.Parameter, dict[str, Any]],
    named: dict[str, nn.Parameter],
    phases: Mapping[str, Sequence[str]],
) -> None:
    trained = {p for p, own in settings.items() if not own.get("freeze", not p.requires_grad)}
    for phase, patterns in phases.items():
        where = f"The phase '{phase}'"
        found = {named[name] for one in patterns for name in matching(one, list(named), where)}
        if not found & trained:
            raise UserError(f"{where} matches only frozen parameters.")
        for parameter in found:
            settings[parameter].setdefault("phases", []).append(phase)
    if idle := [name for name, p in named.items() if p in trained and "phases" not in settings[p]]:
        raise UserError(
            f"No phase matches {len(idle)} parameter(s), such as {idle[0]}. Add them to a phase, "
            f"or freeze them as in 'param_groups=[{{match:{idle[0]},freeze:true}}]'."
        )
    for own in settings.values():
        own.update({} if "phases" in own else {"freeze": True})


def _kinds(model: nn.Module, by_shape: bool) -> dict[nn.Parameter, str]:
    kinds = {p: "hidden" if p.ndim > 1 else "vector" for p in model.parameters()}
    for module in () if by_shape else model.modules():
        for name, p in module.named_parameters(recurse=False):
            if _is_bias_or_gain(module, name, p):
                kinds[p] = "vector"
    matrices = [p for p, kind in kinds.items() if kind == "hidden" and p.requires_grad]
    # The last matrix is the output layer, unless it lies in a block, as a LoRA adapter's does.
    output = set(matrices[-1:])
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            kinds.update(dict.fromkeys(module.parameters(recurse=False), "embedding"))
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm):  # these can span several dimensions
            kinds.update(dict.fromkeys(module.parameters(recurse=False), "vector"))
        elif isinstance(module, nn.ModuleList):
            output -= set(module.parameters())
    return kinds | {p: "embedding" for p in output if kinds[p] == "hidden"}


def _is_bias_or_gain(module: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    """Those with several axes: one for each expert or head, or shaped to broadcast."""
    if name.rpartition("_")[2] == "bias":
        return True
    if isinstance(module, _WEIGHT_LAYERS):
        return False
    in_a_norm = re.search(r"Norm(\dd)?$", type(module).__name__) is not None
    return in_a_norm or (parameter.ndim > 2 and parameter.numel() == max(parameter.shape))


def _check(rule: object, where: str, optimizer: Callable | None) -> None:
    example = "such as {match: 'embedding.*', freeze: true}"
    if not isinstance(rule, dict):
        raise UserError(f"{where} must be a mapping {example}, not {rule!r}.")
    arguments = ["lr", "weight_decay"]
    if optimizer is not None:
        signature = list(inspect.signature(optimizer).parameters.values())[1:]
        listed = [a.name for a in signature if a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)]
        arguments = listed if len(listed) == len(signature) else [*listed, *arguments]
    valid = {"match", "freeze", "kind", "lr_scale", *arguments}
    for key, value in rule.items():
        if key not in valid:
            raise UserError(
                f"{where} sets '{key}', which is neither a rule's key nor an argument of the "
                f"optimizer. {suggest(str(key), valid)}"
            )
        is_number = type(value) in (int, float) and value >= 0
        if key in ("lr", "lr_scale", "weight_decay") and not is_number:
            raise UserError(f"{where}.{key} must be a number, 0 or more, not {value!r}.")
        if key == "freeze" and not isinstance(value, bool):
            raise UserError(f"{where}.freeze must be true or false, not {value!r}.")
        if key == "kind" and value not in KINDS:
            raise UserError(f"{where}.kind cannot be {value!r}. {suggest(str(value), KINDS)}")
    if not isinstance(rule.get("match"), str) or len(rule) < 2:
        raise UserError(f"{where} needs a pattern and something to set, {example}.")


def matching(pattern: str, names: list[str], where: str) -> list[str]:
    """The parameters that a shell-style pattern names, itself or through a module above them."""
    if found := [name for name in names if schema.names(pattern, name)]:
        return found
    spellings = set(names)
    for name in names:
        parts = name.split(".")
        spellings.update(".".join(parts[:end]) + ".*" for end in range(1, len(parts)))
        spellings.update(f"*.{part}" for part in parts[1:])
    nearest = difflib.get_close_matches(pattern, spellings, n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Names are like {', '.join(names[:3])}."
    raise UserError(f"{where}: '{pattern}' matches no parameter. {hint}")
