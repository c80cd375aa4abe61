"""Build a transformers network from its config, and check that the data fits it."""

import contextlib
from typing import Any

import torch
from torch import nn

from isotrain.data.tokenizers import HuggingFace
from isotrain.errors import UserError
from isotrain.models.hf_hub import Source


def construct(auto_class: str, name: str, config: Any) -> Any:
    """The network in fp32, with its buffers set and its parameters never written to."""
    import transformers
    from transformers.activations import NewGELUActivation
    from transformers.initialization import no_init_weights

    auto = getattr(transformers, auto_class)
    if type(config) not in auto._model_mapping:
        raise UserError(f"{name} is a {config.model_type}, which {auto_class} cannot open.")
    with no_init_weights():
        network = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
    for parameter in network.parameters():
        parameter._is_hf_initialized = True
    network.init_weights()  # what is left for it: the buffers and the ties
    for key, module in list(network.named_modules()):
        if type(module) is NewGELUActivation:  # GPT-2's: the same function in one kernel, not eight
            network.set_submodule(key, nn.GELU(approximate="tanh"))
    return network


def context_length(network: Any) -> int | None:
    positions = getattr(network.config.get_text_config(), "max_position_embeddings", None) or 0
    for key, module in network.named_modules():
        if key.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            positions = module.num_embeddings - module.padding_idx - 1  # RoBERTa counts from there
    return positions if positions > 0 else None


def check_vocabulary(source: Source, rows: int, size: int, tokenizer: Any, foreign: bool) -> None:
    """Refuse another model's tokenizer. One's own may have added tokens beyond the `rows`."""
    from transformers import AutoTokenizer

    name = source.name
    added = tokenizer.inner.get_added_vocab().values() if isinstance(tokenizer, HuggingFace) else ()
    message = f"The data has {size} tokens, but {name} knows {rows}. Use data.tokenizer={name}"
    if set(range(rows, size)) - set(added):
        raise UserError(message)
    if size < 0.9 * rows and not foreign:  # or else the rows are just padded
        with contextlib.suppress(OSError, ValueError):  # it has no tokenizer to compare with
            options = {"revision": source.revision, "trust_remote_code": False}
            if size < len(AutoTokenizer.from_pretrained(name, **options)):
                raise UserError(f"{message}, or insist with +model.foreign_tokenizer=true.")


def linear_layers(network: Any, heads: list[str]) -> dict[str, bool]:
    """Those of the body, by name, and whether the weight is stored transposed, as GPT-2's is."""
    from transformers.pytorch_utils import Conv1D

    output, skipped = network.get_output_embeddings(), tuple(f"{head}." for head in heads)
    return {
        key: isinstance(module, Conv1D)
        for key, module in network.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not output
        and not f"{key}.".startswith(skipped)
    }
