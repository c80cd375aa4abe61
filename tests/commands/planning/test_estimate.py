import math
from unittest import mock

import pytest
import torch

from isotrain import build
from isotrain.commands.planning import trace
from isotrain.commands.planning.estimate import NAMES, Layout
from isotrain.commands.planning.limit import container_room
from isotrain.commands.planning.meter import nbytes, tensors
from tests.commands.planning.measure import compare, estimator_for, paper_figures
from tests.coupled.models import PHASES, coupled
from tests.harness import FORK
from tests.toys import TINY, toy

pytestmark = pytest.mark.slow

SMALL = [*TINY, "model.width=64"]


def own(model, *overrides):
    """`toy`, for a model of this folder."""
    return [*toy(), f"model._target_=tests.commands.planning.models.{model}", *overrides]


def _measure(queue):
    torch.set_num_threads(1)
    sizes = ["model.layers=8", "model.width=192", "data.seq_len=32", "data.val_fraction=0.001"]
    batch = ["num_processes=2", "trainer.batch_size=4", "trainer.micro_batch_size=1"]
    queue.put(compare([*sizes, *batch, "device=cpu"], ["ddp", "zero3", "fsdp"]))


def test_the_estimate_is_at_most_a_tenth_above_the_live_peak():
    queue = FORK.Queue()
    process = FORK.Process(target=_measure, args=(queue,))
    process.start()
    process.join()
    assert process.exitcode == 0
    for name, (estimate, peak) in queue.get().items():
        assert peak <= estimate <= 1.1 * peak, name


def test_the_papers_prices_give_the_papers_figure():
    assert [round(n / 1e9, 1) for n in paper_figures()["paper"]] == [120, 31.4, 16.6, 1.9]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adafactor", "muon", "adamw_8bit"])
def test_optimizer_state_is_what_a_real_step_leaves(optimizer):
    if "8bit" in optimizer:
        pytest.importorskip("bitsandbytes")
    estimator = estimator_for(*SMALL, f"optimizer={optimizer}")
    model = build.model(estimator.config, estimator.empty.job.data.info)
    real = build.optimizer_factory(estimator.config)(build.groups(estimator.config, model))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    real.step()
    state = estimator.state("ddp", False)
    assert state.weights == state.gradients == nbytes(list(model.parameters()))
    assert state.optimizer == nbytes([t for t in tensors(list(real.state.values())) if t.ndim])


def test_columns_follow_the_layout():
    estimator = estimator_for(*SMALL, "num_processes=2", "trainer.batch_size=32")
    size = 4 * sum(p.numel() for p in estimator.model.parameters())
    held = {"ddp": (1, 1, 2), "zero2": (1, 0.5, 1), "fsdp": (0.5, 0.5, 1)}
    for name, shares in held.items():
        estimate = estimator.estimate(Layout(name, 4))
        found = estimate.weights, estimate.gradients, estimate.optimizer
        assert found == pytest.approx([share * size for share in shares], rel=0.01), name
    four, eight, recomputed = (
        estimator.estimate(Layout("ddp", *how)).activations for how in ([4], [8], [8, True])
    )
    assert 1.8 * four < eight <= 2 * four
    assert recomputed < 0.7 * eight
    sent = {name: estimator.exchanged(Layout(name, 4)) for name in NAMES}
    weights = estimator.state("ddp", False).weights
    assert sent["ddp"] == sent["zero1"] == weights
    assert sent["zero2"] == (4 + 1) * weights / 2
    root = sum(size for name, size in estimator.sizes.items() if not estimator.homes[name])
    assert sent["zero2"] < sent["zero3"] < sent["fsdp"] == 4 * (3 * weights - root) / 2


def test_groups_hold_what_fewer_ranks_would_and_also_exchange_across():
    batch = ["device=cuda", "trainer.batch_size=8"]
    grouped = estimator_for(*SMALL, *batch, "num_processes=8", "sharding.group_size=2")
    two = estimator_for(*SMALL, "device=cuda", "trainer.batch_size=2", "num_processes=2")
    weights = two.state("ddp", False).weights
    for layout in (Layout(name, 1) for name in NAMES[1:]):
        assert grouped.estimate(layout) == two.estimate(layout)
        across = 2 * (weights / 2) * 3 / 4
        assert grouped.exchanged(layout) == two.exchanged(layout) + across
    grouped.config.exact = True
    assert "sharding.group_size" in grouped.refusal("zero2")


def test_trial_steps_do_not_start_cuda(monkeypatch):
    """As on a machine with a GPU, where asking for its stream starts CUDA."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", stream := mock.Mock())
    assert estimator_for(*SMALL, "device=cpu").cost.splitting_refusal is None
    assert not stream.called


def test_masters_and_the_average_count_as_state_and_move_to_the_host():
    extras = ["precision=bf16_weights", "trainer.ema_decay=0.9", "device=cuda"]
    estimator = estimator_for(*SMALL, *extras)
    count = sum(p.numel() for p in estimator.model.parameters())
    kept, offloaded = (estimator.estimate(Layout("zero2", 1, offload=o)) for o in (False, True))
    assert (kept.weights, kept.optimizer, kept.host) == (2 * count, 16 * count, 0)
    blocks = [2 ** math.ceil(math.log2(4 * c.bounds[-1])) for c in estimator.plan(2).chunks]
    assert offloaded.optimizer == 0
    assert offloaded.host == 12 * count + 2 * sum(blocks)  # masters and gradients are pinned


def test_each_phase_has_a_state_of_its_own():
    estimate = estimator_for(*coupled("Gan", PHASES)).estimate(Layout("ddp", 3))
    critic, generator, shared = 5 * 8 + 9, 3 * 8 + 9 * 4, 4
    assert estimate.optimizer == 8 * (critic + shared) + 4 * (generator + shared)  # Adam, and SGD


def test_batch_loss_is_traced_on_the_global_batch():
    few, many = (
        estimator_for(*coupled("Towers", f"trainer.batch_size={n}")).estimate(Layout("ddp", 2))
        for n in (2, 1000)
    )
    scores = 4 * 1000 * 1000
    assert few.total < 0.01 * scores and 2 * scores < many.total < 8 * scores


def test_a_background_save_keeps_a_copy_on_the_host():
    options = [*SMALL, "device=cuda", "num_processes=2", "checkpoint.background=true"]
    estimator = estimator_for(*options)
    pinned = sum(2 ** math.ceil(math.log2(p.nbytes)) for p in estimator.model.parameters())
    assert estimator.estimate(Layout("ddp", 1)).host == pytest.approx(3 * pinned / 2, abs=1)


def test_a_frozen_teacher_has_weights_and_nothing_else():
    estimator = estimator_for(*own("Taught"))
    estimate = estimator.estimate(Layout("zero2", 3))
    assert estimate.weights == 2 * estimate.gradients == 2 * estimate.optimizer
    assert estimate.activations is not None
    assert estimator.empty.survey[1] is None  # its dropout is switched off


def test_lora_is_planned_from_the_config_alone(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    transformers.LlamaConfig(vocab_size=256, num_attention_heads=2, **sizes).save_pretrained(
        tmp_path
    )
    model = ["model=hf_causal_lm", f"model.name={tmp_path}", "model.lora.r=2"]
    estimator = estimator_for(*model, "data=pairs", "data.tokenizer=bytes")
    estimate = estimator.estimate(Layout("ddp", 2))
    adapters = 2 * 2 * (4 * (32 + 32) + 3 * (32 + 64))
    assert (estimate.gradients, estimate.optimizer) == (4 * adapters, 8 * adapters)
    assert estimate.activations > 0
    assert estimator.empty.survey[1] is None

    job = estimator.empty.job
    lengths = [len(ids) for part in (job.data.train, job.data.val) for ids, _ in part]
    assert [len(ids) for ids, _ in trace.extremes(job)] == [max(lengths), min(lengths)]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (TINY, None),
        (["model=resnet", "data=images"], None),
        ([*TINY, "model.dropout=0.1"], "dropout or other randomness"),
        (toy(batch_norm=True), "batch statistics"),
        (own("Contrastive"), "samples that interact"),
        (own("Centred"), "samples that interact"),
        (own("Declared"), "samples that interact"),
        (own("Coin"), "randomness"),
        (own("Routed"), "it cannot be traced"),
    ],
)
def test_it_sees_when_the_micro_batch_is_part_of_the_experiment(overrides, reason):
    assert estimator_for(*overrides).empty.survey[1] == reason


def test_a_trace_is_cached_until_the_model_changes(monkeypatch):
    first = estimator_for(*TINY).estimate(Layout("ddp", 2))
    monkeypatch.setattr(trace, "trace", lambda *_: pytest.fail("traced again"))
    assert estimator_for(*TINY, "optimizer.lr=1").estimate(Layout("ddp", 2)) == first
    with pytest.raises(pytest.fail.Exception):
        estimator_for(*TINY, "model.heads=4").estimate(Layout("ddp", 2))


def test_every_enclosing_container_limits_the_room(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/old\n3:cpu:/\n0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/job/memory.current": "400\n",
        "sys/fs/cgroup/job/memory.stat": "anon 300\ninactive_file 100\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "500\n",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert container_room(tmp_path) == [450, 700]
