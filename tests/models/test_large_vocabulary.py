"""The loss in pieces and the balancing loss, through the real commands."""

import json
from pathlib import Path

import pytest

from isotrain.commands.planning.estimate import Layout
from isotrain.models.gpt import GPT
from isotrain.training import head_loss
from isotrain.training.head_loss import whole_logits
from tests.checkpoint.lives import assert_bit_for_bit, layout
from tests.commands.planning.measure import estimator_for
from tests.harness import assert_same_curves, curve, isotrain
from tests.models.test_recipes import assert_one_experiment, commands
from tests.toys import TINY

pytestmark = pytest.mark.xdist_group("large_vocabulary")  # they share the reference

# A micro-batch has 72 rows, which `InPieces` cuts in three.
LARGE = [*TINY, "device=cpu", "model.min_vocab_size=512", "model.tie_embeddings=true"]
LARGE += ["data.seq_len=24", "data.val_fraction=0.001", "trainer.max_steps=3"]
LARGE += ["optimizer=sgd", "optimizer.lr=0.3", "scheduler.warmup_steps=1", "model.layers=1"]
IN_PIECES = f"model._target_={__name__}.InPieces"
WHOLE = f"model._target_={__name__}.Whole"


class InPieces(GPT):
    """Only for a process of its own, whose limits it lowers."""

    def forward(self, batch):
        head_loss.FEW_LOGITS, head_loss.MIN_ROWS, head_loss.SLICE = 0, 32, 200
        assert head_loss.wants_pieces(self.head, batch["targets"]) or head_loss._WHOLE.get()
        return super().forward(batch)


class Whole(GPT):
    def forward(self, batch):
        with whole_logits():
            return super().forward(batch)


def always_in_pieces(name, vocab_size, seq_len, **options):
    from isotrain.models.hf import CausalLM

    head_loss.FEW_LOGITS, head_loss.MIN_ROWS = 0, 8
    return CausalLM(name, vocab_size, seq_len, **options)


def train(folder, *overrides):
    isotrain("train", *LARGE, IN_PIECES, *overrides, f"run_dir={folder}", timeout=400)
    return folder


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), WHOLE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        layout("zero3", 2),
        *(
            pytest.param(overrides, marks=pytest.mark.slow)
            for overrides in (
                *(layout(name, 3) for name in ("ddp", "zero1", "zero2", "fsdp")),
                [*layout("zero3", 2), "trainer.activation_checkpointing=true"],
                [*layout("zero3", 2), "trainer.compile=true"],
            )
        ),
    ],
    ids=" ".join,
)
def test_every_layout_gives_the_curve_of_whole_logits(tmp_path, reference, overrides):
    assert_same_curves(train(tmp_path, *overrides), reference)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zero3", "fsdp"])
def test_the_head_may_be_a_block(tmp_path, name):
    untied = "model.tie_embeddings=false"
    blocks = ["sharding.blocks=[embedding,Block,head]", "trainer.activation_checkpointing=true"]
    run = train(tmp_path / "block", untied, *layout(name, 2), *blocks)
    assert_same_curves(run, train(tmp_path / "whole", untied, WHOLE))
    assert "holds all the logits" not in (run / "train.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16_weights", "fp16"])
def test_exact_holds_and_each_precision_follows_whole_logits(tmp_path, precision):
    experiment = ["exact=true", f"precision={precision}"]
    alone = train(tmp_path / "alone", *experiment, *layout("zero1", 1))
    assert_bit_for_bit(train(tmp_path / "sharded", *experiment, *layout("zero3", 3)), alone)
    whole = train(tmp_path / "whole", *experiment, *layout("zero1", 1), WHOLE)
    assert_same_curves(alone, whole, 1e-5 if precision == "fp32" else 2**-8)  # bf16's rounding


@pytest.mark.slow
def test_verify_passes():
    assert "does not change" in isotrain("verify", *LARGE, IN_PIECES, "--updates=2", timeout=400)


def test_the_planner_sees_the_saving_and_no_samples_that_interact():
    sizes = ["data.seq_len=512", "trainer.micro_batch_size=8", "data.val_fraction=0.01"]
    sizes += ["model.min_vocab_size=16384"]
    ours, whole = (estimator_for(*LARGE, *sizes, *more) for more in ([], [WHOLE]))
    logits = 8 * 512 * 16384 * 4
    activations = [one.estimate(Layout("ddp", 8)).activations / logits for one in (ours, whole)]
    assert 1 / 8 < activations[0] < 1 / 4 and activations[1] > 1
    assert ours.empty.survey == whole.empty.survey and ours.empty.survey[1] is None


@pytest.mark.slow
def test_a_mixture_of_experts_keeps_the_promise(tmp_path):
    pytest.importorskip("transformers")
    from tests.models.tiny import save

    settings = {"num_local_experts": 4, "router_aux_loss_coef": 0.5}
    name = save(tmp_path / "model", "mixtral", tokenizer=True, **settings)
    experiment = ["experiment=finetune", f"model.name={name}", "data.seq_len=64"]
    experiment += [f"model._target_={__name__}.always_in_pieces"]
    todo = list(commands(tmp_path, *experiment))
    first = todo[0][1:-1]
    other_size = ["trainer.micro_batch_size=7", "trainer.activation_checkpointing=true"]
    todo += [["train", *first, *other_size, f"run_dir={tmp_path / 'whole'}"]]
    todo += [["verify", *first, "--updates=2"]]
    output = isotrain(Path(__file__).with_name("preloaded.py"), json.dumps(todo), timeout=600)
    assert "over the whole batch" in output and "holds all the logits" not in output
    assert_one_experiment(tmp_path, ["train/loss_balance", "val/loss"])
    for metric in "train/loss_balance", "grad_norm":
        expected = curve(tmp_path / "single", metric)
        assert curve(tmp_path / "whole", metric) == pytest.approx(expected, rel=1e-5)
