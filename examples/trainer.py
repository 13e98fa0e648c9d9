"""A GAN as it was written for Lightning 1.6. Run it with `fabric-compat run examples/trainer.py`."""

import argparse

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader


def judge(scores, is_real):
    return nn.functional.binary_cross_entropy_with_logits(scores, torch.full_like(scores, is_real))


class GAN(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.generator = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
        self.critic = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))

    def training_step(self, real, batch_idx, optimizer_idx):
        fake = self.generator(torch.randn(len(real), 4, device=self.device))
        if optimizer_idx == 0:
            return judge(self.critic(fake), True)
        return judge(self.critic(real), True) + judge(self.critic(fake.detach()), False)

    def training_epoch_end(self, outputs):
        generator, critic = torch.tensor([[step["loss"] for step in batch] for batch in outputs]).mean(dim=0)
        self.print(f"epoch {self.current_epoch}: generator {generator:.4f}, critic {critic:.4f}")

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), self.hparams.lr) for part in (self.generator, self.critic)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.002)
    parser = pl.Trainer.add_argparse_args(parser)
    parser.set_defaults(max_epochs=3, default_root_dir="runs", progress_bar_refresh_rate=0)
    args = parser.parse_args()

    pl.seed_everything(42)
    points = DataLoader(torch.randn(512, 2) / 2 + 1, batch_size=32, shuffle=True)
    trainer = pl.Trainer.from_argparse_args(args, weights_summary=None)
    trainer.fit(GAN(args.lr), points)
    print(f"{trainer.global_step} steps")
