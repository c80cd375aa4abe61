"""What a LoRA run trains: peft's adapters, and the embeddings of tokens that are new."""

import importlib.util
import math
import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import UserError, require, suggest
from isotrain.models.hf_experts import fused_experts
from isotrain.models.hf_network import linear_layers
from isotrain.optim.eight_bit import import_bitsandbytes

# What peft adds to the name of a pretrained module.
_PEFT_NAMES = re.compile(
    r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.\w+)"
)
# peft's other variants start from the pretrained values, which a sharded model does not have yet.
_OPTIONS = {"r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules", "use_rslora"}
# As a share of the usual distance between rows. SmolLM2-135M's <|im_end|> is 0.02 from an unused
# token's row, and 0.2 in its Instruct twin. Words are 0.6 or more from any other.
ALIKE = 0.1


def plain_name(name: str) -> str:
    return _PEFT_NAMES.sub("", name)


def scale_of(lora: dict[str, Any]) -> float:
    rank = math.sqrt(lora["r"]) if lora.get("use_rslora") else lora["r"]
    return lora.get("lora_alpha", 8) / rank  # 8 is peft's default


def add_lora(network: Any, lora: dict[str, Any], heads: list[str], revision: str | None) -> Any:
    peft, options = require("peft", "hf"), dict(lora)
    if importlib.util.find_spec("bitsandbytes"):
        import_bitsandbytes()  # before peft does, which would fetch a kernel that we never use
    # peft merges an adapter into all the experts for each pass, and autograd keeps the result.
    spares_experts = not options.pop("experts", False) and fused_experts(network)
    if spares_experts and options.get("target_modules") == "all-linear":
        options["target_modules"] = list(linear_layers(network, heads))
    for key in options.keys() - _OPTIONS:
        raise UserError(f"model.lora.{key} is not supported. {suggest(key, _OPTIONS)}")
    task = "SEQ_CLS" if heads else "CAUSAL_LM"
    try:
        config = peft.LoraConfig(task_type=task, modules_to_save=heads or None, **options)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right itself
            wrapped = peft.get_peft_model(network, config, revision=revision)
    except (TypeError, ValueError) as error:
        raise UserError(f"model.lora: {str(error).splitlines()[0]}") from None
    if isinstance(options.get("target_modules"), list):
        # peft shortens a long list to suffixes, which on loading could match the experts.
        config.target_modules = set(options["target_modules"])
    # An adapter on either end would be merged into both ends of a tie.
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    if any(hasattr(m, "lora_A") and (m in ends or not m.lora_A) for m in wrapped.modules()):
        raise UserError("model.lora.target_modules must not name embeddings or the output layer.")
    return wrapped


class TokenRows(nn.Module):
    """What is added to some tokens' rows of the frozen embeddings, at each call of the network.

    peft's trainable tokens start from the pretrained values, and rule out the loss in pieces.
    """

    ids: Tensor

    def __init__(self, network: Any, ids: list[int]) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids))
        self.enabled, self.changes = True, nn.ModuleDict()
        first, last = network.get_input_embeddings(), network.get_output_embeddings()
        self._ends = [("input", first)]
        if last is not None:
            self._ends.append(("input" if last.weight is first.weight else "output", last))
        for name, end in self._ends:
            zeros = torch.zeros(len(ids), end.weight.size(1))
            self.changes[name] = nn.Embedding.from_pretrained(zeros, freeze=False)
        network.register_forward_pre_hook(self._add)
        network.register_forward_hook(self._remove, always_call=True)

    @torch.no_grad()
    def merge(self) -> None:
        for name, end in dict(self._ends).items():
            end.weight.index_add_(0, self.ids, self.changes[name].weight)
        self.enabled = False

    def _add(self, *_: Any) -> None:
        changed: dict[str, Tensor] = {}
        for name, end in self._ends if self.enabled else ():
            if name not in changed:
                changed[name] = end.weight.index_add(0, self.ids, self.changes[name].weight)
            vars(end)["weight"] = changed[name]  # found before the parameter, which stays

    def _remove(self, *_: Any) -> None:
        for _name, end in self._ends:
            vars(end).pop("weight", None)


def never_learnt(weight: Tensor, ids: list[int]) -> set[int]:
    """Pre-training treats all the tokens that it never meets alike: their rows meet, or vanish."""
    ids = [index for index in ids if index < len(weight)]
    rows, spread = weight[ids].float(), weight[:: 1 + len(weight) // 4096].float()
    usual = (spread - spread.mean(0)).norm(dim=1).median()
    distances = torch.cat([torch.cdist(rows, part.float()) for part in weight.split(8192)], 1)
    distances[range(len(ids)), ids] = rows.norm(dim=1)
    nearest = distances.amin(1).tolist()
    return {index for index, gap in zip(ids, nearest, strict=True) if gap < ALIKE * usual}
