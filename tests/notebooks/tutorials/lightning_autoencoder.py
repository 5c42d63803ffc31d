# %%
import lightning as L
import pandas as pd
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import nn, optim, utils


class Digits(L.LightningDataModule):
    def setup(self, stage):
        data = torch.tensor(load_digits().data[:320] / 16).float()
        self.train, self.val = data[:256], data[256:]

    def train_dataloader(self):
        return utils.data.DataLoader(self.train, 64, shuffle=True, num_workers=2)

    def val_dataloader(self):
        return utils.data.DataLoader(self.val, 64)


class AutoEncoder(L.LightningModule):
    def __init__(self, width=3, lr=1e-2):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, width))
        self.decoder = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 64))
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, x, batch_idx):
        loss = nn.functional.mse_loss(self.decoder(self.encoder(x)), x)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, x, batch_idx):
        self.error(self.decoder(self.encoder(x)), x)
        self.log("val_error", self.error)

    def configure_optimizers(self):
        optimizer = optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


L.seed_everything(3, workers=True)
model, dm = AutoEncoder(), Digits()
best = ModelCheckpoint(monitor="val_error")
trainer = L.Trainer(
    max_epochs=2,
    devices=1,
    log_every_n_steps=2,
    logger=CSVLogger("logs"),
    callbacks=[best, EarlyStopping("val_error")],
)

# %%
trainer.fit(model, dm)
trainer.callback_metrics

# %%
trainer.fit_loop.max_epochs = 3
trainer.fit(model, dm)
trainer.validate(model, dm)

# %%
again = AutoEncoder.load_from_checkpoint(best.best_model_path).eval()
print(again.hparams, again.encoder(torch.rand(2, 64, device=again.device)), sep="\n")
pd.read_csv(f"{trainer.logger.log_dir}/metrics.csv")
