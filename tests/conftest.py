import os
import random
import shutil
import signal
import threading

import local_s3
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from outsize.memory.threads import membership
from outsize.runtime import process_tree

# `pytest --hypothesis-profile=thorough` tries many more cases, and other ones each time.
settings.register_profile(
    "quick",
    max_examples=10,
    derandomize=True,
    phases=[Phase.generate],
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("slow", settings.get_profile("quick"), max_examples=25)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=400, derandomize=False)
settings.load_profile("quick")

pytest.register_assert_rewrite("forcing", "fresh_process", "writing_threads")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    random.seed(0)  # Keras takes its seeds from there.
    np.random.seed(0)


@pytest.fixture(autouse=True)
def _ctrl_c_as_in_a_terminal():
    """A shell starts a background job with SIGINT ignored, and a Spark session leaves a handler of its own."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A bucket's URL and its `storage_options`."""
    if not shutil.which("minio"):
        pytest.skip("it needs MinIO: micromamba install -c conda-forge minio-server")
    with local_s3.bucket(tmp_path_factory.mktemp("s3")) as found:
        yield found


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    return keras


@pytest.fixture(autouse=True)
def earlier_tests_threads_take_no_tensors():
    """Or an idle server's thread would keep the engine from dropping and deferring, in whichever tests follow."""
    membership._joining.update(set(threading.enumerate()) - {threading.current_thread()})


@pytest.fixture(autouse=True)
def earlier_tests_processes_do_not_count():
    """Or Spark's JVM would take from the limits of whichever tests follow."""
    process_tree.counted_apart.update(process_tree.descendants(os.getpid()))
