"""Metrics on the two cores of `xla_two_cores.py`, with its collectives."""

import json

import torch
import torchmetrics
from pytorch_lightning.lite import LightningLite

from xla_two_cores import exchange


class Program(LightningLite):
    def run(self):
        total, seen = self.setup_metrics(torchmetrics.SumMetric(), torchmetrics.CatMetric())
        gathered = []
        for batch in self.setup_dataloaders(torch.utils.data.DataLoader(range(1, 8), batch_size=2)):
            total.update(batch), seen.update(batch)
            gathered += self.gather_for_metrics(batch).tolist()
        try:
            refusal = self.all_gather(torch.ones(1 + self.global_rank))
        except RuntimeError as error:
            refusal = str(error)
        value = total.compute()
        return exchange([value.item(), value.device.type, sorted(seen.compute().tolist()), sorted(gathered), refusal])


if __name__ == "__main__":
    print("RESULT", json.dumps(Program(tpu_cores=2).run()))
