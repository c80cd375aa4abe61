"""Real architectures, built from small configs, whose ranks run different blocks at stage 3."""

import itertools

import pytest
import torch
from torch import nn

from tests.cases import call, cases_on_ranks
from tests.harness import needs_package
from tests.zero.pair import Pair
from tests.zero.rehearsal import rehearsed

pytestmark = pytest.mark.slow
TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
LLAMA = TEXT | {"intermediate_size": 24, "num_key_value_heads": 2}
IMAGE_TOKEN = 49


def build(name):
    import peft
    import transformers as hf

    if name == "opt":
        options = {"ffn_dim": 24, "word_embed_proj_dim": 16, "layerdrop": 0.4}
        return hf.OPTForCausalLM(hf.OPTConfig(**TEXT, **options, max_position_embeddings=32))
    if name == "bart":
        sizes = {"layers": 3, "attention_heads": 2, "ffn_dim": 24, "layerdrop": 0.4}
        both = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()}
        config = hf.BartConfig(vocab_size=50, d_model=16, max_position_embeddings=32, **both)
        return hf.BartForConditionalGeneration(config)
    if name == "llava":
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        vision = hf.CLIPVisionConfig(num_hidden_layers=3, image_size=4, patch_size=4, **sizes)
        text = hf.LlamaConfig(**LLAMA)
        config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=49)
        return hf.LlavaForConditionalGeneration(config)
    if name == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
        config = hf.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
        return hf.T5ForConditionalGeneration(config)
    if name == "mixtral":
        return hf.MixtralForCausalLM(hf.MixtralConfig(**LLAMA, num_local_experts=4))
    net = build("opt") if name == "opt with lora" else hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))
    net.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(net, adapters)


class Adapter(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.net = name, build(name)

    def forward(self, x, route):
        torch.manual_seed(route)  # for layer drop
        tokens, images = 3 + (x[..., 0].abs() * 10).long() % 40, {}
        if self.name == "llava" and route % 2:
            tokens[:, 0], images["pixel_values"] = IMAGE_TOKEN, x[:, :4].reshape(3, 3, 4, 4)
        return self.net(input_ids=tokens, labels=tokens, use_cache=False, **images).loss


def train_and_generate(name):
    pair = Pair(lambda: Adapter(name), stage=3)
    assert any(spec.block for spec in pair.zero.plan.chunks)
    for _ in range(2):
        pair.backward()
        pair.update()
        prompt, length = torch.tensor([[3, 4 + pair.rank]]), 2 + 3 * pair.rank
        lengths = {"min_new_tokens": length, "max_new_tokens": length}
        texts = [
            m.eval().net.generate(input_ids=prompt, **lengths) for m in (pair.model, pair.plain)
        ]
        assert torch.equal(*texts)
        pair.model.train()
        pair.plain.train()
    pair.check()


NAMES = ["opt", "bart", "llava", "t5", "mixtral", "llama with lora", "opt with lora"]
CASES = list(itertools.product([call, rehearsed], [train_and_generate], NAMES))
test_layer_drop_a_skipped_tower_and_generation_of_uneven_length = needs_package("peft")(
    cases_on_ranks(2, call, CASES, timeout=400)
)
