import gc

import pytest
import torch


@pytest.fixture(scope="session")
def gpu(request):
    if request.config.getoption("--stand-in"):
        import stand_in

        return stand_in.install()
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or --stand-in")
    # So that results can be compared bit for bit, and with fp32's own precision.
    torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
    return torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _nothing_left_over(gpu):
    gc.collect()
    torch.get_device_module(gpu).empty_cache()
    torch.get_device_module(gpu).reset_peak_memory_stats()
