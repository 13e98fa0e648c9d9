"""Give a CPU-only torch `FAKE_CUDA` cards and the "nccl" backend. `../README.md` explains the parts."""

# The library has to be loaded before torch, which asks only once whether there is a CUDA.
import fake_cuda_core  # noqa: F401

from fake_cuda import device, nccl, storage

device.install()
storage.install()
nccl.install()
