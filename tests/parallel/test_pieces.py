"""What needs no second process."""

import contextlib
import dataclasses
import functools
import itertools
from pathlib import Path

import composed
import models
import pyarrow
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import outsize
from outsize.data.loading.loader import loader_with, settings_of
from outsize.data.loading.sharding import DataShard
from outsize.data.samples import rows_of
from outsize.keras_adapter.distributed_fit import _whole_or_not_at_all
from outsize.parallel.choosing import Footprint
from outsize.parallel.pipeline.balancing import Cost, balanced
from outsize.parallel.pipeline.units import TRUNK
from outsize.parallel.scaling import Scaling
from outsize.parallel.separability import counting
from outsize.parallel.separability.verdict import tried
from outsize.parallel.slicing import first_rows, local_batch_of
from outsize.parallel.step_cost import DealtCost, Network, StepCost


@given(samples=st.integers(1, 40), batch_size=st.integers(1, 9), size=st.integers(1, 5), is_stream=st.booleans())
def test_the_parts_make_up_each_batch_with_its_random_numbers(samples, batch_size, size, is_stream):
    source = (lambda: range(samples)) if is_stream else range(samples)
    whole = outsize.Loader(source, batch_size, shuffle=True, transform=lambda n: n + torch.rand(()), num_workers=0)
    parts = [loader_with(settings_of(whole), data_shard=DataShard(rank, size)) for rank in range(size)]
    for batch, *portions in zip(whole, *parts, strict=True):
        assert torch.cat([each.batch[: each.samples] for each in portions]).equal(batch)
        assert all(len(each.batch) for each in portions)


with_no_state = functools.partial(contextlib.nullcontext, lambda: None)


def trial_of(loss, batch, rows):
    torch.manual_seed(0)
    model = composed.model()[:1].append(torch.nn.Linear(8, 3).double())

    def forward(part, trial):
        return loss(*trial.note_arguments([model(part[0]), part[1:]])), None

    pair = [([each[:count] for each in batch], count) for count in (rows, first_rows(rows))]
    return model, tried(forward, [model], pair, with_no_state)


@settings(max_examples=150)
@given(
    names=st.lists(st.sampled_from(sorted(composed.TERMS)), min_size=1, max_size=3),
    cuts=st.sets(st.integers(1, 19), min_size=1, max_size=3),
    seed=st.integers(0, 1000),
)
def test_where_a_trial_gives_shares_they_give_another_batchs_loss_and_gradient(names, cuts, seed):
    loss = composed.loss_of(names)
    model, found = trial_of(loss, composed.data(seed), 20)
    inputs, *targets = composed.data(seed + 2)
    losses, counts, sites = [], [], set()
    for start, stop in itertools.pairwise([0, *sorted(cuts), 20]):
        with counting.Counts() as seen:
            losses.append(loss(model(inputs[start:stop]), [each[start:stop] for each in targets]))
        counts.append(seen.values(stop - start, None, found.wanted))
        sites |= seen.sites()
    assert found.dims == [0, 0, 0, None, None, None]
    if shares := found.shares(counts, sites):
        for part, share in zip(losses, shares, strict=True):
            if not share:
                counting.silence(part)
            (part * share).backward()
        whole = loss(model(inputs), targets)
        assert counting.weighted([part.item() for part in losses], shares) == pytest.approx(whole.item())
        torch.testing.assert_close(model[0].weight.grad, torch.autograd.grad(whole, model[0].weight)[0])


@pytest.mark.parametrize("name", composed.TERMS)
def test_a_trial_tells_a_mean_or_a_sum_from_any_other_loss(name):
    _, found = trial_of(composed.loss_of([name]), composed.data(), 20)
    assert (bool(found.counts), found.model_fault) == (name in composed.SEPARABLE, None)


@pytest.mark.parametrize(
    ("penalty", "reduction", "splits"),
    [(lambda _: 0.1, "mean", True), (lambda _: 0.1, "sum", False), (lambda rows: 0.1 / rows, "mean", False)],
)
def test_a_penalty_on_the_weights_has_to_count_once(penalty, reduction, splits):
    model, (inputs, labels, _) = composed.model()[:1], composed.data()

    def forward(rows, _):
        decay = sum(each.square().sum() for each in model.parameters())
        return F.cross_entropy(model(inputs[:rows]), labels[:rows], reduction=reduction) + penalty(rows) * decay, None

    assert bool(tried(forward, [model], [(8, 8), (5, 5)], with_no_state).counts) == splits


@pytest.mark.parametrize("weight", [0, 1e-7, 1])
def test_a_term_that_is_faint_or_switched_off_is_not_taken_on_trust(weight):
    def loss(x, target):
        return F.cross_entropy(x, target[0]) + weights[0] * composed.TERMS["Dice of the batch"](x, *target)

    weights = [weight]
    model, found = trial_of(loss, batch := composed.data(), 20)
    weights[0] = 1
    with counting.Counts() as seen:
        loss(model(batch[0]), batch[1:])
    assert bool(found.counts) == (weight == 0)
    assert found.shares([seen.values(20, None, found.wanted)] * 2, seen.sites()) is None


def test_a_batch_that_cannot_be_cut_is_refused():
    with pytest.raises(ValueError, match="an array of 3"):
        local_batch_of([torch.ones(2), torch.ones(3)], DataShard(0, 2))
    with pytest.raises(ValueError, match="an array of 2"):  # Two images, and not three samples.
        local_batch_of([[torch.ones(3, 4, 4), torch.ones(3, 5, 5)], [0, 1]], DataShard(0, 2))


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


ROOMY = Footprint(0, 4 * 125_000_000, 10**8, 10**6, lambda _: 1.0)


def test_the_choice_of_a_way_follows_from_the_batch_the_memory_and_the_network():
    def chosen(step, memory=ROOMY, network="100Gbit"):
        return Scaling.of(step, 4, network, memory).ways[4][0]

    step = StepCost(64, 8.0, {1: 8 / 64, 64: 8.0}, 125_000_000, 0, 1, overlaps=True, is_on_gpu=False, layers=20)
    assert chosen(step).options == {"processes": 4}
    unlayered = dataclasses.replace(step, layers=1)
    assert chosen(unlayered, ROOMY._replace(slowdown=lambda nbytes: 1 + 2 * (nbytes > 3e8))).name == "sharded"
    assert chosen(step, network="100Mbit").options == {"stages": 4, "micro_batches": 16}
    one_scan = dataclasses.replace(step, batch_size=1, by_samples={1: 8.0}, dealt={4: DealtCost(2.0, 125_000_000, 0)})
    assert (chosen(one_scan, network="1Gbit").options, chosen(one_scan, network="1Gbit").speedup) == (
        {"spatial": 4},
        8 / 3,
    )


def test_the_advice_follows_from_computing_and_sending():
    step = StepCost(
        1024, 8.0, {1: 8 / 1024, 1024: 8.0}, 125_000_000, calls=0, buckets=1, overlaps=False, is_on_gpu=False
    )
    quick, slow = Scaling.of(step, 4, "1Gbit", ROOMY), Scaling.of(step, 4, "100Mbit", ROOMY)
    assert quick.speedup == pytest.approx(8 / (2 + 1.5))
    assert (quick.best_workers, max(quick.speedups), slow.best_workers) == (8, 1024, 1)
    assert ("advice", "stay on one machine") in slow.rows()


def test_plan_times_a_sample_that_is_dealt_among_more_workers_than_samples():
    images = torch.ones(2, 1, 16, 16)
    job = outsize.Job(torch.nn.Conv2d(1, 1, 1), (images, images), loss=F.mse_loss, optimizer=models.sgd)
    assert "spatial" in str(outsize.plan(job, workers=4))


@pytest.mark.slow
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
