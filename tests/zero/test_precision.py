"""Low-precision weights are stepped through fp32 masters; autocast works as it does unsharded."""

import copy
import itertools

import torch

from isotrain.zero import ZeroOptimizer
from tests.cases import cases_on_ranks
from tests.zero.awkward import WIDTH, Plain
from tests.zero.pair import STAGES, Pair, rank_and_size


def with_masters(stage, how, device="cpu"):
    """Exactly a loop that keeps fp32 copies by hand. Each step is too small for bf16 to show."""
    torch.manual_seed(0)
    given = Plain().to(device, torch.float32 if how == "param_dtype" else torch.bfloat16)
    masters, low = copy.deepcopy(given).float(), copy.deepcopy(given).bfloat16()
    reference = torch.optim.SGD(masters.parameters(), lr=1e-3)
    options = {"param_dtype": {"param_dtype": torch.bfloat16}, "offload": {"offload": True}}
    zero = ZeroOptimizer(given, torch.optim.SGD, lr=1e-3, stage=stage, **options.get(how, {}))
    assert all(p.dtype == torch.bfloat16 for p in given.parameters())
    for _ in range(3):
        x = torch.randn(3, WIDTH).to(device, torch.bfloat16)
        given(x).backward()
        zero.step()
        low(x).backward()
        for master, p in zip(masters.parameters(), low.parameters(), strict=True):
            master.grad, p.grad = p.grad.float(), None
        reference.step()
        low.load_state_dict(masters.state_dict())
    for shard in zero.shards():
        expected = masters.get_parameter(shard.name).flatten()[shard.offset :]
        actual = shard.values.flatten().to(device)
        torch.testing.assert_close(actual, expected[: len(actual)], rtol=0, atol=1e-7)
    state = zero.full_model_state_dict()
    if rank_and_size()[0] == 0:
        expected = (masters if how == "param_dtype" else low).state_dict()
        torch.testing.assert_close(state, expected, check_device=False)


MASTERS = itertools.product(STAGES, ["bf16 model", "param_dtype", "offload"])
test_masters = cases_on_ranks(2, with_masters, list(MASTERS))


def under_autocast(stage, dtype, device="cpu"):
    pair = Pair(Plain, stage=stage, on=device)
    for _ in range(2):
        for model in (pair.model, pair.plain):
            with torch.autocast(device, dtype):
                loss = model(*pair.batch(0))
            loss.backward()
        pair.step()
        pair.zero_grad()
    pair.check()


CASTS = itertools.product((2, 3), [torch.bfloat16, torch.float16])
test_autocast = cases_on_ranks(2, under_autocast, list(CASTS))
