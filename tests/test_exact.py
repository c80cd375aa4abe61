"""`exact=true`: one hash, and one curve, on every layout."""

import hashlib
import signal

import pytest

from benchmarks.drill import drill
from tests.checkpoint.lives import assert_bit_for_bit, layout
from tests.harness import assert_same_curves, curve, isotrain, needs_gpus, summary
from tests.research import optimizer, research
from tests.toys import TINY, toy

EXACT = ["exact=true", "device=cpu", "trainer.ema_decay=0.9", "trainer.clip_grad_norm=0.3"]
GPT = [*TINY, "model.width=24", "model.dropout=0.1", "model.tie_embeddings=true", *EXACT]
WIDE = research("Wide", *EXACT)
RECOMPUTE = "trainer.activation_checkpointing=true"
LAYOUTS = [
    layout("ddp", 3),
    [*layout("zero1", 2), "sharding.chunk_size=auto"],
    [*layout("zero2", 3), "sharding.offload=true"],
    [*layout("zero3", 3), RECOMPUTE],
]


def assert_one_result(folder, experiment, layouts, first=("num_processes=1",), **options):
    isotrain("train", *experiment, *first, f"run_dir={folder}/first")
    for number, overrides in enumerate(layouts):
        isotrain("train", *experiment, *overrides, f"run_dir={folder}/{number}", **options)
        assert_bit_for_bit(folder / str(number), folder / "first")
    return folder / "first"


def test_every_layout_gives_the_bits_of_one_process_and_the_usual_curve(tmp_path):
    run = assert_one_result(tmp_path, WIDE, LAYOUTS, env={"OMP_NUM_THREADS": "2"})
    assert len(curve(run, "train/loss_rare")) > 0 and max(curve(run, "grad_norm").values()) > 0.3
    digest = hashlib.sha256((run / "model.safetensors").read_bytes()).hexdigest()
    assert summary(run)["weights_sha256"] == summary(tmp_path / "3")["weights_sha256"] == digest
    isotrain("train", *WIDE, "exact=false", *LAYOUTS[3], f"run_dir={tmp_path}/rounded")
    assert_same_curves(tmp_path / "rounded", run)
    assert summary(tmp_path / "rounded")["weights_sha256"] != digest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "name", "others"),
    [("bf16", "muon", LAYOUTS[3:]), ("fp16", "adamw", LAYOUTS[::2])],
)
def test_low_precision(precision, name, others, tmp_path):
    assert_one_result(tmp_path, [*GPT, f"precision={precision}", f"optimizer={name}"], others)


@pytest.mark.slow
def test_across_stops_and_changes_of_layout(tmp_path):
    experiment = research("Normalised", *EXACT, "optimizer=adam", "trainer.batch_size=10")
    isotrain("train", *experiment, f"run_dir={tmp_path}/unbroken")
    command = ["train", *experiment, f"run_dir={tmp_path}/run"]
    for step, overrides in ((2, LAYOUTS[3]), (4, LAYOUTS[0])):
        isotrain(*command, *overrides, env={"STOP_AT": str(step)}, code=128 + signal.SIGUSR1)
    for fixed in ("trainer.micro_batch_size=2", "num_threads=2"):
        assert "which exact=true keeps fixed" in isotrain(*command, fixed, code=1)
    isotrain(*command, "sharding=auto", "num_processes=2")
    assert_bit_for_bit(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16_weights"])
@pytest.mark.parametrize(
    "name",
    ["adamw", "adam", "sgd", "sgd +optimizer.fused=true", "adafactor", "muon", "adamw_8bit"],
)
def test_every_optimizer_in_every_precision(precision, name, tmp_path):
    experiment = [*GPT, f"precision={precision}", *f"optimizer={name}".split()]
    if "8bit" in name:
        pytest.importorskip("bitsandbytes")
        experiment.append("optimizer.min_8bit_size=256")
    first = layout("zero1" if precision == "bf16_weights" else "ddp", 1)
    assert_one_result(tmp_path, experiment, LAYOUTS[3:], first)


@pytest.mark.slow
@pytest.mark.parametrize(
    "experiment",
    [
        [*GPT, "num_threads=2", "model.width=192", "model.layers=1", "optimizer.fused=false"],
        [*WIDE, "precision=bf16", "optimizer=adamw"],
        research("Queue", *EXACT),
        research("Penalty", *EXACT),
        research("Rescales", *EXACT),
        research("Net", *EXACT, *optimizer("ScheduleFree"), "trainer.ema_decay=null"),
    ],
    ids=["threads", "convolutions", "after_update", "penalty", "rescaling", "schedule-free"],
)
def test_with_other_features(experiment, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    assert_one_result(tmp_path, experiment, [LAYOUTS[1], LAYOUTS[3]])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*toy(), "sharding=fsdp"], "cannot hold exact=true, since it sums"),
        ([*toy(), "trainer.compile=true"], "cannot hold with trainer.compile"),
        (research("Queue", where="data"), "writes the buffer queue, so exact=true cannot hold"),
        (research("CallsBackward"), "calls backward() itself"),
        (research("Reentrant", *layout("zero2", 1), "sharding.chunk_size=1"), "use_reentrant"),
        (
            [*toy(), "optimizer._target_=tests.toys.NoisySGD", "sharding=zero"],
            "NoisySGD draws random numbers, which would follow the layout. Use sharding=ddp",
        ),
    ],
    ids=["fsdp", "compile", "buffer", "backward", "reentrant", "noise"],
)
def test_what_cannot_hold_it_is_refused_by_name(overrides, message):
    output = isotrain("train", *overrides, *EXACT, code=1)
    assert message in output and "Traceback" not in output


@needs_gpus
def test_two_gpus_give_the_bits_of_one(tmp_path):
    on_gpus = [*GPT, "precision=bf16", "device=cuda"]
    assert_one_result(tmp_path, on_gpus, [layout("ddp", 2), [*layout("zero3", 2), RECOMPUTE]])


@pytest.mark.slow
def test_a_short_drill_ends_at_one_hash(tmp_path):
    assert drill(tmp_path, kills=4, seed=1, overrides=["exact=true"]) == []
