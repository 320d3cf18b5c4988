"""A user's Lightning code, for test_user_parts.py. The documented example is loaded from docs/lightning.md."""

import os

import lightning
import numpy as np
import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

from oodlab.models.networks.mlp import MLP

EVENTS = []


class Recorder(pl.Callback):
    def on_train_start(self, trainer, module):
        EVENTS.append(("train", type(module).__name__, id(self)))

    def on_train_epoch_start(self, trainer, module):
        EVENTS.append(("lr", trainer.optimizers[0].param_groups[0]["lr"], type(trainer.optimizers[0]).__name__))

    def on_test_start(self, trainer, module):
        EVENTS.append(("test", type(module).__name__, id(self)))


class Interrupter(pl.Callback):
    """Raises KeyboardInterrupt once per test, at the given step of the given module."""

    def __init__(self, module_name, step):
        self.position = (module_name, step)

    def on_train_batch_start(self, trainer, module, *_):
        if (type(module).__name__, trainer.global_step) == self.position and "interrupted" not in EVENTS:
            EVENTS.append("interrupted")
            raise KeyboardInterrupt


class VerboseWorker(pl.Callback):
    def on_test_start(self, trainer, module):
        if not trainer.is_global_zero:
            os.write(1, b"log line\r\n" * 20_000)


class ListLogger(pl.loggers.Logger):
    name, version = "list", 0

    def log_metrics(self, metrics, step=None):
        EVENTS.append(("metrics", metrics, step))

    def log_hyperparams(self, params):
        EVENTS.append(("config", params, None))


class ZeroLoss(nn.Module):
    def forward(self, outputs, targets):
        return 0 * outputs.sum()


class NumpyLR(torch.optim.lr_scheduler.LambdaLR):
    def __init__(self, optimizer):
        super().__init__(optimizer, lambda epoch: np.cos(epoch / 10))


class TemplateModule(pl.LightningModule):
    """In the style of lightning-hydra-template, with a plateau scheduler that reduces the rate every epoch."""

    def __init__(self, net, optimizer):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net

    def forward(self, images):
        return self.net(images.flatten(1))

    def training_step(self, batch, batch_idx):
        self.logger.experiment.add_scalar("own", 1, self.global_step)
        EVENTS.append(("trained", batch[2].tolist(), None))
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        EVENTS.append(("validated", batch[2].tolist(), None))
        self.log("constant", 1.0)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "constant"}}


class TutorialDigits(pl.LightningDataModule):
    """Every `setup` call draws a new split, from NumPy's global generator. The last training batch has one image."""

    def setup(self, stage):
        digits = load_digits()
        tensors = (torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target), torch.arange(1797))
        self.parts = [
            Subset(TensorDataset(*tensors), rows) for rows in np.split(np.random.permutation(601), [301, 501])
        ]

    def train_dataloader(self):
        return DataLoader(self.parts[0], 100, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 100)

    def test_dataloader(self):
        return DataLoader(self.parts[2], 100)


class UnifiedNetwork(lightning.LightningModule):
    """From the `lightning` package, with dictionary batches."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 10)

    def forward(self, images):
        return self.linear(images.flatten(1))

    def training_step(self, batch, batch_idx):
        EVENTS.append(("batch", batch, self.trainer.datamodule.num_classes))
        return F.cross_entropy(self(batch["image"]), batch["label"])

    def validation_step(self, batch, batch_idx):
        EVENTS.append(("validation", batch, None))
        self.log("val_loss", F.cross_entropy(self(batch["image"]), batch["label"]), batch_size=len(batch["name"]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


class UnifiedDigits(lightning.LightningDataModule):
    """It has no test split, and normalizes in a batch transfer hook."""

    num_classes = 10

    def setup(self, stage):
        digits = load_digits()
        images = torch.tensor(digits.images).float()[:, None] / 16
        self.samples = [{"image": images[i], "label": digits.target[i], "name": str(i)} for i in range(900)]

    def train_dataloader(self):
        return DataLoader(self.samples[:600], 50, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.samples[600:], 64)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch["image"].sub_(0.3).div_(0.4)
        return batch


class LightningMLP(MLP, pl.LightningModule):
    def training_step(self, batch, batch_idx):
        raise AssertionError("a run that 0.2.0 started must continue by its recipe")


def create_compiled_mlp(widths):
    return torch.compile(LightningMLP(10, 64, widths=widths))
