"""The names of Lightning's packages, and of the libraries that have to stay as they are installed."""

import re

INSTALLED_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")
PROVIDED_PACKAGES = (*INSTALLED_PACKAGES, "lightning_lite")
# These also include the package that is gone for good. A project may have a module of that name itself.
LIGHTNING_PACKAGES = (*PROVIDED_PACKAGES, "lightning_app")
FABRIC_CLASS = re.compile(r"(lightning|lightning[._]fabric(\.fabric)?)\.Fabric")


# `doctor` keeps the installed versions of these, so no pin of a project changes them.
REQUIRED_DISTRIBUTIONS = ("torch", "lightning", "pytorch-lightning", "torchmetrics", "numpy")
HELD_DISTRIBUTIONS = (*REQUIRED_DISTRIBUTIONS, "torchvision", "torchaudio", "fabric-compat")
