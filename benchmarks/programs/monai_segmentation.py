"""MONAI's 3D segmentation, with a cached data set and workers."""

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

set_determinism(0)
keys = ["image", "label"]
files = [{"image": f"imagesTr/scan_{n:03}_0000.nii.gz", "label": f"labelsTr/scan_{n:03}.nii.gz"} for n in range(12)]
steps = [
    transforms.LoadImaged(keys, ensure_channel_first=True),
    transforms.ScaleIntensityd("image"),
    transforms.RandCropByPosNegLabeld(keys, "label", [96, 96, 96], num_samples=2),
    transforms.RandRotate90d(keys, prob=0.5),
]
data = CacheDataset(files * 3, transforms.Compose(steps), num_workers=2, progress=False)
model = UNet(3, 1, 2, channels=(16, 32, 64, 128), strides=(2, 2, 2), num_res_units=2)
optimizer, dice = torch.optim.Adam(model.parameters(), 1e-3), DiceLoss(to_onehot_y=True, softmax=True)
for _ in range(2):
    for batch in DataLoader(
        data, batch_size=3, sampler=torch.utils.data.RandomSampler(data, num_samples=12), num_workers=2
    ):
        optimizer.zero_grad()
        loss = dice(model(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
        print("loss", loss.item())
