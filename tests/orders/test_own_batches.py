"""A training set's own batches, a transform of the whole batch, and sorting by length."""

import copy
import random

import pytest
import torch

from isotrain import build
from isotrain.config.compose import compose
from isotrain.data import as_data
from isotrain.errors import UserError
from isotrain.runs.folder import RunFolder
from isotrain.runs.length import epochs_after, set_length
from isotrain.training.batches import Batches
from isotrain.training.order import cut_by_length
from tests.checkpoint.lives import assert_bit_for_bit, layout, weights
from tests.harness import ROOT, curve, isotrain, summary
from tests.orders.test_mix import drawn
from tests.toys import toy


class Ragged(torch.utils.data.Dataset):
    """Its epochs differ in their number of batches."""

    def __init__(self, most=9):
        self.most, self.lengths = most, [1 + n * 7 % 5 for n in range(20)]

    def __len__(self):
        return 20

    def __getitem__(self, index):
        x = torch.randn(4, generator=torch.Generator().manual_seed(index))
        return {"x": x, "y": x.sin().sum()}

    def batches(self, epoch, seed):
        rng = random.Random(epoch + 100 * seed)
        order = rng.sample(range(20), 20)
        while order:
            size = rng.randint(1, self.most)
            yield order[:size]
            order = order[size:]


class Contrasts(torch.nn.Module):
    """Its loss and its state depend on the order of the batch."""

    def __init__(self, repeats=1):
        super().__init__()
        self.layer, self.repeats = torch.nn.Linear(4, 3), repeats
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, batch):
        return {"rows": self.layer(batch["x"]).repeat(self.repeats, 1), "y": batch["y"].tolist()}

    def batch_loss(self, outputs):
        return {"loss": outputs["rows"].cumsum(0).square().mean()}

    def after_update(self, step, outputs):
        self.seen[:3] += outputs["rows"][0]
        self.seen[3] += outputs["y"][-1]


def ragged(*overrides, **arguments):
    own = [f"data._target_={__name__}.Ragged", "+data.val_fraction=0", "device=cpu"]
    return [*toy(**arguments), *own, *overrides]


def epochs(count, most=9, seed=0):
    return [batch for epoch in range(count) for batch in Ragged(most).batches(epoch, seed)]


def test_updates_are_the_sets_batches_and_epochs_count_them():
    config = compose(ragged("trainer.epochs=3", "seed=4", "trainer.sort_by_length=false"))
    set_length(config.trainer, data := build.data(config))
    expected = epochs(3, seed=4)
    assert config.trainer.max_steps == len(expected)
    assert config.trainer.batch_size == max(map(len, expected))
    assert drawn(config, range(2, len(expected))) == expected[2:]
    assert epochs_after(config.trainer, data, len(epochs(2, seed=4))) == 2


def contrasts(*more):
    overrides = [o for o in ragged() if "model" not in o and "optimizer" not in o]
    overrides += ["~model", f"+model._target_={__name__}.Contrasts", "scheduler=constant"]
    overrides += ["~optimizer", "+optimizer={_target_:torch.optim.SGD,lr:0.01}", "param_groups=[]"]
    overrides += ["scheduler.warmup_steps=0", "trainer.clip_grad_norm=null", "trainer.epochs=2"]
    return [*overrides, *more]


def test_hooks_see_each_sorted_batch_in_its_order_as_a_plain_loop_does(tmp_path):
    isotrain("train", *contrasts(), *layout("zero2", 2), f"run_dir={tmp_path}")
    assert RunFolder(tmp_path).config().trainer.sort_by_length
    model = build.model(compose(contrasts()), {})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(epochs(2)):
        outputs = model(torch.utils.data.default_collate([Ragged()[index] for index in batch]))
        model.batch_loss(outputs)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model.after_update(step, outputs)
    torch.testing.assert_close(weights(tmp_path), dict(model.state_dict()))


@pytest.mark.slow
def test_sorted_rows_pass_verify_bit_for_bit_and_other_rows_are_refused(tmp_path):
    isotrain("verify", *contrasts("exact=true"))
    twice = ["train", *contrasts("+model.repeats=2")]
    refused = isotrain(*twice, f"run_dir={tmp_path}/sorted", code=1)
    assert "'rows' has" in refused and "trainer.sort_by_length=false" in refused
    isotrain(*twice, "trainer.sort_by_length=false", f"run_dir={tmp_path}/unsorted")


@pytest.mark.slow
def test_sorted_own_batches_resume_on_another_layout_and_branch_to_other_sizes(tmp_path):
    train = [
        "train",
        *ragged("trainer.epochs=3", "exact=true", "checkpoint.keep_every=1", dropout=0.1),
    ]
    isotrain(*train, f"run_dir={tmp_path}/one")
    assert RunFolder(tmp_path / "one").config().trainer.sort_by_length
    isotrain(*train, "trainer.pause_at=7", f"run_dir={tmp_path}/moved", *layout("zero3", 2))
    isotrain(*train, f"run_dir={tmp_path}/moved")
    assert_bit_for_bit(tmp_path / "moved", tmp_path / "one")

    done, branch = len(epochs(1)), tmp_path / "branch"
    isotrain("branch", tmp_path / "one", "--checkpoint", done, "+data.most=4", f"run_dir={branch}")
    later = drawn(RunFolder(branch).config(), range(done, summary(branch)["step"]))
    assert list(map(sorted, later)) == list(map(sorted, epochs(3, 4)[len(epochs(1, 4)) :]))


def with_batches(batches):
    return type("Own", (list,), {"batches": lambda self, epoch, seed: batches()})(range(9))


@pytest.mark.parametrize(
    ("built", "message"),
    [
        (with_batches(lambda: [[0]]), r"\(train, val\) pair, or set \+data.val_fraction=0"),
        ((with_batches(lambda: [[0, 9]]), None), "lists of indices from 0 to 8"),
        ((with_batches(lambda: [0, 1]), None), "lists of indices"),
        ((with_batches(lambda: [[0], []]), None), "none of them empty"),
        ((with_batches(lambda: [random.SystemRandom().choices(range(9), k=30)]), None), "again"),
        (torch.utils.data.DataLoader([1, 2]), r"def batches\(self, epoch, seed\)"),
        (
            ([1, 2], torch.utils.data.BatchSampler([0, 1], 1, False)),
            "BatchSampler.*\n.*def batches",
        ),
    ],
)
def test_mistakes(built, message):
    with pytest.raises(UserError, match=message):
        as_data(built)


def mixup(self, samples):
    values, share = torch.stack(samples), torch.rand(())
    return list(share * values + (1 - share) * values.roll(1, 0))


class Mixed(list):
    transform_batch = mixup


class MixedStream(torch.utils.data.IterableDataset):
    transform_batch = mixup

    def __iter__(self):
        return iter(torch.eye(40))


def mixed(stream):
    return MixedStream() if stream else Mixed(torch.eye(40))


@pytest.mark.parametrize("stream", [False, True])
def test_a_transform_sees_the_whole_global_batch_on_any_layout(stream):
    config = compose([*toy(), f"data._target_={__name__}.mixed", f"+data.stream={stream}"])
    data = build.data(config)

    def second_batch(micro_batch_size, size):
        own = copy.deepcopy(config)
        own.trainer.micro_batch_size = micro_batch_size
        places = (
            type("Place", (), {"rank": r, "size": size, "device": torch.device("cpu")})
            for r in range(size)
        )
        shares = [next(build.batches(own, data, place, range(1, 2))) for place in places]
        return torch.cat([m.batch for turn in zip(*shares, strict=True) for m in turn if m.samples])

    whole = second_batch(11, 1)
    assert (whole > 0).sum(1).tolist() == [2] * 11
    assert torch.equal(second_batch(1, 1), whole) and torch.equal(second_batch(3, 3), whole)
    assert stream or all(sample.max() == 1 for sample in data.val)


def test_sorting_keeps_each_updates_samples_on_any_number_of_ranks():
    rng = random.Random(0)
    samples = type("Sized", (list,), {})(range(50))
    samples.lengths = [rng.randint(1, 99) for _ in samples]
    for update in range(6):
        plain = Batches(samples, list, 20, 6, 0)[update]
        alone = Batches(samples, list, 20, 6, 0, sort_by_length=True)[update]
        assert sorted(i for m in alone for i in m.batch) == sorted(
            i for m in plain for i in m.batch
        )
        costs = [m.samples * max(samples.lengths[i] for i in m.batch) for m in alone]
        assert costs == sorted(costs, reverse=True) and max(m.samples for m in alone) <= 6
        shares = [Batches(samples, list, 20, 6, 0, r, 3, sort_by_length=True) for r in range(3)]
        dealt = zip(*(share[update] for share in shares), strict=True)
        assert [m for turn in dealt for m in turn if m.samples] == alone
    samples.lengths = [7] * 50
    assert Batches(samples, list, 20, 6, 0, sort_by_length=True)[5] == plain


@pytest.mark.parametrize("most", [4, 8, 32])
def test_sorting_leaves_little_padding_in_few_passes(most):
    rng, real, padded, passes = random.Random(0), 0, 0, 0
    for _ in range(30):
        lengths = [min(512, 8 + int(rng.lognormvariate(5, 0.9))) for _ in range(32)]
        cut = cut_by_length(lengths, most)
        real, passes = real + sum(lengths), passes + len(cut)
        padded += sum(len(part) * max(lengths[place] for place in part) for part in cut)
    assert real / padded > 0.85 and passes / 30 < 32 / most + 7


@pytest.mark.slow
def test_the_speech_example_learns_and_passes_verify(tmp_path):
    own, folder = ["--config-dir=conf", "experiment=speech", "device=cpu"], ROOT / "examples/speech"
    isotrain("train", *own, "logger=none", "trainer.epochs=2", f"run_dir={tmp_path}", cwd=folder)
    assert list(curve(tmp_path, "val/error_rate").values())[-1] < 0.1
    isotrain("predict", tmp_path, "-o", tmp_path / "losses.jsonl", cwd=folder)
    assert len((tmp_path / "losses.jsonl").read_text().splitlines()) == 200
    assert "does not change" in isotrain("verify", "--updates=1", *own, cwd=folder, timeout=400)
    assert "(4 epochs)" in isotrain("plan", *own, cwd=folder).replace("4.0 ", "4 ")
