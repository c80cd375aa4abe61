"""What a Hugging Face architecture does, found by trying it, since its config does not say.

The trials run on a stand-in, because the model's own weights may be sharded or fake.
"""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.training.head_loss import Logits, keeps_whole, replacing_forward
from isotrain.training.initialise import empty_parameters
from isotrain.training.seeds import generators_restored
from isotrain.zero.torch_internals import parameter_slots

LAYERS = 8  # enough to meet each kind of layer in a hybrid


def try_apart(trial: Callable[..., Any], *arguments: Any) -> Future:
    """In a new thread, which is outside the caller's autocast and the planner's fake tensors."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.no_grad()(generators_restored()(trial)), *arguments)


def check_packing(name: str, config: Any) -> None:
    """Many architectures ignore where a packed sample begins."""
    trial = try_apart(_keeps_apart, config)
    if (error := trial.exception()) or not trial.result():
        what = f"fails a trial of packing ({error!r:.100})" if error else "mixes packed samples"
        raise UserError(f"{name} is a {config.model_type}, which {what}. Set data.pack=false.")


def find_logits(config: Any) -> Logits | None:
    """How the head's output becomes the logits. None, with a note, if `Logits` cannot say it."""
    trial = try_apart(_measure_logits, config)
    if error := trial.exception():
        keeps_whole(f"{config.model_type} fails a trial of its output layer ({error!r:.100})")
    elif trial.result() is None:
        keeps_whole(f"{config.model_type} does more to them than to scale or cap them")
    return None if error else trial.result()


def _keeps_apart(config: Any) -> bool:
    # The same two samples, in both orders.
    tokens = torch.tensor([[3, 4, 5, 6, 7, 8, 9], [6, 7, 8, 9, 3, 4, 5]])
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 0, 1, 2]])
    network = _stand_in(config, LAYERS).base_model
    one, other = network(tokens, position_ids=positions, use_cache=False)[0]
    return bool((one - other.roll(3, 0)).abs().max() < 1e-4 * one.abs().max())


def _measure_logits(config: Any) -> Logits | None:
    """Let the head give known values, and see what comes out."""
    network, tokens = _stand_in(config, 1), torch.arange(3, 11).view(2, 4)
    head, calls = network.get_output_embeddings(), []
    given = torch.linspace(-100, 100, head.out_features).repeat(*tokens.shape, 1)
    given *= torch.linspace(0.1, 1, tokens.numel()).view(*tokens.shape, 1)
    tiny, huge = given[0, 0, :2] = torch.tensor([2.0**-20, 2.0**40])

    def answer(hidden: Tensor) -> Tensor:
        calls.append(hidden.shape[:-1])
        return given.clone()

    with replacing_forward(head, answer):
        found = network(input_ids=tokens, use_cache=False).logits
    scale, top = float(found[0, 0, 0] / tiny), float(found[0, 0, 1])
    logits = Logits(found.size(-1), scale, top if top < scale * huge / 2 else None)
    fits = calls == [tokens.shape] and torch.allclose(found, logits.of(given), 1e-6, 1e-6)
    return logits if fits else None


def _stand_in(config: Any, layers: int) -> Any:
    import transformers

    with empty_parameters():
        network = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            trust_remote_code=False,
            experts_implementation="eager",
        )
    depth = getattr(config.get_text_config(), "num_hidden_layers", None)
    for module in list(network.modules()):
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            del module[layers:]
        for key, empty in list(module.named_parameters(recurse=False)):
            # Overlapping rows give a random matrix that takes almost no memory.
            values = torch.randn(sum(empty.shape) + 1, generator=torch.Generator().manual_seed(0))
            values /= empty.size(-1) ** 0.5 if empty.ndim > 1 else 1
            strided = values.as_strided(empty.shape, [1] * empty.ndim)
            parameter_slots(module)[key] = nn.Parameter(strided)
    return network.eval()
