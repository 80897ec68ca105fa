"""Unedited programs under `outsize run`: in half or a quarter of what they take plainly, and with room to spare.

Memory is the summed PSS of all processes, read from outside. Time is the whole command's. `nnunet` needs the package
nnunetv2. It exits with 1 if a run fails, passes its limit, or has other losses than the plain run.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from from_outside import MIB, watched

_PROGRAMS = Path(__file__).parent / "programs"
_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
_COMMANDS = {
    "monai": [sys.executable, _PROGRAMS / "monai_segmentation.py"],
    "nnunet": "nnUNetv2_train 1 3d_fullres 0 -tr ShortTrainer -device cpu".split(),
    "trainer": [sys.executable, _PROGRAMS / "hugging_face_trainer.py"],
    "lightning": [sys.executable, _PROGRAMS / "lightning_ddp.py"],
    "keras": [sys.executable, _PROGRAMS / "keras_pydataset.py"],
    "ddp": [*_TORCHRUN, _PROGRAMS / "ddp_and_fsdp.py"],
    "fsdp": [sys.executable, _PROGRAMS / "ddp_and_fsdp.py"],
}
_IN_A_QUARTER = ("ddp", "fsdp")
_TOLERANCE = 1e-3
# Reading a PSS takes time from the program, so a run that is timed is read seldom.
_SECONDS_BETWEEN_READINGS = 0.5


def write_scans(folder: Path) -> None:
    """Balls in noise, in nnU-Net's layout."""
    generator, grid = np.random.default_rng(0), np.indices((128, 128, 128))
    for kind in ("imagesTr", "labelsTr"):
        (folder / kind).mkdir(parents=True)
    for n in range(12):
        mask = ((grid - generator.integers(40, 88, (3, 1, 1, 1))) ** 2).sum(0) < 30**2
        scan = (100 * mask + generator.integers(1, 60, mask.shape)).astype("int16")
        nibabel.save(nibabel.Nifti1Image(scan, np.eye(4)), folder / f"imagesTr/scan_{n:03}_0000.nii.gz")
        nibabel.save(nibabel.Nifti1Image(mask.astype("uint8"), np.eye(4)), folder / f"labelsTr/scan_{n:03}.nii.gz")
    about = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "ball": 1}, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(about | {"numTraining": 12}))


def compare(name: str, folder: Path) -> bool:
    def run(limit: str | None, pause: float = 0.01):
        command = [*[sys.executable, "-m", "outsize", "run", "--memory", limit] * bool(limit), *_COMMANDS[name]]
        ran = watched(*command, cwd=folder, timeout=3600, pause=pause)
        if ran.code:
            raise ChildProcessError(f"{name} has failed under {limit}:\n{ran.err[-3000:]}")
        return ran, np.array(re.findall(r"^loss (\S+)$", ran.out, re.MULTILINE), float)

    plain, truth = run(None, _SECONDS_BETWEEN_READINGS)
    limit = f"{(limit_mib := plain.peak_bytes // MIB // (4 if name in _IN_A_QUARTER else 2))}MiB"
    (half, losses), (timed, _) = run(limit), run(limit, _SECONDS_BETWEEN_READINGS)
    roomy, roomy_losses = run("auto", _SECONDS_BETWEEN_READINGS)
    error = max(np.abs(each - truth).max() / np.abs(truth).max() for each in (losses, roomy_losses))
    written = re.search(r"^spilled +(nothing|\S+ \S+)", half.err, re.MULTILINE)[1]
    cells = [name, plain.peak_bytes // MIB, limit_mib, half.peak_bytes // MIB, written, f"{error:.0e}"]
    cells += [f"{plain.seconds:.0f}", *(f"{each.seconds / plain.seconds:.2f}" for each in (timed, roomy))]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return half.peak_bytes <= limit_mib * MIB and error <= _TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all that are installed by default: {', '.join(_COMMANDS)}")
    names = parser.parse_args().names or [name for name, command in _COMMANDS.items() if shutil.which(command[0])]
    with tempfile.TemporaryDirectory() as root:
        write_scans(folder := Path(root, "raw/Dataset001_Balls"))
        os.environ |= {f"nnUNet_{kind}": str(Path(root, kind)) for kind in ("raw", "preprocessed", "results")}
        os.environ |= {
            "nnUNet_extTrainer": str(_PROGRAMS / "nnunet"),
            "KERAS_BACKEND": "torch",
        }
        if "nnunet" in names:
            prepare = "nnUNetv2_plan_and_preprocess -d 1 -c 3d_fullres -npfp 1 -np 1 -gpu_memory_target 1.2"
            subprocess.run(prepare.split(), check=True, stdout=subprocess.DEVNULL)
            os.environ.update(nnUNet_n_proc_DA="0")  # Its workers take no seed, so the losses could not be compared.
        print(
            "| Program | Plain, MiB | Limit | Peak | Written | Error of losses | Plain, s | In the limit | With room |"
        )
        print("|---" * 9 + "|")
        all_hold = True
        for name in names:
            try:
                all_hold &= compare(name, folder)
            except ChildProcessError as error:
                print(error, file=sys.stderr)
                all_hold = False
    sys.exit(not all_hold)


if __name__ == "__main__":
    main()
