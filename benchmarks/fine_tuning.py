"""Fine-tuning on samples of uneven length, beside TRL and Hugging Face's Trainer.

python benchmarks/fine_tuning.py [chats] [dpo] [classifier] [--tiny] [--keeping]

All sides train the same random weights on one batch of generated samples, in fp32, with at most 8
in a pass, and otherwise with their own defaults. language_models.py has the method of the race.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from language_models import STEPS, race, with_isotrain, with_trainer

# The deciles of prompts and answers in LLaMA-Factory's alpaca_en_demo.json, in SmolLM2's tokens.
PROMPTS = (4, 8, 10, 11, 13, 14, 17, 20, 24, 32, 64)
ANSWERS = (1, 11, 19, 33, 64, 106, 160, 217, 288, 359, 440)  # the longest are cut, for 512 in all
BATCH = {"chats": 32, "dpo": 8, "classifier": 32}  # 32 pairs would take TRL four minutes an update
MICRO, LORA = 8, {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
SPECIALS = ["<pad>", "<begin>", "<end>", "user", "assistant"]
TEMPLATE = (
    "{% for m in messages %}<begin>{{ m.role }} {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<begin>assistant {% endif %}"
)


def make(case: str, folder: Path, tiny: bool) -> None:
    """A model with its tokenizer, and data.jsonl."""
    import tokenizers
    import torch
    import transformers

    size = 512 if tiny else 30522 if case == "classifier" else 49152
    words = [*SPECIALS, *(f"w{index}" for index in range(size - len(SPECIALS)))]
    vocabulary = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    marks = {"pad_token": "<pad>", "bos_token": "<begin>", "eos_token": "<end>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **marks)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    width, layers = (32, 1) if tiny else (256, 4) if case == "classifier" else (384, 4)
    shape = {"vocab_size": size, "hidden_size": width, "num_hidden_layers": layers}
    shape |= {"num_attention_heads": max(1, width // 64), "pad_token_id": 0}
    if case == "classifier":
        shape |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(**shape, intermediate_size=4 * width)
        transformers.BertForSequenceClassification(config).save_pretrained(folder)
    else:
        shape |= {"intermediate_size": 8 * width // 3, "tie_word_embeddings": True}
        config = transformers.LlamaConfig(**shape, bos_token_id=1, eos_token_id=2)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)

    generator, count = np.random.default_rng(0), BATCH[case]

    def texts(deciles: tuple[int, ...]) -> list[str]:
        lengths = np.interp((np.arange(count) + 0.5) / count, np.linspace(0, 1, 11), deciles)
        drawn = (
            generator.integers(len(SPECIALS), size, int(n)) for n in generator.permutation(lengths)
        )
        return [" ".join(words[index] for index in ids) for ids in drawn]

    def turns(role: str, deciles: tuple[int, ...]) -> list[list[dict]]:
        return [[{"role": role, "content": text}] for text in texts(deciles)]

    columns = {
        "chats": lambda: {"completion": turns("assistant", ANSWERS)},
        "dpo": lambda: {side: turns("assistant", ANSWERS) for side in ("chosen", "rejected")},
        "classifier": lambda: {"text": texts(ANSWERS), "label": [0, 1] * (count // 2)},
    }[case]()
    columns |= {} if case == "classifier" else {"prompt": turns("user", PROMPTS)}
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))


def ours(case: str, model: Path, folder: str, wait_for_turn) -> list[float]:
    overrides = {
        "chats": ["model=hf_causal_lm", "data=chat"],
        "dpo": ["model=hf_dpo", "data=preferences", f"model.lora.r={LORA['r']}"],
        "classifier": ["model=hf_classifier", "data=labelled", "data.seq_len=512"],
    }[case]
    overrides += [f"model.name={model}", f"data.path={model}/data.jsonl", "data.val_fraction=0"]
    overrides += [f"trainer.batch_size={BATCH[case]}", f"trainer.micro_batch_size={MICRO}"]
    return with_isotrain(overrides, folder, wait_for_turn)


def theirs(case: str, model: Path, recompute: bool, folder: str, wait_for_turn) -> list[float]:
    import datasets
    import peft
    import transformers
    import trl

    rows = map(json.loads, (model / "data.jsonl").read_text().splitlines())
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    given = {"train_dataset": datasets.Dataset.from_list([*rows]), "processing_class": tokenizer}
    auto = transformers.AutoModelForCausalLM
    if case == "classifier":
        auto = transformers.AutoModelForSequenceClassification
        given["train_dataset"] = given["train_dataset"].map(lambda row: tokenizer(row["text"]))
    elif case == "dpo":
        given["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM", **LORA)
    kind = {
        "chats": (trl.SFTTrainer, trl.SFTConfig),
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
        "classifier": (transformers.Trainer, transformers.TrainingArguments),
    }[case]
    options = {"per_device_train_batch_size": MICRO, "gradient_checkpointing": recompute}
    options |= {"gradient_accumulation_steps": BATCH[case] // MICRO}
    network = auto.from_pretrained(model)
    if case == "classifier":  # or the Trainer adds the passes' means, and does not average them
        network.accepts_loss_kwargs = False
    return with_trainer(*kind, network, options, given, folder, wait_for_turn)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=["chats", "dpo", "classifier"])
    parser.add_argument("--tiny", action="store_true", help="rehearse with a toy model")
    parser.add_argument("--keeping", action="store_true", help="also TRL without recomputation")
    args = parser.parse_args()
    for case in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            make(case, model := Path(folder), args.tiny)
            sides = {"isotrain": (ours, case, model)}
            if case == "classifier":
                sides["Trainer"] = theirs, case, model, False
            else:
                sides["TRL"] = theirs, case, model, True  # its default recomputes activations
            if args.keeping and case != "classifier":
                sides["TRL, keeping activations"] = theirs, case, model, False
            # Each side draws its own first adapters, so only the first loss is the same.
            race(case, sides, alike=1 if case == "dpo" else STEPS, pad_id=0)


if __name__ == "__main__":
    main()
