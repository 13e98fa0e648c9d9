"""A program that imports its metrics from Lightning."""


# Programs

OLD_PROGRAM = """
    import torch
    import torchmetrics
    from pytorch_lightning.lite import LightningLite
    from pytorch_lightning.metrics import Metric

    class Total(Metric):
        def __init__(self):
            super().__init__(compute_on_step=False)
            self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

        def update(self, value):
            self.total += value

        def compute(self):
            return self.total

    class Program(LightningLite):
        def run(self, metric, stock):
            self.setup_metrics(stock).update(torch.ones(1), torch.zeros(1))
            self.barrier()
            assert stock.total == 1
            metric(self.global_rank + 1)
            metric.compute()
            if self.is_global_zero:  # Once more, while the other rank ends.
                print("RESULT", metric.compute().item())

    if __name__ == "__main__":
        Program(accelerator="cpu", devices=2, strategy="ddp_spawn").run(Total(), torchmetrics.MeanSquaredError())
"""
