import os

import pytest


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    return keras
