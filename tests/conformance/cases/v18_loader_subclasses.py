# lightning: 1.8.6
"""DataLoader subclasses are rebuilt around the distributed sampler, and the original loader is left alone."""

import json

import torch
from pytorch_lightning.lite import LightningLite
from torch.utils.data import DataLoader


class ScaledLoader(DataLoader):
    """Keeps its extra argument under another name, so only the recorded call can rebuild it."""

    def __init__(self, dataset, factor, **kwargs):
        super().__init__(dataset, **kwargs)
        self._scale = factor

    def __iter__(self):
        return (batch * self._scale for batch in super().__iter__())


class TaggedLoader(DataLoader):
    def __init__(self, tag, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tag = tag


class Lite(LightningLite):
    def batches(self, loader):
        return [self.all_gather(batch).tolist() for batch in loader]

    def run(self, built_outside):
        data = range(10)
        original = DataLoader(data, batch_size=2, drop_last=True, collate_fn=lambda items: -torch.tensor(items))
        loaders = self.setup_dataloaders(
            ScaledLoader(data, 10, batch_size=3),
            built_outside,
            original,
        )
        scaled, tagged, dropping = loaders
        unmoved = self.setup_dataloaders(DataLoader(data, batch_size=None), move_to_device=False)
        return {
            "returned": type(loaders).__name__,
            "scaled": self.batches(scaled),
            "tagged": [tagged.tag, self.batches(tagged)],
            "dropping": self.batches(dropping),
            "unbatched": [list(unmoved), unmoved.device],
            "attributes": [len(dropping), dropping.batch_size, len(dropping.dataset), str(dropping.device)],
            "original_length": len(original),
        }


if __name__ == "__main__":
    lite = Lite(accelerator="cpu", devices=2, strategy="ddp_fork")
    print("RESULT", json.dumps(lite.run(TaggedLoader("validation", range(4), batch_size=2))))
