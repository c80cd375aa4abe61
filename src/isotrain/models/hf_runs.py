"""The network that one of our runs trained, one tensor at a time, with its adapters merged."""

import logging
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from isotrain.data.tokenizers import HuggingFace, load_tokenizer
from isotrain.errors import UserError
from isotrain.models.hf_lora import plain_name, scale_of
from isotrain.models.hf_nf4 import unpack
from isotrain.zero.store.files import Reader
from isotrain.zero.store.restore import weight_keys

log = logging.getLogger(__name__)

_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"


class RunWeights:
    def __init__(self, source: Path) -> None:
        """`source` is a checkpoint, or a file of weights."""
        self.source, self._reader = source, Reader(source)
        self._keys = weight_keys(self._reader, True)
        self.shapes = {name: self._reader.tensors[key]["shape"] for name, key in self._keys.items()}
        # A trained head is stored beside the pretrained one, and wins.
        names = sorted(self._keys, key=lambda name: "modules_to_save" in name)
        prefix = "network."
        self._names = {plain_name(n.removeprefix(prefix)): n for n in names if n.startswith(prefix)}
        self.is_ours = bool(self._names)
        self._folder = source.parent if source.is_file() else source.parent.parent
        config = self._folder / "config.yaml"
        stored = yaml.safe_load(config.read_text()) if config.exists() else {}
        self.node: dict[str, Any] = stored.get("model", {})
        self.scale = scale_of(lora) if (lora := self.node.get("lora") or {}).get("r") else None

    def check_model(self, name: str, new_tokens: list[str]) -> None:
        """The tokenizer comes with model.name, and must be the one that the weights know."""
        then = str(self.node.get("name", name))
        is_unknown = "${" in then or (then.startswith("/") and not Path(then).exists())
        if then != name and not is_unknown:
            raise UserError(f"init_from's run fine-tuned another model. Set model.name={then}")
        if (tokens := self.node.get("new_tokens") or []) != new_tokens[: len(tokens)]:
            raise UserError(f'init_from\'s run added tokens. Set "model.new_tokens={tokens}"')

    def check_tokenizer(self, now: Any) -> None:
        """That run's data may have had another tokenizer than the model's own."""
        saved = self._folder / "tokenizer"
        if not (isinstance(now, HuggingFace) and saved.is_dir()):
            return
        then = load_tokenizer(saved)
        vocabulary = now.inner.get_vocab().items()
        has_ids = isinstance(then, HuggingFace) and then.inner.get_vocab().items() <= vocabulary
        template = now.chat_source if now.for_chats or now.own_template else None
        if not has_ids or (then.for_chats and then.chat_source != template):
            raise UserError(
                f"init_from's run had another {'chat template' if has_ids else 'vocabulary'}. Set "
                f"data.tokenizer={saved}, or change it with +model.foreign_tokenizer=true."
            )
        if then.for_chats and not now.for_chats:
            log.warning(
                "init_from's run trained on chats, but this data is plain text, which gets no chat "
                "template. To use the template, write its prompts and answers as messages."
            )

    def check_adapters(self, layers: dict[str, bool]) -> None:
        adapted = {key.removesuffix(_A) for key in self._names if key.endswith(_A)}
        if adapted and (self.scale is None or adapted - layers.keys()):
            why = "are on experts" if self.scale else "lie outside their run, which has their scale"
            raise UserError(
                f"The adapters in {self.source} {why}. Export the run, and in place of init_from "
                "set model.name to its export."
            )

    def stored(self, key: str) -> Tensor | None:
        name = self._names.get(key, key)
        return self._reader.whole(self._keys[name]) if name in self._keys else None

    def weight(self, layer: str, shape: list[int], transposed: bool) -> Tensor | None:
        """Of a linear layer, without its adapter."""
        if (packed := self.stored(f"{layer}.packed")) is None:
            return self.stored(f"{layer}.weight")
        return unpack(packed, (*shape[::-1],)).T if transposed else unpack(packed, (*shape,))

    def with_adapter(self, layer: str, weight: Tensor, transposed: bool) -> Tensor:
        down, up = self.stored(layer + _A), self.stored(layer + _B)
        if down is None or up is None or self.scale is None:
            return weight
        change = up.float() @ down.float() * self.scale
        return weight + (change.T if transposed else change)

    def with_rows(self, end: str, weight: Tensor) -> Tensor:
        ids, rows = self.stored("token_rows.ids"), self.stored(f"token_rows.changes.{end}.weight")
        if ids is None or rows is None:
            return weight
        return weight.float().index_add(0, ids, rows.float())
