"""Make and resize `cuda` storages, which a CPU-only build cannot. FSDP and `torch.load` need both."""

import fake_cuda_core as core
import torch

_stock_resize = torch.UntypedStorage.resize_


def make_storage(cls, *args, device=None, **kwargs):
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **kwargs, **({} if device is None else {"device": device}))


def resize_storage(self, size):
    if self.device.type != "cuda":
        return _stock_resize(self, size)
    core.resize_storage_of(torch.empty(0, dtype=torch.uint8, device=self.device).set_(self), size)
    return self


def install():
    torch.UntypedStorage.__new__ = staticmethod(make_storage)
    torch.UntypedStorage.resize_ = resize_storage
