"""Write `lobes/`, a small data set in nnU-Net's layout: the four hemispheres of two real T1 scans, with their lobes.

The scans are Colin 27 (Holmes et al., 1998) and the ICBM 152 template (Fonov et al., 2011). The labels of both are the
AAL atlas (Tzourio-Mazoyer et al., 2002), which was drawn on the first. It needs `apt install mricron-data`.
"""

import json
import sys
from pathlib import Path

import nibabel
import numpy as np
from nilearn import datasets, image

TEMPLATES = Path("/usr/share/mricron/templates")
LOBES = {  # By AAL's numbers.
    "frontal": [*range(1, 29), 69, 70],
    "parietal": range(57, 69),
    "temporal": [*range(37, 43), 55, 56, *range(79, 91)],
    "occipital": range(43, 55),
    "cerebellum": range(91, 117),
}


def write_hemispheres(root, patient, scan, atlas):
    regions = np.asarray(image.resample_to_img(atlas, scan, "nearest").dataobj)
    lobes = sum(number * np.isin(regions, own) for number, own in enumerate(LOBES.values(), 1)).astype(np.uint8)
    voxels = scan.get_fdata(dtype=np.float32)
    middle = round(-scan.affine[0, 3] / scan.affine[0, 0])
    for side, half in {"left": slice(middle), "right": slice(middle, None)}.items():
        inside = np.zeros(voxels.shape, bool)
        inside[half] = voxels[half] > 0
        box = tuple(slice(each.min(), each.max() + 1) for each in inside.nonzero())
        for name, values in {f"imagesTr/{patient}-{side}_0000": voxels, f"labelsTr/{patient}-{side}": lobes}.items():
            (path := root / f"{name}.nii.gz").parent.mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(values, scan.affine).slicer[box].to_filename(path)


def write_lobes(root):
    if not TEMPLATES.exists():
        sys.exit("the data is missing: apt install mricron-data")
    atlas = nibabel.load(TEMPLATES / "aal.nii.gz")
    write_hemispheres(root, "colin", nibabel.load(TEMPLATES / "ch2bet.nii.gz"), atlas)
    write_hemispheres(root, "icbm", datasets.load_mni152_template(resolution=1), atlas)
    labels = {name: number for number, name in enumerate(["background", *LOBES])}
    description = {"channel_names": {"0": "T1"}, "labels": labels, "numTraining": 4, "file_ending": ".nii.gz"}
    (root / "dataset.json").write_text(json.dumps(description, indent=2))


if __name__ == "__main__":
    write_lobes(Path("lobes"))
