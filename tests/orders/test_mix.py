"""Mixtures, sample weights and trainer.drop_last."""

import random
from collections import Counter
from fractions import Fraction

import pytest
import torch

from isotrain import build
from isotrain.config.compose import compose
from isotrain.data import as_data
from isotrain.data.weights import weighted
from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.runs.folder import RunFolder
from isotrain.training.order import turns_taken, whole_shares
from tests.checkpoint.lives import TRAIN, assert_bit_for_bit, layout, stop_after
from tests.harness import isotrain, summary
from tests.toys import toy


def drawn(config, updates):
    """Each update's indices."""
    batches = build.batches(config, build.data(config), Ranks.alone(), updates)
    return [[index for micro in batch for index in micro.indices] for batch in batches]


def source(name, kind, weight, **keys):
    keys = {f"{name}.{key}": value for key, value in keys.items()}
    own = [f"data.sources.{key}={value}" for key, value in keys.items()]
    return [f"+data@data.sources.{name}={kind}", f"+data.sources.{name}.weight={weight}", *own]


def test_every_prefix_has_each_share_within_one_sample():
    rng = random.Random(0)
    for _ in range(30):
        weights = {name: rng.choice([0, 1e-3, 0.1, 0.25, 1, 3]) for name in "abc"} | {"d": 0.3}
        shares, before = whole_shares(weights), None
        for position in range(start := rng.choice([0, 10**12]), start + 100):
            counts = turns_taken(shares, position)
            for name, share in shares.items():
                assert abs(counts[name] - position * share / sum(shares.values())) < 1.5
            if before:
                assert sorted(counts[n] - before[n] for n in counts) == [0, 0, 0, 1]
            before = counts


def test_turns_are_those_of_handing_them_out_one_by_one():
    rng = random.Random(0)
    shares = whole_shares({f"s{n}": rng.choice([0, 0.1, 0.3, 1, 3]) for n in range(25)})
    counts = dict.fromkeys(shares, 0)
    for position in range(300):
        assert turns_taken(shares, position) == counts
        counts[
            min(filter(shares.get, shares), key=lambda n: Fraction(2 * counts[n] + 1, shares[n]))
        ] += 1


@pytest.fixture
def two_texts(tmp_path):
    (tmp_path / "a.txt").write_text("abc abd " * 400)
    (tmp_path / "b.txt").write_text("xyz zyx " * 12)
    both = {"seq_len": 16, "val_fraction": 0.1}
    overrides = [override for override in TRAIN[1:] if not override.startswith("data.")]
    overrides += ["data=mix", "data.tokenizer=characters", "exact=true"]
    overrides += source("big", "text", 3, path=tmp_path / "a.txt", **both)
    return overrides + source("small", "text", 1, path=tmp_path / "b.txt", **both)


def test_a_small_source_repeats_in_whole_epochs_under_one_alphabet(two_texts):
    config = compose(two_texts)
    data = build.data(config)
    assert data.tokenizer.alphabet == " abcdxyz" and data.train.sizes == {"big": 179, "small": 5}
    order = [index for batch in drawn(config, range(8)) for index in batch]
    small = [index for index in order if index >= 179]
    assert len(small) == 22 and len(set(order)) == 66 + 5
    assert all(len(set(small[start : start + 5])) == 5 for start in (0, 5, 10, 15))


@pytest.mark.slow
def test_a_mixture_resumes_on_another_layout_and_branches_to_other_weights(two_texts, tmp_path):
    output = isotrain("train", *two_texts, f"run_dir={(one := tmp_path / 'one')}")
    assert "Source small: 25.0% of the samples; 3.2 epochs of its 5." in output
    losses = sorted(summary(one)[f"val/{name}loss"] for name in ("big/", "", "small/"))
    assert losses[0] < summary(one)["val/loss"] < losses[2]
    moved = ["train", *two_texts, f"run_dir={tmp_path}/moved"]
    stop_after(3, *moved, *layout("zero2", 2))
    isotrain(*moved)
    assert_bit_for_bit(tmp_path / "moved", one)

    changes = ["data.sources.big.weight=0.5", "trainer.max_steps=8", f"run_dir={tmp_path}/branch"]
    isotrain("branch", one, *changes)
    order = drawn(compose(two_texts), range(20))
    later = drawn(RunFolder(tmp_path / "branch").config(), range(6, 8))
    big = [[i for batch in part for i in batch if i < 179] for part in (order[6:], later)]
    assert len(big[1]) == 7 and big[1] == big[0][:7]


def test_text_and_packed_chats_share_a_micro_batch():
    chats = source("chats", "chat", 1, pack=True, seq_len=200)
    config = compose(["data=mix", *source("text", "text", 1), *chats, "model.layers=1"])
    data = build.data(config)
    model, samples = build.model(config, data.info), [data.train[0], data.train[-1]]
    assert {name for name, _ in samples} == {"chats", "text"}
    apart = sum(model(data.collate([sample]))["loss"] for sample in samples)
    torch.testing.assert_close(model(data.collate(samples))["loss"], apart)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "needs a source"),
        (["+data@data.sources.a=text"], "with a weight"),
        (source("a", "text", -1), "must be 0 or more"),
        ([*source("a", "text", 1), "+data.sources.a.seqlen=3"], r"data\.sources\.a\.seqlen"),
        (source("a", "text", 1, path="/nowhere"), r"data\.sources\.a: .*nowhere"),
        ([*source("a", "text", 1), *source("b", "text", 1, tokenizer="characters")], "tokenizers"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(UserError, match=message):
        build.data(compose(["data=mix", *overrides]))


class Unbalanced(torch.utils.data.TensorDataset):
    def __init__(self, weights=None):
        super().__init__(torch.zeros(100, 4), (torch.arange(100) < 10).long())
        self.weights = weights and weights * 50


def epoch(*overrides, number=0):
    own = [f"data._target_={__name__}.Unbalanced", "trainer.batch_size=100", *overrides]
    config = compose([*toy(), *own])
    return Counter(drawn(config, range(number, number + 1))[0]), build.data(config)


def test_weights_set_each_samples_count_in_an_epoch_also_after_a_split():
    counts, data = epoch("+data.weights=[3,0]", "trainer.sampling=weighted")
    even = {index for index in data.train.dataset.indices if index % 2 == 0}
    assert counts.keys() == even and set(counts.values()) <= {90 // len(even), 90 // len(even) + 1}
    uniform, plain = epoch("+data.weights=[3,0]", "trainer.sampling=uniform")
    assert set(uniform.values()) == {1} and plain.fingerprint != data.fingerprint
    with pytest.raises(UserError, match="0 or more"):
        epoch("+data.weights=[1,-1]", "trainer.sampling=weighted")


def test_weights_steer_the_sampling_only_if_asked():
    with pytest.raises(UserError, match=r"sampling=weighted .*sampling=uniform"):
        epoch("+data.weights=[3,0]")
    assert set(epoch("+data.weights=[3]")[0].values()) == {1}  # not one for each sample
    with pytest.raises(UserError, match="needs the training set's `weights`"):
        epoch("+data.weights=[3]", "trainer.sampling=weighted")


def test_a_class_named_like_ours_is_not_taken_for_it():
    class Images(Unbalanced):
        samples = "something else"

    assert weighted(as_data((Images(), None)), "balanced").train.index_at(49, 0) == 9


def test_balanced_classes():
    first, second = (epoch("trainer.sampling=balanced", number=n)[0] for n in (0, 1))
    assert abs(sum(count for index, count in first.items() if index < 10) - 45) <= 1
    assert first != second


def test_drop_last_and_the_length_of_an_epoch(tmp_path):
    overrides = [*toy(), "trainer.drop_last=true", "trainer.epochs=2"]
    order = drawn(compose(overrides), range(5))
    assert list(map(len, order)) == [11] * 5 and order[:4] == drawn(compose(toy()), range(4))
    isotrain("train", *overrides, f"run_dir={tmp_path}")
    assert summary(tmp_path)["step"] == 8


@pytest.mark.slow
def test_verify_and_plan(two_texts):
    assert "does not change" in isotrain("verify", *two_texts, timeout=300)
    assert "cannot be traced" not in isotrain("plan", *two_texts)
