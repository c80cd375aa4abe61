"""The layout never changes the experiment. SGD throughout: Adam hides a wrong gradient scale."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from isotrain import build
from isotrain.config.compose import compose
from isotrain.training.batches import Batches
from tests.harness import assert_same_curves, curve, isotrain, needs_gpu, needs_gpus, summary
from tests.toys import TINY, toy

GPT = [*TINY, "optimizer=sgd", "optimizer.lr=0.3", "model.dropout=0.1", "scheduler.warmup_steps=2"]
ZERO = {
    stage: f"sharding=zero sharding.stage={stage} sharding.chunk_size=2KiB" for stage in (1, 2, 3)
}
STRATEGIES = ["sharding=ddp", *ZERO.values(), "sharding=fsdp"]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Runs each set of overrides once, on the CPU unless they say otherwise."""
    runs = {}

    def run(experiment, layout=""):
        overrides = ("device=cpu", *experiment, *layout.split())
        if overrides not in runs:
            folder = tmp_path_factory.mktemp("run")
            isotrain("train", *overrides, f"run_dir={folder}", timeout=300)
            runs[overrides] = folder
        return runs[overrides]

    return run


def assert_same_run(run, reference):
    assert_same_curves(run, reference)
    weights = [load_file(folder / "model.safetensors") for folder in (run, reference)]
    torch.testing.assert_close(*weights, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_layout_gives_one_curve(train, strategy, processes):
    run = train(GPT, f"{strategy} num_processes={processes}")
    assert summary(run)["num_processes"] == processes
    assert_same_run(run, train(GPT))


@pytest.mark.slow
def test_eight_processes_warm_up_like_one(train):
    """There are four micro-batches, so half of these ranks only stand in."""
    run = train(GPT, "sharding=zero num_processes=8")
    assert_same_run(run, train(GPT))
    assert [curve(run, "lr")[step] for step in (1, 2)] == [0.15, 0.3]
    assert "Ranks are mostly idle" in (run / "train.log").read_text()


def test_the_curve_is_that_of_a_plain_loop(train):
    experiment = [*TINY, "optimizer=sgd", "optimizer.lr=0.3", "optimizer.weight_decay=0"]
    experiment += ["scheduler=constant", "scheduler.warmup_steps=0", "trainer.clip_grad_norm=0.5"]
    run = train(experiment, "sharding=zero num_processes=3")
    config = compose(experiment)
    data = build.data(config)
    model = build.model(config, data.info)
    whole_batches = Batches(data.train, data.collate, 11, 11, config.seed)

    optimizer = build.optimizer_factory(config)(model.parameters())
    for step in range(1, 7):
        batch = whole_batches[step - 1][0].batch
        loss = F.cross_entropy(model.logits(batch["tokens"]).mT, batch["targets"])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert curve(run, "train/loss")[step] == pytest.approx(loss.item(), rel=1e-5)
        assert curve(run, "grad_norm")[step] == pytest.approx(norm.item(), rel=1e-5)
        assert norm > 0.5

    val = data.collate([data.val[index] for index in range(len(data.val))])
    loss = F.cross_entropy(model.logits(val["tokens"]).mT, val["targets"])
    assert curve(run, "val/loss")[6] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(load_file(run / "model.safetensors"), model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["sharding=ddp", ZERO[3], "sharding=fsdp"])
@pytest.mark.parametrize("compile", [False, True])
def test_recomputing_and_compiling_leave_the_curve(train, strategy, compile):
    # Inductor takes long over a GPT on a CPU, and over each new shape.
    experiment = (
        [*toy(dropout=0.2), "trainer.batch_size=15", "+data.val_fraction=0.1"] if compile else GPT
    )
    switches = f"trainer.activation_checkpointing=true trainer.compile={compile}"
    assert_same_run(train(experiment, f"{strategy} num_processes=2 {switches}"), train(experiment))


@pytest.mark.parametrize("layout", [f"{ZERO[2]} sharding.offload=true", "trainer.loader_workers=2"])
def test_offload_and_loader_workers_leave_the_curve(train, layout):
    assert_same_run(train(GPT, layout), train(GPT))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_parameters_that_are_not_always_used(train, strategy):
    reference = train(toy("Awkward"))
    assert 0 < len(curve(reference, "train/loss_rare")) < 6
    assert_same_run(train(toy("Awkward"), f"{strategy} num_processes=3"), reference)


@pytest.mark.parametrize("strategy", [ZERO[3], "sharding=fsdp"])
def test_a_model_that_cannot_start_empty_is_built_whole(train, strategy):
    run = train(toy("HalfInitialised"), strategy)
    assert "does not fill blocks.0.0.bias" in (run / "train.log").read_text()
    assert_same_run(run, train(toy("HalfInitialised")))


@pytest.mark.parametrize("strategy", ["sharding=ddp", ZERO[3]])
def test_random_and_complex_buffers_and_a_random_on_update(train, strategy):
    experiment = toy("RandomFeatures")
    assert_same_run(train(experiment, f"{strategy} num_processes=2"), train(experiment))


def test_an_optimizer_that_adds_noise_keeps_the_copies_of_ddp_equal(train):
    experiment = [*toy(), "optimizer._target_=tests.toys.NoisySGD"]
    assert_same_run(train(experiment, "num_processes=3"), train(experiment))


@pytest.mark.slow
def test_ranks_and_loaders_do_not_move_each_others_place_in_a_file(train):
    on_disk = [*toy(), "data._target_=tests.toys.PointsOnDisk"]
    assert_same_run(train(on_disk, "num_processes=2 trainer.loader_workers=2"), train(toy()))


@pytest.mark.slow
def test_batch_norm_counts_each_micro_batch_once(train):
    experiment = toy(batch_norm=True)
    assert_same_run(train(experiment, "trainer.activation_checkpointing=true"), train(experiment))
    run = train(experiment, "sharding=zero num_processes=3")
    assert curve(run, "train/loss") == pytest.approx(curve(train(experiment), "train/loss"), 1e-5)
    assert_same_run(train(experiment, "sharding=ddp num_processes=3"), run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "rel", "layouts"),
    [
        ("bf16", 1e-2, ["sharding=ddp", f"{ZERO[3]} num_processes=3", "sharding=fsdp"]),
        ("fp16", 2e-3, ["sharding=ddp", f"{ZERO[2]} num_processes=3", "sharding=fsdp"]),
        ("bf16_weights", 1e-2, [ZERO[1], f"{ZERO[3]} num_processes=3", "sharding=fsdp"]),
    ],
)
def test_low_precision_agrees_to_its_rounding(train, precision, rel, layouts):
    first, *others = (train([*GPT, f"precision={precision}"], layout) for layout in layouts)
    for run in others:
        assert_same_curves(run, first, rel)
    assert curve(first, "train/loss") != curve(train(GPT), "train/loss")
    assert_same_curves(first, train(GPT), 5 * rel)
    assert {t.dtype for t in load_file(first / "model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize("strategy", ["sharding=ddp", ZERO[2], "sharding=fsdp"])
def test_an_overflow_on_one_rank_skips_the_update_on_all(train, strategy):
    experiment = [*toy("Faulty", fault="overflow"), "precision=fp16", "trainer.eval_every=1"]
    run = train(experiment, f"{strategy} num_processes=2")
    skipped, scale = curve(run, "skipped_updates"), curve(run, "loss_scale")
    assert (skipped[3], scale[3]) == (skipped[2] + 1, scale[2] / 2)
    assert curve(run, "grad_norm")[3] is None
    assert curve(run, "val/loss")[2] == curve(run, "val/loss")[3] != curve(run, "val/loss")[6]
    assert curve(run, "lr") == curve(train(toy()), "lr")


def test_a_batch_per_process_scales_the_batch_and_the_rate(train):
    tied = "trainer.batch_size_per_process=4 lr_scaling=sqrt lr_base_batch_size=2 num_processes=2"
    run = train(toy(), tied)
    assert "ties the experiment to the layout" in (run / "train.log").read_text()
    assert_same_run(run, train([*toy(), "trainer.batch_size=8", "optimizer.lr=0.1"]))
    isotrain("resume", run, "num_processes=1", "trainer.max_steps=7")
    assert (summary(run)["step"], summary(run)["lr_factor"]) == (7, 2)


@pytest.mark.slow
def test_epochs_give_the_same_updates_on_any_layout(train):
    experiment = [*toy(), "trainer.epochs=2"]
    assert summary(train(experiment))["step"] == 10  # 45 samples: four batches of 11 and one of 1
    assert_same_run(train(experiment, "sharding=zero num_processes=3"), train(experiment))


@needs_gpus
@pytest.mark.parametrize("strategy", [*STRATEGIES, f"{ZERO[2]} sharding.offload=true"])
def test_two_gpus_give_the_curve_of_one(train, strategy):
    reference = train(GPT, "device=cuda num_processes=1")
    assert_same_run(train(GPT, f"{strategy} device=cuda num_processes=2"), reference)


@needs_gpu
@pytest.mark.parametrize("strategy", [ZERO[1], ZERO[3]])
def test_one_gpu_gives_one_curve(train, strategy):
    reference = train(GPT, "device=cuda num_processes=1")
    assert_same_run(train(GPT, f"{strategy} device=cuda num_processes=1"), reference)
