"""Pretrained Hugging Face models, optionally with LoRA."""

import functools
import importlib.util
import logging
import math
import os
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.data import Tokenizer
from isotrain.errors import UserError, require, suggest
from isotrain.models.hf_experts import counted_tokens, find_balancing
from isotrain.models.hf_trials import check_packing, find_logits
from isotrain.models.hf_weights import PretrainedWeights
from isotrain.models.supervised import class_predictions
from isotrain.optim.eight_bit import import_bitsandbytes
from isotrain.training.head_loss import Logits, loss_in_pieces, summed_loss, wants_pieces

log = logging.getLogger(__name__)

# What peft adds to the name of a pretrained module.
_PEFT_NAMES = re.compile(
    r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.\w+)"
)
# peft's other variants start from the pretrained values, which a sharded model does not have yet.
_LORA_OPTIONS = {
    "r",
    "lora_alpha",
    "lora_dropout",
    "target_modules",
    "exclude_modules",
    "use_rslora",
}


class Pretrained(nn.Module):
    """Built from the config alone, then filled one module at a time, so no rank needs it whole."""

    def __init__(self, name: str, network: Any, lora: dict[str, Any] | None, heads: list[str]):
        super().__init__()
        self._weights = PretrainedWeights(name, network)
        self._heads = tuple(f"{head}." for head in heads)  # the modules that may be new
        self._new: set[str] = set()
        self.lora = bool(lora and lora.get("r"))
        self.network = _add_lora(network, lora, heads) if lora and self.lora else network
        self._names = {m: _PEFT_NAMES.sub("", n) for n, m in self.network.named_modules()}
        # With real parameters, be complete at once: a model that holds this one as its teacher
        # may never call init_weights. Meta and fake parameters wait, and download nothing.
        if all(type(p) is nn.Parameter and not p.is_meta for p in self.parameters()):
            for module in self._names:
                self.init_weights(module)

    @torch.no_grad()
    def init_weights(self, module: nn.Module) -> None:
        if module not in self._names:
            return
        for key, tensor in module.named_parameters(self._names[module], recurse=False):
            if ".lora_A." in key:
                nn.init.kaiming_uniform_(tensor, a=math.sqrt(5))  # as peft does
            elif ".lora_B." in key:
                tensor.zero_()
            else:
                self._fill(key, tensor)
        for key, buffer in module.named_buffers(self._names[module], recurse=False):
            if key in self._weights.tied:
                self._fill(key, buffer)
        if module is next(reversed(self._names)):
            self._weights.close()

    def _fill(self, key: str, tensor: Tensor) -> None:
        stored = self._weights.read(key)
        if stored is not None and stored.shape == tensor.shape:
            tensor.copy_(stored)
            return
        if not key.startswith(self._heads):
            found = "nothing" if stored is None else f"shape {list(stored.shape)}"
            raise UserError(
                f"{self._weights.name} holds {found} for {key}, which needs shape "
                f"{list(tensor.shape)}. Its files are incomplete, or of another kind of model."
            )
        if tensor.ndim > 1:
            if key not in self._new:
                self._new.add(key)
                log.info("%s is a new layer: %s has none that fits.", key, self._weights.name)
            tensor.normal_(std=getattr(self.network.config, "initializer_range", 0.02))
        else:
            tensor.fill_(0 if key.endswith("bias") else 1)

    def export(self, folder: Path, tokenizer: Tokenizer | None) -> None:
        """Write a folder for `from_pretrained`. LoRA is merged into this model for good."""
        import transformers

        network = self.network
        if self.lora:
            network.save_pretrained(folder / "adapter", save_embedding_layers=False)
            network = network.merge_and_unload()
        network.save_pretrained(folder)
        for weights in folder.rglob("*.safetensors"):  # written with mode 0600
            shutil.copymode(folder / "config.json", weights)
        if network.can_generate():
            # A chat model names its stop tokens here. Copied, because saving would validate it.
            file = transformers.utils.cached_file(
                self._weights.name,
                "generation_config.json",
                _raise_exceptions_for_missing_entries=False,
            )
            if file:
                shutil.copyfile(file, folder / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save(folder)


class CausalLM(Pretrained):
    compile_loss = False  # set by trainer.compile

    def __init__(
        self,
        name: str,
        vocab_size: int,
        seq_len: int,
        dropout: float | None = None,
        lora: dict[str, Any] | None = None,
        config: dict[str, Any] | None = None,
        balancing_loss: bool = False,
    ):
        name = os.path.expanduser(name)
        settings = _read_config(name, dropout, config or {})
        network = _construct("AutoModelForCausalLM", name, settings, vocab_size, seq_len)
        from transformers import MODEL_FOR_MASKED_LM_MAPPING as ENCODERS

        if type(settings) in ENCODERS and not getattr(settings, "is_decoder", False):
            raise UserError(
                f"{name} is an encoder, which would see the tokens it has to predict. "
                "Use it with model=hf_classifier."
            )
        super().__init__(name, network, lora, heads=[])
        self.vocab_size, self._may_pack = vocab_size, False
        self._balancing = find_balancing(name, network, balancing_loss)
        if self._balancing and self._balancing.top_k:
            self.batch_loss = self._balancing.batch_loss  # no method, as it costs a forward pass
        elif self._balancing:
            self.couples_samples = True

    def logits(self, tokens: Tensor) -> Tensor:
        # The vocabulary is often padded with rows that no tokenizer can decode.
        return self.network(input_ids=tokens, use_cache=False).logits[..., : self.vocab_size]

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        if batch["targets"].shape != batch["tokens"].shape:
            raise UserError("This data has one label for each text. Use model=hf_classifier.")
        return {"loss": (batch["targets"] != -100).sum()}

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        # Padding is on the right, where causal attention never looks, so it needs no mask.
        inputs: dict[str, Any] = {"input_ids": batch["tokens"]}
        if "position_ids" in batch:
            if not self._may_pack:
                check_packing(self._weights.name, self.network.config)
            inputs["position_ids"], self._may_pack = batch["position_ids"], True
        if not (balancing := self._balancing):
            return self._run(inputs, batch["targets"])[0]
        counted = counted_tokens(batch)
        if not balancing.top_k and "position_ids" not in batch:  # a mask would undo the packing
            inputs["attention_mask"] = F.pad(counted[:, 1:].long(), (1, 0), value=1)  # never empty
        sums, output = self._run(inputs | {"output_router_logits": True}, batch["targets"])
        if balancing.top_k:
            return sums | balancing.rows(output.router_logits, counted)
        return sums | {"loss_balance": balancing.weight * output.aux_loss * len(counted)}

    def _run(self, inputs: dict[str, Any], targets: Tensor) -> tuple[dict[str, Tensor], Any]:
        """The summed loss, and the network's output, whose logits may be empty."""
        head = self.network.get_output_embeddings()
        if not (wants_pieces(head, targets) and self._logits):
            output = self.network(**inputs, use_cache=False)
            return {"loss": summed_loss(output.logits, targets)}, output
        with loss_in_pieces(head, targets, self._logits, self.compile_loss) as sums:
            return sums, self.network(**inputs, use_cache=False)

    @functools.cached_property
    def _logits(self) -> Logits | None:
        return find_logits(self.network.config)


class Classifier(Pretrained):
    def __init__(
        self,
        name: str,
        classes: list[str],
        vocab_size: int,
        seq_len: int,
        pad_id: int,
        dropout: float | None = None,
        lora: dict[str, Any] | None = None,
        config: dict[str, Any] | None = None,
    ):
        name = os.path.expanduser(name)
        settings = _read_config(name, dropout, config or {})
        settings.id2label = dict(enumerate(map(str, classes)))
        settings.label2id = {label: index for index, label in settings.id2label.items()}
        settings.problem_type = "single_label_classification"
        settings.get_text_config().pad_token_id = pad_id  # a decoder finds its last token by it
        settings.use_cache = False
        auto = "AutoModelForSequenceClassification"
        network = _construct(auto, name, settings, vocab_size, seq_len)
        base = network.base_model
        heads = [n for n, m in network.named_children() if m is not base and list(m.parameters())]
        if getattr(base, "pooler", None) is not None:  # masked language models are saved without
            heads.append(f"{network.base_model_prefix}.pooler")
        super().__init__(name, network, lora, heads)

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return dict.fromkeys(["loss", "accuracy"], (batch["targets"] != -100).sum())

    def classify(self, batch: dict[str, Tensor]) -> Tensor:
        output = self.network(input_ids=batch["tokens"], attention_mask=batch["mask"].long())
        return output.logits.float()

    def predict_step(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return class_predictions(self.classify(batch))

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        logits, targets = self.classify(batch), batch["targets"]
        return {
            "loss": F.cross_entropy(logits, targets, reduction="sum"),
            "accuracy": (logits.argmax(1) == targets).sum(),
        }


def _read_config(name: str, dropout: float | None, changes: dict[str, Any]) -> Any:
    transformers = require("transformers", "hf")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"model.name={name} is neither a folder with a usable config.json nor a model that "
            f"the Hugging Face hub gave us: {str(error).splitlines()[0]}"
        ) from None
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name} is quantised and cannot be trained. Name its original.")
    for part in (config, config.get_text_config()):
        for key, value in part.to_dict().items():
            is_rate = re.search("dropout|pdrop|layerdrop", key) and type(value) in (int, float)
            if is_rate and dropout is not None:
                setattr(part, key, float(dropout))
    for key, value in changes.items():
        if not hasattr(config, key):
            raise UserError(f"The config of {name} has no '{key}'. {suggest(key, vars(config))}")
        setattr(config, key, value)
    return config


def _construct(auto_class: str, name: str, config: Any, vocab_size: int, seq_len: int) -> Any:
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

    rows = network.get_input_embeddings().weight.shape[0]
    advice = f"Use its own tokenizer: data.tokenizer={name}"
    if vocab_size > rows:
        raise UserError(f"The data has {vocab_size} tokens, but {name} knows {rows}. {advice}")
    if vocab_size < 0.9 * rows:  # padding the vocabulary adds a few percent at most
        log.warning("The data has %d tokens, but %s knows %d. %s", vocab_size, name, rows, advice)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or seq_len
    for key, module in network.named_modules():
        if key.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            positions = module.num_embeddings - module.padding_idx - 1  # RoBERTa counts from there
    if 0 < positions < seq_len:
        raise UserError(f"{name} has {positions} positions. Lower data.seq_len from {seq_len}.")
    return network


def _add_lora(network: Any, lora: dict[str, Any], heads: list[str]) -> Any:
    peft = require("peft", "hf")
    if importlib.util.find_spec("bitsandbytes"):
        import_bitsandbytes()  # before peft does, which would fetch a kernel that we never use
    for key in lora.keys() - _LORA_OPTIONS:
        raise UserError(f"model.lora.{key} is not supported. {suggest(key, _LORA_OPTIONS)}")
    task = "SEQ_CLS" if heads else "CAUSAL_LM"
    try:
        config = peft.LoraConfig(task_type=task, modules_to_save=heads or None, **lora)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right itself
            wrapped = peft.get_peft_model(network, config)
    except (TypeError, ValueError) as error:
        raise UserError(f"model.lora: {str(error).splitlines()[0]}") from None
    # An adapter on either end would be merged into both ends of a tie.
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    if any(hasattr(m, "lora_A") and (m in ends or not m.lora_A) for m in wrapped.modules()):
        raise UserError("model.lora.target_modules must not name embeddings or the output layer.")
    return wrapped
