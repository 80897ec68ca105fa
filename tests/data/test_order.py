import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import outsize
from outsize.data.order import Order, shuffled


@given(st.integers(1, 300), st.integers(0, 2**70), st.integers(0, 9))
def test_an_epoch_has_each_sample_once(length, seed, epoch):
    assert sorted(shuffled(np.arange(length), length, seed, epoch)) == list(range(length))


def test_any_sample_is_as_likely_to_come_first():
    counts = np.bincount([shuffled(np.arange(1), 5, 0, epoch)[0] for epoch in range(2000)])
    assert abs(counts - 400).max() < 70


@given(st.integers(1, 900), st.integers(1, 9), st.integers(1, 3), st.booleans(), st.integers(0, 200))
def test_an_order_resumes_anywhere_and_echoes_each_sample_alike(length, size, echo, by_length, start):
    order = Order(length, size, True, 1, lengths=np.arange(length) % 17 if by_length else None, echo=echo)
    whole = [batch.tolist() for batch in order.batches(2)]
    assert len(whole) == len(order)
    assert np.bincount(np.concatenate(whole)).tolist() == [echo] * length
    assert [batch.tolist() for batch in order.batches(2, start)] == whole[start:]


def test_batches_by_length_are_alike_inside_and_still_shuffled():
    lengths = np.random.default_rng(0).integers(1, 100, 2000)
    loader = outsize.Loader(range(2000), 16, shuffle=True, lengths=lambda index: lengths[index])
    first, second = ([batch.tolist() for batch in loader] for _ in range(2))
    assert sum(lengths[batch].max() * len(batch) for batch in first) < 1.05 * lengths.sum()
    assert abs(np.corrcoef([lengths[batch].mean() for batch in first], range(len(first)))[0, 1]) < 0.3
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 5


def test_a_saved_position_of_version_1_goes_on_with_the_same_samples():
    state = {"version": 1, "epoch": 3, "batch": 199_999_999, "samples": 10**9, "batch_size": 4, "shuffle": True}
    loader = outsize.Loader(range(10**9), 4, shuffle=True, seed=7)
    loader.load_state_dict(state | {"seed": 7, "echo": 1, "by_length": False, "shuffle_buffer": None})
    assert next(iter(loader)).tolist() == [818511393, 350832700, 566174047, 8055947]
