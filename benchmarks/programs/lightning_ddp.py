"""Lightning, which starts a second process for DDP."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Conv2d(n, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for n in [3] + [32] * 7]
        self.layers = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.print("loss", loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, 0.9)


lightning.seed_everything(0)
data = TensorDataset(torch.rand(384, 3, 128, 128), torch.randint(10, [384]))
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, enable_progress_bar=False)
trainer.fit(Classifier(), DataLoader(data, 24))
