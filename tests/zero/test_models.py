"""Every stage gives the weights of plain PyTorch, whatever the model does."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases import cases_on_ranks
from tests.harness import needs_package
from tests.zero.awkward import MODELS, WIDTH, Plain
from tests.zero.pair import STAGES, Pair


def train(pair):
    pair.update()
    pair.evaluate(torch.inference_mode)
    pair.backward(sync=pair.rank == 0)
    pair.update()
    pair.check()


def train_awkward(name, stage):
    train(Pair(MODELS[name], stage=stage))


def awkward_models(ranks, *stages):
    return cases_on_ranks(ranks, train_awkward, itertools.product(MODELS, stages), timeout=300)


test_awkward_models_on_one_rank = awkward_models(1, 3)
test_awkward_models_on_two_ranks = awkward_models(2, 1, 3)
test_awkward_models_on_three_ranks = pytest.mark.slow(awkward_models(3, 2, 3))


@pytest.mark.parametrize("stage", STAGES)
def test_without_a_process_group(stage):
    train_awkward("Tied", stage)


class RandomBlock(nn.Module):
    def __init__(self, rng, shared):
        super().__init__()
        hidden = rng.choice([1, 7, 64, 130])
        self.up = nn.Linear(WIDTH, hidden, bias=rng.random() < 0.5)
        self.down = nn.Linear(hidden, WIDTH)
        self.gate = shared if rng.random() < 0.3 else nn.Linear(WIDTH, WIDTH)
        self.period = rng.randint(1, 3)
        if rng.random() < 0.3:
            self.down.weight = nn.Parameter(self.down.weight.detach().t().contiguous().t())
        for parameter in [*self.up.parameters(), *self.down.parameters()]:
            parameter.requires_grad_(rng.random() < 0.8)

    def forward(self, x, route):
        x = x + self.down(self.up(x).tanh())
        return self.gate(x).tanh() if route % self.period == 0 else x


class RandomModel(Plain):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.blocks = nn.ModuleList(RandomBlock(rng, self.head) for _ in range(rng.randint(1, 4)))
        ways = ["call", "call", "checkpoint", "reentrant", "outside"]
        self.script = [(rng.randrange(len(self.blocks)), rng.choice(ways)) for _ in range(5)]

    def body(self, x, route):
        for index, way in self.script:
            block = self.blocks[index]
            if way == "call":
                x = block(x, route)
            elif way == "outside":
                x = block.down(block.up(x)) if route % 2 else x
            else:
                x = checkpoint(block, x, route, use_reentrant=way == "reentrant")
        return x


def train_random(seed):
    rng = random.Random(seed)
    options = {
        "stage": rng.choice([1, 2, 3, 3]),
        "chunk_size": rng.choice([1, 300, "2KiB", "auto"]),
        "elementwise": rng.random() < 0.7,
        "offload": rng.random() < 0.3,
    }
    train(Pair(lambda: RandomModel(seed), **options))


def random_models(ranks):
    return cases_on_ranks(ranks, train_random, [(100 * ranks + seed,) for seed in range(8)])


test_random_models_on_one_rank = random_models(1)
test_random_models_on_two_ranks = random_models(2)
test_random_models_on_three_ranks = random_models(3)
test_random_models_on_four_ranks = random_models(4)


class Pretrained(nn.Module):
    def __init__(self, lora):
        super().__init__()
        import peft
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=50, num_hidden_layers=2, tie_word_embeddings=True, **sizes
        )
        self.net = transformers.LlamaForCausalLM(config)
        if lora:
            self.net.gradient_checkpointing_enable({"use_reentrant": False})
            adapters = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
            self.net = peft.get_peft_model(self.net, adapters)

    def forward(self, x, route):
        tokens = (x[..., 0].abs() * 10).long() % 50
        return self.net(input_ids=tokens, labels=tokens).loss


def train_pretrained(lora, stage):
    pair = Pair(lambda: Pretrained(lora), stage=stage)
    train(pair)
    prompt = torch.tensor([[3, 4 + pair.rank]])
    texts = [
        model.eval().net.generate(input_ids=prompt, min_new_tokens=3, max_new_tokens=3)
        for model in (pair.model, pair.plain)
    ]
    assert torch.equal(*texts)
    if stage == 3:
        assert not any(shard.replicated for shard in pair.zero.shards() if "layers" in shard.name)


test_hugging_face_models_train_and_generate = needs_package("peft")(
    cases_on_ranks(2, train_pretrained, itertools.product([False, True], [2, 3]))
)


def train_compiled(whole, stage):
    pair = Pair(Plain, stage=stage)
    for block in [] if whole else pair.model.blocks:
        block.forward = lambda *args, f=block.forward: checkpoint(f, *args, use_reentrant=False)
        block.compile(backend="aot_eager", dynamic=True)
    if whole:
        pair.model.compile(backend="aot_eager", dynamic=True)
    pair.update()
    pair.update()
    pair.check()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


test_compiled_models = pytest.mark.slow(
    cases_on_ranks(2, train_compiled, [(False, 3), (True, 3), (True, 2)])
)
