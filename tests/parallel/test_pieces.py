"""What needs no second process."""

import itertools
from pathlib import Path

import models
import pyarrow
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import outsize
from outsize.data.loading.dealing import Hand
from outsize.data.loading.loader import loader_with, settings_of
from outsize.data.trees import rows_of
from outsize.parallel import counting
from outsize.parallel.portions import portion_of
from outsize.parallel.replicas.keras_fit import _whole_or_not_at_all
from outsize.parallel.scaling import Network, Scaling, Step
from outsize.parallel.splitting.balancing import Cost, balanced
from outsize.parallel.splitting.units import TRUNK
from outsize.training.losses import Outcome


@given(samples=st.integers(1, 40), batch_size=st.integers(1, 9), size=st.integers(1, 5), is_stream=st.booleans())
def test_the_parts_make_up_each_batch_with_its_random_numbers(samples, batch_size, size, is_stream):
    source = (lambda: range(samples)) if is_stream else range(samples)
    whole = outsize.Loader(source, batch_size, shuffle=True, transform=lambda n: n + torch.rand(()), num_workers=0)
    parts = [loader_with(settings_of(whole), hand=Hand(rank, size)) for rank in range(size)]
    for batch, *portions in zip(whole, *parts, strict=True):
        assert torch.cat([each.batch[: each.samples] for each in portions]).equal(batch)
        assert all(len(each.batch) for each in portions)


LOSSES = {
    "ignored and smoothed": lambda x, t: F.cross_entropy(x, t.masked_fill(t == 0, -100), label_smoothing=0.1),
    "class weights": lambda x, t: F.cross_entropy(x, t, torch.tensor([1.0, 5, 2]).double()),
    "a sum": lambda x, t: F.cross_entropy(x, t, reduction="sum"),
    "a sum over a count": lambda x, t: F.cross_entropy(x, t, reduction="sum") / (t + 1).sum(),
    "masked": lambda x, t: x[t == 1].square().mean(),
    "masked error": lambda x, t: 3 * F.mse_loss(x[t == 1], torch.ones_like(x[t == 1])),
    "weighted": lambda x, t: (x.square().sum(1) * t).sum() / t.sum(),
    "a mean of means": lambda x, t: x.square().mean(0).mean(),
    "a sum over the samples": lambda x, t: F.cross_entropy(x, t, reduction="none").sum() / len(t),
    "sums": lambda x, t: F.l1_loss(x, torch.ones_like(x), reduction="sum") + 0.5 * x.square().sum(),
    "a smoothed sum": lambda x, t: F.cross_entropy(x, t, reduction="sum", label_smoothing=0.1),
    "a mean of one number": lambda x, t: F.cross_entropy(x, t, ignore_index=0).mean(),
    "stacked": lambda x, t: torch.stack([F.cross_entropy(x, t), x.square().mean()]).mean(),
    "scaled": lambda x, t: 0.5 * ((x.square().sum(1) * t).sum() / t.sum()) / 4,
    "one number a sample": lambda x, t: x[:, 0].square().mean(),
    "summed, one number a sample": lambda x, t: x[:, 0].square().sum(),
    "unknown": lambda x, t: x.square().mean(0).sum(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@given(cuts=st.sets(st.integers(1, 9), max_size=4))
def test_parts_count_so_that_they_give_the_whole_batchs_loss_and_gradient(loss, cuts):
    scores, labels = models.numbers(10, 3).requires_grad_(), torch.tensor([0, 0, 1, 2, 1, 1, 0, 2, 2, 1])
    spans = [slice(*pair) for pair in itertools.pairwise([0, *sorted(cuts), 10])]
    parts = [loss(scores[span], labels[span]) for span in spans]
    shares = counting.shares_of(
        [counting.count_of(Outcome(part), len(labels[span])) for part, span in zip(parts, spans, strict=True)]
    )
    for part, share in zip(parts, shares, strict=True):
        if not share:
            counting.silence(part)
        (part * share).backward()
    whole = loss(scores, labels)
    assert counting.weighted([part.item() for part in parts], shares) == pytest.approx(whole.item())
    torch.testing.assert_close(scores.grad, torch.autograd.grad(whole, scores)[0])


def test_a_batch_that_cannot_be_cut_is_refused():
    with pytest.raises(ValueError, match="an array of 3"):
        portion_of([torch.ones(2), torch.ones(3)], Hand(0, 2))
    with pytest.raises(ValueError, match="an array of 2"):  # Two images, and not three samples.
        portion_of([[torch.ones(3, 4, 4), torch.ones(3, 5, 5)], [0, 1]], Hand(0, 2))


@given(sizes=st.lists(st.integers(1, 1000), min_size=4, max_size=9), count=st.integers(2, 4))
def test_no_other_cut_has_a_lighter_heaviest_stage(sizes, count):
    costs = {TRUNK: Cost()} | {str(at): Cost(kept_bytes=size) for at, size in enumerate(sizes)}
    ranks, loads = balanced(costs, [], count, weighs_time=False), [0] * count
    for at, size in enumerate(sizes):
        loads[ranks[str(at)]] += size
    cuts = itertools.combinations(range(1, len(sizes)), count - 1)
    best = min(max(sum(sizes[a:b]) for a, b in itertools.pairwise([0, *each, len(sizes)])) for each in cuts)
    assert (max(loads), min(loads) > 0) == (best, True)


def test_ranks_with_one_process_id_can_save_one_keras_file_at_once(tmp_path):
    def save(model, path, overwrite):
        Path(path).write_text(model)
        if model == "slow":
            _whole_or_not_at_all(save, rank=1)("quick", tmp_path / "model.keras")

    _whole_or_not_at_all(save, rank=0)("slow", tmp_path / "model.keras")
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"model.keras": "slow"}


def test_networks_are_read_or_refused():
    assert Network.parse("1Gbit").bytes_per_second == Network.parse("125 MB/s").bytes_per_second == 125e6
    assert Network.parse("100Mbps, 20ms") == Network(12.5e6, 0.02)
    for text in ("1G", "1GB", "0Gbit", "fast", 10):
        with pytest.raises(ValueError, match="`network` is a rate"):
            Network.parse(text)


def test_the_advice_follows_from_computing_and_sending():
    step = Step(1024, 8.0, {1: 8 / 1024, 1024: 8.0}, 125_000_000, calls=0, buckets=1, overlaps=False, is_on_gpu=False)
    quick, slow = Scaling.of(step, 4, "1Gbit"), Scaling.of(step, 4, "100Mbit")
    assert quick.speedup == pytest.approx(8 / (2 + 1.5))
    assert (quick.best_workers, max(quick.speedups), slow.best_workers) == (8, 1024, 1)
    assert ("advice", "stay on one machine") in slow.rows()


def test_plan_counts_the_bytes_and_leaves_the_model_alone():
    model = models.cnn().model()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    plan = outsize.plan(models.cnn(model=model), workers=3, network="1Mbit")
    assert plan.scaling.exchanged_bytes == sum(each.nbytes for each in model.parameters())
    assert "stay on one machine" in str(plan)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_predict_is_the_models_output_in_evaluation_mode(batch_size):
    model, inputs = models.UNet().double(), models.numbers(3, 1, 8, 8)
    found = outsize.predict(model, inputs.numpy(), batch_size=batch_size)
    assert model.training
    torch.testing.assert_close(found, model.eval()(inputs).detach())


def test_rows_are_counted_past_what_is_no_tensor():
    assert rows_of({"ids": pyarrow.array([1, 2]), "scale": torch.tensor(2.0), "input": torch.ones(3, 4)}) == 3
