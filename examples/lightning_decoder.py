"""Tunes a LightningModule with its DataModule: python lightning_decoder.py position day1.nwb"""

import sys

import lightning
import torch
from ray import tune
from torch import nn
from torch.utils.data import DataLoader

import raytrain_neuro as rn


class Windows(lightning.LightningDataModule):
    def __init__(self, file, target, batch_size=16):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.train, self.val, self.test = rn.read(self.hparams.file, targets=self.hparams.target)[0].datasets()

    def train_dataloader(self):
        return DataLoader(self.train, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 64)


class LitDecoder(lightning.LightningModule):
    def __init__(self, units, outputs=2, width=64, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Conv1d(units, width, 9, padding="same"), nn.GELU(), nn.Dropout(0.2), nn.Conv1d(width, outputs, 1)
        )

    def forward(self, counts):
        return self.layers(counts.sqrt().mT).mT

    def training_step(self, batch):
        loss = nn.functional.huber_loss(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.huber_loss(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer, steps = torch.optim.AdamW(self.parameters()), self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


if __name__ == "__main__":
    data = Windows(sys.argv[2], sys.argv[1])
    data.setup("fit")
    space = {"lr": tune.loguniform(1e-3, 1e-1), "width": tune.choice([32, 64]), "batch_size": tune.choice([8, 16])}
    space |= {"units": len(data.train.unit_ids)}
    run = rn.tune(space, model=LitDecoder, data=data, metric="val_loss", mode="min", overrides={"train.epochs": 20})
    print(run.best_config, run.best_model())
