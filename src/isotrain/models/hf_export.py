"""Write a transformers or peft network as a folder that `from_pretrained` opens."""

import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from isotrain.errors import UserError

log = logging.getLogger(__name__)


def save_adapter(network: Any, folder: Path, is_trained: Callable[[str, Tensor], bool]) -> None:
    """peft saves only its own tensors, but it loads any of the base's that the file holds too."""
    network.save_pretrained(folder, save_embedding_layers=False)
    file, own = folder / "adapter_model.safetensors", (network.active_adapter, "original_module")
    others = {
        name: parameter.detach().contiguous()
        for name, parameter in network.named_parameters()
        if not set(own) & set(name.split(".")) and is_trained(name, parameter)
    }
    if others:
        adapter = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(adapter | others, file, {"format": "pt"})
        log.info(f"The adapter also holds {len(others)} whole tensor(s), such as {min(others)}.")


def save_network(
    network: Any, folder: Path, tokenizer: Any, dtype: torch.dtype | None, generation: Any = None
) -> None:
    """Casts the network for good. `generation` is a generation_config.json to start from."""
    in_fp32 = network._keep_in_fp32_modules_strict or ()
    for name, parameter in network.named_parameters():
        if dtype and parameter.is_floating_point() and not any(part in name for part in in_fp32):
            parameter.data = parameter.data.to(dtype)
            if parameter.isinf().any():
                raise UserError(f"{name} is too large for {dtype}. Export with --dtype fp32.")
    network.save_pretrained(folder)
    for weights in folder.rglob("*.safetensors"):  # written with mode 0600
        shutil.copymode(folder / "config.json", weights)
    if network.can_generate():
        # Edited as JSON, because transformers refuses to save the settings of many hub models.
        file = folder / "generation_config.json"
        settings = json.loads(Path(generation or file).read_text())
        own = settings.get("eos_token_id", getattr(network.config, "eos_token_id", None))
        stops = [own] if isinstance(own, int) else own or []
        if added := [i for i in (tokenizer.stop_ids if tokenizer else ()) if i not in stops]:
            settings["eos_token_id"] = stops + added
        file.write_text(json.dumps(settings, indent=2) + "\n")
    if tokenizer is not None:
        tokenizer.save(folder)


def export_network(network: Any, folder: Path, tokenizer: Any, dtype: torch.dtype | None) -> None:
    """For a network that the user's own model holds."""
    if hasattr(network, "merge_and_unload"):
        save_adapter(network, folder / "adapter", lambda _, parameter: parameter.requires_grad)
        network = network.merge_and_unload()
    save_network(network, folder, tokenizer, dtype)


@torch.no_grad()
def keep_small_changes(network: Any, first: Callable[[str], Any], dtype: torch.dtype) -> None:
    """A weight that began in `dtype`, and moved by under half a step of it, would round back.

    If that undoes much of the training, round up or down by chance, which keeps it on average.
    """
    learnt = kept = 0.0
    for key, weight in network.named_parameters():
        if (start := first(key)) is not None and start.shape == weight.shape:
            learnt += float((weight - start).square().sum())
            kept += float(((weight - start) * (weight.to(dtype).float() - start)).sum())
    if kept >= 0.9 * learnt:
        return
    log.info(
        f"Rounding stochastically: the nearest {dtype} keeps {kept / learnt:.0%} of the change."
    )
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        near = weight.to(dtype)
        far = near.nextafter(torch.where(weight > near, torch.inf, -torch.inf).to(dtype))
        chance = (weight - near) / (far.float() - near)
        weight.copy_(far.where(torch.rand(weight.shape, generator=generator) < chance, near))
