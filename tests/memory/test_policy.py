"""The policy, replayed on traces, against the best that could have been done."""

import random

import pytest

from outsize.memory.policy.eviction import Eviction, Link, Policy, RecomputeCost

GB = 10**9


def disk(gigabytes_a_second, wear=0.0):
    link = Link(wear_seconds_a_byte=wear)
    for way in (link.writes, link.reads):
        way.record(int(gigabytes_a_second * GB), 1.0)
    return link


def never(key):
    return False


def replay(trace, sizes, capacity, link, remake=lambda key, most: None):
    """Run a trace, a list of the storages that each operation uses. Gives the evictions."""
    policy, resident, evictions = Policy(link), set(), []
    last_use = {key: at for at, keys in enumerate(trace) for key in keys}
    for at, keys in enumerate(trace):
        policy.begin(hash(tuple(str(key).partition("@")[0] for key in keys)))
        while sum(sizes[key] for key in resident | set(keys)) > capacity:
            victim, how = policy.choose(set(keys), remake, never)
            assert victim in resident - set(keys)
            policy.remove(victim)
            resident.remove(victim)
            evictions.append((victim, how))
        for key in keys:
            policy.use(key, sizes[key])
            resident.add(key)
        for key in [key for key in keys if last_use[key] == at]:
            policy.forget(key)
            resident.remove(key)
        assert policy.resident_bytes == sum(sizes[key] for key in resident)
    return evictions


def fewest_evictions(trace, capacity):
    """Belady's rule, which sees the future, and is optimal for storages of one size."""
    resident, count = set(), 0
    for at, keys in enumerate(trace):
        next_use = {key: later for later in reversed(range(at, len(trace))) for key in trace[later]}
        resident = {key for key in resident if key in next_use} | set(keys)
        while len(resident) > capacity:
            resident.remove(max(resident - set(keys), key=next_use.get))
            count += 1
    return count


def chain(depth):
    forward = [[f"a{layer}", f"a{layer + 1}"] for layer in range(depth)]
    return forward + [[f"g{layer + 1}", f"a{layer}", f"g{layer}"] for layer in reversed(range(depth))]


def unit_sizes(trace):
    return {key: GB for keys in trace for key in keys}


@pytest.mark.parametrize("capacity", [3, 5, 12, 40])
def test_on_a_chain_it_evicts_no_more_than_an_oracle(capacity):
    trace = chain(30)
    assert len(replay(trace, unit_sizes(trace), capacity * GB, disk(1))) == fewest_evictions(trace, capacity)


def test_with_skip_connections_it_stays_near_the_oracle():
    depth = 12
    trace = [[f"a{i}", f"a{i + 1}"] + [f"a{2 * depth - i}"] * (i > depth) for i in range(2 * depth)]
    trace += [[f"g{i + 1}", f"a{i}", f"g{i}"] for i in reversed(range(2 * depth))]
    assert len(replay(trace, unit_sizes(trace), 8 * GB, disk(1))) <= 1.5 * fewest_evictions(trace, 8)


@pytest.mark.parametrize(("speed", "expected"), [(0.2, Eviction.DROP), (7, Eviction.SPILL)])
def test_the_disks_speed_decides_between_spilling_and_recomputing(speed, expected):
    trace = chain(10)
    evictions = replay(trace, unit_sizes(trace), 4 * GB, disk(speed), lambda key, most: RecomputeCost(0.5, GB))
    assert {how for _, how in evictions} == {expected}


def test_wear_makes_it_recompute_even_on_a_fast_disk():
    trace, link = chain(10), disk(7, Link().wear_seconds_a_byte)
    evictions = replay(trace, unit_sizes(trace), 4 * GB, link, lambda key, most: RecomputeCost(0.5, GB))
    assert {how for _, how in evictions} == {Eviction.DROP}


def test_a_cheap_result_goes_before_a_slightly_older_costly_one():
    policy = Policy(disk(1))
    for key in ("convolution", "relu", "newest"):
        policy.begin(hash(key))
        policy.use(key, GB)
    choice = policy.choose(set(), lambda key, most: RecomputeCost(0.01, 0) if key == "relu" else None, never)
    assert choice == ("relu", Eviction.DROP)


def test_weights_that_every_step_goes_through_are_evicted_as_an_oracle_would_and_not_in_turn():
    trace = [[f"w{layer}", f"a{layer}@{step}"] for step in range(12) for layer in range(20)]
    evictions = len(replay(trace, unit_sizes(trace), 16 * GB, disk(1)))
    by_age_alone = len(trace) - 15
    assert evictions <= 1.5 * fewest_evictions(trace, 16) < by_age_alone / 2


def test_before_the_disk_is_measured_it_spills_the_oldest():
    policy = Policy(Link(wear_seconds_a_byte=0))
    for key in "abc":
        policy.use(key, GB)
    assert policy.choose(set(), lambda key, most: RecomputeCost(0.0, 0), never) == ("a", Eviction.SPILL)
    assert policy.choose(set("abc"), lambda key, most: None, never) is None


@pytest.mark.parametrize("seed", range(10))
def test_random_traces_never_lose_what_is_in_use(seed):
    draw = random.Random(seed)
    sizes = {key: draw.randint(1, 9) * GB for key in range(40)}
    trace = [draw.sample(range(40), 3) for _ in range(300)]
    assert replay(trace, sizes, 27 * GB, disk(1), lambda key, most: RecomputeCost(key / 10, GB) if key % 2 else None)


def test_the_work_of_a_choice_does_not_grow_with_the_model():
    policy, asked = Policy(disk(1)), []
    for key in range(10_000):
        policy.use(key, GB)
    policy.choose(set(), lambda key, most: asked.append(key), never)
    assert len(asked) <= 48
