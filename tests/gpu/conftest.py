"""These tests need only pytest, and not the conftest above this one."""

import gc
import importlib
import os

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run tests/gpu, and nothing else, without a GPU")


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    return pytest.importorskip("keras")


@pytest.fixture(scope="session")
def stand_in(request):
    """Its package, or `None` on a real GPU."""
    return importlib.import_module("stand_in") if request.config.getoption("--stand-in") else None


@pytest.fixture(scope="session")
def gpu(stand_in):
    if stand_in:
        return stand_in.install()
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or --stand-in")
    # So that results can be compared bit for bit, and with fp32's own precision.
    torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
    return torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _nothing_left_over(gpu, stand_in):
    gc.collect()
    torch.manual_seed(0)
    torch.get_device_module(gpu).empty_cache()
    torch.get_device_module(gpu).reset_peak_memory_stats()
    yield
    if stand_in:
        hazards, stand_in.state.hazards = stand_in.state.hazards, []
        assert not hazards
