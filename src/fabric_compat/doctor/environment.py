"""Describes the installed packages and the hardware. Only a child process imports torch, which may be broken."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from packaging.requirements import Requirement

from fabric_compat.config.requirements import normalize_name

PROBE_SECONDS = 120
_PROBE = """
import sys
sys.path[:] = [entry for entry in sys.path if entry]  # The current folder is the project's, whose code must not run.
import torch
gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
names = [f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus]
names += ["Apple GPU (mps)"] * torch.backends.mps.is_available()
build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm" if torch.version.hip else "neither CUDA nor ROCm"
print(f"{', '.join(names) or 'no GPU'}; torch is built with {build}")
"""


@dataclass(frozen=True)
class InstalledPackage:
    version: str
    requires: tuple[str, ...] = ()

    def list_dependencies(self, extra: str = "") -> list[Requirement]:
        found = []
        for line in self.requires:
            with suppress(ValueError):
                requirement = Requirement(line)
                if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                    found.append(requirement)
        return found


def list_installed() -> dict[str, InstalledPackage]:
    """Return the installed packages by name. Of two copies, the one that Python imports counts."""
    packages: dict[str, InstalledPackage] = {}
    for distribution in metadata.distributions():
        fields = distribution.metadata
        if "Name" in fields and "Version" in fields:
            package = InstalledPackage(fields["Version"], tuple(distribution.requires or ()))
            packages.setdefault(normalize_name(fields["Name"]), package)
    return packages


def find_needed(roots: Iterable[str], installed: Mapping[str, InstalledPackage]) -> set[str]:
    """Return the names of the roots and of everything that they depend on, with the extras that they ask for."""
    seen, pending = set(), [(name, "") for name in roots]
    while pending:
        name, extra = entry = pending.pop()
        if entry not in seen:
            seen.add(entry)
            for item in installed[name].list_dependencies(extra) if name in installed else ():
                pending += [(normalize_name(item.name), wanted) for wanted in ("", *item.extras)]
    return {name for name, _ in seen}


def describe_hardware() -> str:
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPU cores"
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE], capture_output=True, text=True, errors="replace", timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"{machine}; GPUs are unknown, because torch did not answer in {PROBE_SECONDS} seconds"
    if probe.returncode == 0 and probe.stdout.strip():
        return f"{machine}, {probe.stdout.strip().splitlines()[-1]}"
    cause = probe.stderr.strip().rpartition("\n")[2] or f"exit code {probe.returncode}"
    return f"{machine}; GPUs are unknown, because torch failed: {cause}"
