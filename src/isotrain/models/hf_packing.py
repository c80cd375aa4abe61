"""Whether a Hugging Face architecture keeps packed samples apart. Many ignore where they begin."""

import copy
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from isotrain.errors import UserError
from isotrain.training.initialise import empty_parameters
from isotrain.training.seeds import generators_restored

LAYERS = 8  # enough to meet each kind of layer in a hybrid


def check_packing(name: str, config: Any) -> None:
    # A new thread is outside the caller's autocast, and outside the planner's fake tensors.
    with ThreadPoolExecutor(1) as pool:
        trial = pool.submit(_keeps_apart, copy.deepcopy(config))
    if (error := trial.exception()) or not trial.result():
        what = f"fails a trial of packing ({error!r:.100})" if error else "mixes packed samples"
        raise UserError(f"{name} is a {config.model_type}, which {what}. Set data.pack=false.")


@torch.no_grad()
@generators_restored()
def _keeps_apart(config: Any) -> bool:
    """Try it on a stand-in, since the model's own weights may be sharded."""
    import transformers

    with empty_parameters():
        network = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False, experts_implementation="eager"
        )
    depth = config.get_text_config().num_hidden_layers
    for module in list(network.modules()):
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            del module[LAYERS:]
        for key, empty in list(module.named_parameters(recurse=False)):
            # Overlapping rows give a random matrix that takes almost no memory.
            values = torch.randn(sum(empty.shape) + 1, generator=torch.Generator().manual_seed(0))
            values /= empty.size(-1) ** 0.5 if empty.ndim > 1 else 1
            setattr(module, key, nn.Parameter(values.as_strided(empty.shape, [1] * empty.ndim)))
    # The same two samples, in both orders.
    tokens = torch.tensor([[3, 4, 5, 6, 7, 8, 9], [6, 7, 8, 9, 3, 4, 5]])
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 0, 1, 2]])
    one, other = network.eval().base_model(tokens, position_ids=positions, use_cache=False)[0]
    return bool((one - other.roll(3, 0)).abs().max() < 1e-4 * one.abs().max())
