"""A run's probe and its attributes do not depend on the device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import outsize

POINTS = torch.linspace(-9, 9, 160).view(20, 8).sin()


class Remembering(nn.Sequential):
    calls, last = 0, None

    def forward(self, x):
        earlier, self.last, self.calls = self.last, x.mean(0), self.calls + 1
        return super().forward(x if earlier is None else x + earlier)


def test_a_run_moves_between_devices_and_a_changed_job_is_refused_on_either(gpu, tmp_path):
    def job(loss=F.mse_loss):
        return outsize.Job(
            lambda: Remembering(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 8)),
            (POINTS, POINTS),
            batch_size=5,
            batch_transform=lambda batch: [batch[0] + torch.randn_like(batch[0]), batch[1]],
            loss=loss,
            optimizer=torch.optim.Adam,
        )

    for steps, device in enumerate(["cpu", gpu, gpu, "cpu"], 1):
        options = {"steps": steps, "run_dir": tmp_path, "device": device, "memory": "+300MiB"}
        if steps > 1:
            with pytest.raises(OSError, match="the loss differs"):
                outsize.fit(job(F.l1_loss), **options)
        assert outsize.fit(job(), **options).model.calls == steps
