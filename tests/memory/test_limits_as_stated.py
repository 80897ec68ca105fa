import numpy as np
import pytest
import torch

import outsize
from outsize.memory.sizes import GIB, MIB, parse_limit
from outsize.memory.tiers.machine import containers


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (3 * GIB, 3 * GIB),
        (np.int64(GIB), GIB),
        ("8GiB", 8 * GIB),
        ("8 GB", 8 * 10**9),
        (" 1.5\u00a0gib\n", 3 * GIB // 2),
        (".5GiB", GIB // 2),
        ("2147483648", 2 * GIB),
        ("+256MiB", GIB + 256 * MIB),
        ("50 %", 6 * GIB),
        ("Auto", 9 * GIB),
    ],
)
def test_forms(limit, expected):
    assert parse_limit(limit).resolve(held_bytes=GIB, available_bytes=10 * GIB) == expected


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("8G", "GB .* or GiB"),
        ("1,5 GB", "not a positive number"),
        ("-1GiB", "not a positive number"),
        ("", "not a positive number"),
        ("9" * 10**6, "not a positive number"),
        ("8 gig", "the units are"),
        (8, "counts bytes"),
        ("120%", "up to 100%"),
        (0.8, "whole number of bytes"),
        (True, "whole number of bytes"),
        (None, "whole number of bytes"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_unreadable_limit_names_the_cause_and_shows_the_forms(limit, cause):
    with pytest.raises((ValueError, TypeError), match=f'{cause}.*"8GiB"'):
        outsize.budget(limit)


def test_a_limit_below_what_is_held_says_what_would_do_and_leaves_nothing_active():
    with (
        pytest.raises(outsize.BudgetError, match=r"already holds .* Raise the limit to") as caught,
        outsize.budget("20MiB"),
    ):
        pass
    assert torch.ones(30 * MIB).sum() == 30 * MIB
    with outsize.budget(caught.value.needed_bytes):
        assert torch.ones(3).sum() == 3


def test_the_lower_of_limit_and_host_limit_holds_on_the_cpu():
    assert outsize.budget("9GiB", host_limit="7GiB").report().limit_bytes == 7 * GIB


def test_an_unsupported_device_is_refused():
    with pytest.raises(ValueError, match='device="cpu"'):
        outsize.budget("8GiB", device="mps")


@pytest.mark.parametrize(
    ("membership", "mount", "names"),
    [
        ("0::/pod/box", "", ("memory.max", "memory.current", "inactive_file")),
        (
            "3:cpu:/\n4:memory:/pod/box",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_parent_containers_limit_counts_and_its_page_cache_does_not(tmp_path, membership, mount, names):
    for group, limit in (("pod", 1000), ("pod/box", "max")):
        (folder := tmp_path / mount / group).mkdir(parents=True)
        (folder / names[0]).write_text(f"{limit}\n")
        (folder / names[1]).write_text("700\n")
        (folder / "memory.stat").write_text(f"anon 500\n{names[2]} 200\n")
    (tmp_path / "cgroup").write_text(membership)
    assert list(containers(tmp_path / "cgroup", tmp_path)) == [(1000, 500)]


def test_an_operation_on_another_device_never_escapes_the_limit_silently():
    with outsize.budget("+1GiB"):
        assert torch.empty(2**40, device="meta").is_meta
        with pytest.raises(RuntimeError, match="runs on ipu, whose memory a budget cannot bound"):
            torch.ops.aten.ones.default([3], device=torch.device("ipu"))


@pytest.mark.parametrize(("device", "cause"), [("cuda:99", r"finds \d+ GPU.*CUDA_VISIBLE"), ("gpu", "not a device")])
def test_a_gpu_that_is_not_there(device, cause):
    with pytest.raises(ValueError, match=cause):
        outsize.budget("8GiB", device=device)
