"""Build the simulated GPU for this Python's torch, and make it load in every process that has `FAKE_CUDA` set."""

import os
import subprocess
import sysconfig
from pathlib import Path

import torch
from torch.utils.cpp_extension import include_paths, library_paths

HERE = Path(__file__).resolve().parent
SITE = Path(sysconfig.get_path("purelib"))


def build():
    includes = [f"-isystem{path}" for path in (*include_paths(), sysconfig.get_path("include"))]
    libraries = [flag for path in library_paths() for flag in (f"-L{path}", f"-Wl,-rpath,{path}")]
    options = ["-std=c++20", "-O0", "-shared", "-fPIC", "-fvisibility=hidden", "-DUSE_DISTRIBUTED", "-DUSE_C10D_GLOO"]
    files = [HERE / "csrc" / "module.cpp", "-o", SITE / "fake_cuda_core.so"]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run(
        [compiler, *options, *includes, *files, *libraries, "-lc10", "-ltorch_cpu", "-ltorch_python"], check=True
    )


if __name__ == "__main__":
    if torch.version.cuda is not None:
        print("This torch is a CUDA build, which leaves no room for the simulator. The GPU tests will use real cards.")
    else:
        build()
        (SITE / "fake_cuda").unlink(missing_ok=True)
        (SITE / "fake_cuda").symlink_to(HERE / "fake_cuda")
        (SITE / "fake_cuda.pth").write_text('import os; os.environ.get("FAKE_CUDA") and __import__("fake_cuda")\n')
