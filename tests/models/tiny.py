"""Tiny Hugging Face models with random weights, saved as a hub would hold them."""

import tokenizers
import torch
import transformers

VOCAB = 256
_BERT = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 66,
}
_LLAMA = {**_BERT, "num_key_value_heads": 1}
SETTINGS = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64},
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "gpt_neox": _BERT,
    # Its experts are stored one by one and merged on load. Twelve, so that "10" sorts after "2".
    "mixtral": {**_LLAMA, "num_local_experts": 12},
    # Its one stored attention matrix is split in three on load.
    "nomic_bert": _BERT,
    # It keeps a routing bias in a persistent buffer.
    "glm4_moe": {**_LLAMA, "n_routed_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    # Beside its routed experts, it has shared ones with the same names.
    "qwen2_moe": {
        **_LLAMA,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
    # They cap their logits, multiply them, and add a bias.
    "gemma2": {**_LLAMA, "head_dim": 8, "final_logit_softcapping": 0.5},
    "cohere": {**_LLAMA, "logit_scale": 3.0},
    "phi": _LLAMA,
    # Its balancing loss has a form of its own.
    "doge": {**_LLAMA, "is_moe": True, "num_experts": 16, "num_experts_per_tok": 2},
    "bert": _BERT,
    "roberta": _BERT,
    "distilbert": {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2},
}
CHATML = (
    "{% for m in messages %}<begin>{{ m.role }}\n{{ m.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<begin>assistant\n{% endif %}"
)
BEGIN, DONE = VOCAB - 2, VOCAB - 1


def save(
    folder, kind, auto="AutoModelForCausalLM", *, shard_size="1GB", tokenizer=False, **settings
):
    ids = {"vocab_size": VOCAB, "bos_token_id": 2, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **{**ids, **SETTINGS[kind], **settings})
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config)
    # Away from the zeros and ones that a tensor which was never read could also hold.
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.05)
    model.save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        letters = ["<unk>", "<pad>", "<end>", *map(chr, range(3, BEGIN)), "<begin>", "<done>"]
        vocabulary = {letter: index for index, letter in enumerate(letters)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
        wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
        wrapped.add_tokens(["<begin>", "<done>"], special_tokens=True)
        wrapped.chat_template = CHATML
        wrapped.save_pretrained(folder)
    return str(folder)
