"""What each Python under `outsize run` runs as it starts. It finds this folder in `PYTHONPATH`."""

import importlib
import os
import sys
from contextlib import suppress

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]  # noqa: PTH120

with suppress(ImportError):  # A Python that lacks outsize is only counted.
    importlib.import_module("outsize.supervisor.joining").join_when_torch_is_imported()

# This file hides the one that the installation may have.
_this = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ImportError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
