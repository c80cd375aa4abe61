import json
import subprocess
import sys

import pytest

from isotrain.commands.planning.choose import Chooser
from isotrain.commands.planning.estimate import NAMES, Layout
from isotrain.commands.planning.report import plan, planned_job
from isotrain.commands.resolve import resolve
from isotrain.config.compose import compose
from isotrain.errors import UserError
from isotrain.runs.folder import RunFolder
from tests.commands.planning.test_estimate import own
from tests.harness import ROOT, isotrain, summary
from tests.toys import TINY

# Wide and short, so that the state outweighs the activations and the stages differ.
WIDE = [*TINY, "model.layers=6", "model.width=256", "data.seq_len=4", "num_processes=2"]


def chooser_for(*overrides):
    return Chooser(planned_job(compose(["sharding=auto", "device=cpu", *overrides])))


def saved(run_dir):
    return RunFolder(run_dir).config(checked=False).plain()


@pytest.mark.slow
def test_a_shrinking_limit_gives_up_speed_then_the_optimizer_then_refuses():
    candidates = ["optimizer=auto", "optimizer.candidates=[adamw,sgd]"]
    chooser, chosen = chooser_for(*WIDE, *candidates, "trainer.batch_size=4"), []
    estimators = list(chooser.estimators())
    chooser.estimators = lambda: estimators
    with pytest.raises(UserError, match=r"Nothing fits: a rank needs at least \d.*\n.*=sgd "):
        for _ in range(50):
            estimator, layout = chooser.choose(any_layout=True)
            need = estimator.estimate(layout).total
            assert need <= chooser.limit
            chosen.append((estimator.config.choices["optimizer"], layout, chooser.limit))
            chooser.limit = need - 1
    assert chosen[0][:2] == ("adamw", Layout("ddp", 2))
    assert {"zero1", "zero2"} < {layout.name for name, layout, _ in chosen if name == "adamw"}
    limit = next(limit for name, _, limit in chosen if name == "sgd")
    adamw = estimators[0]
    assert all(adamw.estimate(layout).total > limit for layout in chooser.layouts(adamw))


def test_gpu_ranks_need_host_memory_to_build_the_model(monkeypatch):
    chooser = chooser_for(*WIDE, "device=cuda", "memory_limit=1GiB")
    estimator = next(chooser.estimators())
    weights = estimator.state("ddp", False).weights
    assert weights < estimator.estimate(Layout("zero2", 1)).host_at_start < 1.2 * weights
    chooser._host_room = weights // 2
    assert chooser.choose(any_layout=True)[1].name == "ddp"  # it plans for another machine
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert chooser.choose(any_layout=True)[1].name in ("zero3", "fsdp")
    chooser.config.sharding.strategy = "ddp"
    with pytest.raises(UserError, match="each rank builds the whole model on the host"):
        chooser.choose(any_layout=False)


@pytest.mark.slow
def test_dropout_keeps_the_micro_batch_even_if_that_means_refusing():
    deep = [*TINY, "model.layers=4", "trainer.micro_batch_size=11"]
    plain, dropping = (chooser_for(*deep, f"model.dropout={rate}") for rate in (0.0, 0.1))
    recomputed = Layout("ddp", 11, recompute=True)
    dropping.limit = next(dropping.estimators()).estimate(recomputed).total
    assert dropping.choose(any_layout=True)[1] == recomputed
    plain.limit = dropping.limit = dropping.limit // 2
    assert plain.choose(any_layout=True)[1].micro_batch_size < 11
    with pytest.raises(UserError, match="Nothing fits"):
        dropping.choose(any_layout=True)


def test_offload_is_the_last_resort_of_one_gpu():
    chooser = chooser_for(*WIDE, "device=cuda", "num_processes=1", "memory_limit=56MiB")
    assert chooser.choose(any_layout=True)[1].offload


def test_candidates_that_cannot_run_are_passed_over(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    candidates = ["optimizer=auto", "optimizer.candidates=[adamw_8bit,adafactor,sgd]"]
    job = resolve(compose([*TINY, "sharding=fsdp", "device=cpu", *candidates]))
    assert job.config.optimizer == compose(["optimizer=sgd"]).optimizer
    assert "not installed" in job.notes[0] and "needs whole" in job.notes[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.candidates=[adamw,sdg]", "Did you mean 'sgd'"),
        ("optimizer.candidates=[]", "a list of other optimizer options"),
        ("optimizer.candidates=3", "must be a list"),
        ("+optimizer.lr=0.1", "takes only candidates"),
    ],
)
def test_mistakes_in_the_candidates(override, message):
    with pytest.raises(UserError, match=message):
        compose(["optimizer=auto", override])


def test_a_fixed_layout_that_exceeds_the_limit_leaves_no_folder(tmp_path):
    output = isotrain("train", *TINY, "memory_limit=100KiB", f"run_dir={tmp_path}/run", code=1)
    assert "does not fit: a rank needs at least" in output and "100 KiB is allowed" in output
    assert "What would help: sharding=auto" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_optimizer_is_kept_on_resume_and_the_layout_is_chosen_again(tmp_path):
    (tmp_path / "conf/optimizer").mkdir(parents=True)
    (tmp_path / "conf/optimizer/plain.yaml").write_text("_target_: torch.optim.SGD\nlr: 0.1\n")
    run, extra = tmp_path / "run", ["--config-dir", tmp_path / "conf"]
    model = [*TINY, "model.width=64", "trainer.max_steps=2", "scheduler=constant"]
    limit = plan(compose([*model, "trainer.micro_batch_size=1"]))["layouts"]["ddp"]["weights"] * 3
    command = ["train", *model, "sharding=auto", "optimizer=auto", f"run_dir={run}", *extra]
    command += ["optimizer.candidates=[adamw,plain]"]

    output = isotrain(*command, f"memory_limit={limit}")
    assert "optimizer=auto chose plain" in output and "adamw needs" in output
    assert "sharding=auto chose" in (run / "train.log").read_text()
    assert saved(run)["optimizer"] == {"_target_": "torch.optim.SGD", "lr": 0.1}
    assert saved(run)["trainer"]["micro_batch_size"] < 6

    isotrain(*command, "trainer.max_steps=3")  # AdamW would fit now
    assert saved(run)["trainer"]["micro_batch_size"] == 11
    isotrain("resume", run, "trainer.max_steps=4", "num_processes=2")
    assert saved(run)["trainer"]["micro_batch_size"] == 6
    assert summary(run)["optimizer"] == saved(run)["choices"]["optimizer"] == "plain"

    reference = [*model, "optimizer=plain", "trainer.max_steps=4", "trainer.eval_every=1"]
    isotrain("train", *reference, f"run_dir={tmp_path}/reference", *extra)
    assert summary(run)["val/loss"] == pytest.approx(summary(tmp_path / "reference")["val/loss"])


def test_plan_prints_only_json_and_admits_what_it_cannot_trace():
    command = [sys.executable, "-m", "isotrain", "plan", "--json", *own("Routed")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    facts = json.loads(done.stdout)
    assert "a model may print" in done.stderr
    assert facts["parameters"] == 45 and facts["untraceable"]
    assert list(facts["layouts"]) == list(NAMES)
    for layout in facts["layouts"].values():
        assert (layout["weights"], layout["gradients"], layout["optimizer"]) == (180, 180, 180)
        assert layout["activations"] is None and layout["fits"] is None


def test_plan_is_for_any_cluster_and_ends_with_overrides():
    large = ["model=gpt_7b", "model.layers=2", "precision=bf16_weights", "num_processes=1024"]
    output = isotrain("plan", *large, "memory_limit=80GiB")
    assert "1,024 cuda rank(s)" in output and "1,020 rank(s) would be idle" in output
    assert "ddp has no precision=bf16_weights" in output and "ZeRO stage 3 on 1,024" in output
    recommended = compose([*large, *output.splitlines()[-1].split()])
    assert recommended.sharding.strategy == "zero"
