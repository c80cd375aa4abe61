"""Hugging Face language models and classifiers, optionally with LoRA."""

import functools
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.models import hf_experts, hf_lora
from isotrain.models.hf_experts import say_once
from isotrain.models.hf_pretrained import Pretrained
from isotrain.models.hf_trials import check_packing, find_logits
from isotrain.models.supervised import class_predictions
from isotrain.training.head_loss import Logits, loss_in_pieces, summed_loss, wants_pieces


@dataclass(eq=False, repr=False)
class CausalLM(Pretrained):
    balancing_loss: bool = False
    train_chat_tokens: bool = True

    AUTO = "AutoModelForCausalLM"
    compile_loss = False  # set by trainer.compile

    def __post_init__(self) -> None:
        super().__post_init__()
        self._may_pack = False
        network = self.network.get_base_model() if self.lora else self.network
        self._balancing = hf_experts.find_balancing(self.name, network, self.balancing_loss)
        if self._balancing and self._balancing.top_k:
            self.batch_loss = self._balancing.batch_loss  # no method, as it costs a forward pass
        elif self._balancing:
            self.couples_samples = True

    def _configure(self, config: Any) -> Any:
        from transformers import MODEL_FOR_MASKED_LM_MAPPING as ENCODERS

        if type(config) in ENCODERS and not getattr(config, "is_decoder", False):
            raise UserError(
                f"{self.name} is an encoder, which would see the tokens it has to predict. "
                "Use it with model=hf_classifier."
            )
        return config

    def _tokens_to_train(self, may_read: bool) -> set[int]:
        """No adapter can tell tokens apart that were never learnt, or end a turn with one."""
        if not (self.train_chat_tokens and self.tokenizer and (ids := self.tokenizer.chat_ids)):
            return self._new_ids
        if not may_read:
            return self._new_ids | set(ids)
        keys = {self._weights.tied[key][0] for key in self._ends}
        stored = (weight for weight in map(self._weights.read, keys) if weight is not None)
        found = {index for weight in stored for index in hf_lora.never_learnt(weight, ids)}
        if names := ", ".join(self.tokenizer.decode([index]) for index in sorted(found)):
            say_once(f"{self.name} never learnt {names}, so their embeddings train too.")
        return self._new_ids | found

    def logits(self, tokens: Tensor) -> Tensor:
        # The vocabulary is often padded with rows that no tokenizer can decode.
        return self.network(input_ids=tokens, use_cache=False).logits[..., : self.vocab_size]

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        if batch["targets"].shape != batch["tokens"].shape:
            raise UserError("This data has one label for each text. Use model=hf_classifier.")
        if batch["tokens"].ndim == 3:
            raise UserError("This data has chosen and rejected answers. Use model=hf_dpo.")
        self._check_tokens(batch)
        return {"loss": (batch["targets"] != -100).sum()}

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        # Padding is on the right, where causal attention never looks, so it needs no mask.
        inputs: dict[str, Any] = {"input_ids": self._known(batch["tokens"])}
        if "position_ids" in batch:
            if not self._may_pack:
                check_packing(self.name, self.network.config)
            inputs["position_ids"], self._may_pack = batch["position_ids"], True
        if not (balancing := self._balancing):
            return self._run(self.network, inputs, batch["targets"])[0]
        counted = hf_experts.counted_tokens(batch)
        if not balancing.top_k and "position_ids" not in batch:  # a mask would undo the packing
            inputs["attention_mask"] = F.pad(counted[:, 1:].long(), (1, 0), value=1)  # never empty
        inputs["output_router_logits"] = True
        sums, output = self._run(self.network, inputs, batch["targets"])
        if balancing.top_k:
            return sums | balancing.rows(output.router_logits, counted)
        return sums | {"loss_balance": balancing.weight * output.aux_loss * len(counted)}

    def _run(
        self, network: Any, inputs: dict[str, Any], targets: Tensor
    ) -> tuple[dict[str, Tensor], Any]:
        """The summed loss, and the network's output, whose logits may be empty."""
        head = network.get_output_embeddings()
        if not (wants_pieces(head, targets) and self._logits):
            output = network(**inputs, use_cache=False)
            return {"loss": summed_loss(output.logits, targets)}, output
        with loss_in_pieces(head, targets, self._logits, self.compile_loss) as sums:
            return sums, network(**inputs, use_cache=False)

    @functools.cached_property
    def _logits(self) -> Logits | None:
        return find_logits(self.network.config)


@dataclass(eq=False, repr=False, kw_only=True)
class Classifier(Pretrained):
    classes: list[str]
    pad_id: int

    AUTO = "AutoModelForSequenceClassification"

    def _configure(self, config: Any) -> Any:
        text = config.get_text_config()
        if self.pad_id >= text.vocab_size and self.pretrained and not self.new_tokens:
            raise UserError(f"{self.name} has no row for its padding. Add it to model.new_tokens.")
        labels = [config.id2label[row] for row in sorted(config.id2label)]
        self._class_rows = _match_classes(self.classes, labels if self.pretrained else self.classes)
        config.id2label = dict(enumerate(map(str, self.classes)))
        config.label2id = {label: index for index, label in config.id2label.items()}
        config.problem_type, config.use_cache = "single_label_classification", False
        text.pad_token_id = self.pad_id  # a decoder finds its last token by it
        return config

    def _find_heads(self, network: Any) -> list[str]:
        base = network.base_model
        heads = [n for n, m in network.named_children() if m is not base and list(m.parameters())]
        *_, self._last_layer = (
            name
            for name, module in network.named_modules()
            if name.partition(".")[0] in heads and isinstance(module, nn.Linear)
        )
        if getattr(base, "pooler", None) is not None:  # masked language models are saved without
            heads.append(f"{network.base_model_prefix}.pooler")
        return heads

    def _fill(self, key: str, tensor: Tensor) -> None:
        if not key.startswith(self._heads):
            return super()._fill(key, tensor)
        if tensor.ndim > 1:
            tensor.normal_(std=getattr(self.network.config, "initializer_range", 0.02))
        else:
            tensor.fill_(0 if key.endswith("bias") else 1)
        stored, name, kept = self._weights.read(key), self.name, self._class_rows
        if stored is not None and key.startswith(f"{self._last_layer}."):
            kept = {new: old for new, old in kept.items() if old < len(stored)}
            tensor[list(kept)] = stored[list(kept.values())].float()
            if tensor.ndim > 1 and self.pretrained:
                pairs = [f"{self.network.config.id2label[new]}: {kept[new]}" for new in kept]
                rows = ", ".join(pairs[:8]) + ", ..." * (len(pairs) > 8) or "none, so it is new"
                say_once(f"The rows that {key} takes from {name} are {rows}.")
        elif stored is not None and stored.shape == tensor.shape:
            tensor.copy_(stored)
        elif tensor.ndim > 1:
            say_once(f"{key} is a new layer: {name} has none that fits.")

    def counts(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        self._check_tokens(batch)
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


def _match_classes(classes: list[str], labels: list[str]) -> dict[int, int]:
    """For each of the data's classes, the row of a trained head that has its name, if any."""
    ours, theirs = ([str(name).casefold() for name in names] for names in (classes, labels))
    numbers = [str(row) for row in range(len(labels))]
    is_unnamed = theirs == [f"label_{row}" for row in numbers]
    if is_unnamed and len(ours) == len(theirs) and not set(ours) & {*theirs, *numbers}:
        return {row: row for row in range(len(ours))}  # only the order is left to go by
    names = theirs if set(ours) & set(theirs) else numbers
    return {new: names.index(name) for new, name in enumerate(ours) if name in names}
