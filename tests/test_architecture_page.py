"""The page's three examples work where it says to put them."""

import numpy as np
import pytest
import torch
from forcing import check_tiled
from test_docs import ROOT, blocks

from outsize import Job, doctor
from outsize.data.storage.store import store_of
from outsize.memory import operators
from outsize.memory.dispatch import mode
from outsize.training.doctor import findings, wiring


@pytest.fixture
def examples():
    exec("\n".join(blocks((ROOT / "docs/architecture.md").read_text(), "python")), names := {})
    return names


def test_the_tiled_operation(examples, monkeypatch):
    monkeypatch.setitem(operators.TABLE, "cumprod", {"rule": examples["cumprod"]})
    monkeypatch.setattr(mode, "_operators", {})
    operators.describe.cache_clear()
    try:
        check_tiled(lambda each: each.cumprod(1), [torch.rand(5, 4, 6) + 0.5], "cumprod", seed=0)
    finally:
        operators.describe.cache_clear()


def test_the_format(examples, tmp_path):
    (rows := np.random.rand(3, 16).astype("<f4")).tofile(tmp_path / "rows.f32")
    reader = examples["Floats"](*store_of(tmp_path / "rows.f32"))
    np.testing.assert_array_equal([reader.read(index)["input"] for index in range(len(reader))], rows)


def test_the_check(examples, monkeypatch):
    monkeypatch.setattr(wiring, "check_wiring", examples["check_first_loss"])
    monkeypatch.setattr(findings, "CODES", ("huge-loss", *findings.CODES))
    data = torch.rand(8, 2), torch.full((8, 1), 1e3)
    job = Job(torch.nn.Linear(2, 1), data, loss=torch.nn.functional.mse_loss, optimizer=torch.optim.Adam)
    assert doctor(job, max_time=2)[0].code == "huge-loss"
