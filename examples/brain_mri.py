"""The job of `outsize demo`, for the other commands: MONAI's BasicUNet on a whole 1 mm brain.

    outsize plan examples/brain_mri.py --memory 2GiB
    outsize train examples/brain_mri.py --memory 2GiB --steps 12

As a script, it is the demo.
"""

import os
import sys

if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, "-m", "outsize", "demo", *sys.argv[1:]])

from outsize.demo.brain import job_for, load_brain

job = job_for(*load_brain())
