"""nnU-Net's own trainer, seeded and cut to a few steps. `nnUNetv2_train` finds it by `nnUNet_extTrainer`."""

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer


class ShortTrainer(nnUNetTrainer):
    def initialize(self):
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 1, 4, 1
        np.random.seed(0)
        torch.manual_seed(0)
        super().initialize()

    def train_step(self, batch):
        outputs = super().train_step(batch)
        print("loss", outputs["loss"])
        return outputs

    def perform_actual_validation(self, save_probabilities=False):
        """Its sliding windows take many times as long as the training."""
