import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_slice_of_torchs_own_operator_samples():
    script = Path(__file__).parents[2] / "op_samples.py"
    done = subprocess.run([sys.executable, script, "--slice", "40", "--samples", "6"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    spilled, tiled = map(int, re.findall(r"(\d+) (?:spilled|tiled)", done.stdout))
    assert spilled >= 35
    assert tiled >= 20
