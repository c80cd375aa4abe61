"""What all Hugging Face models share: where their first weights come from, and their export."""

import copy
import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from isotrain.data import Tokenizer
from isotrain.errors import UserError
from isotrain.models import hf_experts, hf_export, hf_lora, hf_network, hf_nf4
from isotrain.models.hf_hub import Source
from isotrain.models.hf_runs import RunWeights
from isotrain.models.hf_weights import PretrainedWeights, RandomWeights
from isotrain.training.initialise import empty_parameters


@dataclass(eq=False, repr=False)
class Pretrained(nn.Module):
    """Built from the config alone, then filled one module at a time, so no rank needs it whole."""

    # The keys of conf/model/hf_*.yaml, and what the data offers.
    name: str
    vocab_size: int
    seq_len: int
    dropout: float | None = None
    lora: dict[str, Any] | None = None
    config: dict[str, Any] | None = None
    _: KW_ONLY
    tokenizer: Tokenizer | None = None
    revision: str | None = None
    pretrained: bool = True
    quantize: Literal["nf4"] | None = None
    new_tokens: list[str] | None = None
    foreign_tokenizer: bool = False
    autocast_experts: bool = True

    AUTO: ClassVar[str]  # the class of transformers that builds the network
    init_weights_loads = True
    continues_adapters = True  # those of `init_from`, if they fit

    @staticmethod
    def derive(node: dict[str, Any]) -> dict[str, Any]:
        """When a run starts: download the model, and hold the run to that commit."""
        source = Source(node["name"], node.get("revision"))
        return {} if source.is_folder else {"revision": source.fetch(node.get("pretrained", True))}

    @classmethod
    def context_length(cls, node: dict[str, Any]) -> int | None:
        config = Source(node["name"], node.get("revision")).config(None, node.get("config"))
        with empty_parameters():
            return hf_network.context_length(hf_network.construct(cls.AUTO, node["name"], config))

    def __post_init__(self) -> None:
        super().__init__()
        self.lora = self.lora if self.lora and self.lora.get("r") else None
        if self.quantize and not self.lora:
            raise UserError("model.quantize freezes the weights. Set model.lora.r=8.")
        self._source = source = Source(self.name, self.revision)
        config = self._configure(source.config(self.dropout, self.config))
        self._dtype = config.dtype if self.pretrained else torch.float32
        self._size_embeddings(config.get_text_config())

        def construct() -> Any:
            return hf_network.construct(self.AUTO, self.name, copy.deepcopy(config))

        self.network = network = construct()
        if self.seq_len > (positions := hf_network.context_length(network) or self.seq_len):
            advice = f"Lower data.seq_len from {self.seq_len}."
            raise UserError(f"{self.name} has {positions} positions. {advice}")
        for experts in hf_experts.fused_experts(network) if self.autocast_experts else ():
            hf_experts.follow_autocast(experts)
        self._weights = (
            PretrainedWeights(source, network)
            if self.pretrained
            else RandomWeights(source, network, construct)
        )
        heads = self._find_heads(network)
        self._heads = tuple(f"{head}." for head in heads)
        self._layers = hf_network.linear_layers(network, heads)
        ends = {network.get_output_embeddings(): "output", network.get_input_embeddings(): "input"}
        self._ends = {f"{n}.weight": ends[m] for n, m in network.named_modules() if m in ends}
        self._shapes = {key: list(value.shape) for key, value in network.state_dict().items()}
        # Meta and fake parameters wait for init_weights, and download nothing.
        is_real = all(type(p) is nn.Parameter and not p.is_meta for p in network.parameters())

        self.token_rows = None
        if self.lora:
            self.network = hf_lora.add_lora(network, self.lora, heads, self.revision)
            # Only a plan comes here without a commit.
            may_read = self.pretrained and bool(is_real or source.is_folder or self.revision)
            if ids := sorted(i for i in self._tokens_to_train(may_read) if i < self._rows):
                self.token_rows = hf_lora.TokenRows(network, ids)
        if self.quantize:
            hf_nf4.quantize_layers(network, self._layers)
        self._names: dict[Any, str] = {}
        self._adopt(self.network)
        self._quantized = {n: m for m, n in self._names.items() if isinstance(m, hf_nf4.Nf4Linear)}
        # A model that holds this one as its teacher may never call init_weights.
        self._is_loaded = False
        for module in self._names if is_real else ():
            self.init_weights(module)
        self._is_loaded = is_real

    def _configure(self, config: Any) -> Any:
        raise NotImplementedError

    def _size_embeddings(self, config: Any) -> None:
        self._new_ids = set(self.tokenizer.new_ids if self.tokenizer else ())
        if self.new_tokens and not self._new_ids:
            raise UserError("model.new_tokens needs data that is read by the model's tokenizer.")
        needed = max(self._new_ids, default=0) + 1 if self.pretrained else self.vocab_size
        self._stored_rows = config.vocab_size
        self._rows = config.vocab_size = max(config.vocab_size, needed)
        any_will_do = self.foreign_tokenizer or not self.pretrained
        hf_network.check_vocabulary(
            self._source, self._rows, self.vocab_size, self.tokenizer, any_will_do
        )

    def _find_heads(self, network: Any) -> list[str]:
        """The modules that may be new."""
        return []

    def _tokens_to_train(self, may_read: bool) -> set[int]:
        return self._new_ids

    def _adopt(self, network: nn.Module) -> None:
        self._names |= {m: hf_lora.plain_name(name) for name, m in network.named_modules()}

    @torch.no_grad()
    def init_weights(self, module: nn.Module) -> None:
        if self.token_rows is not None and module in self.token_rows.changes.values():
            module.get_parameter("weight").zero_()
        if module not in self._names:
            return
        for key, tensor in module.named_parameters(self._names[module], recurse=False):
            if ".lora_A." in key:
                nn.init.kaiming_uniform_(tensor, a=math.sqrt(5))  # as peft does
            elif ".lora_B." in key:
                tensor.zero_()
            elif not self._is_loaded or key.startswith(self._heads):  # a new head is seeded anew
                self._fill(key, tensor)
        for key, buffer in module.named_buffers(self._names[module], recurse=False):
            if key in self._weights.tied and not self._is_loaded:
                self._fill(key, buffer)
        if module is next(reversed(self._names)):
            self._weights.close()

    def _fill(self, key: str, tensor: Tensor) -> None:
        tensor.copy_(self._fitted(key, self._weights.read, self.name))

    def _fitted(self, key: str, read: Callable[[str], Tensor | None], origin: object) -> Tensor:
        """A stored tensor as this model holds it: quantised, or with rows for new tokens."""
        if key.endswith(".packed"):
            layer = key.removesuffix(".packed")
            return self._quantized[layer].pack(self._fitted(f"{layer}.weight", read, origin))
        stored, shape = read(key), self._shapes[key]
        by_token = shape[:1] == [self._rows]
        if stored is not None and by_token and self._stored_rows <= len(stored) < self._rows:
            # The mean is no likelier than the other tokens, so it takes little from them.
            mean = stored.mean(0, dtype=torch.float32).expand(self._rows - len(stored), *shape[1:])
            stored = torch.cat([stored, mean])
        if stored is None or list(stored.shape) != shape:
            found = "nothing" if stored is None else f"shape {list(stored.shape)}"
            raise UserError(
                f"{origin} holds {found} for {key}, which needs shape {shape}. Its files are "
                "incomplete, or of another kind of model."
            )
        return stored

    def convert_weights(self, source: Path) -> Callable[[str], Tensor | None] | None:
        """Start from what a run trained, whether either of the two has adapters or is quantised."""
        run = RunWeights(source)
        if not run.is_ours:
            return None
        run.check_model(self.name, self.new_tokens or [])
        if not self.foreign_tokenizer:
            run.check_tokenizer(self.tokenizer)
        own = {name: list(p.shape) for name, p in self.named_parameters(remove_duplicate=False)}
        buffers = dict(self.named_buffers(remove_duplicate=False))
        fits = own == {name: shape for name, shape in run.shapes.items() if name not in buffers}
        if self.lora and run.scale not in (None, hf_lora.scale_of(self.lora)):
            fits = False
        if fits and self.continues_adapters:
            return None
        run.check_adapters(self._layers)

        def value_of(name: str) -> Tensor | None:
            path, _, leaf = name.rpartition(".")
            module = self.get_submodule(path)
            key = f"{self._names[module]}.{leaf}".lstrip(".") if module in self._names else ""
            is_new = key.startswith(self._heads) and run.stored(key) is None
            if is_new or not (key in self._shapes or leaf == "packed"):
                return None
            return self._fitted(key, functools.partial(self._trained, run), source)

        return value_of

    def _trained(self, run: RunWeights, key: str) -> Tensor | None:
        layer = key.removesuffix(".weight")
        if layer not in self._layers:
            weight = run.stored(key)
            end = self._ends.get(self._weights.tied[key][0])
            return run.with_rows(end, weight) if end and weight is not None else weight
        weight = run.weight(layer, self._shapes[key], self._layers[layer])
        if layer in self._quantized and (packed := run.stored(f"{layer}.packed")) is not None:
            # Quantising would round a small change to a quantised weight away.
            weight = self._fitted(key, self._weights.read, self.name)
            if not torch.equal(packed, self._quantized[layer].pack(weight)):
                raise UserError(
                    "init_from's run quantised other weights than model.name's. Export it, and in "
                    "place of init_from set model.name to its export."
                )
        return None if weight is None else run.with_adapter(layer, weight, self._layers[layer])

    def _check_tokens(self, batch: dict[str, Tensor]) -> None:
        if self.tokenizer and self.vocab_size > self._rows:
            tokens = batch["tokens"].where(batch["tokens"] != self.tokenizer.pad_id, 0)
            largest = max(tokens.max(), batch["targets"].max())
            if largest >= self._rows:
                raise UserError(
                    f"The data has the token {largest}, for which {self.name} has no "
                    "embedding. Add its text to model.new_tokens."
                )

    def _known(self, tokens: Tensor) -> Tensor:
        """The token that pads may have no embedding."""
        return tokens.clamp(max=self._rows - 1) if self.vocab_size > self._rows else tokens

    def export(
        self, folder: Path, tokenizer: Tokenizer | None, dtype: torch.dtype | None = None
    ) -> None:
        """Write a folder for `from_pretrained`. This model is merged and cast for good."""

        def first(name: str) -> Tensor | None:
            """What those who open model.name get."""
            key = hf_lora.plain_name(name)
            value = self._weights.read(key) if self.pretrained else None
            if value is not None and (layer := self._quantized.get(key.removesuffix(".weight"))):
                return layer.unpack(layer.pack(value))
            return value

        def is_trained(name: str, value: Tensor) -> bool:
            start = first(name)  # precision=bf16_weights rounds frozen weights too
            starts = () if start is None else (start.float(), start.bfloat16().float())
            return not any(torch.equal(value, other) for other in starts)

        network = self.network
        hf_nf4.dequantize_layers(network)
        if self.token_rows is not None:
            self.token_rows.merge()
        if self.lora:
            hf_export.save_adapter(network, folder / "adapter", is_trained)
            network = network.merge_and_unload()
        if dtype is None:
            stored = None if self._dtype else self._weights.read(next(iter(self._ends)))
            dtype = self._dtype if stored is None else stored.dtype
        if dtype is not None and dtype.itemsize < 4:
            hf_export.keep_small_changes(network, first, dtype)
        generation = self._source.file("generation_config.json")
        hf_export.save_network(network, folder, tokenizer, dtype, generation)
